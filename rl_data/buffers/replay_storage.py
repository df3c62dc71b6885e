"""The storing half of a replay buffer: its live steps and demonstrations, and how they are added, saved and loaded."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Unpack

import numpy as np
import torch

from rl_data import graphs, nest
from rl_data.buffers.base import Buffer, Options
from rl_data.buffers.draw import DrawRequirements
from rl_data.buffers.hindsight import Hindsight, checked_hindsight
from rl_data.buffers.partition import ItemSpec, Partition
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.recorded import EpisodeDataset, Episodes
from rl_data.buffers.samplers import Sampler, checked_sampler
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.settings import SettingError, count, switch, within
from rl_data.storage.damage import expect
from rl_data.storage.episodes import same_episodes
from rl_data.storage.layout import DoesNotFit, Schema
from rl_data.storage.ops import new_store
from rl_data.storage.payload import Allocator
from rl_data.storage.spans import CHUNK_BYTES
from rl_data.storage.store import Step, Store
from rl_data.transfer import PendingRead
from rl_data.validator import Validator


class ReplayStorage(Buffer):
    """Keeps live steps until newer ones overwrite them, and demonstrations for good. `Replay` adds the reading.

    Args:
        capacity: steps held, demonstrations included. The live ones are split evenly over the environments.
        sampler: `Prioritized(...)`, `Recent(...)` or another `Sampler`; None for uniform draws.

    Attributes:
        live: the steps that `add` gave. None before the first one.
        demos: the demonstrations, if there are any.
        rewritten: the names of those two that `write` has changed.
        demos_spaces: the pairs of spaces that the demonstrations declare.
        demos_stand_in: the `digest` and `summary` of the demonstrations, if checkpoints hold those and not the steps.
    """

    hindsight: Hindsight | None = None
    rewritten: frozenset[str] = frozenset()
    demos_spaces: Sequence[tuple[Any, Any]] = ()
    demos_stand_in: State | None = None
    _items = ItemSpec()  # What the buffer serves to a draw without a `length`.
    _full_items: frozenset[ItemSpec] = frozenset()  # Of the draws with `full` and without priorities.
    # Older checkpoints turn these off, so that their runs resume exactly.
    _relabels_draws = True  # Whether hindsight applies to draws with a `length`.
    _shuffles = True  # Whether demonstrations are shuffled among the live rows. With `set_draws` they always are.

    def __init__(self, capacity: int, sampler: Sampler | None, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.capacity = count("capacity", capacity)
        self.sampler = checked_sampler(sampler)
        self.live: Partition | None = None
        self.demos: Partition | None = None
        self.demo_share: float | None = None
        self.demo_bonus = 0.0
        self._requirements = DrawRequirements(self.sampler, self._items, {})
        self._env_schema: Schema | None = None  # From `check_demonstrations`.

    def _change(self, name: str, value: object) -> object:
        """Check an assignment to `capacity`, `sampler`, `hindsight` or `replace`, and return the value to store."""
        if name == "hindsight":
            return checked_hindsight(value, self._items.across)
        if name == "replace":
            return switch(name, value)
        if name == "capacity":
            if self._stores():
                raise SettingError("buffer.capacity cannot change once the buffer holds steps: make a new buffer")
            return count(name, value)
        sampler = checked_sampler(value)
        if held := self.live or self.demos:
            lacks_priorities = isinstance(sampler, Prioritized) and held.tree is None
            # Uniform sequences are drawn from the tree, which would keep the old priorities.
            keeps_priorities = sampler is None and self.sequential
            if lacks_priorities or keeps_priorities:
                kind = "Prioritized" if lacks_priorities else "None"
                raise SettingError(
                    f"buffer.sampler cannot change to {kind} once the buffer holds steps: make a new buffer"
                )
        self._set_requirements(DrawRequirements(sampler, self._items, self._requirements.draws))
        return sampler

    def add_demonstrations(
        self,
        episodes: Episodes | EpisodeDataset,
        *,
        share: float | None = None,
        bonus: float = 0.0,
        info_keys: Sequence[str] = (),
    ) -> None:
        """Store `episodes` permanently. They count towards `capacity`. Call this once, before `add`.

        Args:
            episodes: mappings or objects with `observations` `[T + 1, ...]`, and `actions`, `rewards`, `terminations`
                and `truncations` `[T, ...]`, as in Minari. An episode with an open end counts as truncated.
                Or D4RL's flat arrays: a dict of them, or the path of an `.npz` or `.hdf5` file.
            share: the fraction of each batch that is demonstrations. By default they are drawn like any other step.
            bonus: added to a demonstration's error before that becomes a priority.
            info_keys: these entries of each episode's `infos`, `[T, ...]` or `[T + 1, ...]`, become extras.
        """
        if self.store is not None or self.demos:
            raise SettingError("add_demonstrations must be called once, before the first add")
        if bonus and not self._requirements.trees:
            raise SettingError("a demonstration bonus needs sampler=prioritized; use share with uniform draws")
        share = None if share is None else within("share", share)
        bonus = within("bonus", bonus, 0, math.inf)
        recorded = (
            episodes if isinstance(episodes, EpisodeDataset) else EpisodeDataset(episodes, info_keys, self.directory)
        )
        total = recorded.steps
        if total > self.capacity:
            raise SettingError(f"the {total:,} demonstration steps do not fit in buffer.capacity={self.capacity:,}")
        # Stay in RAM until a run has chosen its device: using the default GPU would initialise it in every rank.
        allocator = Allocator() if self.storage == "device" and self.device is None else self._allocator()
        demos = recorded.stored(allocator, self.frame_stack, self._items, self._has_tree)
        if demos.empty:
            raise SettingError(f"the {total:,} demonstration steps are too few for one sequence")
        self.demos = demos
        self.demos_spaces = recorded.spaces
        self.demo_share = share
        self.demo_bonus = bonus
        self._update_trees()
        self._notify_listeners([demos], [])

    def check_demonstrations(self, obs: Nest, action: np.ndarray) -> None:
        """Check the demonstrations against an environment's example `obs` and `action`, `[rows, ...]`.

        The demonstrations are converted to the example's dtypes, so batches have the same dtypes before and after the
        first live step.
        """
        if self.demos is None:
            return
        with self._rollback_on_error():
            self._env_schema = Schema(obs, {"action": action}, self.frame_stack)
            self.demos = self._in_batch_dtypes(self.demos)

    def expect_discounts(self, keys: tuple[str, ...]) -> None:
        """See `Buffer.expect_discounts`. The demonstrations are checked at once."""
        super().expect_discounts(keys)
        for key in keys:
            if self.demos is not None and key in self.demos.store.schema.columns.template:
                Validator("the dataset's step").discount(key, _demonstrations_column(self.demos.store, key))

    def pending_reads(self) -> list[PendingRead]:
        """See `Buffer.pending_reads`."""
        pending = super().pending_reads()
        if self.live is not None and self.live.states is not None:
            pending += self.live.states.free.pending_reads()
        return pending

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate every open episode at its newest step; or only those where `lanes`, bool `[num_envs]`, is set."""
        if self.live is not None:
            self.live.renew(self.live.store.index.cut(lanes))

    def settings(self) -> dict[str, object]:
        """See `Buffer.settings`. This adds the capacity, and the samplers whose state is saved."""
        return {**super().settings(), "buffer.capacity": self.capacity, **self._requirements.settings()}

    # Adding

    def _write(self, store: Store, row_lanes: np.ndarray | None, step: Step, extras: dict[str, Nest]) -> None:
        live = self.live
        required = self._requirements
        if live is None or not (live.tree or live.states or live.draw_trees or required.listeners):
            store.write(step, extras, row_lanes)
            self._direct_store = store
            return
        written = live.write(step, extras, row_lanes, required.all_states)
        for listener in required.listeners:
            graphs.refuse(f"{type(listener).__name__}.added must see each step")
            listener.added(written.copy())

    def _create_store(self, obs: Nest, columns: dict[str, Nest], lanes: int) -> Store:
        demos = len(self)
        keep = (self.capacity - demos) // lanes
        needed = self._requirements.min_lane_steps
        if keep < needed:
            raise SettingError(
                f"buffer.capacity={self.capacity:,}{f', less {demos:,} demonstration steps,' * bool(demos)} leaves "
                f"{keep} steps for each of {lanes} environments, and one {'sequence' if needed > 1 else 'step'} needs "
                f"{needed}. Raise it to {needed * lanes + demos:,} or more"
            )
        if demos and "demo" in columns:
            raise SettingError("an extra cannot be named 'demo': that flags the demonstrations' rows. Rename it")
        state = columns.pop("state", None)
        schema = Schema(obs, columns, self.frame_stack)
        if self.demos is not None:
            self.demos.store.schema.check_like(schema, "the demonstrations")
            _check_common_extras(self.demos.store.schema, schema)
        if self._env_schema is not None:
            schema = schema.typed_like(self._env_schema)
        store = new_store(schema, lanes, keep, self._allocator())
        self._set_live(Partition.around(store, self._items, self._has_tree, state))
        self._update_trees()
        self._relocate()
        return store

    def _widen(self, store: Store, action: Nest, extras: dict[str, Nest]) -> Store:
        if self.live is not None and self.live.states is not None:
            extras = dict(extras)
            self._set_live(self.live.widened_for(extras.pop("state", None)))
        return super()._widen(store, action, extras)

    def _replace_store(self, store: Store) -> Store:
        self._set_live(self.live and replace(self.live, store=store))
        return store

    def _set_live(self, live: Partition | None) -> None:
        self.live = live
        self.store = None if live is None else live.store
        self._direct_store = None

    def _relocate(self) -> None:
        if self.live is not None and self._is_misplaced(self.live.store):
            self._set_live(self.live.rebuilt(self.live.store.schema, self._allocator()))
        if self.demos is not None:
            self.demos = self._in_batch_dtypes(self.demos)
            if self._is_misplaced(self.demos.store):
                self.demos = self.demos.rebuilt(self.demos.store.schema, self._allocator())

    def _in_batch_dtypes(self, demos: Partition) -> Partition:
        """`demos` in the dtypes of the live steps or, before there are any, in those of the environment."""
        wanted = self._env_schema if self.live is None else self.live.store.schema
        if wanted is None:
            return demos
        store = demos.store
        store.schema.check_like(wanted, "the demonstrations")
        schema = store.schema.typed_like(wanted).on(store.device)
        try:
            return demos if schema.has_dtypes_of(store.schema) else demos.rebuilt(schema, store.allocator)
        except DoesNotFit as error:
            raise SettingError(f"the demonstrations have values that the environment's steps cannot: {error}") from None

    @property
    def _has_tree(self) -> bool:
        return isinstance(self.sampler, Prioritized) or self.sequential

    def _stores(self) -> list[Store]:
        return [partition.store for partition in (self.demos, self.live) if partition is not None]

    # What the samplers need

    def _set_requirements(self, requirements: DrawRequirements) -> None:
        up_to_date = self._requirements.listeners
        self._requirements = requirements
        self._update_trees()
        self._notify_listeners([self.demos, self.live], up_to_date)

    def _update_trees(self) -> None:
        """Give both partitions a sum tree for each draw that has priorities of its own."""
        wanted = {name: items for (_, items), name in self._requirements.trees.items() if name}
        wanted |= {_full_tree_name(items): items for items in sorted(self._full_items)}
        self._set_live(self.live and self.live.with_draw_trees(wanted))
        self.demos = self.demos and self.demos.with_draw_trees(wanted)

    def _tree_of_full_sequences(self, items: ItemSpec) -> str:
        """The name of a tree that gives each of these full `items` the same mass. It is built at its first use."""
        if items not in self._full_items:
            self._full_items |= {items}
            self._update_trees()
        return _full_tree_name(items)

    def _notify_listeners(self, partitions: Sequence[Partition | None], up_to_date: Sequence[object]) -> None:
        """Call each sampler's `added` with all the steps of `partitions`, oldest first. Skip those `up_to_date`."""
        for partition, listener in product(partitions, self._requirements.listeners):
            if partition is not None and all(listener is not each for each in up_to_date):
                index = partition.store.index
                steps = index.host_index(np.arange(index.slots))
                held = np.sort(steps[index.host_slots(steps) >= 0])
                listener.added(~held if partition is self.demos else held)

    # Saving

    def _state(self) -> State:
        stand_in = None if "demos" in self.rewritten else self.demos_stand_in
        return {
            "demo": (self.demo_share, self.demo_bonus),
            "live": self.live and self.live.state_dict(),
            "demos": self.demos and self.demos.state_dict(stand_in),
            "shuffles": self._shuffles,
            "relabels_draws": self._relabels_draws,
            "rewritten": sorted(self.rewritten),
            "samplers": {name: sampler.state_dict() for name, sampler in self._requirements.stateful.items()},
        }

    def _load(self, state: State) -> None:
        had_demos = self.demos is not None
        self._load_demos(state)
        self._set_live(self._load_partition(state["live"]))
        if self.store is not None:
            num_demos = 0 if self.demos is None else len(self.demos.store)
            expect(self.store.index.keep == (self.capacity - num_demos) // self.store.lanes, "size")
        self._shuffles = bool(state["shuffles"])
        self._relabels_draws = bool(state.get("relabels_draws", self.hindsight is None or self.sequential))
        self.rewritten = frozenset(state["rewritten"])
        self._update_trees()
        self._relocate()
        if (saved := state["samplers"]) is None:  # From a pickle, which holds the sampler objects themselves.
            return
        restored = {name: sampler for name, sampler in self._requirements.stateful.items() if name in saved}
        for name, sampler in restored.items():
            sampler.load_state_dict(saved[name])
        self._notify_listeners([None if had_demos else self.demos, self.live], list(restored.values()))

    def _load_demos(self, state: State) -> None:
        """If this buffer has demonstrations already, they must equal the saved ones, and it keeps its own share."""
        own = self.demos
        saved = state["demos"]
        is_digest = saved is not None and "digest" in saved["store"]
        self.demos = self._own_demos_restored(saved) if is_digest else self._load_partition(saved)
        if own is None:
            share, bonus = state["demo"]
            self.demo_share = None if share is None else within("the saved demos.share", share)
            self.demo_bonus = within("the saved demos.bonus", bonus, 0, math.inf)
        elif self.demos is None or not (is_digest or same_episodes(own.store, self.demos.store)):
            raise SettingError(
                f"cannot resume: the checkpoint has {'other' if self.demos else 'no'} demonstrations. Restore "
                "demos.dataset, or load the weights alone"
            )
        if self.demos is not None:
            index = self.demos.store.index
            expect(index.lanes == 1 and index.keep == len(index) and index.oldest[0] == 0, "demonstrations")
            expect(not self.demos.empty, "demonstrations")

    def _own_demos_restored(self, saved: State) -> Partition:
        """This buffer's demonstrations with the `saved` priorities, for a checkpoint that holds only their digest."""
        if self.demos is None or self.demos_stand_in is None or "demos" in self.rewritten:
            raise SettingError(
                "cannot resume: the checkpoint leaves its dataset out. Give that to a new RLDataModule, by offline() "
                "or add_dataset()"
            )
        if saved["store"]["digest"] != self.demos_stand_in["digest"]:
            raise SettingError(
                "cannot resume: the checkpoint has other demonstrations. Restore demos.dataset, its holdout and its "
                "info_keys, or load the weights alone"
            )
        expect((saved["tree"] is not None) == self._has_tree, "priorities")
        return Partition.restored(self.demos.store, self._items, saved)

    def _load_partition(self, saved: State | None) -> Partition | None:
        if saved is None:
            return None
        expect((saved["tree"] is not None) == self._has_tree, "priorities")
        return Partition.restored(self._load_store(saved["store"]), self._items, saved)


def _full_tree_name(items: ItemSpec) -> str:
    return f"(full sequences of {items.length})"


def _check_common_extras(demos: Schema, live: Schema) -> None:
    """Refuse an extra whose shape differs between the demonstrations and the live steps."""
    for name in demos.columns.template.keys() & live.columns.template.keys():
        shapes = [nest.apply(lambda f: str(list(f.shape)), each.columns.template[name]) for each in (demos, live)]
        if shapes[0] != shapes[1]:
            raise SettingError(f"{name} has shape {shapes[0]} in the demonstrations, but {shapes[1]} in live steps")


def _demonstrations_column(store: Store, name: str) -> np.ndarray:
    """One extra of all steps, `[steps, ...]`. The store is one full lane, so an index is a slot."""
    chunks = torch.split(torch.arange(len(store), device=store.device), CHUNK_BYTES // store.schema.width + 1)
    return np.concatenate([nest.to_numpy(store.gather(slots)[0][name]).copy() for slots in chunks])
