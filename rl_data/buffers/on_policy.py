"""On-policy buffers: a round's steps are estimated once, served for some passes, and dropped."""

from collections.abc import Iterator
from typing import Unpack

import numpy as np

from rl_data import graphs, nest
from rl_data.attributes import guard_arguments
from rl_data.batch import Samples, Sequences, Steps, device_of
from rl_data.buffers.base import MAX_LANES, MAX_LENGTH, Buffer, Options
from rl_data.buffers.estimator_traits import ignores_episode_ends, settings_of
from rl_data.buffers.round import Round
from rl_data.graphs.recording import current
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.returns.estimators import BuiltIn
from rl_data.returns.group_relative import NEEDS_GROUPS, SERVED, GroupRelative
from rl_data.returns.protocol import Estimator, Targets, parts_of
from rl_data.settings import SettingError, count, switch
from rl_data.storage import saving
from rl_data.storage.damage import expect, expect_array, expect_places
from rl_data.storage.kernels import AGE, WRITTEN
from rl_data.storage.layout import Schema
from rl_data.storage.ops import new_store
from rl_data.storage.store import Step, Store

_INITIAL_LANE_STEPS = 16  # The store's first size, unless `expect` gives one. It doubles whenever it is full.
_NEEDS_NEXT_EPISODE = "episodic=False needs the next episode's first observation, as buffer.upcoming_obs or in a step"


class OnPolicyBuffer(Buffer):
    """Serves the steps of one round, from `ram` or `device`. See `Buffer` for the other options.

    Args:
        length: serve sequences of at most this many steps, split at episode starts. `batch_size` then counts sequences.
        recompute: estimate the targets again before each pass, with the current weights.

    Attributes:
        upcoming_obs: what each environment will act on next, `[num_envs, ...]`, if that is known. `add` clears it. A
            stream with `episodic=False` bootstraps from it where a round's last step ends an episode. While it is None,
            such a step waits for the next round. `RLDataModule` sets it.
    """

    on_policy = True
    upcoming_obs: Nest = None
    _planned_steps = 0
    _previous_round: Round | None = None  # Kept so that the next round can reuse its tensors.
    # The round being served:
    taken: np.ndarray | None  # `[lanes]`: how many steps of each lane belong to it.
    targets: Targets
    order: list[np.ndarray]  # The items of each batch that is left in the current pass.
    passes: int
    _round: Round | None = None
    _estimated_with: tuple[object, ...] | None

    def __init__(self, length: int | None = None, *, recompute: bool = False, **options: Unpack[Options]) -> None:
        if options.get("compress"):
            raise SettingError("compress=True is for replay; an on-policy buffer holds one round")
        super().__init__(**options)
        if self.storage == "memmap":
            raise SettingError("storage=memmap is for replay; an on-policy buffer holds one round: use ram or device")
        self.length = None if length is None else count("length", length, maximum=MAX_LENGTH)
        self.sequential = length is not None
        self.recompute = switch("recompute", recompute)
        self._room = 0  # How many more adds are sure to fit before the store must grow.
        self._clear_round()

    @property
    def steps(self) -> Steps | None:
        """The round being served, `[T, num_envs]`."""
        return None if self._round is None else self._round.steps

    def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Samples | Sequences:
        """The next batch of a shuffled pass over the round. The first call after `add` starts a new round.

        The batch is `Samples`, `[B, ...]`, or with `length`, `Sequences`, `[length + 1, B, ...]`. The round is spread
        evenly over the batches of a pass, so B may be less than `batch_size`.
        """
        if self.taken is None:
            self.start_round(estimator, agent)
        settings = settings_of(estimator)
        if self._estimated_with not in (None, settings):
            self.estimate_again(estimator, agent)
        self._estimated_with = settings
        if not (items := self.round_size(agent)):
            raise ValueError("nothing is ready to draw: drop_equal has dropped every group. Add more steps first")
        return self.next_batch(self.batches_per_pass(items, batch_size), estimator, agent)

    def batches(
        self, batch_size: int, estimator: Estimator, agent: object = None, passes: int = 1
    ) -> Iterator[Samples | Sequences]:
        """The batches of `passes` whole passes over the round. See `sample` for their shapes."""
        count("passes", passes)
        if self.taken is None:
            self.start_round(estimator, agent)
        for _ in range(passes if self.round_size(agent) else 0):  # `drop_equal` may leave nothing to serve.
            self.order = []
            yield self.sample(batch_size, estimator, agent)
            while self.order:
                yield self.sample(batch_size, estimator, agent)

    def expect(self, steps: int) -> None:
        """Announce that a round has `steps` steps of each environment, so that the store is allocated at that size."""
        self._planned_steps = steps

    def items(self, steps: int) -> int:
        """The fewest items (steps or sequences) that this many steps of one environment make."""
        return -(-steps // (self.length or 1))

    def round_size(self, agent: object = None) -> int:
        """The number of items (steps or sequences) in the round being served."""
        return len(self._current_round(agent).positions)

    def batches_per_pass(self, items: int, batch_size: int) -> int:
        """How many batches of at most `batch_size` a pass over this many `items` has.

        A batch of a single step cannot be standardised, so with `batch_size=2` a leftover step joins another batch.
        """
        batches = -(-items // count("batch_size", batch_size))
        return max(1, batches if self.sequential or batch_size == 1 else min(batches, items // 2))

    def can_serve(self, batches: int, planned_steps: int, estimator: Estimator | None = None) -> bool:
        """Whether enough steps are waiting to fill `batches` batches, in a round planned to have `planned_steps`."""
        if self.store is None or self.taken is not None:
            return False
        # Avoid batches of a single step, where the plan allows that.
        fewest = max(batches, 1 if self.sequential else min(2 * batches, planned_steps))
        return bool(np.ceil(self._servable(self.store, estimator) / (self.length or 1)).sum() >= fewest)

    def start_round(self, estimator: Estimator, agent: object) -> None:
        """Make a round of the waiting steps, and compute its targets."""
        if not (isinstance(estimator, BuiltIn) and estimator.works_with(self.kind)):
            self._check_estimator(estimator)
        if self.store is None or not len(self.store):
            raise ValueError("nothing is ready to draw: the buffer is empty. Add more steps first")
        if not (taken := self._servable(self.store, estimator)).any():
            reason = _NEEDS_NEXT_EPISODE if self._servable(self.store).any() else "no episode has ended yet"
            reason = "some environment has not ended an episode yet" if self.group_size else reason
            raise ValueError(f"nothing is ready to draw: {reason}. Add more steps first")
        started = self._begin_round(self.store, taken, agent)
        targets = started.estimate(estimator, agent, False, self.upcoming_obs)
        started.set_targets(targets)
        if self._round is not None:
            self._round.detach_batches()
        self.taken = taken
        self.targets = targets
        self._round = started

    def estimate_again(self, estimator: Estimator, agent: object) -> None:
        """Replace the targets of the current round by those of another `estimator`, with the agent's current values."""
        self._check_estimator(estimator)
        served = self._current_round(agent)
        if (self._servable(served.store, estimator) < self.taken).any():
            raise SettingError(f"the estimator cannot change within this round: {_NEEDS_NEXT_EPISODE}")
        self._recompute(estimator, agent)

    def next_batch(self, batches: int, estimator: Estimator, agent: object) -> Samples | Sequences:
        """The next batch of the round, which is split into `batches` batches for each pass. See `sample` for shapes."""
        served = self._round or self._current_round(agent)
        if not self.order:
            if self.recompute and self.passes:
                self._recompute(estimator, agent)
            order = self.rng.permutation(len(served.positions))
            if len(order) < batches:  # Another rank has more sequences, and all ranks must make equally many updates.
                order = np.resize(order, batches)
            self.order = [order[first::batches] for first in range(batches)]
            self.passes += 1
        batch = served.batch(self.order.pop())
        batch.steps = served.steps if self.serve_steps else None
        return batch

    def end_round(self) -> None:
        """Drop the round's steps now. Otherwise the next `add` does, and so cannot replay the graph of the others."""
        if self.store is not None and self.taken is not None:
            if self._round is not None:
                self._round.detach_batches()
            self.store.index.release(self.taken)
            self._clear_round()
            self._make_room(self.store)

    def drop_waiting(self) -> None:
        """Drop the steps that wait for a round, such as an interrupted group's. Call `end_round` first."""
        if self.store is not None and len(self.store):
            self.cut()
            self.store.index.release(self.store.index.held)

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """See `Buffer.cut`. A newest step that was dropped is truncated too, so that the next one starts an episode."""
        if self.store is not None:
            index = self.store.index
            dropped = ((index.held == 0) & (index.oldest >= self.store.lanes)).astype(np.int64)
            index.release(-dropped)
            super().cut(lanes)
            index.release(dropped)

    def settings(self) -> dict[str, object]:
        """See `Buffer.settings`. This adds the length of a sequence."""
        return {**super().settings(), "buffer.length": self.length}

    def _servable(self, store: Store, estimator: Estimator | None = None) -> np.ndarray:
        """`[lanes]`: how many of each lane's oldest steps a round for `estimator` would take."""
        held = store.index.held
        if self._lacks_upcoming_obs(estimator):  # Each lane's newest step waits if it has ended an episode.
            held = held - ((held > 0) & (store.index.open_steps() == 0))
        return held

    def _lacks_upcoming_obs(self, estimator: Estimator | None) -> bool:
        return self.upcoming_obs is None and ignores_episode_ends(estimator)

    def _check_estimator(self, estimator: Estimator) -> None:
        if reason := self.refusal(estimator):
            raise SettingError(reason)

    def _recompute(self, estimator: Estimator, agent: object) -> None:
        served = self._current_round(agent)
        targets = dict(served.estimate(estimator, agent, True, self.upcoming_obs))
        targets.pop(SERVED, None)  # The round's batches have been counted, so it keeps its items.
        self.targets = targets | ({SERVED: self.targets[SERVED]} if SERVED in self.targets else {})
        served.set_targets(self.targets)

    def _current_round(self, agent: object) -> Round:
        """The round being served. After a load, this rebuilds it from the store and the saved targets."""
        if self._round is None:
            if self.store is None or self.taken is None:
                raise ValueError("no round is under way: call start_round first")
            rebuilt = self._begin_round(self.store, self.taken, agent)
            rebuilt.set_targets(nest.apply(lambda leaf: nest.to_device(leaf, rebuilt.device), self.targets))
            self._round = rebuilt
        return self._round

    def _begin_round(self, store: Store, taken: np.ndarray, agent: object) -> Round:
        begun = self._previous_round or Round(self.group_size)
        self._previous_round = None
        begun.begin(store, taken, self.length, device_of(agent, store.device), self._planned_steps, self._state_dtypes)
        return begun

    def _clear_round(self) -> None:
        if self._round is not None:
            self._round.clear()
            self._previous_round = self._round
        self.taken = None
        self.targets = {}
        self.order = []
        self.passes = 0
        self._round = None
        self._estimated_with = None

    def _create_store(self, obs: Nest, columns: dict[str, Nest], lanes: int) -> Store:
        store = new_store(Schema(obs, columns, self.frame_stack), lanes, 1, self._allocator())
        store.grow(self._planned_steps or _INITIAL_LANE_STEPS)
        self._make_room(store)
        return self._replace_store(store)

    def _write(self, store: Store, row_lanes: np.ndarray | None, step: Step, extras: dict[str, Nest]) -> None:
        if current.recording is not None:
            if graphs.depends_on(lambda: self._room > 0 and self.taken is None):
                store.write(step, extras, row_lanes)
                return graphs.on_host(self._note_added)
            graphs.refuse("the buffer had to make room")
        if self._round is not None:
            self._round.detach_batches()
        if self._room == 0:
            self._make_room(store)
        if self.taken is None:
            store.write(step, extras, row_lanes)
        else:
            oldest = store.index.oldest
            store.write(step, extras, row_lanes)  # This may already overwrite one step of the finished round.
            store.index.release(self.taken - (store.index.oldest - oldest) // store.lanes)
            self._clear_round()
        self._room -= 1
        self.upcoming_obs = None

    def _note_added(self) -> None:
        self._room -= 1
        self.upcoming_obs = None

    def _make_room(self, store: Store) -> None:
        waiting = int((store.index.held - (0 if self.taken is None else self.taken)).max())
        if waiting == store.index.keep:
            store.grow(2 * waiting)
            self._round = None  # Its slots have moved. If this add is refused, `_current_round` rebuilds it.
        self._room = store.index.keep - waiting

    def _state(self) -> State:
        store = None if self.store is None else saving.save(self.store)
        return {
            "store": store,
            "taken": self.taken,
            "targets": self.targets,
            "order": self.order,
            "passes": self.passes,
        }

    def _load(self, state: State) -> None:
        # Do not reuse the old `Round`: batches that are still alive may read from it and from the old store.
        self._round = self._previous_round = None
        self._clear_round()
        self._room = 0
        self.upcoming_obs = None
        self.store = None if state["store"] is None else self._load_store(state["store"])
        if self.store is None or state["taken"] is None:
            return
        lanes = self.store.lanes
        taken = expect_array(state["taken"], (lanes,), np.int64, "round").copy()
        expect(taken.any() and ((taken >= 0) & (taken <= self.store.index.held)).all(), "round")
        self.taken = taken
        self.passes = count("the saved passes", state["passes"], 0)
        self.targets = nest.copy(state["targets"])
        expect({"returns", "advantage"} <= self.targets.keys(), "targets")
        expect(all(leaf.shape[:2] == (taken.max(), lanes) for leaf in nest.leaves(self.targets)), "targets")
        items = len(self._begin_round(self.store, taken, None).positions)
        self.order = [expect_places(batch, 0, items, "order of batches") for batch in state["order"]]


def _switched(buffer: OnPolicyBuffer, name: str, value: object) -> bool:
    return switch(name, value)


@guard_arguments("recompute", change=_switched)
class RolloutBuffer(OnPolicyBuffer):
    """Serves all the steps added since the last round. See `OnPolicyBuffer` and `Buffer` for the options."""

    kind = "rollout"
    capturable = True


@guard_arguments("recompute", change=_switched)
class EpisodeBuffer(OnPolicyBuffer):
    """Serves whole episodes. See `OnPolicyBuffer` and `Buffer` for the other options.

    Args:
        max_episode_steps: the steps of an open episode wait for a later round. More than this many is an error.
        group_size: this many adjacent environments form a group, which `RLDataModule` resets with one seed. A round is
            then exactly one episode of each environment. See `GroupRelative`.
    """

    kind = "episode"
    capturable = True

    def __init__(
        self,
        length: int | None = None,
        *,
        max_episode_steps: int = 100_000,
        group_size: int | None = None,
        recompute: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(length, recompute=recompute, **options)
        self.max_episode_steps = count("max_episode_steps", max_episode_steps)
        self.group_size = None if group_size is None else count("group_size", group_size, maximum=MAX_LANES)

    def check_groups(self, num_envs: int) -> None:
        """Refuse a number of environments that cannot be divided into groups."""
        if (size := self.group_size) and num_envs % size:
            raise SettingError(
                f"num_envs={num_envs} cannot be divided into groups of buffer.group_size={size}: set "
                f"num_envs={(num_envs // size + 1) * size}, or another multiple"
            )

    def refusal(self, estimator: Estimator) -> str | None:
        """See `Buffer.refusal`."""
        for number, part in enumerate(parts_of(estimator)):
            if isinstance(part, GroupRelative) and (self.group_size or 1) < 2:
                return NEEDS_GROUPS
            if isinstance(part, GroupRelative) and part.drop_equal and number:
                return "drop_equal chooses the steps of all streams, so only the first stream's estimator may have it"
        return super().refusal(estimator)

    def settings(self) -> dict[str, object]:
        """See `Buffer.settings`. This adds the size of a group."""
        return {**super().settings(), "buffer.group_size": self.group_size}

    def can_serve(self, batches: int, planned_steps: int, estimator: Estimator | None = None) -> bool:
        """Whether the finished episodes have `planned_steps` steps, and enough to fill `batches` batches."""
        if self.store is None or not super().can_serve(batches, planned_steps, estimator):
            return False
        return bool(self._servable(self.store, estimator).sum() >= planned_steps)

    def _servable(self, store: Store, estimator: Estimator | None = None) -> np.ndarray:
        index = store.index
        waiting = index.open_steps()
        if self._lacks_upcoming_obs(estimator):  # Each lane's newest episode waits, even if it has ended.
            waiting = np.minimum(index.step_meta[index.host_slots(index.cursor[WRITTEN]), AGE] + 1, index.held)
        finished: np.ndarray = index.held - waiting
        if self.group_size:  # Each lane's oldest episode, once all lanes have one. Only there is a step's age its row.
            rows = np.arange(finished.max() if finished.all() else 0)[:, None]
            slots = index.host_slots((index.oldest + rows * store.lanes).ravel()).reshape(-1, store.lanes)
            finished = ((index.step_meta[slots, AGE] == rows) & (rows < finished)).sum(0)
        return finished

    def _create_store(self, obs: Nest, columns: dict[str, Nest], lanes: int) -> Store:
        self.check_groups(lanes)
        return super()._create_store(obs, columns, lanes)

    def _make_room(self, store: Store) -> None:
        limit = self.max_episode_steps
        # `open_steps` forces a GPU sync. No episode is longer than the store, so skip it while the store is small.
        open_steps = store.index.open_steps() if 2 * store.index.keep > limit else np.zeros(1, int)
        if open_steps.max() >= limit:
            raise SettingError(
                f"the episode of environment {open_steps.argmax()} outgrew buffer.max_episode_steps={limit:,}. "
                "Raise that, give the environment a time limit, or use buffer=rollout"
            )
        super()._make_room(store)
        self._room = min(self._room, limit - int(open_steps.max()))
