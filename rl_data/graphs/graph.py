"""Decides when to capture a function, when to replay it, and when to call it eagerly."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import cast

import numpy as np
import torch

from rl_data.graphs.copies import Flattened, HostValues, copy_all
from rl_data.graphs.cuda import capture_pool
from rl_data.graphs.recording import Recording, current
from rl_data.graphs.trace import Trace
from rl_data.nest import Nest

Work = Callable[..., Nest]

_MAX_TRACES = 6  # If no two traces in a row match by then, the work stays eager.
_MAX_VARIANTS = 6
_MAX_IDLE_CALLS = 32  # A variant unused for this many calls is dropped, to free its memory.
# Tracing and capturing add to a "debt", in units of one eager call, and each replay reduces it. Work that is
# captured again and again runs up the debt, and then runs eagerly for a back-off period that doubles each time.
_CAPTURE_COST = 10
_MAX_DEBT = 100
_FIRST_BACKOFF = 1000


class Graphs:
    """The graphs of one run on `device`.

    Args:
        capture: whether to capture at all. A device without graphs never does.
        fuse: whether `graphs.fused` uses `torch.compile`.
        before_capture: blocks until no other thread uses the device.
    """

    def __init__(
        self,
        device: torch.device,
        capture: bool = True,
        fuse: bool = False,
        before_capture: Callable[[], object] | None = None,
    ) -> None:
        self.device = device
        self.are_available = "CUDAGraph" in dir(self.backend)
        self.captures = capture and self.are_available
        self.fuse = fuse
        self.before_capture = before_capture
        self.stream: torch.Stream | None = None
        self._graphs: dict[tuple[str, Hashable], _Graph] = {}
        self._status: dict[str, str | None] = {}  # By name: why it last ran eagerly, or None if it was replayed.

    @property
    def backend(self) -> ModuleType:
        """The device's own module, such as `torch.cuda`."""
        return cast(ModuleType, torch.get_device_module(self.device))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within this context, `graphs.run` captures in this thread. On exit the graphs' memory is freed."""
        current.graphs = self if self.captures else None
        self.stream = self.backend.Stream(self.device) if self.captures else None
        current.compiled = {} if self.fuse else None
        try:
            yield
        finally:
            current.graphs = current.compiled = self.stream = None
            self._graphs.clear()

    def call(self, name: str, key: Hashable, work: Work, inputs: Sequence[Nest]) -> Nest:
        """See `graphs.run`."""
        if (name, key) not in self._graphs:
            self._graphs[name, key] = _Graph(self)
        graph = self._graphs[name, key]
        result = graph(work, inputs)
        if graph.is_decided or name not in self._status:
            self._status[name] = graph.why_eager
        return result

    def note_eager(self, name: str, reason: str) -> None:
        """Record for the report that the part `name` runs eagerly without any attempt at capture."""
        self._status[name] = reason

    @property
    def status(self) -> dict[str, str | None]:
        """For each part by its name, None if it is replayed, or else the reason why not."""
        return dict(self._status)

    def report(self) -> str:
        """One line: what is captured, and why the rest is not."""
        captured = [name for name, reason in self._status.items() if reason is None]
        eager = "".join(f" Not {name}: {reason}." for name, reason in self._status.items() if reason)
        return f"Replayed as graphs: {', '.join(captured) or 'nothing'}.{eager}"

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """Switch to the capture stream. Warm-up runs there too, since libraries initialise once for each stream."""
        caller = self.backend.current_stream(self.device)
        assert self.stream is not None
        self.stream.wait_stream(caller)
        try:
            with self.backend.stream(self.stream):
                yield
        finally:
            caller.wait_stream(self.stream)

    def wait_for_other_threads(self) -> None:
        """Wait for other threads. Their kernels would corrupt a capture, and their random draws a warm-up trace."""
        if self.before_capture is not None:
            self.before_capture()

    def capture(self, work: Callable[[], Nest]) -> tuple[Callable[[], None], Nest]:
        """Capture `work`. Returns the function that replays it, and its result, which each replay overwrites."""
        self.wait_for_other_threads()
        graph = self.backend.CUDAGraph()
        with ExitStack() as stack:
            if gc.isenabled():  # Garbage-collecting another graph would abort the capture.
                stack.callback(gc.enable)
                gc.disable()
            pool = stack.enter_context(capture_pool(self.device))
            stack.enter_context(self.on_own_stream())  # Torch does not restore the stream when a capture fails.
            # "thread_local" lets NCCL's watchdog thread keep polling the device during the capture.
            stack.enter_context(self.backend.graph(graph, pool, stream=self.stream, capture_error_mode="thread_local"))
            result = work()
        return graph.replay, result

    def recover(self) -> None:
        """Capture an empty graph. In older torch, random draws raise after a failed capture until one succeeds."""
        with warnings.catch_warnings(), suppress(RuntimeError):
            warnings.simplefilter("ignore")  # Torch warns that the graph is empty.
            self.capture(dict)


class _Captured:
    """`work` as a graph, with fixed input tensors like `inputs`. `last` is the preceding eager call."""

    def __init__(self, graphs: Graphs, work: Work, inputs: Flattened, last: Recording) -> None:
        self._inputs = [torch.empty_like(tensor) for tensor in inputs.tensors]
        self._fed = HostValues(last.fed, graphs.device) if last.fed else None
        # Start from real values: a simulated device runs kernels during capture, so indices must be valid.
        copy_all([*self._inputs, *(self._fed.tensors if self._fed else ())], [*inputs.tensors, *last.fed])
        self.recording = recording = Recording(fed=self._fed.tensors if self._fed else [])
        self._replay, result = graphs.capture(lambda: recording.call(work, inputs.holding(self._inputs)))
        if recording.refusal or len(recording.feeds) != len(last.feeds):
            raise RuntimeError(recording.refusal or "it took another path")
        self._outputs = Flattened((result, [values for _, values in recording.effects]))
        self._kept = last.trace  # Keeps alive the tensors that the graph reads.

    def __call__(self, inputs: Flattened) -> Nest:
        if self._fed is not None:
            self._fed.fill([np.asarray(make()) for make in self.recording.feeds])
        copy_all(self._inputs, inputs.tensors)
        self._replay()
        copies = [torch.empty_like(tensor) for tensor in self._outputs.tensors]  # The next replay overwrites these.
        copy_all(copies, self._outputs.tensors)
        result, values = self._outputs.holding(copies)
        for (effect, _), own in zip(self.recording.effects, values, strict=True):
            effect(*own)
        return result


@dataclass(eq=False)
class _Variant:
    """One graph of a function: for one input signature, and valid while the guards of its `last` call hold."""

    signature: object
    last: Recording = field(default_factory=Recording)
    used_at: int = 0
    traces: int = 0
    is_steady: bool = False  # Whether its last two calls launched the same work.
    captured: _Captured | None = None
    refusal: str | None = None


class _Graph:
    """One function. A variant of it is called once, then traced until two calls agree, and then captured."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self.variants: list[_Variant] = []  # The most recently used first.
        self.calls = 0
        self.debt = 0
        self.backoff = _FIRST_BACKOFF
        self.backoff_until = 0
        self.is_decided = False
        self.why_eager: str | None = None

    def __call__(self, work: Work, given: Sequence[Nest]) -> Nest:
        self.calls += 1
        inputs = Flattened(given)
        if any(each.requires_grad or each.device != self.graphs.device for each in inputs.tensors):
            self._decide("an input needs a gradient, or lies on another device")
            return work(*given)
        signature = inputs.signature, _modes(self.graphs.device)
        variant = self._find(signature)
        if variant is not None and variant.is_steady and variant.captured is None and variant.refusal is None:
            self._capture(variant, work, inputs)
        if variant is not None and variant.captured is not None:
            self.debt = max(self.debt - 1, 0)
            self._decide(None)
            return variant.captured(inputs)
        if variant is not None and variant.refusal is not None:
            self._decide(variant.refusal)
            return work(*given)
        if self.debt > _MAX_DEBT:
            self.debt = 0
            self.backoff_until = self.calls + self.backoff
            self.backoff *= 2
        if self.calls < self.backoff_until:
            self._decide("its shapes or settings keep changing")
            return work(*given)
        self.debt += 1
        self.graphs.wait_for_other_threads()
        self.is_decided = False
        self.why_eager = "it has not yet been called alike four times"
        return self._first_call(signature, work, inputs) if variant is None else self._trace(variant, work, inputs)

    def _decide(self, why_eager: str | None) -> None:
        self.is_decided = True
        self.why_eager = why_eager

    def _find(self, signature: object) -> _Variant | None:
        self.variants = [each for each in self.variants[:_MAX_VARIANTS] if self.calls - each.used_at <= _MAX_IDLE_CALLS]
        for variant in self.variants:
            if variant.signature == signature and all(guard() for guard in variant.last.guards):
                variant.used_at = self.calls
                self.variants.remove(variant)
                self.variants.insert(0, variant)
                return variant
        return None

    def _first_call(self, signature: object, work: Work, inputs: Flattened) -> Nest:
        """Run eagerly without a trace: a first call also initialises things, such as an optimizer's state."""
        variant = _Variant(signature, used_at=self.calls)
        result = variant.last.call(work, inputs.value)
        variant.refusal = variant.last.refusal
        if variant.refusal is not None:
            self._decide(variant.refusal)
        self.variants.insert(0, variant)
        return result

    def _trace(self, variant: _Variant, work: Work, inputs: Flattened) -> Nest:
        before = variant.last.trace
        trace = Trace(inputs.tensors, self.graphs.device)
        recording = Recording(trace)
        with self.graphs.on_own_stream(), trace:
            result = recording.call(work, inputs.value)
        variant.last = recording
        variant.traces += 1
        variant.is_steady = before is not None and not (before.fault or trace.fault) and before.kernels == trace.kernels
        variant.refusal = recording.refusal
        if variant.refusal is None and not all(unchanged() for unchanged in recording.watched):
            variant.refusal = "it changes an attribute in Python"
        if variant.traces == _MAX_TRACES and not variant.is_steady:
            variant.refusal = trace.fault or "it launches other work at each call"
        if variant.refusal is not None:
            recording.trace = None
        return result

    def _capture(self, variant: _Variant, work: Work, inputs: Flattened) -> None:
        self.debt += _CAPTURE_COST
        try:
            variant.captured = _Captured(self.graphs, work, inputs, variant.last)
        except Exception as error:  # If the work itself is at fault, its eager call raises that again.
            variant.refusal = f"its capture failed ({str(error).strip().partition(chr(10))[0]})"
            self.graphs.recover()
        else:
            variant.last = variant.captured.recording


def _modes(device: torch.device) -> Hashable:
    """Torch's own settings that change which kernels a call launches."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
    )
