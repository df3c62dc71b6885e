"""Communication between DDP ranks. It uses its own Gloo group, so that it never queues behind GPU work."""

import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rl_data import nest
from rl_data.nest import Nest
from rl_data.protocols import State

_CHUNK_BYTES = 1 << 24
_SMALL_BYTES = 1 << 20
Value = TypeVar("Value")


class Ranks:
    """This process's `rank` among `count`; a single rank until `join` is called. All ranks must make the same calls."""

    def __init__(self) -> None:
        self.rank = 0
        self.count = 1
        self.group: dist.ProcessGroup | None = None
        self.all: Callable[[bool], bool] = bool  # Whether a flag is set on every rank. `bool` is the fast path for one.

    def join(self, rank: int, count: int, timeout: timedelta | None) -> None:
        """Become `rank` of `count`."""
        self.rank = rank
        self.count = count
        self.group = dist.new_group(backend="gloo", timeout=timeout) if count > 1 else None
        self.all = self._all if count > 1 else bool

    def largest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.count == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.group)
        return shared.tolist()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's small `value`, on every rank."""
        gathered = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(gathered, value, self.group)
        return gathered

    def gather_states(self, state: State, scratch: Path) -> list[State]:
        """Every rank's packed `state`, on rank 0. Tensors stream into a mapped file there, not into memory."""
        if self.count == 1:
            return [state]
        meta_states = self.gather(_map_tensors(partial(torch.empty_like, device="meta"), state))
        if self.rank:
            _map_tensors(self._send, state)
            return []
        others = range(1, self.count)
        return [state, *(_map_tensors(partial(self._receive, rank, scratch), meta_states[rank]) for rank in others)]

    def _all(self, flag: bool) -> bool:
        return not self.largest(not flag)[0]

    def _send(self, tensor: Tensor) -> Tensor:
        for chunk in _chunks(tensor.contiguous()):
            dist.send(chunk.cpu(), 0, self.group)
        return tensor

    def _receive(self, rank: int, scratch: Path, meta_state: Tensor) -> Tensor:
        if meta_state.nbytes < _SMALL_BYTES:
            tensor = torch.empty(meta_state.shape, dtype=meta_state.dtype)
        else:
            tensor = _mapped_bytes(meta_state.nbytes, scratch).view(meta_state.dtype).view(meta_state.shape)
        for chunk in _chunks(tensor):
            dist.recv(chunk, rank, self.group)
        return tensor


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.split(tensor.view(-1).view(torch.uint8), _CHUNK_BYTES) if tensor.numel() else ()


def _mapped_bytes(nbytes: int, folder: Path) -> Tensor:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        for start in range(0, nbytes, _CHUNK_BYTES):  # A sparse file would crash on a full disk.
            file.write(bytes(min(_CHUNK_BYTES, nbytes - start)))
        file.flush()
        return torch.from_numpy(np.memmap(file, np.uint8, "r+"))


def _map_tensors(function: Callable[[Tensor], Tensor], state: Nest) -> Nest:
    return nest.apply(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, state)
