"""Talk between ranks, over a Gloo group of its own, so that it never queues behind a GPU."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rl_data import nest

_CHUNK_BYTES = 1 << 24


class Ranks:
    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.rank, self.count = rank, count
        self.group: Any = dist.new_group(backend="gloo") if count > 1 else None

    def largest(self, *values: int) -> list[int]:
        if self.count == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.group)
        return shared.tolist()

    def all(self, flag: bool) -> bool:
        return not self.largest(not flag)[0]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small `value`, on every rank."""
        gathered = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(gathered, value, self.group)
        return gathered

    def gather_states(self, state: Any, scratch: Path) -> list[Any]:
        """Every rank's packed `state`, on rank 0. Tensors stream into a mapped file there, not into memory."""
        if self.count == 1:
            return [state]
        outlines = self.gather(_map_tensors(lambda tensor: tensor.to("meta"), state))
        if self.rank:
            _map_tensors(lambda tensor: self._transfer(dist.send, tensor.cpu().contiguous(), 0), state)
            return []

        def receive(outline: Tensor, rank: int) -> Tensor:
            if outline.nbytes < _CHUNK_BYTES // 16:
                return self._transfer(dist.recv, torch.empty(outline.shape, dtype=outline.dtype), rank)
            scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=scratch) as file:
                for start in range(0, outline.nbytes, _CHUNK_BYTES):  # Written, so a full disk is an OSError.
                    file.write(bytes(min(_CHUNK_BYTES, outline.nbytes - start)))
                file.flush()
                mapped = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
            return self._transfer(dist.recv, mapped.view(outline.dtype).view(outline.shape), rank)

        others = range(1, self.count)
        return [state, *(_map_tensors(lambda outline, r=rank: receive(outline, r), outlines[rank]) for rank in others)]

    def _transfer(self, operation: Any, tensor: Tensor, peer: int) -> Tensor:
        if tensor.numel():
            for chunk in tensor.view(-1).view(torch.uint8).split(_CHUNK_BYTES):
                operation(chunk, peer, self.group)
        return tensor


def _map_tensors(function: Any, state: Any) -> Any:
    return nest.apply(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, state)
