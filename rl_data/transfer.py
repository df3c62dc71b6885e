"""Copies between the host and a device, batched into few transfers and with no needless GPU sync."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.devices import takes_pinned_memory
from rl_data.nest import Nest

_HALVES = torch.float16, torch.bfloat16
_ALIGNMENT = 256  # Bytes, as for a fresh tensor. Libraries choose kernels by alignment, which affects rounding.


class PendingRead(NamedTuple):
    """Device `values` to download at the next sync. `then` is called with them as arrays, and may raise."""

    values: Nest
    then: Callable[[Nest], None]


def sync_pending(pending_reads: Iterable[PendingRead]) -> None:
    """Download the values of all the reads in one GPU sync, and call their `then` in order."""
    if items := list(pending_reads):
        for item, values in zip(items, download(tuple(item.values for item in items)), strict=True):
            item.then(values)


def download(values: Nest) -> Nest:
    """Copy the nest `values` to new NumPy arrays, in one transfer. Half precision becomes float32."""
    on_device: list[Tensor] = []

    def copy_or_note(leaf: Nest) -> Nest:
        if not isinstance(leaf, Tensor):
            return np.array(leaf, order="C")
        if leaf.dtype in _HALVES:
            leaf = leaf.float()
        if leaf.is_cpu:
            return leaf.numpy(force=True).copy()
        on_device.append(leaf)
        return leaf

    copied = nest.apply(copy_or_note, values)
    if not on_device:
        return copied
    arrived = iter(_on_the_host(on_device))
    return nest.apply(lambda leaf: nest.to_numpy(next(arrived)).copy() if isinstance(leaf, Tensor) else leaf, copied)


def upload(values: Nest, device: torch.device) -> Nest:
    """Copy the nest `values` to new tensors on `device`, in one non-blocking transfer."""
    if device == nest.CPU or device.type == "cpu":  # The first test is much faster.
        return nest.apply(_own_tensor, values)
    return moved(nest.apply(_to_send, values), device)


def moved(values: Nest, device: torch.device) -> Nest:
    """Move the tensors in `values` to `device`. Those on the host share one non-blocking transfer."""
    leaving: list[Tensor] = []

    def move_or_note(leaf: Nest) -> Nest:
        if not isinstance(leaf, Tensor):
            return leaf
        if not leaf.is_cpu or leaf.requires_grad or not takes_pinned_memory(device):
            return nest.to_device(leaf, device)
        leaving.append(nest.narrowed(leaf, device))
        return leaf

    others = nest.apply(move_or_note, values)
    if not leaving:
        return others
    staged = leaving[0].new_empty(block_bytes(leaving), dtype=torch.uint8, pin_memory=True)
    for target, tensor in zip(views_in(staged, leaving), leaving, strict=True):
        target.copy_(tensor)
    arrived = iter(views_in(staged.to(device, non_blocking=True), leaving))
    return nest.apply(lambda leaf: next(arrived) if isinstance(leaf, Tensor) and leaf.is_cpu else leaf, others)


def block_bytes(examples: Sequence[Tensor]) -> int:
    """The bytes needed to hold tensors like `examples` in one aligned block."""
    return sum(-(-example.nbytes // _ALIGNMENT) * _ALIGNMENT for example in examples)


def views_in(block: Tensor, examples: Sequence[Tensor]) -> list[Tensor]:
    """Tensors like `examples`, side by side in `block`, uint8 `[block_bytes(examples)]`."""
    views = []
    start = 0
    for example in examples:
        views.append(block[start : start + example.nbytes].view(example.dtype).view(example.shape))
        start += -(-example.nbytes // _ALIGNMENT) * _ALIGNMENT
    return views


def copied_to(values: Nest, device: torch.device | None) -> Nest:
    """A copy of `values` as tensors on `device`, or as arrays if that is None. Half precision becomes float32."""
    if device is None:
        return download(values)
    if device.type == "cpu":
        return nest.apply(torch.from_numpy, download(values))
    return upload(nest.apply(_widened, values), device)


@runtime_checkable
class _HasStreams(Protocol):
    """The module of a device such as `torch.cuda`. Those of the CPU and of Apple's GPUs lack some of this."""

    def Stream(self, device: torch.device) -> torch.Stream: ...
    def current_stream(self, device: torch.device) -> torch.Stream: ...
    def stream(self, stream: torch.Stream) -> AbstractContextManager[None]: ...
    def device(self, device: torch.device) -> AbstractContextManager[None]: ...


class SideStream:
    """A second CUDA stream on `device`. On a device without streams, its methods do nothing."""

    def __init__(self, device: torch.device) -> None:
        module: object = torch.get_device_module(device)
        self.device = device
        self.own = (module, module.Stream(device)) if isinstance(module, _HasStreams) else None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the thread's current stream and device. A new thread would otherwise use device 0."""
        if self.own is None:
            yield
            return
        module, stream = self.own
        with module.device(self.device), module.stream(stream):
            yield

    def follow_caller(self) -> None:
        """Make this stream wait for the work queued so far on the caller's stream."""
        if self.own is not None:
            module, stream = self.own
            stream.wait_stream(module.current_stream(self.device))

    def lead_caller(self, results: Nest = None) -> None:
        """Make the caller's stream wait for this one, and keep the memory of `results` alive for the caller."""
        if self.own is None:
            return
        module, stream = self.own
        current = module.current_stream(self.device)
        current.wait_stream(stream)
        for leaf in nest.leaves(results):
            if isinstance(leaf, Tensor):
                leaf.record_stream(current)


def _own_tensor(leaf: Nest) -> Tensor:
    return leaf.to(nest.CPU, copy=True) if isinstance(leaf, Tensor) else torch.from_numpy(np.array(leaf))


def _to_send(leaf: Nest) -> Tensor:
    """A tensor to upload. Only a device tensor needs cloning, since the upload itself copies the others."""
    if isinstance(leaf, Tensor):
        return leaf.detach() if leaf.is_cpu else leaf.clone()
    return torch.from_numpy(np.require(leaf, requirements=["C", "W"]))


def _widened(leaf: Nest) -> Nest:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in _HALVES else leaf


def _on_the_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy `tensors` to the host in one transfer."""
    if len(tensors) < 2:
        return [tensor.detach().cpu() for tensor in tensors]
    order = sorted(range(len(tensors)), key=lambda number: -tensors[number].itemsize)  # So that each stays aligned.
    block = torch.cat([_as_bytes(tensors[number]) for number in order]).cpu()
    parts = dict(zip(order, torch.split(block, [tensors[number].nbytes for number in order]), strict=True))
    return [parts[number].view(like.dtype).view(like.shape) for number, like in enumerate(tensors)]


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
