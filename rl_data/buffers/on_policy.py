"""On-policy buffers: a round's steps are estimated once, served for some passes, and dropped."""

import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from operator import methodcaller
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import VECTOR_REWARD, Lazy, Samples, Sequences, Steps, device_of
from rl_data.boundary import ends
from rl_data.buffers.assembly import cut_to, lifted, sequences, timed
from rl_data.buffers.base import MAX_LENGTH, Buffer, Options
from rl_data.buffers.estimators import settings_of, to_the_end
from rl_data.buffers.extras import with_targets
from rl_data.graphs.copies import refilled
from rl_data.graphs.recording import current
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.returns.estimators import TIME, BuiltIn, ReturnToGo
from rl_data.returns.protocol import Estimator, Targets, estimate
from rl_data.returns.streams import STREAMS
from rl_data.settings import SettingError, count
from rl_data.storage import saving
from rl_data.storage.damage import expect, expect_array, expect_places
from rl_data.storage.index import Window
from rl_data.storage.layout import Schema
from rl_data.storage.ops import new_store
from rl_data.storage.room import require_draw_room
from rl_data.storage.store import Step, Store

_STATE_KEYS = ("state", "next_state")
_SAMPLE_FIELDS = ("action", "log_prob", "value", "returns", "advantage", "extras")
_flattened = methodcaller("flatten", 0, 1)
_FIRST_KEEP = 16  # Unless it is told what to expect, the store starts with this many steps a lane. It doubles.


class Round:
    """The oldest steps of a store, as items on a device: single steps, or sequences within an episode.

    Observations stay in the store, and go from there to each batch. Only for another device are they copied, once.
    One object serves round after round. While graphs are on, rounds of the planned shape also reuse its tensors.

    Attributes:
        places: where each item lies in the flattened steps: `[N]` for steps, and `[N, length + 1]` for sequences,
            padded with -1.
        columns: the fields of `Steps` but for the observations, each `[T, lanes, ...]`.
        addresses: int64 `[2, T * lanes]`, of each `obs` and each `next_obs`, in the store or else in `table`.
    """

    columns: dict[str, Nest]
    table: Nest
    _targets: Targets
    _rows: dict[str, Nest]  # The fields of `Samples`, each `[T * lanes, ...]`.
    _steps: Steps | None

    def __init__(self) -> None:
        self._fixed: dict[str, Nest] = {}  # The tensors that graphs read.
        self._room = 0  # Rows of the `table` for successors that are no step's `obs`.
        self._most_rows = 0  # Of any round so far. So many are known to fit.
        self._unread: list[weakref.ref[Lazy]] = []
        self.clear()

    def __getstate__(self) -> State:
        return {**vars(self), "_unread": []}  # A copy has served nothing.

    def take(self, store: Store, taken: np.ndarray, length: int | None, device: torch.device, planned: int) -> None:
        """Begin a round of `taken` steps, `[lanes]`. Sequences have at most `length`. Most rounds have `planned`."""
        self.store = store
        self.device = device
        self.obs_bytes = store.schema.frames * store.schema.obs.stop
        self._valid = np.arange(taken.max())[:, None] < taken
        self._is_fixed = length is None and graphs.are_on(device) and bool((taken == planned).all())
        if len(self._valid) > self._most_rows:
            width = store.schema.width - store.schema.obs.stop
            require_draw_room(store.lanes, len(self._valid), width, store.device, "num_envs")
            self._most_rows = len(self._valid)
        captured = self._is_fixed and device == store.device
        columns, addresses, self._slots = graphs.run("estimate", self._read, key=self) if captured else self._read()
        if length is None:
            self.places = np.flatnonzero(self._valid)
        else:
            self.places = _sequence_places(nest.to_numpy(columns["first"]), self._valid, length)
        if device != store.device:
            table, addresses = self._copy_observations(columns, addresses)
            self.table = self._kept("table", table)
            columns, addresses = transfer.moved((columns, addresses), device)
        self.columns, self.addresses = self._kept("steps", (columns, addresses))

    @property
    def steps(self) -> Steps:
        """The steps with their observations, `[T, lanes]`."""
        if self._steps is None:
            self._steps = self._as_steps(with_obs=True)
        return self._steps

    def estimate(self, estimator: Estimator, agent: object, replayed: bool) -> Targets:
        """The round's targets, each `[T, lanes, ...]`. `replayed` steps have been estimated before."""
        ages = None
        if isinstance(estimator, ReturnToGo) or (not isinstance(estimator, BuiltIn) and to_the_end(estimator)):
            ages = nest.to_device(self.store.index.ages(self._slots), self.device)
        self._estimating = estimator, agent
        try:
            return graphs.run("estimate", self._estimate, ages, replayed, key=(self, self._is_fixed))
        finally:
            del self._estimating

    def set_targets(self, targets: Targets) -> None:
        """Serve these from now on, each `[T, lanes, ...]`."""
        self._targets = self._kept("targets", targets)
        others = dict(self._targets)
        rows = self.columns | {"returns": others.pop("returns"), "advantage": others.pop("advantage")}
        rows["extras"] = with_targets(self._extras(), others) if others else self._extras()
        self._rows = nest.apply(_flattened, {name: rows[name] for name in _SAMPLE_FIELDS if rows[name] is not None})

    def batch(self, chosen: np.ndarray) -> Samples | Sequences:
        """The items `chosen`, `[N]`."""
        self._chosen = self.places[chosen]
        if self.places.ndim > 1:
            return graphs.run("draw", self._sequences, nest.to_device(chosen, self.device), key=(self, "sequences"))
        batch = graphs.run("draw", self._samples, key=(self, self._is_fixed and len(chosen)))
        if batch.next_obs is None:
            later = batch.defer_next_obs(partial(self._successors, self._chosen))
            self._unread.append(weakref.ref(later))
        return batch

    def observations(self, places: Tensor | slice, successors: bool) -> Nest:
        """See `ObservationSource`."""
        return self._gather(self.addresses[int(successors)][places])

    def let_go(self) -> None:
        """Give the batches that someone still holds their `next_obs`, so that they no longer need the round."""
        for unread in self._unread:
            if (later := unread()) is not None:
                later()
        self._unread = []

    def clear(self) -> None:
        """Free all that the next round does not reuse. `let_go` must come first."""
        self.columns = self._targets = self._rows = {}
        self.table = self._steps = None

    # What graphs hold

    def _read(self) -> tuple[dict[str, Nest], Tensor, Tensor]:
        """The `columns`, the `addresses` in the store, and the steps' slots."""
        store, rows = graphs.depends_on(lambda: (self.store, len(self._valid)))
        window = store.index.window(graphs.from_host(lambda: store.index.oldest, store.device), 0, rows, rows, True)
        if not self._valid.all():  # The store may hold later steps, of open episodes.
            valid = nest.to_device(self._valid, store.device)
            places = [torch.where(valid, place, -1) for place in window[:2]]
            window = Window(*places, *(field * valid for field in window[2:]))
        columns = vars(store.steps(window, obs=False, next_obs=False))
        del columns["on_policy"], columns["replayed"]
        return columns, torch.stack([window.addresses, 2 * window.slots + 1]).flatten(1), window.slots

    def _estimate(self, ages: Tensor | None, replayed: bool) -> Targets:
        if current.recording is not None:
            self._declare_tensors()
        estimator, agent = graphs.depends_on(lambda: self._estimating)
        if isinstance(estimator, BuiltIn) and estimator.only_asks_for_values and self._has_plain_values(agent):
            return estimator(self._as_steps(False, replayed, ages), agent, self)
        return estimate(estimator, self._as_steps(True, replayed, ages), agent)

    def _samples(self) -> Samples:
        if current.recording is None:
            places = nest.to_device(self._chosen, self.device)
        else:
            self._declare_tensors(with_targets=True)
            places = graphs.from_host(lambda: self._chosen, self.device)
        pick = methodcaller("index_select", 0, places)
        fields: dict[str, Nest] = {"log_prob": None, "value": None, "extras": {}, "next_obs": None}
        for name, rows in self._rows.items():
            if isinstance(rows, Tensor):
                fields[name] = pick(rows)
            elif rows:
                fields[name] = nest.apply(pick, rows)
        batch = Samples(self._gather(pick(self.addresses[0])), discount=torch.zeros_like(fields["returns"]), **fields)
        if STREAMS in batch.extras:  # Each stream has a `next_obs` of its own.
            batch.next_obs = self._gather(pick(self.addresses[1]))
        return lifted(batch) if STREAMS in batch.extras or TIME in batch.extras else batch

    def _sequences(self, chosen: Tensor) -> Sequences:
        graphs.refuse("its sequences differ in number")
        require_draw_room(len(chosen), self._chosen.shape[1], self.obs_bytes, self.device, "the batch's sequences")
        places = nest.to_device(self._chosen.T.copy(), self.device)
        inside = places >= 0
        wanted = self.columns | {"extras": self._extras()}, self._targets
        fields, targets = cut_to(nest.apply(lambda leaf: leaf.flatten(0, 1)[places], wanted), inside)
        fields["state"] = nest.apply(lambda leaf: leaf.flatten(0, 1)[places[0]], self.columns["extras"].get("state"))
        # The row after a sequence's last step holds that step's successor.
        obs = self._gather(torch.where(inside, self.addresses[0][places], self.addresses[1][places.roll(1, 0)]))
        fields["obs"] = cut_to(obs, inside | inside.roll(1, 0))
        return lifted(sequences(Steps(**fields), targets, inside, torch.ones_like(chosen, dtype=torch.float32), chosen))

    def _declare_tensors(self, with_targets: bool = False) -> None:
        if self._is_fixed:
            graphs.depends_on(lambda: (self.store, self.columns, self.table, with_targets and self._targets))
        else:
            graphs.refuse("its rounds differ in shape")

    # Reading

    def _gather(self, addresses: Tensor) -> Nest:
        if self.table is None:
            return self.store.gather(obs_at=addresses)[1]
        return nest.apply(lambda leaf: leaf[addresses], self.table)

    def _extras(self) -> dict[str, Nest]:
        return {name: extra for name, extra in self.columns["extras"].items() if name not in _STATE_KEYS}

    def _successors(self, places: np.ndarray) -> Nest:
        return self.observations(nest.to_device(places, self.device), successors=True)

    def _as_steps(self, with_obs: bool, replayed: bool = False, ages: Tensor | None = None) -> Steps:
        """Steps `with_obs` may be kept by a user's code, so they share no memory with a later round."""
        columns = nest.copy(self.columns) if with_obs and self._is_fixed else self.columns
        steps = Steps(**columns, on_policy=True, replayed=replayed)
        if "state" in steps.extras:
            steps.state = nest.apply(lambda leaf: leaf[0], steps.extras["state"])
        if with_obs:
            require_draw_room(self.store.lanes, len(self._valid), 2 * self.obs_bytes, self.device, "num_envs")
            steps.obs, steps.next_obs = map(self._gather, self.addresses.unflatten(1, self._valid.shape))
        return steps if ages is None else timed(steps, ages)

    def _has_plain_values(self, agent: object) -> bool:
        """Whether each step has one value, for which the agent needs no more than that step's observation."""
        extras = self.columns["extras"]
        if "state" in extras or VECTOR_REWARD in extras or isinstance(self.columns["value"], Mapping):
            return False
        return callable(getattr(agent, "value", None)) or not callable(getattr(agent, "evaluate", None))

    def _copy_observations(self, columns: dict[str, Nest], addresses: Tensor) -> tuple[Nest, Tensor]:
        """A table of every `obs`, then of each `next_obs` that is not the next step's `obs`; and addresses in that."""
        store = self.store
        require_draw_room(store.lanes, len(self._valid), store.schema.read_width, store.device, "num_envs")
        goes_on = columns["valid"].roll(-1, 0) & ~ends(columns["terminated"], columns["truncated"])
        goes_on[-1] = False
        last = (columns["valid"] & ~goes_on).flatten().nonzero()[:, 0]
        steps = goes_on.numel()
        if len(last) > self._room:  # With room to spare, the table keeps its shape from round to round.
            self._room = max(2 * len(last), steps // 16)
        spare = last.new_full((min(self._room, steps) - len(last),), -1)
        table = store.gather(obs_at=torch.cat([addresses[0], addresses[1][last], spare]))[1]
        rows = torch.arange(2 * steps, device=store.device)
        successors = rows[:steps] + store.lanes * goes_on.flatten()
        successors[last] = rows[steps : steps + len(last)]
        return table, torch.stack([rows[:steps], successors])

    def _kept(self, name: str, fresh: Nest) -> Nest:
        """`fresh` on the device, and in a round of the planned shape where the last such round had it."""
        if self._is_fixed:
            self._fixed[name] = refilled(self._fixed.get(name), fresh, self.device)
            return self._fixed[name]
        return fresh if self.device == self.store.device else transfer.moved(fresh, self.device)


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
        """Also the length of a sequence."""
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


def _sequence_places(first: np.ndarray, valid: np.ndarray, length: int) -> np.ndarray:
    t = np.arange(len(valid))[:, None]
    began = np.maximum.accumulate(np.where(first, t, 0))
    start, lane = np.argwhere(valid & ((t - began) % length == 0)).T[..., None]
    require_draw_room(len(start), length + 1, 0, nest.CPU, "the round's sequences")
    offset = np.arange(length + 1)
    t = np.minimum(start + offset, len(valid) - 1)
    inside = (offset < length) & (start + offset < len(valid)) & valid[t, lane] & (began[t, lane] == began[start, lane])
    return np.where(inside, t * valid.shape[1] + lane, -1)
