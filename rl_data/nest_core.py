"""The functions of `nest` that work without importing torch, for code that also runs in environment workers."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Nest = Any  # Arrays or tensors, in dicts, tuples, lists or dataclasses.
ARRAY_TYPES: set[type] = {np.ndarray}  # Leaves that take the fast path. Importing `nest` adds `Tensor`.


def is_tensor(value: object) -> "TypeGuard[Tensor]":
    """Whether `value` is a tensor. No tensor can exist before torch is imported."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_sequence(value: object) -> bool:
    """Tuples are nests. So are lists, unless they spell out one array, like `[[1, 2], [3, 4]]`."""
    if not isinstance(value, list):
        return isinstance(value, tuple)
    while isinstance(value, list) and value:
        value = value[0]
    return not isinstance(value, (int, float, list, np.ndarray, np.generic))


def is_named_tuple(value: object) -> bool:
    """Whether `value` is an instance of any named tuple class."""
    return isinstance(value, tuple) and hasattr(value, "_fields")  # They share no base class.


def apply(function: Callable[..., Any], first: Nest, *others: Nest) -> Nest:
    """A nest like `first`, holding `function` of the matching leaves."""
    if type(first) in ARRAY_TYPES:
        return function(first, *others)
    if first is None:
        return None
    if type(first) in (dict, tuple) and not others:  # The usual nests, at every step: a leaf takes only one call.
        found = []
        for item in first.values() if type(first) is dict else first:
            found.append(function(item) if type(item) in ARRAY_TYPES else apply(function, item))
        return dict(zip(first, found, strict=True)) if type(first) is dict else tuple(found)
    if isinstance(first, Mapping):
        return {key: apply(function, value, *(other[key] for other in others)) for key, value in first.items()}
    if is_sequence(first):
        items = [apply(function, *group) for group in zip(first, *others, strict=True)]
        return type(first)(*items) if is_named_tuple(first) else type(first)(items)
    if dataclasses.is_dataclass(type(first)):
        return type(first)(**apply(function, vars(first), *map(vars, others)))
    return function(first, *others)


def named_leaves(nest: Nest, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted name, such as `goal.0`, after `path`."""
    if dataclasses.is_dataclass(nest):
        nest = vars(nest)
    if isinstance(nest, Mapping) or is_sequence(nest):
        for key, value in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from named_leaves(value, f"{path}.{key}" if path else str(key))
    elif nest is not None:
        yield path, nest


def leaves(nest: Nest) -> list[Any]:
    """The leaves, in the order in which `apply` visits them."""
    if type(nest) in ARRAY_TYPES:
        return [nest]
    return [leaf for _, leaf in named_leaves(nest)]


def copy(nest: Nest) -> Nest:
    """The same nest in memory of its own."""
    return apply(_copy, nest)


def _copy(leaf: object) -> "Tensor | np.ndarray":
    return leaf.clone() if type(leaf) is not np.ndarray and is_tensor(leaf) else np.array(leaf)


def to_numpy(leaf: object) -> np.ndarray:
    """An array on the host, which may share memory with `leaf`. NumPy has no bfloat16, so that becomes float32."""
    if type(leaf) is np.ndarray or not is_tensor(leaf):
        return np.asarray(leaf)
    return (leaf.float() if leaf.dtype is sys.modules["torch"].bfloat16 else leaf).numpy(force=True)
