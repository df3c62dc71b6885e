"""On-policy buffers: a round's steps are estimated once, served for some passes, and dropped."""

from collections.abc import Iterator
from typing import Unpack

import numpy as np

from rl_data import graphs, nest
from rl_data.batch import Samples, Sequences, Steps, device_of
from rl_data.buffers.base import MAX_LENGTH, Buffer, Options
from rl_data.buffers.estimators import settings_of
from rl_data.buffers.round import Round
from rl_data.graphs.recording import current
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.returns.estimators import BuiltIn
from rl_data.returns.protocol import Estimator, Targets
from rl_data.settings import SettingError, count
from rl_data.storage import saving
from rl_data.storage.damage import expect, expect_array, expect_places
from rl_data.storage.layout import Schema
from rl_data.storage.ops import new_store
from rl_data.storage.store import Step, Store

_FIRST_KEEP = 16  # Unless it is told what to expect, the store starts with this many steps a lane. It doubles.


class OnPolicy(Buffer):
    """A buffer that serves the steps of one round, from `ram` or `device`. See `Buffer` for the other options.

    Args:
        length: serve sequences of at most this many steps, split at episode starts; `batch_size` counts them.
        recompute: estimate again before each pass, under the weights of that moment.
    """

    on_policy = True
    _planned = 0
    _spare: Round | None = None  # The last round, whose tensors the next may reuse.
    # The round being served.
    taken: np.ndarray | None  # `[lanes]`: the steps of each lane that belong to it
    targets: Targets
    order: list[np.ndarray]  # the items of each batch that is left of this pass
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
        self.recompute = recompute
        self._room = 0  # Adds that surely fit before the store must grow.
        self._clear_round()

    @property
    def steps(self) -> Steps | None:
        """The round being served, `[T, num_envs]`."""
        return None if self._round is None else self._round.steps

    def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Samples | Sequences:
        """The next batch of a shuffled pass. The first call after `add` starts a new round.

        It is `Samples`, `[B, ...]`, or with `length`, `Sequences`, `[length + 1, B, ...]`. B is about `batch_size`.
        """
        if self.taken is None:
            self.start_round(estimator, agent)
        served = self._current(agent)
        settings = settings_of(estimator)
        if self._estimated_with not in (None, settings):
            self.estimate_again(estimator, agent)
        self._estimated_with = settings
        return self.next_batch(batches_per_pass(len(served.places), batch_size), estimator, agent)

    def batches(
        self, batch_size: int, estimator: Estimator, agent: object = None, passes: int = 1
    ) -> Iterator[Samples | Sequences]:
        """Every step of the round once a pass, spread evenly over batches of about `batch_size`."""
        for _ in range(passes):
            self.order = []
            yield self.sample(batch_size, estimator, agent)
            while self.order:
                yield self.sample(batch_size, estimator, agent)

    def expect(self, steps: int) -> None:
        """Say how many steps of each environment a round has, so that no more room than that is taken."""
        self._planned = steps

    def items(self, steps: int) -> int:
        """How many rows (steps or sequences) this many steps of one environment give at least."""
        return -(-steps // (self.length or 1))

    def can_serve(self, batches: int, planned_steps: int) -> bool:
        """Whether enough steps wait to fill `batches` batches, in a round planned to have `planned_steps`."""
        if self.store is None or self.taken is not None:
            return False
        # A batch of steps should not be a lone row, where the plan allows it.
        fewest = max(batches, 1 if self.sequential else min(2 * batches, planned_steps))
        return bool(np.ceil(self._servable(self.store) / (self.length or 1)).sum() >= fewest)

    def start_round(self, estimator: Estimator, agent: object) -> None:
        """Take the steps that wait, and compute their targets."""
        if not (isinstance(estimator, BuiltIn) and estimator.works_with(self.kind)):
            self._require(estimator)
        if self.store is None or not (taken := self._servable(self.store)).any():
            reason = "no episode has ended yet" if len(self) else "the buffer is empty"
            raise ValueError(f"nothing is ready to draw: {reason}. Add more steps first")
        served = self._take(self.store, taken, agent)
        targets = served.estimate(estimator, agent, replayed=False)
        served.set_targets(targets)
        if self._round is not None:
            self._round.let_go()
        self.taken = taken
        self.targets = targets
        self._round = served

    def estimate_again(self, estimator: Estimator, agent: object) -> None:
        """Replace the targets of the round under way, with the agent's present values."""
        self._require(estimator)
        served = self._current(agent)
        self.targets = served.estimate(estimator, agent, replayed=True)
        served.set_targets(self.targets)

    def next_batch(self, batches: int, estimator: Estimator, agent: object) -> Samples | Sequences:
        """The next batch of the round, whose passes each have `batches` of them."""
        served = self._round or self._current(agent)
        if not self.order:
            if self.recompute and self.passes:
                self.estimate_again(estimator, agent)
            order = self.rng.permutation(len(served.places))
            self.order = [order[part::batches] for part in range(batches)]
            self.passes += 1
        batch = served.batch(self.order.pop())
        batch.steps = served.steps if self.serve_steps else None
        return batch

    def end_round(self) -> None:
        """Drop the round's steps now, and not at the next `add`, so that all adds are alike and one graph serves."""
        if self.store is not None and self.taken is not None:
            if self._round is not None:
                self._round.let_go()
            self.store.index.release(self.taken)
            self._clear_round()
            self._make_room(self.store)

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """See `Buffer.cut`. A newest step that was dropped is marked too, so that the next one starts an episode."""
        if self.store is not None:
            index = self.store.index
            dropped = ((index.held == 0) & (index.oldest >= self.store.lanes)).astype(np.int64)
            index.release(-dropped)
            super().cut(lanes)
            index.release(dropped)

    def settings(self) -> dict[str, object]:
        """What must match for saved steps to mean the same."""
        return {**super().settings(), "buffer.length": self.length}

    def _servable(self, store: Store) -> np.ndarray:
        """`[lanes]`: how many of each lane's oldest steps a round would take."""
        return store.index.held

    def _current(self, agent: object) -> Round:
        """A checkpoint holds the round's targets, and its steps only in the store."""
        if self._round is None:
            if self.store is None or self.taken is None:
                raise ValueError("no round is under way: call start_round first")
            served = self._take(self.store, self.taken, agent)
            served.set_targets(nest.apply(lambda leaf: nest.to_device(leaf, served.device), self.targets))
            self._round = served
        return self._round

    def _take(self, store: Store, taken: np.ndarray, agent: object) -> Round:
        served = self._spare or Round()
        self._spare = None
        served.take(store, taken, self.length, device_of(agent, store.device), self._planned)
        return served

    def _clear_round(self) -> None:
        if self._round is not None:
            self._round.clear()
            self._spare = self._round
        self.taken = None
        self.targets = {}
        self.order = []
        self.passes = 0
        self._round = None
        self._estimated_with = None

    def _open(self, obs: Nest, columns: dict[str, Nest], lanes: int) -> Store:
        store = new_store(Schema(obs, columns, self.frame_stack), lanes, 1, self._place())
        store.grow(self._planned or _FIRST_KEEP)
        self._make_room(store)
        return self._use(store)

    def _write(self, store: Store, targets: np.ndarray | None, step: Step, extras: dict[str, Nest]) -> None:
        if current.recording is not None:
            if graphs.depends_on(lambda: self._room > 0 and self.taken is None):
                store.write(step, extras, targets)
                return graphs.on_host(self._use_room)
            graphs.refuse("the buffer had to make room")
        if self._round is not None:
            self._round.let_go()
        if self._room == 0:
            self._make_room(store)
        if self.taken is None:
            store.write(step, extras, targets)
        else:
            oldest = store.index.oldest
            store.write(step, extras, targets)  # It may itself overwrite a step of the round.
            store.index.release(self.taken - (store.index.oldest - oldest) // store.lanes)
            self._clear_round()
        self._room -= 1

    def _use_room(self) -> None:
        self._room -= 1

    def _make_room(self, store: Store) -> None:
        waiting = int((store.index.held - (0 if self.taken is None else self.taken)).max())
        if waiting == store.index.keep:
            store.grow(2 * waiting)
            self._round = None  # Its steps have moved. If this one is refused, `_current` finds them again.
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
        self._round = self._spare = None  # Batches that someone holds may still read the round, in the old store.
        self._clear_round()
        self._room = 0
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
        items = len(self._take(self.store, taken, None).places)
        self.order = [expect_places(part, 0, items, "order of batches") for part in state["order"]]


class RolloutBuffer(OnPolicy):
    """Serves all the steps added since the last round. See `OnPolicy` and `Buffer` for the options."""

    kind = "rollout"
    capturable = True


class EpisodeBuffer(OnPolicy):
    """Serves whole episodes. See `OnPolicy` and `Buffer` for the other options.

    Args:
        max_episode_steps: an open episode's steps wait for a later round, up to this many of them.
    """

    kind = "episode"
    capturable = True

    def __init__(
        self,
        length: int | None = None,
        *,
        max_episode_steps: int = 100_000,
        recompute: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(length, recompute=recompute, **options)
        self.max_episode_steps = count("max_episode_steps", max_episode_steps)

    def can_serve(self, batches: int, planned_steps: int) -> bool:
        """Whether ended episodes have `planned_steps` steps, and enough to fill `batches` batches."""
        if self.store is None or not super().can_serve(batches, planned_steps):
            return False
        return bool(self._servable(self.store).sum() >= planned_steps)

    def _servable(self, store: Store) -> np.ndarray:
        ended: np.ndarray = store.index.held - store.index.open_steps()
        return ended

    def _make_room(self, store: Store) -> None:
        limit = self.max_episode_steps
        # Looking at the open episodes would make a device wait, and none can be longer than the store.
        open_steps = store.index.open_steps() if 2 * store.index.keep > limit else np.zeros(1, int)
        if open_steps.max() >= limit:
            raise SettingError(
                f"the episode of environment {open_steps.argmax()} outgrew buffer.max_episode_steps={limit:,}. "
                "Raise that, give the environment a time limit, or use buffer=rollout"
            )
        super()._make_room(store)
        self._room = min(self._room, limit - int(open_steps.max()))


def batches_per_pass(items: int, batch_size: int) -> int:
    """As many as `batch_size` asks for, but never so many that one is a lone row."""
    return max(1, min(-(-items // count("batch_size", batch_size)), items // 2))
