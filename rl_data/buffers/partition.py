"""One part of a replay buffer: a store, with the priorities and recurrent states of its slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from rl_data.boundary import ends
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
    """The items that can be drawn: sequences whose learning parts start every `stride` steps. Default: single steps."""

    burn_in: int = 0
    length: int = 1
    stride: int = 1
    across: bool = False  # Whether an item may cross episode ends.
    full: bool = False  # Whether an item must have all `length` steps, within one episode.


@dataclass(frozen=True)
class Partition:
    """The live steps, or the demonstrations. Each has its own store, so no window runs from one into the other.

    Attributes:
        items: what the buffer's own sampler draws.
        tree: the priority of each slot at which such an item starts. None if all held steps are equally likely.
        states: the recurrent states, if the steps came with any.
        draw_trees: by a draw's name, the items and the priorities of each draw that has its own.
    """

    store: Store
    items: ItemSpec
    tree: SumTree | None
    states: States | None
    draw_trees: Mapping[str, tuple[ItemSpec, SumTree]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.store.index.version += 1  # Invalidates the graphs that captured other trees or states.

    @classmethod
    def around(cls, store: Store, items: ItemSpec, with_tree: bool, state: Nest = None) -> Self:
        """A partition of `store` with an empty tree. `state` is an example of a recurrent state, `[rows, ...]`."""
        tree = new_tree(store) if with_tree else None
        return cls(store, items, tree, None if state is None else new_states(store, state))

    @property
    def empty(self) -> bool:
        """Whether no item can be drawn."""
        return not self.store.index.any_held() if self.tree is None else self.tree.empty

    def tree_named(self, name: str) -> SumTree:
        """The tree of the draw `name`, or for "" the partition's own."""
        tree = self.draw_trees[name][1] if name else self.tree
        assert tree is not None
        return tree

    def with_draw_trees(self, wanted: Mapping[str, ItemSpec]) -> "Partition":
        """This partition with exactly the `wanted` draw trees. A new tree gives all held items the same priority."""
        draw_trees = {}
        for name, items in wanted.items():
            if name in self.draw_trees and self.draw_trees[name][0] == items:
                draw_trees[name] = self.draw_trees[name]
                continue
            slots = self._start_slots(items)
            tree = new_tree(self.store)
            tree.load_state_dict({"slots": slots, "masses": np.ones(len(slots))})
            draw_trees[name] = items, tree
        return replace(self, draw_trees=draw_trees)

    def awaits_next_episode(self, index: Tensor) -> Tensor:
        """bool `[B]`: whether each step of `index`, `[B]`, ends an episode and is the newest of its lane."""
        window = self.store.index.window(index, 0, 2, 2, True)
        waits: Tensor = ends(window.terminated[0], window.truncated[0]) & ~window.valid[1]
        return waits

    def write(self, step: Step, extras: dict[str, Nest], row_lanes: np.ndarray | None, all_states: bool) -> np.ndarray:
        """`Store.write` for one step per lane. Returns the indices of the steps that were added, `[N]`.

        The extra `state` is kept only where an item can begin or, with `all_states`, at every step.
        """
        store = self.store
        leaves = []
        if self.states is not None:
            extras = dict(extras)
            leaves = self.states.check(extras.pop("state", None), store.lanes, store.validator)
        store.write(step, extras, row_lanes)
        written = store.index.written(row_lanes)
        begins_item = self.renew(written)
        if self.states is not None:
            self.states.put(store.index.slots_of(written), written >= 0 if all_states else begins_item, leaves)
        added: np.ndarray = store.index.cursor[WRITTEN][slice(None) if row_lanes is None else row_lanes >= 0]
        return added

    def renew(self, written: Rows) -> Rows:
        """Update the trees for the steps just `written`, `[N]`. Returns whether each can be an item's first row."""
        for items, tree in self.draw_trees.values():
            self.store.update_sequence_starts(tree, written, items[:3], items.across, items.full)
        return self.store.update_sequence_starts(self.tree, written, self.items[:3], self.items.across)

    def rebuilt(self, schema: Schema, allocator: Allocator) -> "Partition":
        """A copy in the memory of `allocator`, with the dtypes of `schema`."""
        return self.restored(saving.rebuilt(self.store, schema, allocator), self.items, self._tables())

    def widened_for(self, state: Nest) -> "Partition":
        """This partition, with dtypes for its recurrent states that also fit `state`."""
        if self.states is None or not (wider := self.states.layout.dtypes_for(state)):
            return self
        states = new_states(self.store, self.states.layout.example(wider))
        states.load_state_dict(self.states.state_dict())
        return replace(self, states=states)

    def state_dict(self, stand_in: State | None = None) -> State:
        """The state of the trees, the recurrent states and the store. A `stand_in` is saved in place of the store."""
        return {"store": stand_in or saving.save(self.store), **self._tables()}

    @classmethod
    def restored(cls, store: Store, items: ItemSpec, saved: State) -> Self:
        """A partition of the loaded `store`, with the trees and recurrent states of `saved`."""
        restored = cls.around(store, items, saved["tree"] is not None, saved["states"] and saved["states"]["example"])
        if restored.states is not None:
            restored.states.load_state_dict(saved["states"])
        if restored.tree is not None:
            _load_tree(restored.tree, store, items, saved["tree"])
        draw_trees = {}
        for name, (spec, saved_tree) in saved["others"].items():
            draw_trees[name] = ItemSpec(*spec), new_tree(store)
            _load_tree(draw_trees[name][1], store, ItemSpec(*spec), saved_tree)
        return replace(restored, draw_trees=draw_trees)

    def _start_slots(self, items: ItemSpec) -> np.ndarray:
        """The slots at which `items` can be drawn now."""
        if self.tree is not None and items == self.items:  # Only the tree knows where a `SequenceBuffer`'s start.
            return np.asarray(self.tree.state_dict()["slots"])
        index = self.store.index
        steps = index.host_index(np.arange(index.slots))
        last = index.host_slots(steps + (items.length - 1) * index.lanes)
        is_start = (index.host_slots(steps) >= 0) & (last >= 0)
        return np.flatnonzero(is_start & (index.step_meta[last, AGE] >= items.length - 1) if items.full else is_start)

    def _tables(self) -> State:
        return {
            "tree": None if self.tree is None else self.tree.state_dict(),
            "states": None if self.states is None else self.states.state_dict(),
            "others": {name: (tuple(items), tree.state_dict()) for name, (items, tree) in self.draw_trees.items()},
        }


def _load_tree(tree: SumTree, store: Store, items: ItemSpec, saved: State) -> None:
    index = store.index
    slots = expect_places(saved["slots"], 0, index.slots, "tree slots")
    masses = expect_array(saved["masses"], slots.shape, np.float64, "priorities")
    expect(((masses > 0) & (masses <= LARGEST)).all(), "priorities")
    # A memmap store may have lost its oldest steps since the save. Drop the items that needed them.
    starts = index.host_index(slots)
    burn_in = items.burn_in if items.across else np.minimum(index.step_meta[slots, AGE], items.burn_in)
    intact = (index.host_slots(starts) >= 0) & (index.host_slots(starts - burn_in * index.lanes) >= 0)
    tree.load_state_dict({"slots": slots[intact], "masses": masses[intact]})
