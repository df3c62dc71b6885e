"""Replays a function's GPU work as one CUDA graph, which removes the cost of launching its kernels."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_data import nest

EAGER_CALLS = 2
MAX_GRAPHS = 8


class Graphs:
    """A result is overwritten by the next call. Shapes that keep changing simply run eagerly."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.calls: Counter[Any] = Counter()
        self.captured: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        leaves: list[Any] = []
        nest.apply(leaves.append, args)
        key = function.__name__, *(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if key not in self.captured:
            if len(self.captured) == MAX_GRAPHS:
                return function(*args)
            self.calls[key] += 1
            if self.calls[key] <= EAGER_CALLS:
                return self._on_own_stream(lambda: function(*args))
            self._capture(key, function, args)
        graph, inputs, result = self.captured[key]
        for static, given in zip(inputs, (leaf for leaf in leaves if isinstance(leaf, Tensor)), strict=True):
            static.copy_(given)
        graph.replay()
        return result

    def _capture(self, key: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        args = nest.apply(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, args)
        graph = torch.cuda.CUDAGraph()

        def record() -> Any:
            graph.capture_begin()
            try:
                return function(*args)
            finally:
                graph.capture_end()

        inputs = [leaf for leaf in nest.leaves(args) if isinstance(leaf, Tensor)]
        self.captured[key] = graph, inputs, self._on_own_stream(record)

    def _on_own_stream(self, work: Callable[[], Any]) -> Any:
        """Libraries set themselves up once a stream, and that must happen before the capture."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = work()
        torch.cuda.current_stream().wait_stream(self.stream)
        return result
