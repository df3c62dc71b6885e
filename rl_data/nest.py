"""Nests: dicts, tuples, lists and dataclasses with arrays at their leaves. `None` is an empty nest."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data.devices import takes_pinned_memory, widest_float

Nest = Any  # Arrays or tensors, in any of those containers.
Rows = Any  # A NumPy array on the host and a tensor elsewhere, as from `cheapest`.
CPU = torch.device("cpu")
_ARRAYS = (Tensor, np.ndarray)


def is_sequence(value: object) -> bool:
    """Tuples are nests. So are lists, unless they spell out one array, like `[[1, 2], [3, 4]]`."""
    if not isinstance(value, list):
        return isinstance(value, tuple)
    while isinstance(value, list) and value:
        value = value[0]
    return not isinstance(value, (int, float, list, np.ndarray, np.generic))


def _is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")  # They share no base class.


def apply(function: Callable[..., Any], first: Nest, *others: Nest) -> Nest:
    """A nest like `first`, holding `function` of the matching leaves."""
    if type(first) is np.ndarray or isinstance(first, Tensor):
        return function(first, *others)
    if first is None:
        return None
    if type(first) in (dict, tuple) and not others:  # The usual nests, at every step: a leaf takes only one call.
        found = []
        for item in first.values() if type(first) is dict else first:
            found.append(function(item) if type(item) in _ARRAYS else apply(function, item))
        return dict(zip(first, found, strict=True)) if type(first) is dict else tuple(found)
    if isinstance(first, Mapping):
        return {key: apply(function, value, *(other[key] for other in others)) for key, value in first.items()}
    if is_sequence(first):
        items = [apply(function, *group) for group in zip(first, *others, strict=True)]
        return type(first)(*items) if _is_named_tuple(first) else type(first)(items)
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
    if isinstance(nest, (Tensor, np.ndarray)):
        return [nest]
    return [leaf for _, leaf in named_leaves(nest)]


def where(mask: np.ndarray | Tensor, chosen: Nest, other: Nest) -> Nest:
    """Row by row, `chosen` where `mask`, `[B]`, is set. The leaves are `[B, ...]`."""

    def select(left: Rows, right: Rows) -> Rows:
        rows = mask.reshape(-1, *[1] * (left.ndim - 1))
        if isinstance(left, Tensor):
            return torch.where(to_device(rows, left.device), left, right)
        return np.where(rows, left, right)

    return apply(select, chosen, other)


def copy(nest: Nest) -> Nest:
    """The same nest in memory of its own."""
    return apply(_copy, nest)


def _copy(leaf: object) -> Tensor | np.ndarray:
    return leaf.clone() if isinstance(leaf, Tensor) else np.array(leaf)


def to_numpy(leaf: object) -> np.ndarray:
    """An array on the host, which may share memory with `leaf`. NumPy has no bfloat16, so that becomes float32."""
    if not isinstance(leaf, Tensor):
        return np.asarray(leaf)
    return (leaf.float() if leaf.dtype is torch.bfloat16 else leaf).numpy(force=True)


def cheapest(tensor: Tensor) -> Rows:
    """For code that reads the same in both libraries: on the host, small NumPy calls cost a fraction of torch's."""
    return tensor.numpy() if tensor.is_cpu else tensor


def as_tensor(array: Rows) -> Tensor:
    """The inverse of `cheapest`."""
    return torch.from_numpy(array) if type(array) is np.ndarray else array


def to_device(leaf: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """A tensor or array as a tensor on `device`.

    The copy to an accelerator starts from pinned memory and does not wait. On a device without float64, float64
    arrives as float32, with one warning.
    """
    tensor = leaf if isinstance(leaf, Tensor) else torch.from_numpy(leaf)
    if tensor.is_cpu and device == CPU:
        return tensor
    tensor = narrowed(tensor, device)
    if tensor.is_cpu and takes_pinned_memory(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def narrowed(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor`, in float32 if it is float64 and `device` has none."""
    if tensor.dtype != torch.float64 or widest_float(device) == torch.float64:
        return tensor
    _warn_of_narrowing(device)
    return tensor.float()


@cache
def _warn_of_narrowing(device: torch.device) -> None:
    warnings.warn(f"{device} has no float64, so float64 data arrives there as float32", stacklevel=3)


def pack(value: Any) -> Any:
    """Only what `torch.load(weights_only=True)` accepts. Shares memory with contiguous arrays."""
    if isinstance(value, np.ndarray):
        return {"__array__": torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: pack(item) for key, item in value.items()}
    if _is_named_tuple(value):
        return {"__named__": type(value).__name__, "items": pack(value._asdict())}
    if isinstance(value, (tuple, list)):
        return type(value)(map(pack, value))
    return value


def unpack(value: Any) -> Any:
    """The inverse of `pack`. A named tuple comes back as a new class with the same fields."""
    if isinstance(value, dict):
        if "__array__" in value:
            return value["__array__"].cpu().numpy()
        if "__named__" in value:
            return collections.namedtuple(value["__named__"], value["items"])(**unpack(value["items"]))
        return {key: unpack(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return type(value)(map(unpack, value))
    return value
