"""Records what one call of a graph's work declares through `depends_on`, `from_host`, `on_host` and `refuse`."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rl_data import nest
from rl_data.graphs.guards import Unchanged
from rl_data.graphs.trace import Trace
from rl_data.nest import Nest

if TYPE_CHECKING:
    from rl_data.graphs.graph import Graphs


class Recording:
    """One eager call, or with `fed` one capture. A capture only notes host effects, so a failed one changes nothing.

    Args:
        fed: the fixed tensors that `from_host` returns during a capture, in order.

    Attributes:
        guards: functions that tell whether something that the work read is unchanged.
        watched: the guards from `graphs.watches`, which the work itself must not invalidate.
        feeds: the functions passed to `from_host`.
        fed: the tensors that `from_host` returned for them.
        effects: the functions passed to `on_host`, with their arguments.
    """

    def __init__(self, trace: Trace | None = None, fed: Sequence[Tensor] | None = None) -> None:
        self.trace = trace
        self.captures = fed is not None
        self.fed = list(fed or ())
        self.guards: list[Callable[[], bool]] = []
        self.watched: list[Unchanged] = []
        self.feeds: list[Callable[[], ArrayLike]] = []
        self.effects: list[tuple[Callable[..., object], tuple[Nest, ...]]] = []
        self.refusal: str | None = None
        self._generators: object = None

    def call(self, work: Callable[..., Nest], inputs: Sequence[Nest]) -> Nest:
        """Return `work(*inputs)`, while this is the thread's current recording."""
        current.recording = self
        self._generators = self._host_generators()
        compiled_code.has_read = False
        try:
            result = work(*inputs)
        finally:
            current.recording = None
        self._check_generators()
        if self.refusal is None and compiled_code.has_read:
            self.refusal = "its compiled code reads a value that changes"
        return result

    def watch(self, unchanged: Unchanged) -> None:
        """See `graphs.watches`."""
        self._check_generators()
        self.guards.append(unchanged)
        self.watched.append(unchanged)
        self._generators = self._host_generators()

    def from_host(self, make: Callable[[], ArrayLike], device: torch.device) -> Tensor:
        """See `graphs.from_host`."""
        self.feeds.append(make)
        if not self.captures:
            with self.paused():
                self.fed.append(nest.to_device(np.asarray(make()), device))
        tensor = self.fed[len(self.feeds) - 1]
        if self.trace is not None:
            self.trace.add_input(tensor)
        return tensor

    def on_host(self, effect: Callable[..., object], values: tuple[Nest, ...]) -> None:
        """See `graphs.on_host`."""
        if self.captures:
            self.effects.append((effect, values))
        else:
            with self.paused():
                effect(*values)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspend recording around Python that also runs at every replay, and so needs no checks."""
        self._check_generators()
        graphs = current.graphs
        current.graphs = current.recording = None
        if self.trace is not None:
            self.trace.paused = True
        try:
            yield
        finally:
            current.graphs = graphs
            current.recording = self
            if self.trace is not None:
                self.trace.paused = False
            self._generators = self._host_generators()

    def _host_generators(self) -> bytes:
        own = [unchanged.generators for unchanged in self.watched]
        return pickle.dumps((random.getstate(), np.random.get_state(), own))

    def _check_generators(self) -> None:
        if self.refusal is None and self._generators != self._host_generators():
            self.refusal = "it draws random numbers on the host"


class _Current(threading.local):
    graphs: "Graphs | None" = None  # While a run has capture on.
    recording: Recording | None = None
    compiled: dict[Callable[..., Any], Callable[..., Any]] | None = None  # While a run has `compile=True`.


class _CompiledCode:
    has_read = False  # Set by `depends_on`. Compiled code cannot add a guard, but it does replay this assignment.


current = _Current()
compiled_code = _CompiledCode()
