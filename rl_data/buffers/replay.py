"""What the two replay buffers share: their parts, the draws from them, and what comes back."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.batch import VECTOR_REWARD, Sequences, Transitions
from rl_data.buffers import feedback
from rl_data.buffers.assembly import check_extras, stacked
from rl_data.buffers.base import Buffer, Options
from rl_data.buffers.draw import MAX_BATCH_SIZE, Draw, DrawRequirements, starts_of
from rl_data.buffers.estimators import misfit, sequence_misfit
from rl_data.buffers.hindsight import Hindsight
from rl_data.buffers.index_sampler import IndexSampler, SampledIndices
from rl_data.buffers.partition import ItemSpec, Partition
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.reading import Reader, SequenceSpec, require_room
from rl_data.buffers.recorded import Episode, EpisodeDataset
from rl_data.buffers.samplers import Sampler, checked_sampler
from rl_data.graphs.recording import current
from rl_data.nest import Nest, Rows
from rl_data.protocols import State
from rl_data.returns.estimators import NStep, fusable
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError, count, within
from rl_data.storage.damage import expect
from rl_data.storage.episodes import same_episodes
from rl_data.storage.kernels import COUNT, OLDEST
from rl_data.storage.layout import DoesNotFit, Schema
from rl_data.storage.ops import new_store
from rl_data.storage.payload import Allocator
from rl_data.storage.spans import CHUNK_BYTES
from rl_data.storage.store import Step, Store
from rl_data.transfer import PendingRead, sync_pending

_SMALL_BATCH = 1024  # Single steps up to this many are drawn without asking for room.
_OWN = Draw(1)  # How the buffer itself chooses and reads. `sample` brings the size and the estimator.
_REREAD = frozenset(("weight", VECTOR_REWARD))  # Extras that change other fields of a batch.
# What a graph of a draw or of feedback can outlive a change of, or depends on in some other way.
_RUN_STATE = ("store", "live", "demos", "sampler", "rewritten", "_needs", "_bare_store", "_error_flags", "_skipped")


class Replay(Buffer):
    """A buffer that keeps its steps until newer ones overwrite them. See `Buffer` for the other options.

    A demonstration's `index` is negative: the bitwise complement of its index in its own ring.

    Args:
        capacity: steps held, demonstrations included. The live ones are split evenly over the environments.
        sampler: `Prioritized(...)`, `Recent(...)` or another `Sampler`; None for uniform draws.

    Attributes:
        rewritten: the parts, "live" and "demos", that `write` has changed.
        demos_stand_in: the `digest` and `summary` of the demonstrations, if checkpoints hold that in their place.
    """

    replace = True
    hindsight: Hindsight | None = None
    rewritten: frozenset[str] = frozenset()
    demos_stand_in: State | None = None
    _skipped: Tensor | None = None  # On a device: how many priorities were not finite. A graph adds to it in place.
    _relabels_draws = True  # A run that began with no hindsight on draws with a length goes on without.
    _shuffles = True  # A run of format 1 goes on with its rows in the order that it had.

    def __init__(self, capacity: int, sampler: Sampler | None, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.capacity = count("capacity", capacity)
        self.sampler = checked_sampler(sampler)
        self.live: Partition | None = None
        self.demos: Partition | None = None
        self.demo_share: float | None = None
        self.demo_bonus = 0.0
        self._items = ItemSpec()
        self._environment: Schema | None = None  # From `check_demonstrations`.

    def add_demonstrations(
        self,
        episodes: Iterable[Episode] | EpisodeDataset,
        *,
        share: float | None = None,
        bonus: float = 0.0,
        info_keys: Sequence[str] = (),
    ) -> None:
        """Hold `episodes` for good, within `capacity`. Call it once, before `add`.

        Args:
            episodes: mappings or objects with `observations` `[T + 1, ...]`, and `actions`, `rewards`, `terminations`
                and `truncations` `[T, ...]`, as in Minari. An episode with an open end counts as truncated.
            share: this part of each batch is demonstrations. By default they are drawn like any other row.
            bonus: added to a demonstration's error before it becomes a priority.
            info_keys: these entries of each episode's `infos`, `[T, ...]` or `[T + 1, ...]`, become extras.
        """
        if self.store is not None or self.demos:
            raise SettingError("add_demonstrations must be called once, before the first add")
        if bonus and not self._needs.trees:
            raise SettingError("a demonstration bonus needs sampler=prioritized; use share with uniform draws")
        share = None if share is None else within("share", share)
        bonus = within("bonus", bonus, 0, math.inf)
        recorded = (
            episodes if isinstance(episodes, EpisodeDataset) else EpisodeDataset(episodes, info_keys, self.directory)
        )
        total = recorded.steps
        if total > self.capacity:
            raise SettingError(f"the {total:,} demonstration steps do not fit in buffer.capacity={self.capacity:,}")
        # Until a run has chosen its device, touching any would start it in every process.
        place = Allocator() if self.storage == "device" and self.device is None else self._place()
        part = recorded.stored(place, self.frame_stack, self._items, self._has_tree)
        if part.empty:
            raise SettingError(f"the {total:,} demonstration steps are too few for one sequence")
        self.demos = part
        self.demo_share = share
        self.demo_bonus = bonus
        self._track()
        self._announce([part], [])

    def check_demonstrations(self, obs: Nest, action: np.ndarray) -> np.ndarray:
        """Refuse demonstrations unlike the environment's `obs` and `action`, `[rows, ...]`, and take on their dtypes.

        Batches then have the same dtypes before the first live step as after it. Where an action is one number, gives
        those of the demonstrations, `[steps]`, so that the caller can check their values.
        """
        if self.demos is None:
            return action[:0]
        with self._all_or_nothing():
            self._environment = Schema(obs, {"action": action}, self.frame_stack)
            self.demos = self._in_batch_dtypes(self.demos)
        if action.ndim > 1:
            return action[:0]
        store = self.demos.store  # Its one lane is full, so a step's index is its slot.
        chunks = torch.split(torch.arange(len(store), device=store.device), CHUNK_BYTES // store.schema.width + 1)
        return np.concatenate([nest.to_numpy(store.gather(slots)[0]["action"]).copy() for slots in chunks])

    def set_draws(self, draws: Mapping[str, Draw]) -> None:
        """Keep what `draws` need from now on: their samplers' priorities and states, which are saved by their names.

        `RLDataModule` calls it. Without one, call it before `load_state_dict`, and before a draw with such a sampler.
        """
        for name, draw in draws.items():
            if not (isinstance(name, str) and name and isinstance(draw, Draw)):
                raise SettingError(f"draws must map names to Draw(...); got {name!r}: {draw!r}")
            if reason := self._misfit(draw, draw.estimator):
                raise SettingError(f"draws.{name}: {reason}")
        needs = DrawRequirements(self.sampler, self._items, draws)
        if self.store is not None and self.store.index.keep < needs.longest:
            raise SettingError(f"a draw needs {needs.longest:,} steps in each environment: raise buffer.capacity")
        aware = self._needs.listeners
        self._needs = needs
        self._track()
        self._announce([self.demos, self.live], aware)

    def steps_in(self, draw: Draw) -> int:
        """How many steps to learn from a batch of `draw` has at most."""
        return draw.size * (draw.repeat or 1) * (draw.length or self._items.length)

    def can_serve(self, batch_size: int | Draw) -> bool:
        """Whether `sample(batch_size, ...)` would give a batch now; or, given a `Draw`, whether `draw` would."""
        draw, size = (batch_size, batch_size.size) if isinstance(batch_size, Draw) else (_OWN, batch_size)
        return self._plain_store(draw) is not None or self._chooser(draw).can_serve(size)

    def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Transitions | Sequences:
        """Draw a batch, with the targets of `estimator`. `agent` is for an estimator that needs its values."""
        return self._draw(_OWN, batch_size, estimator, agent)

    def draw(self, draw: Draw, agent: object = None) -> Transitions | Sequences:
        """The batch that `draw` describes. `agent` is for an estimator that needs its values."""
        return self._draw(draw, draw.size, draw.estimator, agent)

    def read(
        self,
        index: Nest,
        estimator: Estimator | None = None,
        length: int | None = None,
        *,
        cross_episodes: bool = False,
        last_obs: bool = False,
        agent: object = None,
    ) -> Transitions | Sequences:
        """The batch that a `Draw` with these arguments gives if it chooses the steps `index`, `[B]`.

        The steps come as they are stored, with no hindsight, and their weights are 1. A sequence that runs past the
        newest step is padded. A step that is not held raises `ValueError`; that check waits for a device.
        """
        chosen = feedback.held_index(index, self.live, self.demos)
        draw = Draw(len(chosen), estimator, length=length, cross_episodes=cross_episodes, last_obs=last_obs)
        if reason := self._misfit(draw, draw.estimator):
            raise SettingError(reason)
        choice = SampledIndices.of(chosen, int((chosen < 0).sum()), self.live, self.demos)
        batch = self._reader(None).batch(choice, self._spec_of(draw), estimator, agent)
        self._mention_missing_states(batch)
        return batch

    def write(self, step_index: Nest, values: Mapping[str, Nest], mask: Nest = None) -> int | Tensor:
        """Replace what is stored with some steps. Gives the number of steps written: on a device, as a tensor `[]`.

        A step that has since been overwritten is skipped, and of several rows for one step the last wins. Bad input
        raises `ValueError` and changes nothing.

        Args:
            step_index: `batch.step_index`, of any shape.
            values: by name, extras that the steps were added with, or `state`. Each is `[*step_index.shape, ...]`.
            mask: bool, like `step_index`: only these rows are written.
        """
        parts = {name: part for name, part in (("live", self.live), ("demos", self.demos)) if part is not None}
        self._declare()
        written = feedback.write_back(parts, step_index, values, mask)
        graphs.on_host(self._note_rewritten, tuple(written))
        return sum(written.values())

    def age(self, index: Rows) -> tuple[int, int]:
        """Of the live steps among `index`, `[B]`: the sum of how many were added after each, and their number."""
        if self.live is None:
            return 0, 0
        steps = nest.to_numpy(index)
        ring = self.live.store.index
        own, lanes = np.divmod(steps[steps >= 0], ring.lanes)
        # Every lane is taken to have added as many steps since as the step's own.
        return int((ring.cursor[COUNT, lanes] - 1 - own).sum()) * ring.lanes, len(own)

    def update_priorities(self, index: Nest, errors: Nest, draw: Draw | None = None, mask: Nest = None) -> None:
        """Set the priorities of `batch.index` from `errors`, both `[B]`. A sequence's errors may be `[T, B]`.

        Give the `draw` that served the batch, if one did; with its `repeat`, both have that axis first. Hindsight may
        end a sequence early, so with that also give `batch.mask`. Rows overwritten since are skipped; without a
        sampler, all are. NaN or infinity raises `ValueError` and changes nothing. On a device, where that check would
        wait, such rows are skipped and `check_priorities` raises later.
        """
        draw = draw or _OWN
        chooser = self._chooser(draw)
        self._declare(chooser.sampler)
        spec = self._spec_of(draw)
        skipped = feedback.set_priorities(chooser, index, errors, mask, spec, bool(draw.repeat), self.demo_bonus)
        if skipped is None:
            return
        if self._skipped is None or self._skipped.device != skipped.device:
            self._skipped = skipped
        else:
            self._skipped += skipped

    def check_priorities(self) -> None:
        """Raise `ValueError` if a device has skipped priorities since the last call. It waits for the device."""
        sync_pending(self.deferred())

    def deferred(self) -> list[PendingRead]:
        """Also the check of priorities."""
        deferred = super().deferred()
        if self.live is not None and self.live.states is not None:
            deferred += self.live.states.free.deferred()
        if self._skipped is not None:
            deferred.append(PendingRead(self._skipped, partial(_refuse_skipped, self._skipped)))
        return deferred

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate every open episode at its newest step; or only those where `lanes`, bool `[num_envs]`, is set."""
        if self.live is not None:
            self.live.renew(self.live.store.index.cut(lanes))

    def settings(self) -> dict[str, object]:
        """Also the capacity, and the samplers whose state is saved."""
        needs = DrawRequirements(self.sampler, self._items, self._needs.draws)  # A sampler's settings may have changed.
        return {**super().settings(), "buffer.capacity": self.capacity, **needs.settings()}

    # Adding

    def _write(self, store: Store, targets: np.ndarray | None, step: Step, extras: dict[str, Nest]) -> None:
        live = self.live
        needs = self._needs
        if live is None or not (live.tree or live.states or live.others or needs.listeners):
            store.write(step, extras, targets)
            self._bare_store = store
            return
        written = live.write(step, extras, targets, needs.all_states)
        for listener in needs.listeners:
            graphs.refuse(f"{type(listener).__name__} hears of each step")
            listener.added(written.copy())

    def _open(self, obs: Nest, columns: dict[str, Nest], lanes: int) -> Store:
        demos = len(self)
        keep = (self.capacity - demos) // lanes
        needed = self._needs.longest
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
            check_extras(self.demos.store.schema, schema)
        if self._environment is not None:
            schema = schema.typed_like(self._environment)
        store = new_store(schema, lanes, keep, self._place())
        self._hold(Partition.around(store, self._items, self._has_tree, state))
        self._track()
        self._settle()
        return store

    def _widen(self, store: Store, action: Nest, extras: dict[str, Nest]) -> Store:
        if self.live is not None and self.live.states is not None:
            extras = dict(extras)
            self._hold(self.live.with_room_for(extras.pop("state", None)))
        return super()._widen(store, action, extras)

    def _use(self, store: Store) -> Store:
        self._hold(self.live and replace(self.live, store=store))
        return store

    def _hold(self, live: Partition | None) -> None:
        self.live = live
        self.store = None if live is None else live.store
        self._bare_store = None

    def _settle(self) -> None:
        if self.live is not None and self._misplaced(self.live.store):
            self._hold(self.live.rebuilt(self.live.store.schema, self._place()))
        if self.demos is not None:
            self.demos = self._in_batch_dtypes(self.demos)
            if self._misplaced(self.demos.store):
                self.demos = self.demos.rebuilt(self.demos.store.schema, self._place())

    def _in_batch_dtypes(self, demos: Partition) -> Partition:
        """`demos` in the dtypes of the live steps, or before there are any, in the environment's."""
        model = self._environment if self.live is None else self.live.store.schema
        if model is None:
            return demos
        store = demos.store
        store.schema.check_like(model, "the demonstrations")
        schema = store.schema.typed_like(model).on(store.device)
        try:
            return demos if schema.has_dtypes_of(store.schema) else demos.rebuilt(schema, store.place)
        except DoesNotFit as error:
            raise SettingError(f"the demonstrations have values that the environment's steps cannot: {error}") from None

    @property
    def _has_tree(self) -> bool:
        return isinstance(self.sampler, Prioritized) or self.sequential

    def _stores(self) -> list[Store]:
        return [part.store for part in (self.demos, self.live) if part is not None]

    # Drawing

    @cached_property
    def _needs(self) -> DrawRequirements:
        return DrawRequirements(self.sampler, self._items, {})

    def _draw(self, draw: Draw, size: int, estimator: Estimator | None, agent: object) -> Transitions | Sequences:
        """The one way to a batch: choose indices, read their windows, estimate."""
        is_small = type(size) is int and 0 < size * (draw.repeat or 1) <= _SMALL_BATCH
        if isinstance(estimator, NStep) and estimator.fusable:
            if is_small and (store := self._plain_store(draw)) is not None:
                return store.nstep(self.rng.random(size), estimator.n, estimator.gamma)
        elif reason := self._misfit(draw, estimator):
            raise SettingError(reason)
        if draw.share and self.demos is None:
            raise SettingError("share needs demonstrations: first call buffer.add_demonstrations")
        size = size if is_small else count("batch_size", size, maximum=MAX_BATCH_SIZE)
        chooser = self._chooser(draw)
        if current.recording is not None:
            self._declare(chooser.sampler, estimator)
            graphs.depends_on(partial(chooser.can_serve, size))
        if not chooser.can_serve(size):
            raise ValueError(self._why_not_ready(chooser, size))
        if not is_small:
            require_room(self.live or self.demos, size * (draw.repeat or 1), 1)
        choice = chooser.choose(size, self.rng, draw.repeat or 1)
        spec = self._spec_of(draw)
        relabels = spec is None or (self._relabels_draws and not spec.across)
        batch = self._reader(self.hindsight if relabels else None).batch(choice, spec, estimator, agent)
        if draw.length is not None and batch.index.is_cpu:  # Elsewhere the look would wait.
            self._mention_missing_states(batch)
        return batch if draw.repeat is None else stacked(batch, draw.repeat)

    def _plain_store(self, draw: Draw) -> Store | None:
        """The store, if it is on the host and `draw` asks only for uniform rows as they lie. One kernel does that."""
        live = self.live
        if live is None or self.demos or live.tree or live.states or self.hindsight or self.serve_steps:
            return None
        if self.sampler is not None or draw.sampler is not None or not self.replace:
            return None
        store = live.store
        if draw.share or draw.length or draw.repeat or not store.on_host:
            return None
        cursor = store.index.cursor
        has_steps = cursor.item(COUNT, 0) > cursor.item(OLDEST, 0)  # In the first lane, which nearly always has some.
        return store if has_steps and _REREAD.isdisjoint(store.schema.columns.template) else None

    def _reader(self, hindsight: Hindsight | None) -> Reader:
        return Reader(self.live, self.demos, self.serve_steps, self.capacity, hindsight, self.rng)

    def _declare(self, sampler: Sampler | None = None, estimator: Estimator | None = None) -> None:
        """Tell a graph under way which settings it depends on. The stores declare their own tensors."""
        if current.recording is None:
            return
        if any(store.on_host for store in self._stores()):
            graphs.refuse("the steps are stored on the host")
        graphs.uses(self, ignore=_RUN_STATE)
        graphs.depends_on(lambda: (self.live, self.demos, self.sampler, self._needs))
        graphs.uses(sampler, ignore=["progress"])  # It moves only `beta`, which comes from the host.
        graphs.uses(estimator)

    def _misfit(self, draw: Draw, estimator: Estimator | None) -> str | None:
        if estimator is None or fusable(estimator):
            return None
        if draw.length is None:
            return self.refusal(estimator)
        unbroken = draw.cross_episodes and not draw.last_obs
        return misfit(estimator, "sequence") or sequence_misfit(estimator, unbroken)

    def _why_not_ready(self, chooser: IndexSampler, size: int) -> str:
        if not chooser.replace:
            shared = "" if chooser.share is None else f", and demos.share is {chooser.share}"
            return f"cannot draw {size} steps without replacement: the buffer holds {len(self)}{shared}"
        reason = "no sequence is complete yet" if len(self) else "the buffer is empty"
        return f"nothing is ready to draw: {reason}. Add more steps first"

    def _spec_of(self, draw: Draw) -> SequenceSpec | None:
        """The rows of its sequences. None for single steps."""
        if draw.length is not None:
            return SequenceSpec(0, draw.length, bool(draw.cross_episodes), bool(draw.last_obs))
        return SequenceSpec(self._items.burn_in, self._items.length, self._items.across) if self.sequential else None

    def _note_rewritten(self, parts: tuple[str, ...]) -> None:
        self.rewritten = self.rewritten.union(parts)

    def _track(self) -> None:
        """Give the parts the priorities that the draws need."""
        wanted = {name: items for (_, items), name in self._needs.trees.items() if name}
        self._hold(self.live and self.live.with_trees(wanted))
        self.demos = self.demos and self.demos.with_trees(wanted)

    def _announce(self, parts: Sequence[Partition | None], aware: Sequence[object]) -> None:
        """Tell the listeners of all the steps of `parts`, oldest first, but for those that are `aware` of them."""
        for part, listener in product(parts, self._needs.listeners):
            if part is not None and all(listener is not each for each in aware):
                index = part.store.index
                steps = index.host_index(np.arange(index.slots))
                held = np.sort(steps[index.host_slots(steps) >= 0])
                listener.added(~held if part is self.demos else held)

    def _chooser(self, draw: Draw) -> IndexSampler:
        if self.demos is not None and self.storage == "device" and self.demos.store.on_host:
            self._settle()  # No run has come to choose their device.
        sampler = draw.sampler or self.sampler
        items = starts_of(draw, self._items)
        tree = "" if self.sequential and draw.length is None else None
        if isinstance(sampler, Prioritized):
            # The buffer's own priorities stay with it when its `sampler` is replaced.
            tree = "" if draw.sampler is None and items == self._items else self._needs.trees.get((sampler, items))
            lost = tree is None
        else:
            lost = draw.sampler is not None and not self._needs.serves(draw.sampler)
        if lost:
            raise SettingError(f"{type(sampler).__name__} has a state: first call buffer.set_draws({{name: draw}})")
        share = self.demo_share if draw.share is None else draw.share
        replace = self.replace or sampler is not None
        return IndexSampler(
            self.live, self.demos, items, tree, sampler, share, replace, self._shuffles or draw is not _OWN
        )

    def _mention_missing_states(self, batch: Transitions | Sequences) -> None:
        """Warn of sequences whose first step kept no state, since zeros pass for a real one."""
        live = self.live
        if not self.sequential or live is None or live.states is None:
            return
        steps = nest.to_numpy(batch.step_index)
        first = steps[(steps >= 0).argmax(0), np.arange(steps.shape[1])]
        if not live.states.places[live.store.index.host_slots(first[first >= 0])].all():
            warnings.warn(
                "Some sequences begin at a step that kept no recurrent state, so theirs is zeros. A SequenceBuffer "
                "keeps every state only for the steps added after set_draws was given a Draw with a length.",
                stacklevel=1,
            )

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
            "samplers": {name: sampler.state_dict() for name, sampler in self._needs.stateful.items()},
        }

    def _load(self, state: State) -> None:
        given = self.demos
        stood_in = state["demos"] is not None and "digest" in state["demos"]["store"]
        self.demos = self._load_stood_in(state["demos"]) if stood_in else self._load_part(state["demos"])
        if given is None:
            share, bonus = state["demo"]
            self.demo_share = None if share is None else within("the saved demos.share", share)
            self.demo_bonus = within("the saved demos.bonus", bonus, 0, math.inf)
        elif self.demos is None or not (stood_in or same_episodes(given.store, self.demos.store)):
            raise SettingError(
                f"cannot resume: the checkpoint has {'other' if self.demos else 'no'} demonstrations. Restore "
                "demos.dataset, or load the weights alone"
            )
        self._hold(self._load_part(state["live"]))
        demos = 0
        if self.demos is not None:
            demos = len(self.demos.store)
            index = self.demos.store.index
            expect(index.lanes == 1 and index.keep == demos and index.oldest[0] == 0, "demonstrations")
            expect(not self.demos.empty, "demonstrations")
        if self.store is not None:
            expect(self.store.index.keep == (self.capacity - demos) // self.store.lanes, "size")
        self._shuffles = bool(state["shuffles"])
        self._relabels_draws = bool(state.get("relabels_draws", self.hindsight is None or self.sequential))
        self.rewritten = frozenset(state["rewritten"])
        self._track()
        self._settle()
        if (saved := state["samplers"]) is None:  # A pickle holds the samplers themselves.
            return
        restored = {name: sampler for name, sampler in self._needs.stateful.items() if name in saved}
        for name, sampler in restored.items():
            sampler.load_state_dict(saved[name])
        self._announce([self.demos if given is None else None, self.live], list(restored.values()))

    def _load_stood_in(self, saved: State) -> Partition:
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

    def _load_part(self, saved: State | None) -> Partition | None:
        if saved is None:
            return None
        expect((saved["tree"] is not None) == self._has_tree, "priorities")
        return Partition.restored(self._load_store(saved["store"]), self._items, saved)


def _refuse_skipped(counter: Tensor, skipped: int) -> None:
    if skipped:
        counter.zero_()
        raise ValueError(f"priorities must be finite; {skipped} were NaN or infinite, and were skipped")
