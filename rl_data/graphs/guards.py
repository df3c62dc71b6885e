"""Guards for a graph: that the captured code allows capture, and that the Python state it read is unchanged."""

import operator
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_PLAIN = (bool, int, float, str, bytes, torch.device, torch.dtype, np.generic)
_MAX_DEPTH = 3  # How deep plain objects are searched. Modules are searched fully.
_MAX_ARRAY_BYTES = 1 << 12  # Larger arrays, such as the bounds of an image, are compared by identity alone.
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_PATCHED_METHODS = frozenset({"validation_step", "test_step"})  # The DataModule adds these itself.


def declares_capture(kind: type) -> bool:
    """Whether the class has `capturable = True` in its own body. A subclass may add Python that a replay would skip."""
    return vars(kind).get("capturable") is True


def is_capturable(part: object) -> bool:
    """Whether the class of `part` declares capture, and `part` has not set `capturable = False` on itself."""
    return declares_capture(type(part)) and vars(part).get("capturable", True) is True


def refusal(part: object) -> str | None:
    """Why the methods of `part` cannot be captured, if they cannot."""
    modules = list(part.modules()) if isinstance(part, nn.Module) else []
    for each in [part, *modules[1:]]:
        name = type(each).__name__
        is_torchs = each is not part and vars(nn).get(name) is type(each)
        if not (is_torchs or declares_capture(type(each))):
            return f"{name} does not declare capturable = True"
        if not (is_torchs or is_capturable(each)):
            return f"this {name} has capture turned off"
        for attribute in vars(each).keys() - _PATCHED_METHODS:
            if isinstance(getattr(type(each), attribute, None), FunctionType) and vars(each)[attribute] is not None:
                return f"{name}.{attribute} has been replaced"
    hooks = [vars(module)[f"_{kind}"] for module in modules for kind in _HOOKS]
    hooks += [vars(nn.modules.module)[f"_global_{kind}"] for kind in _HOOKS if modules]
    for weight in chain.from_iterable(module.parameters(recurse=False) for module in modules):
        hooks += _hooks_of(weight)
    return f"{type(part).__name__} has hooks, which a replay would skip" if any(hooks) else None


def same(now: object, then: object) -> bool:
    """Whether the two are the same object, equal plain values, or tuples of such."""
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, tuple) and isinstance(then, tuple):
        return len(now) == len(then) and all(map(same, now, then))
    return isinstance(now, _PLAIN) and bool(now == then)


class Unchanged:
    """A guard: calling it tells whether every attribute, item and tensor address reachable from `part` is unchanged.

    Args:
        ignore: the names of attributes and items to leave out, at any depth.

    Attributes:
        generators: the host random generators that were found. They may advance, but not within a graph's work.
    """

    def __init__(self, part: object, ignore: Collection[str]) -> None:
        self._ignore = frozenset((*ignore, "_trainer"))  # Through its Trainer, a LightningModule reaches everything.
        self._views: list[Iterable[object]] = []  # Live views, so that a check needs no second traversal.
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        self.generators: list[object] = []
        self._seen: set[int] = set()
        self._visit(part, _MAX_DEPTH)
        self._views.append(vars(type(part)).values())
        if isinstance(part, nn.Module):
            self._views += [vars(nn.modules.module)[f"_global_{kind}"] for kind in _HOOKS]
        self._values = list(chain.from_iterable(self._views))
        self._contents = self._read_contents()

    def __call__(self) -> bool:
        values = list(chain.from_iterable(self._views))
        if len(values) != len(self._values):
            return False
        if not all(map(operator.is_, values, self._values)):
            if not all(map(same, values, self._values)):
                return False
            self._values = values
        return self._read_contents() == self._contents

    def _read_contents(self) -> list[object]:
        places = [(each.data_ptr(), each.requires_grad, *map(bool, _hooks_of(each))) for each in self._tensors]
        return [*places, *(each.tobytes() for each in self._arrays)]

    def _visit(self, value: object, depth: int) -> None:
        if value is None or isinstance(value, (*_PLAIN, type, FunctionType, MethodType, ModuleType)):
            return
        if id(value) in self._seen or (self._seen and isinstance(value, Optimizer)):  # The update watches it.
            return
        self._seen.add(id(value))
        children: Iterable[object] = ()
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, np.ndarray):
            self._arrays += [value] if value.nbytes <= _MAX_ARRAY_BYTES else []
        elif isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
            self.generators += [] if isinstance(value, random.SystemRandom) else [value]
        elif isinstance(value, (list, tuple, deque, set)):
            self._views.append(children := value)
        elif isinstance(value, dict):
            self._views.append(children := self._live_values(value))
        elif hasattr(value, "__dict__") and (depth or isinstance(value, nn.Module)):
            self._views.append(children := self._live_values(vars(value)))
            depth = _MAX_DEPTH if isinstance(value, nn.Module) else depth - 1
        elif depth and hasattr(value, "__slots__"):
            self._views.append(children := _Slots(value))
            depth -= 1
        for child in children:
            self._visit(child, depth)

    def _live_values(self, items: dict[str, object]) -> Iterable[object]:
        return items.values() if self._ignore.isdisjoint(items) else _Attributes(items, self._ignore)


class _Attributes:
    """A live view of the values of `attributes`, but for those to `ignore`."""

    def __init__(self, attributes: dict[str, object], ignore: frozenset[str]) -> None:
        self.attributes = attributes
        self.ignore = ignore

    def __iter__(self) -> Iterator[object]:
        return iter([value for name, value in self.attributes.items() if name not in self.ignore])


class _Slots:
    """A live view of the values of an object that has `__slots__`."""

    def __init__(self, holder: object) -> None:
        self.holder = holder

    def __iter__(self) -> Iterator[object]:
        state = object.__getstate__(self.holder)  # None, or its dict and its slots.
        return iter(state[1].values() if isinstance(state, tuple) else ())


def _hooks_of(tensor: Tensor) -> tuple[object, object]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks
