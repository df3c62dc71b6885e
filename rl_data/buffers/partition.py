"""A ring that replay draws from: a store, with the priorities and recurrent states of its slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from rl_data.nest import Nest, Rows
from rl_data.protocols import State
from rl_data.storage import saving
from rl_data.storage.damage import expect, expect_array, expect_places
from rl_data.storage.kernels import AGE, WRITTEN
from rl_data.storage.layout import Schema
from rl_data.storage.ops import new_states, new_tree
from rl_data.storage.payload import Allocator
from rl_data.storage.states import States
from rl_data.storage.store import Step, Store
from rl_data.storage.tree import LARGEST, SumTree


class ItemSpec(NamedTuple):
    """What is drawn. A single step is the default."""

    burn_in: int = 0
    length: int = 1
    stride: int = 1
    across: bool = False  # whether an item may cross episodes


@dataclass(frozen=True)
class Partition:
    """The live steps, or the demonstrations: a ring of their own, so nothing overwrites or runs out of them."""

    store: Store
    items: ItemSpec
    tree: SumTree | None  # Without one, every held step is drawable and equally likely.
    states: States | None
    others: Mapping[str, tuple[ItemSpec, SumTree]] = field(default_factory=dict)  # Of draws with their own priorities.

    def __post_init__(self) -> None:
        self.store.index.version += 1  # Graphs of an earlier part have other trees or states.

    @classmethod
    def around(cls, store: Store, items: ItemSpec, with_tree: bool, state: Nest = None) -> Self:
        """A part with nothing drawable yet. `state` is an example of a recurrent state, `[rows, ...]`."""
        tree = new_tree(store) if with_tree else None
        return cls(store, items, tree, None if state is None else new_states(store, state))

    @property
    def empty(self) -> bool:
        """Whether nothing can be drawn."""
        return not self.store.index.any_held() if self.tree is None else self.tree.empty

    def tree_named(self, name: str) -> SumTree:
        """One of `others`, or with no name its own tree."""
        tree = self.others[name][1] if name else self.tree
        assert tree is not None
        return tree

    def with_trees(self, wanted: Mapping[str, ItemSpec]) -> "Partition":
        """This part, whose `others` are those `wanted`. In a new one, all that is held has the same priority."""
        others = {}
        for name, items in wanted.items():
            if name in self.others and self.others[name][0] == items:
                others[name] = self.others[name]
                continue
            slots = self._starts(items)
            others[name] = items, new_tree(self.store)
            others[name][1].load_state_dict({"slots": slots, "masses": np.ones(len(slots))})
        return replace(self, others=others)

    def _starts(self, items: ItemSpec) -> np.ndarray:
        """The slots at which `items` can be drawn. Those of a `SequenceBuffer` lie on a grid that its tree knows."""
        if self.tree is not None and items == self.items:
            return np.asarray(self.tree.state_dict()["slots"])
        index = self.store.index
        steps = index.host_index(np.arange(index.slots))
        last = steps + (items.length - 1) * index.lanes
        return np.flatnonzero((index.host_slots(steps) >= 0) & (index.host_slots(last) >= 0))

    def write(self, step: Step, extras: dict[str, Nest], targets: np.ndarray | None, all_states: bool) -> np.ndarray:
        """As `Store.write`, with one step a lane. Gives their indices.

        The extra `state` goes to `states`: where an item can begin, or with `all_states` at every step.
        """
        store = self.store
        leaves = []
        if self.states is not None:
            extras = dict(extras)
            leaves = self.states.check(extras.pop("state", None), store.lanes, store.error_flags)
        store.write(step, extras, targets)
        written = store.index.written(targets)
        begins = self.renew(written)
        if self.states is not None:
            self.states.put(store.index.slots_of(written), written >= 0 if all_states else begins, leaves)
        added: np.ndarray = store.index.cursor[WRITTEN][slice(None) if targets is None else targets >= 0]
        return added

    def renew(self, written: Rows) -> Rows:
        """Let the trees follow the steps just `written`, `[N]`. Gives whether an item's first row can lie at each."""
        for items, tree in self.others.values():
            self.store.follow(tree, written, items[:3], items.across)
        return self.store.follow(self.tree, written, self.items[:3], self.items.across)

    def rebuilt(self, schema: Schema, place: Allocator) -> "Partition":
        """A copy at `place`, in the dtypes of `schema`."""
        return self.restored(saving.rebuilt(self.store, schema, place), self.items, self._tables())

    def with_room_for(self, state: Nest) -> "Partition":
        """This part, with dtypes for its states that also hold `state`."""
        if self.states is None or not (wider := self.states.layout.dtypes_for(state)):
            return self
        states = new_states(self.store, self.states.layout.example(wider))
        states.load_state_dict(self.states.state_dict())
        return replace(self, states=states)

    def state_dict(self, stand_in: State | None = None) -> State:
        """The state of `store`, or a `stand_in` for it, and those of `tree` and `states`."""
        return {"store": stand_in or saving.save(self.store), **self._tables()}

    @classmethod
    def restored(cls, store: Store, items: ItemSpec, saved: State) -> Self:
        """A part around a loaded `store`, with the `tree` and `states` of `saved`."""
        part = cls.around(store, items, saved["tree"] is not None, saved["states"] and saved["states"]["example"])
        if part.states is not None:
            part.states.load_state_dict(saved["states"])
        if part.tree is not None:
            _load_tree(part.tree, store, items, saved["tree"])
        others = {}
        for name, (shape, table) in saved["others"].items():
            others[name] = ItemSpec(*shape), new_tree(store)
            _load_tree(others[name][1], store, others[name][0], table)
        return replace(part, others=others)

    def _tables(self) -> State:
        return {
            "tree": None if self.tree is None else self.tree.state_dict(),
            "states": None if self.states is None else self.states.state_dict(),
            "others": {name: (tuple(items), tree.state_dict()) for name, (items, tree) in self.others.items()},
        }


def _load_tree(tree: SumTree, store: Store, items: ItemSpec, saved: State) -> None:
    index = store.index
    slots = expect_places(saved["slots"], 0, index.slots, "tree slots")
    masses = expect_array(saved["masses"], slots.shape, np.float64, "priorities")
    expect(((masses > 0) & (masses <= LARGEST)).all(), "priorities")
    # A memmap store may have lost its oldest steps, and with them the first rows of some items.
    starts = index.host_index(slots)
    before = items.burn_in if items.across else np.minimum(index.marks[slots, AGE], items.burn_in)
    intact = (index.host_slots(starts) >= 0) & (index.host_slots(starts - before * index.lanes) >= 0)
    tree.load_state_dict({"slots": slots[intact], "masses": masses[intact]})
