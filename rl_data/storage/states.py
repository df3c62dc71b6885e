"""Recurrent states, kept only at the slots where a sequence can begin."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data.nest import Nest, to_device, to_numpy
from rl_data.storage.layout import Layout


class States:
    def __init__(self, example: Nest, slots: int, device: torch.device) -> None:
        self.layout, self.device = Layout("state", example), device
        self.places = np.zeros(slots, np.int32)  # Row 0 of the pools stays zero: it is the state of a slot with none.
        self.device_places = torch.from_numpy(self.places).to(device)
        self.pools = [torch.zeros((1, *f.shape), dtype=f.torch_dtype, device=device) for f in self.layout.fields]
        self.free: list[int] = []

    def check(self, state: Nest, rows: int) -> list[np.ndarray]:
        leaves = self.layout.flatten(state)
        return [field.conform(leaf, rows) for field, leaf in zip(self.layout.fields, leaves, strict=True)]

    def put(self, slots: np.ndarray, keep: np.ndarray, leaves: list[np.ndarray]) -> None:
        """Forget the states at `slots`, and hold the rows of `leaves` where `keep` is set."""
        old = self.places[slots]
        if not (keep.any() or old.any()):
            return
        self.free += old[old > 0].tolist()
        needed = int(keep.sum())
        if len(self.free) < needed:
            size = len(self.pools[0])
            more = max(needed, size // 4)
            self.pools = [torch.cat([pool, pool.new_zeros(more, *pool.shape[1:])]) for pool in self.pools]
            self.free += range(size + more - 1, size - 1, -1)
        places = np.zeros(len(slots), np.int32)
        places[keep] = [self.free.pop() for _ in range(needed)]
        self.places[slots] = places
        self.device_places[to_device(slots, self.device)] = to_device(places, self.device)
        for pool, leaf in zip(self.pools, leaves, strict=True):
            pool[to_device(places[keep], self.device)] = to_device(leaf[keep], self.device)

    def get(self, slots: Tensor) -> Nest:
        places = self.device_places.index_select(0, slots)
        return self.layout.build([pool.index_select(0, places) for pool in self.pools])

    def state_dict(self) -> dict[str, Any]:
        slots = np.flatnonzero(self.places)
        pools = [to_numpy(pool) for pool in self.pools]
        return {"example": self.layout.example(), "slots": slots, "places": self.places[slots], "pools": pools}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.places[state["slots"]] = state["places"]
        self.device_places = torch.from_numpy(self.places).to(self.device)
        self.pools = [torch.from_numpy(pool).to(self.device, copy=True) for pool in state["pools"]]
        self.free = np.setdiff1d(np.arange(1, len(self.pools[0])), state["places"]).tolist()
