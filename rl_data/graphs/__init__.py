"""Runs a function as a CUDA graph wherever that gives what calling it would.

`run(name, work, *inputs)` is `work(*inputs)`, unless a run has turned capture on. A replay runs no Python, so `work`
keeps its state in tensors that change in place, and declares whatever else it does:

| `work` | Says so with |
|---|---|
| runs code that a user may have written or changed | `uses`, `requires` |
| branches on a Python value, or reads a tensor that may be replaced | `depends_on` |
| needs a number or an array from the host | `from_host` |
| changes something on the host | `on_host` |
| cannot be captured at all | `refuse` |

Outside a capture these cost one call, so there is one function for the eager and the captured case.
"""

from collections.abc import Callable, Collection, Hashable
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
    """`work(*inputs)`, whose tensors are the caller's own. Inside another graph's work, it becomes part of that.

    Args:
        name: what the run's report calls it. All calls with one `name` and `key` must pass the same `work`.
        inputs: nests of tensors on the device. Each shape, and each value of any other leaf, gets a graph of its own.
        key: tells apart the callers that share a `name`.
    """
    if current.graphs is None or current.recording is not None:
        return work(*inputs)
    result: Result = current.graphs.call(name, key, work, inputs)
    return result


def requires(*parts: object) -> None:
    """The work runs methods of `parts`, so each must have `capturable = True` in its own class body, or be None."""
    if current.recording is not None:
        for part in parts:
            if part is not None and (reason := guards.refusal(part)):
                refuse(reason)


def watches(*parts: object, ignore: Collection[str] = ()) -> None:
    """The graph lasts only while all that can be reached from `parts` stays as it is, but for the names to `ignore`."""
    for part in parts:
        if part is not None and current.recording is not None and current.recording.refusal is None:
            current.recording.watch(guards.Unchanged(part, ignore))


def uses(*parts: object, ignore: Collection[str] = ()) -> None:
    """Both `requires` and `watches`."""
    if current.recording is not None:
        requires(*parts)
        watches(*parts, ignore=ignore)


def are_on(device: torch.device) -> bool:
    """Whether `run` may capture work on `device`, so that it pays to keep tensors where they are."""
    return current.graphs is not None and current.graphs.device == device


def is_capturing() -> bool:
    """Whether the work under way is being captured, so that none of its kernels runs yet."""
    return current.recording is not None and current.recording.captures


def depends_on(read: Callable[[], Result]) -> Result:
    """`read()`. The graph lasts only while that gives the same: equal plain values, the same objects, or tuples."""
    if torch.compiler.is_compiling():
        compiled_code.has_read = True
        return read()
    recording = current.recording
    if recording is None or recording.refusal is not None:  # No later value changes a refusal.
        return read()
    with recording.paused():
        value = read()
    recording.guards.append(lambda: guards.same(read(), value))
    return value


def from_host(make: Callable[[], ArrayLike], device: torch.device) -> Tensor:
    """What `make()` gives, as a tensor on `device` that the work must not change.

    Before each replay `make` is called again, and must give the same shape and dtype. A graph's values go up in one
    copy, and only if any has changed.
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
    """The work under way must run eagerly. `reason` is for the run's report."""
    if current.recording is not None and current.recording.refusal is None:
        current.recording.refusal = reason


def fused(function: Callable[..., Result]) -> Callable[..., Result]:
    """A pure `function` of tensors, through `torch.compile` if the run has `compile=True`."""
    if current.compiled is None:
        return function
    if function not in current.compiled:
        current.compiled[function] = Compiled(function)
    return current.compiled[function]
