"""Trips between the host and a device: as few as can be, and none that waits without need."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.devices import takes_pinned_memory
from rl_data.nest import Nest
from rl_data.settings import SettingError

_HALVES = torch.float16, torch.bfloat16
_ALIGNMENT = 256  # Bytes. Libraries choose their kernels by it, so it must be that of a tensor on its own.


class PendingRead(NamedTuple):
    """Values on a device that the host needs, but not yet. `then` takes them as arrays, and may raise."""

    values: Nest
    then: Callable[[Nest], None]


def device_for(name: str | torch.device, rank: int) -> torch.device:
    """The device `name`. `auto` is the `rank`'s own among this machine's accelerators, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        if accelerator is None:
            return torch.device("cpu")
        return torch.device(accelerator.type, rank % torch.accelerator.device_count())
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # Torch asserts that it was built for the device.
        choices = "auto, cpu" + (f", {accelerator.type}" if accelerator else "")
        raise SettingError(f"device={name} cannot be used here ({error}). Choose from: {choices}") from None


def sync_pending(deferred: Iterable[PendingRead]) -> None:
    """Read all the values with one wait, and hand them over in order."""
    if items := list(deferred):
        for item, values in zip(items, download(tuple(item.values for item in items)), strict=True):
            item.then(values)


def download(values: Nest) -> Nest:
    """`values` as arrays of their own, in one copy from the device. Half precision becomes float32."""
    away: list[Tensor] = []

    def copy_or_note(leaf: Nest) -> Nest:
        if not isinstance(leaf, Tensor):
            return np.array(leaf, order="C")
        if leaf.dtype in _HALVES:
            leaf = leaf.float()
        if leaf.is_cpu:
            return leaf.numpy(force=True).copy()
        away.append(leaf)
        return leaf

    copied = nest.apply(copy_or_note, values)
    if not away:
        return copied
    arrived = iter(_on_the_host(away))
    return nest.apply(lambda leaf: nest.to_numpy(next(arrived)).copy() if isinstance(leaf, Tensor) else leaf, copied)


def upload(values: Nest, device: torch.device) -> Nest:
    """`values` as tensors of their own on `device`, in one copy from the host that does not wait."""
    if device == nest.CPU or device.type == "cpu":  # The first test is much the quicker.
        return nest.apply(_own_tensor, values)
    return moved(nest.apply(_to_send, values), device)


def moved(values: Nest, device: torch.device) -> Nest:
    """`values` with their tensors on `device`. Those that leave the host share one copy, which does not wait."""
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
    """The length of a block of bytes that has room for tensors like `examples`."""
    return sum(-(-example.nbytes // _ALIGNMENT) * _ALIGNMENT for example in examples)


def views_in(block: Tensor, examples: Sequence[Tensor]) -> list[Tensor]:
    """Tensors like `examples`, side by side in `block`, uint8 `[block_bytes(examples)]`."""
    views = []
    start = 0
    for example in examples:
        views.append(block[start : start + example.nbytes].view(example.dtype).view(example.shape))
        start += -(-example.nbytes // _ALIGNMENT) * _ALIGNMENT
    return views


def beside(values: Nest, device: torch.device | None) -> Nest:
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
    """A second queue of work on `device`, where it has such. Elsewhere the work joins the only one."""

    def __init__(self, device: torch.device) -> None:
        module: object = torch.get_device_module(device)
        self.device = device
        self.own = (module, module.Stream(device)) if isinstance(module, _HasStreams) else None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Meanwhile this thread's work goes to this queue, and to its device: a new thread starts on device 0."""
        if self.own is None:
            yield
            return
        module, stream = self.own
        with module.device(self.device), module.stream(stream):
            yield

    def follow_caller(self) -> None:
        """Have later work here wait for all that the caller has queued."""
        if self.own is not None:
            module, stream = self.own
            stream.wait_stream(module.current_stream(self.device))

    def lead_caller(self, results: Nest = None) -> None:
        """Have the caller's later work wait for all that is queued here, and keep `results` alive for it."""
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
    """What comes from the host is copied on its way."""
    if isinstance(leaf, Tensor):
        return leaf.detach() if leaf.is_cpu else leaf.clone()
    return torch.from_numpy(np.require(leaf, requirements=["C", "W"]))


def _widened(leaf: Nest) -> Nest:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in _HALVES else leaf


def _on_the_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of them, in one trip for all their bytes."""
    if len(tensors) < 2:
        return [tensor.detach().cpu() for tensor in tensors]
    order = sorted(range(len(tensors)), key=lambda number: -tensors[number].itemsize)  # So that each stays aligned.
    block = torch.cat([_as_bytes(tensors[number]) for number in order]).cpu()
    parts = dict(zip(order, torch.split(block, [tensors[number].nbytes for number in order]), strict=True))
    return [parts[number].view(like.dtype).view(like.shape) for number, like in enumerate(tensors)]


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
