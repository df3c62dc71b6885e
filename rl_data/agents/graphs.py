"""Replays an agent's acting as one CUDA graph, and compiles its loss. Where either fails, the run goes on without."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rl_data import nest
from rl_data.nest import Nest

EAGER_CALLS = 2
MAX_GRAPHS = 8

Choose = Callable[..., dict[str, Nest]]
Batch = TypeVar("Batch")


class CompiledLoss(Generic[Batch]):
    """`loss` through `torch.compile`. Once the compiler has failed, `loss` as it is."""

    def __init__(self, loss: Callable[[Batch], dict[str, Tensor]]) -> None:
        self.loss = loss
        self.compiled: Callable[[Batch], dict[str, Tensor]] | None = torch.compile(loss)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        if self.compiled is None:
            return self.loss(batch)
        try:
            # Or the backward pass would be compiled when it runs, which is too late to do without it.
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                return self.compiled(batch)
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = " ".join(str(error).strip().partition("\n\n")[0].split())
        self.compiled = None
        outputs = self.loss(batch)  # A mistake in the loss itself raises here, with its own traceback.
        warnings.warn(f"Learning goes on without torch.compile, because it failed: {reason}", stacklevel=1)
        return outputs


class Captured(NamedTuple):
    """A graph, with the tensors that it reads and writes."""

    replay: Callable[[], None]
    inputs: list[Tensor]
    result: dict[str, Nest]


class Graphs:
    """One graph for each shape of input. Shapes that keep changing run eagerly, as does all after a failed capture.

    Args:
        agent: owns the weights that the graphs read.
        device: where they are.
    """

    def __init__(self, agent: nn.Module, device: torch.device) -> None:
        self.agent = agent
        self.device = device
        self.backend = torch.get_device_module(device)
        self.stream = self.backend.Stream(device)
        self.calls: Counter[Hashable] = Counter()
        self.captured: dict[Hashable, Captured] = {}
        self.addresses = self._addresses()
        self.given_up = False

    @staticmethod
    def work_on(device: torch.device) -> bool:
        """Whether the device's own module can capture graphs."""
        return "CUDAGraph" in dir(torch.get_device_module(device))

    def __call__(self, choose: Choose, *args: Nest) -> dict[str, Nest]:
        """What `choose(*args)` gives, in memory of its own."""
        if self._addresses() != self.addresses:
            # The weights were replaced, or moved to the host after a failed fit. A graph would read freed memory.
            self.captured.clear()
            self.given_up = True
        if self.given_up or torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return choose(*args)
        leaves = nest.leaves(args)
        key = self.agent.training, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if key not in self.captured:
            self.calls[key] += 1
            if len(self.captured) == MAX_GRAPHS:
                return choose(*args)
            if self.calls[key] <= EAGER_CALLS:
                return self._on_own_stream(lambda: choose(*args))
            try:
                self.captured[key] = self._capture(choose, args)
            except RuntimeError as error:
                warnings.warn(f"Acting goes on without CUDA graphs, because a capture failed: {error}", stacklevel=1)
                self.given_up = True
                self._free_the_generator()
                return choose(*args)
        graph = self.captured[key]
        for static, given in zip(graph.inputs, _tensors(args), strict=True):
            static.copy_(given)
        graph.replay()
        return {name: nest.copy(value) for name, value in graph.result.items()}

    def _addresses(self) -> list[tuple[torch.device, int]]:
        return [(tensor.device, tensor.data_ptr()) for tensor in chain(self.agent.parameters(), self.agent.buffers())]

    def _capture(self, choose: Choose, args: tuple[Nest, ...]) -> Captured:
        args = nest.apply(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, args)
        graph = self.backend.CUDAGraph()
        # The outer context restores the stream, which the inner one does not when a capture fails.
        with self.backend.stream(self.stream), self.backend.graph(graph, stream=self.stream):
            result = choose(*args)
        return Captured(graph.replay, _tensors(args), result)

    def _free_the_generator(self) -> None:
        """In older releases of torch, every random draw raises after a failed capture, until one ends well."""
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
            warnings.simplefilter("ignore")  # That the graph is empty.
            self._capture(dict, ())

    def _on_own_stream(self, work: Callable[[], dict[str, Nest]]) -> dict[str, Nest]:
        """Libraries set themselves up once a stream, and that must happen before the capture."""
        current = self.backend.current_stream(self.device)
        self.stream.wait_stream(current)
        with self.backend.stream(self.stream):
            result = work()
        current.wait_stream(self.stream)
        return result


def _tensors(args: Nest) -> list[Tensor]:
    return [leaf for leaf in nest.leaves(args) if isinstance(leaf, Tensor)]
