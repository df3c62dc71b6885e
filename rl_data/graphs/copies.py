"""Copies a call's tensors into and out of a graph's fixed tensors, with one kernel launch each way."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data import nest, transfer
from rl_data.batch import Lazy, stored_fields
from rl_data.devices import takes_pinned_memory
from rl_data.nest import Nest

_PLAIN = (bool, int, float, str, bytes, np.generic, torch.device, torch.dtype, type(None))


class Flattened:
    """A nest, split into its distinct device `tensors` and a hashable `signature` of everything else."""

    def __init__(self, value: Nest) -> None:
        self.value = value
        self.tensors: list[Tensor] = []
        self._numbers: dict[Hashable, int] = {}
        self._order: list[int] = []  # For each leaf, its position in `tensors`.
        self.signature = self._visit(value)

    def holding(self, tensors: Sequence[Tensor]) -> Nest:
        """The same nest, with its tensors replaced by `tensors`."""
        return _rebuilt(self.value, (tensors[number] for number in self._order))

    def _visit(self, value: Nest) -> object:
        if isinstance(value, Tensor) and not value.is_cpu:
            layout = value.shape, value.stride(), value.dtype, value.device
            number = self._numbers.setdefault((value.data_ptr(), layout), len(self.tensors))
            if number == len(self.tensors):
                self.tensors.append(value)
            self._order.append(number)
            return number, layout
        if isinstance(value, _PLAIN):
            return type(value), value
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.shape, value.dtype, value.tobytes()
        if isinstance(value, (tuple, list)):
            return type(value), *map(self._visit, value)
        if (fields := _fields(value)) is not None:
            return type(value), *fields, *map(self._visit, fields.values())
        # Work that reads a `Lazy` gathers from other memory at each call, and so is never captured.
        return Lazy if isinstance(value, Lazy) else _Identity(value)


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _fields(value: object) -> dict[str, Nest] | None:
    if type(value) is dict:
        return value
    if dataclasses.is_dataclass(type(value)):
        return stored_fields(value)
    return None


def _rebuilt(value: Any, tensors: Iterator[Tensor]) -> Nest:
    if isinstance(value, Tensor):
        return value if value.is_cpu else next(tensors)
    if isinstance(value, (tuple, list)):
        items = [_rebuilt(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if (fields := _fields(value)) is None:
        return value
    fields = {name: _rebuilt(item, tensors) for name, item in fields.items()}
    if type(value) is dict:
        return fields
    made = object.__new__(type(value))
    stored_fields(made).update(fields)
    return made


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each of `sources` to its target. Contiguous tensors are copied as bytes, so all dtypes share one kernel."""
    to: list[Tensor] = []
    origins: list[Tensor] = []
    for target, source in zip(targets, sources, strict=True):
        if not source.numel():
            continue
        if source.is_contiguous() and target.is_contiguous():
            to.append(_bytes(target))
            origins.append(_bytes(source))
        else:
            target.copy_(source.detach())
    if to:
        torch._foreach_copy_(to, origins)


def refilled(kept: Nest, fresh: Nest, device: torch.device) -> Nest:
    """Copy the nest `fresh` to `device`: into `kept` if names, shapes and dtypes match, or else into new tensors."""
    fresh = nest.apply(lambda leaf: nest.narrowed(leaf, device), fresh)
    layouts = [[(name, leaf.shape, leaf.dtype) for name, leaf in nest.named_leaves(each)] for each in (kept, fresh)]
    if layouts[0] != layouts[1] or any(leaf.device != device for leaf in nest.leaves(kept)):
        kept = nest.apply(lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device=device), fresh)
    targets = nest.leaves(kept)
    sources = nest.leaves(fresh)
    if all(source.device == device for source in sources):
        copy_all(targets, sources)
        return kept
    for target, source in zip(targets, sources, strict=True):
        is_upload = source.is_cpu and takes_pinned_memory(device)
        target.copy_(source.pin_memory() if is_upload else source, non_blocking=is_upload)
    return kept


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class HostValues:
    """Fixed device `tensors` shaped like `examples`. They share one allocation, so one upload fills them all."""

    def __init__(self, examples: Sequence[Tensor], device: torch.device) -> None:
        self._staged = torch.zeros(transfer.block_bytes(examples), dtype=torch.uint8)
        self._block = torch.empty_like(self._staged, device=device)
        self._is_sent = False
        self.tensors = transfer.views_in(self._block, examples)
        self._arrays = [view.numpy() for view in transfer.views_in(self._staged, examples)]

    def fill(self, values: Sequence[np.ndarray]) -> None:
        """Upload `values` to `tensors` if they have changed, without a GPU sync."""
        for staged, value in zip(self._arrays, values, strict=True):
            assert staged.shape == value.shape, "a value from the host has changed its shape"
            if not self._is_sent or not np.array_equal(staged, value):
                staged[...] = value
                self._is_sent = False
        if not self._is_sent:
            # Pin a fresh copy, since `_staged` may change before this upload completes.
            self._block.copy_(self._staged.pin_memory(), non_blocking=True)
            self._is_sent = True
