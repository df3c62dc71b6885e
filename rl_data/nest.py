"""Nests: dicts, tuples, lists and dataclasses with arrays at their leaves. `None` is an empty nest."""

import collections
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data.devices import takes_pinned_memory, widest_float
from rl_data.nest_core import ARRAY_TYPES, is_named_tuple
from rl_data.nest_core import Nest as Nest
from rl_data.nest_core import apply as apply
from rl_data.nest_core import copy as copy
from rl_data.nest_core import is_sequence as is_sequence
from rl_data.nest_core import is_tensor as is_tensor
from rl_data.nest_core import leaves as leaves
from rl_data.nest_core import named_leaves as named_leaves
from rl_data.nest_core import to_numpy as to_numpy

Rows = Any  # A NumPy array on the host and a tensor elsewhere, as from `numpy_if_cpu`.
CPU = torch.device("cpu")
ARRAY_TYPES.add(Tensor)


def where(mask: np.ndarray | Tensor, chosen: Nest, other: Nest) -> Nest:
    """Row by row, `chosen` where `mask`, `[B]`, is set. The leaves are `[B, ...]`."""

    def select(left: Rows, right: Rows) -> Rows:
        rows = mask.reshape(-1, *[1] * (left.ndim - 1))
        if isinstance(left, Tensor):
            return torch.where(to_device(rows, left.device), left, right)
        return np.where(rows, left, right)

    return apply(select, chosen, other)


def numpy_if_cpu(tensor: Tensor) -> Rows:
    """A CPU tensor as a NumPy array, whose small operations are much faster; any other tensor as it is."""
    return tensor.numpy() if tensor.is_cpu else tensor


def as_tensor(array: Rows) -> Tensor:
    """The inverse of `numpy_if_cpu`."""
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
    """Convert `value` to what `torch.load(weights_only=True)` accepts. Contiguous arrays are not copied."""
    if isinstance(value, np.ndarray):
        return {"__array__": torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: pack(item) for key, item in value.items()}
    if is_named_tuple(value):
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
