"""A ring that replay draws from: a store, with the priorities and recurrent states of its slots."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.storage import kernels, saving
from rl_data.storage.damage import expect, expect_array, expect_places
from rl_data.storage.layout import Schema
from rl_data.storage.payload import Place
from rl_data.storage.states import States
from rl_data.storage.store import Step, Store
from rl_data.storage.tree import LARGEST, DeviceTree, Masses, Tree


class Items(NamedTuple):
    """What is drawn. A single step is the default."""

    burn_in: int = 0
    length: int = 1
    stride: int = 1
    across: bool = False  # whether an item may cross episodes


@dataclass(frozen=True)
class Part:
    """The live steps, or the demonstrations: a ring of their own, so nothing overwrites or runs out of them."""

    store: Store
    items: Items
    tree: Masses | None  # Without one, every held step is drawable and equally likely.
    states: States | None

    @classmethod
    def around(cls, store: Store, items: Items, with_tree: bool, state: Nest = None) -> Self:
        """A part with nothing drawable yet. `state` is an example of a recurrent state, `[rows, ...]`."""
        slots = len(store.index.marks)
        tree: Masses | None = None
        if with_tree:
            tree = Tree(slots) if store.on_host else DeviceTree(slots, store.device)
        return cls(store, items, tree, None if state is None else States(state, slots, store.device))

    @property
    def mass(self) -> float:
        """Its weight against another part. A device is waited for."""
        return len(self.store) if self.tree is None else float(self.tree.total)

    @property
    def empty(self) -> bool:
        """Whether nothing can be drawn."""
        return not self.store.index.any_held() if self.tree is None else self.tree.empty

    def write(self, step: Step, extras: dict[str, Nest], targets: np.ndarray | None) -> None:
        """As `Store.write`, with one step a lane. The extra `state` goes to `states`."""
        index = self.store.index
        leaves = []
        if self.states is not None:
            extras = dict(extras)
            leaves = self.states.check(extras.pop("state", None), index.lanes)
        self.store.write(step, extras, targets)
        active = slice(None) if targets is None else targets >= 0
        written = index.cursor[kernels.WRITTEN][active]
        begins = self.renew(written)
        if self.states is not None:
            self.states.put(index.host_slots(written), begins, [leaf[active] for leaf in leaves])

    def renew(self, written: np.ndarray) -> np.ndarray:
        """Let the tree follow the steps just `written`, `[N]`. Gives whether an item's first row can lie at each."""
        index = self.store.index
        items = self.items
        expired, complete, begins = kernels.sequence_events(
            index.marks, index.cursor, written, items[:3], items.across, index.keep
        )
        if self.tree is not None:
            self.tree.renew(expired, complete)
        return begins

    def rebuilt(self, schema: Schema, place: Place) -> "Part":
        """A copy at `place`, in the dtypes of `schema`."""
        return self.restored(saving.rebuilt(self.store, schema, place), self.items, self._tables())

    def with_room_for(self, state: Nest) -> "Part":
        """This part, with dtypes for its states that also hold `state`."""
        if self.states is None or not (wider := self.states.layout.dtypes_for(state)):
            return self
        states = States(self.states.layout.example(wider), len(self.states.places), self.store.device)
        states.load_state_dict(self.states.state_dict())
        return replace(self, states=states)

    def state_dict(self) -> State:
        """The state of `store`, `tree` and `states`."""
        return {"store": saving.save(self.store), **self._tables()}

    @classmethod
    def restored(cls, store: Store, items: Items, saved: State) -> Self:
        """A part around a loaded `store`, with the `tree` and `states` of `saved`."""
        part = cls.around(store, items, saved["tree"] is not None, saved["states"] and saved["states"]["example"])
        if part.states is not None:
            part.states.load_state_dict(saved["states"])
        if part.tree is not None:
            index = store.index
            slots = expect_places(saved["tree"]["slots"], 0, len(index.marks), "tree slots")
            masses = expect_array(saved["tree"]["masses"], slots.shape, np.float64, "priorities")
            expect(((masses > 0) & (masses <= LARGEST)).all(), "priorities")
            # A memmap store may have lost its oldest steps, and with them the first rows of some items.
            starts = index.host_index(slots)
            before = items.burn_in if items.across else np.minimum(index.marks[slots, kernels.AGE], items.burn_in)
            intact = (index.host_slots(starts) >= 0) & (index.host_slots(starts - before * index.lanes) >= 0)
            part.tree.load_state_dict({"slots": slots[intact], "masses": masses[intact]})
        return part

    def _tables(self) -> State:
        return {
            "tree": None if self.tree is None else self.tree.state_dict(),
            "states": None if self.states is None else self.states.state_dict(),
        }
