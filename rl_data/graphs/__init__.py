"""Runs a function as a CUDA graph, wherever that gives the same result as calling it.

`run(name, work, *inputs)` simply calls `work(*inputs)`, unless the run has turned capture on. A graph's replay runs no
Python. So `work` keeps its state in tensors that change in place, and declares everything else that it does:

| If `work` | It calls |
|---|---|
| runs code that a user may have written or changed | `uses`, `requires` |
| branches on a Python value, or reads a tensor that may be replaced | `depends_on` |
| needs a number or an array from the host | `from_host` |
| changes something on the host | `on_host` |
| cannot be captured at all | `refuse` |

Outside a capture these helpers do almost nothing, so the same function serves the eager and the captured case.
"""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rl_data import nest
from rl_data.graphs import guards
from rl_data.graphs.compiled import Compiled
from rl_data.graphs.graph import Graphs
from rl_data.graphs.guards import declares_capture, is_capturable
from rl_data.graphs.recording import compiled_code, current
from rl_data.nest import Nest

__all__ = [
    "Compiled",
    "Graphs",
    "are_on",
    "declares_capture",
    "depends_on",
    "disabled",
    "from_host",
    "fused",
    "is_capturable",
    "is_capturing",
    "on_host",
    "refuse",
    "requires",
    "run",
    "uses",
    "watches",
]

Result = TypeVar("Result")


def run(name: str, work: Callable[..., Result], *inputs: Nest, key: Hashable = None) -> Result:
    """Return `work(*inputs)`, replayed as a graph if possible. No later replay overwrites the result.

    Called from another graph's work, it becomes part of that graph.

    Args:
        name: the graph's name in the run's report. All calls with one `name` and `key` must pass the same `work`.
        inputs: nests of device tensors. Each new shape, or value of a non-tensor leaf, gets its own graph.
        key: distinguishes callers that share a `name`.
    """
    if current.graphs is None or current.recording is not None:
        return work(*inputs)
    result: Result = current.graphs.call(name, key, work, inputs)
    return result


@contextmanager
def disabled() -> Iterator[None]:
    """Within this block, `run` captures and replays nothing in this thread."""
    active, current.graphs = current.graphs, None
    try:
        yield
    finally:
        current.graphs = active


def requires(*parts: object) -> None:
    """Refuse capture unless each of `parts` is None, or has `capturable = True` in its own class body."""
    if current.recording is not None:
        for part in parts:
            if part is not None and (reason := guards.refusal(part)):
                refuse(reason)


def watches(*parts: object, ignore: Collection[str] = ()) -> None:
    """Capture again whenever an attribute reachable from `parts` changes, except for the names in `ignore`."""
    for part in parts:
        if part is not None and current.recording is not None and current.recording.refusal is None:
            current.recording.watch(guards.Unchanged(part, ignore))


def uses(*parts: object, ignore: Collection[str] = ()) -> None:
    """Both `requires` and `watches`."""
    if current.recording is not None:
        requires(*parts)
        watches(*parts, ignore=ignore)


def are_on(device: torch.device) -> bool:
    """Whether `run` may capture work on `device`. Callers then keep their tensors at fixed addresses."""
    return current.graphs is not None and current.graphs.device == device


def is_capturing() -> bool:
    """Whether the current work is being captured. Its kernels are then recorded, and do not run yet."""
    return current.recording is not None and current.recording.captures


def depends_on(read: Callable[[], Result]) -> Result:
    """Return `read()`, and guard the graph with it: a replay happens only while `read()` gives the same result.

    Plain values are compared by equality, other objects by identity, and tuples entry by entry.
    """
    if torch.compiler.is_compiling():
        compiled_code.has_read = True
        return read()
    recording = current.recording
    if recording is None or recording.refusal is not None:  # A refused graph needs no guards.
        return read()
    with recording.paused():
        value = read()
    recording.guards.append(lambda: guards.same(read(), value))
    return value


def from_host(make: Callable[[], ArrayLike], device: torch.device) -> Tensor:
    """Return `make()` as a read-only tensor on `device`.

    `make` is called again before each replay, and must give the same shape and dtype. All of a graph's host values are
    uploaded in one copy, and only if one has changed.
    """
    if current.recording is None:
        return nest.to_device(np.asarray(make()), device)
    return current.recording.from_host(make, device)


def on_host(effect: Callable[..., object], *values: Nest) -> None:
    """Call `effect(*values)`, and again after each replay. The rest of the work must not depend on it."""
    if current.recording is None:
        effect(*values)
    else:
        current.recording.on_host(effect, values)


def refuse(reason: str) -> None:
    """Make the current work run eagerly. `reason` appears in the run's report."""
    if current.recording is not None and current.recording.refusal is None:
        current.recording.refusal = reason


def fused(function: Callable[..., Result]) -> Callable[..., Result]:
    """A pure `function` of tensors, through `torch.compile` if the run has `compile=True`."""
    if current.compiled is None:
        return function
    if function not in current.compiled:
        current.compiled[function] = Compiled(function)
    return current.compiled[function]
