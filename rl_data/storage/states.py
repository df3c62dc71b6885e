"""Stored recurrent states. To save memory, only the slots where a sequence can start have one."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs
from rl_data.nest import Nest, Rows, to_device, to_numpy
from rl_data.protocols import State
from rl_data.storage.damage import expect, expect_array, expect_places
from rl_data.storage.free_list import FreeList
from rl_data.storage.layout import Layout, last_writers
from rl_data.validator import Validator


class States:
    """Recurrent states shaped like `example`, `[rows, ...]`, for some of `slots`. Only `state_dict` syncs the GPU.

    Attributes:
        pools: one tensor for each leaf of the state. Row 0 stays zero, and is read for a slot without a state.
        places: int32 `[slots + 1]`: each slot's row in the pools. The last entry, for slot -1, stays 0.
        free: the unused rows of the pools.
    """

    def __init__(self, example: Nest, slots: int, device: torch.device, free: FreeList) -> None:
        given = Layout("state", example)
        self.layout = Layout("state", given.example(given.dtypes_on(device)))
        self.device = device
        self.places = torch.zeros(slots + 1, dtype=torch.int32, device=device)
        self.pools = [torch.zeros((1, *f.shape), dtype=f.torch_dtype, device=device) for f in self.layout.fields]
        self.free = free

    def check(self, state: Nest, rows: int, validator: Validator) -> list[Rows]:
        """Validate `state`, and return its leaves, each `[rows, ...]`, for `put`."""
        pairs = zip(self.layout.fields, self.layout.flatten(state), strict=True)
        return [to_device(field.as_tensor(leaf, rows, validator), self.device) for field, leaf in pairs]

    def put(self, slots: Rows, keep: Rows, leaves: list[Rows]) -> None:
        """Free the old states at `slots`, `[N]`, and store the rows of `leaves` where `keep`, bool `[N]`, is set."""
        graphs.depends_on(partial(self._make_room, len(slots)))  # So it also runs before each graph replay.
        places = self.free.exchange(self.places[slots], keep)
        self.places[slots] = places.int()
        self._write(places, leaves)

    def overwrite(self, slots: Tensor, state: Nest, validator: Validator) -> None:
        """Like `Store.overwrite`, for a `state` with leaves `[N, ...]`. Slots without a stored state are skipped."""
        leaves = States.check(self, state, len(slots), validator)
        at, winners, _ = last_writers(self.places[slots].long())
        self._write(at, [leaf[winners] for leaf in leaves])

    def get(self, slots: Tensor) -> Nest:
        """The states at `slots` `[B]`, each leaf `[B, ...]`."""
        places = self.places.index_select(0, slots)
        return self.layout.build([pool.index_select(0, places) for pool in graphs.depends_on(lambda: self.pools)])

    def zeros(self, rows: int) -> Nest:
        """A state of zeros, each leaf `[rows, ...]`."""
        return self.layout.build([pool.new_zeros(rows, *pool.shape[1:]) for pool in self.pools])

    def state_dict(self) -> State:
        """The pools, and the places of the slots that have one."""
        places = to_numpy(self.places)
        slots = np.flatnonzero(places)
        pools = [to_numpy(pool) for pool in self.pools]
        return {"example": self.layout.example(), "slots": slots, "places": places[slots], "pools": pools}

    def load_state_dict(self, state: State) -> None:
        """Load into empty states, converting dtypes. Refuses a row number outside the pools."""
        size = len(state["pools"][0])
        slots = expect_places(state["slots"], 0, len(self.places) - 1, "state places")
        places = expect_places(state["places"], 1, size, "state places")
        expect(size > 0 and len(slots) == len(places), "state places")
        self.places[to_device(slots, self.device)] = to_device(places, self.device).int()
        self.pools = []
        saved_fields = Layout("state", state["example"]).fields
        for saved, field, pool in zip(saved_fields, self.layout.fields, state["pools"], strict=True):
            values = field.cast(expect_array(pool, (size, *saved.shape), saved.dtype, "states"), "stored row")
            self.pools.append(torch.from_numpy(values).to(self.device, copy=True))
        self.free.reset(size - 1, places)

    def _make_room(self, rows: int) -> None:
        if more := self.free.shortfall(rows, len(self.places) - 1):
            self.pools = [torch.cat([pool, pool.new_zeros(more, *pool.shape[1:])]) for pool in self.pools]
            self.free.grow(more)

    def _write(self, places: Tensor, leaves: list[Tensor]) -> None:
        for pool, leaf in zip(graphs.depends_on(lambda: self.pools), leaves, strict=True):
            pool[places] = leaf
            pool[0].zero_()


class HostStates(States):
    """`States` on the host, where it is cheap to write only the rows that change."""

    def check(self, state: Nest, rows: int, validator: Validator) -> list[Rows]:
        leaves = self.layout.flatten(state)
        return [field.conform(leaf, rows) for field, leaf in zip(self.layout.fields, leaves, strict=True)]

    def put(self, slots: Rows, keep: Rows, leaves: list[Rows]) -> None:
        held = self.places.numpy()
        old = held[slots]
        if np.count_nonzero(keep) or np.count_nonzero(old):
            self._make_room(len(slots))
            held[slots] = places = self.free.exchange(old, keep)
            for pool, leaf in zip(self.pools, leaves, strict=True):
                pool.numpy()[places[keep]] = leaf[keep]
