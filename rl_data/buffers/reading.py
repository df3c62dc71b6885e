"""From chosen steps to a batch: `Transitions` of single steps, or `Sequences` that start at them."""

import copy
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import VECTOR_REWARD, Sequences, Steps, Transitions
from rl_data.boundary import ends, same_episode
from rl_data.buffers import assembly
from rl_data.buffers.assembly import row_numbers
from rl_data.buffers.estimators import crosses, reads_obs, to_the_end
from rl_data.buffers.extras import with_targets
from rl_data.buffers.hindsight import Hindsight
from rl_data.buffers.index_sampler import SampledIndices, ones_if_none
from rl_data.buffers.partition import Partition
from rl_data.nest import Nest
from rl_data.returns.estimators import NStep, fusable
from rl_data.returns.protocol import Estimator, Targets, estimate
from rl_data.returns.streams import Info, Streams, merged, streams_of, successors
from rl_data.settings import SettingError
from rl_data.storage.index import Index, Window
from rl_data.storage.kernels import NO_STEP
from rl_data.storage.ops.host import MAX_SUMMED, HostStore
from rl_data.storage.room import require_draw_room
from rl_data.storage.store import Store

_RAW = NStep(1, 1.0)
_first_row = itemgetter(0)


class SequenceSpec(NamedTuple):
    """The rows of a sequence, or with `single` those of one step's window. Across episodes, none looks ahead."""

    burn_in: int
    length: int
    across: bool = False
    last_obs: bool = False
    look_ahead: int = 0
    single: bool = False

    @property
    def rows(self) -> int:
        """`T`. Within an episode, a sequence's last row is no step: it holds the observation that came last."""
        return self.burn_in + self.length + self.look_ahead + (not (self.across or self.single))

    def window(self, index: Index, starts: Tensor) -> Window:
        """`[T, B]`: the sequences whose learning parts start at `starts`, `[B]`."""
        window = index.window(starts, self.burn_in, self.length + self.look_ahead, self.rows, self.across)
        return _with_last_obs_rows(window) if self.last_obs else window


class Reader(NamedTuple):
    """Reads a replay buffer's parts. With `with_steps`, each batch has the raw `steps` behind it."""

    live: Partition | None
    demos: Partition | None
    with_steps: bool
    capacity: int
    hindsight: Hindsight | None
    rng: np.random.Generator

    def batch(
        self, choice: SampledIndices, spec: SequenceSpec | None, estimator: Estimator | None, agent: object
    ) -> Transitions | Sequences:
        """Single steps, each field `[B, ...]`; or with a `spec` sequences, `[T, B, ...]`."""
        if spec is not None:
            return self._sequences(choice, spec, estimator, agent)
        if self._store_sums(estimator) and not (self.live and self.live.states):
            batch = self._summed(choice, estimator)
        elif isinstance(estimator, Streams):
            batch = self._stream_by_stream(choice, estimator, agent)
        else:
            batch = self._estimated(choice, estimator, agent)
        if "weight" in batch.extras:
            batch.weight *= batch.extras.pop("weight")
        return batch

    def _sequences(
        self, choice: SampledIndices, spec: SequenceSpec, estimator: Estimator | None, agent: object
    ) -> Sequences:
        raw = estimator is None
        estimator = estimator or _RAW
        self._check(estimator)
        read = spec if spec.across else spec._replace(look_ahead=min(estimator.horizon or 1, self.capacity) - 1)
        if batch := self._summed_sequences(choice, read, estimator):
            return batch
        serves_next_obs = spec.across and not (raw and spec.last_obs)
        with_next_obs = self.with_steps or serves_next_obs or (not fusable(estimator) and reads_obs(estimator))
        again = self._with_same_goals()
        steps = self._steps(choice, read, True, with_next_obs)
        index = nest.as_tensor(choice.index)
        mask = steps.valid.clone()
        mask[: spec.burn_in].fill_(False)
        mask[spec.burn_in + spec.length :].fill_(False)
        targets = again._sequence_targets(choice, spec, estimator, steps, agent)
        batch = assembly.sequences(steps, targets, mask, ones_if_none(choice.weight, index), index)
        batch.step_index = self._step_index(steps.valid, index, spec)
        if spec.across and batch.next_index is not None:
            if serves_next_obs:
                batch.next_obs = assembly.bootstrap_obs(steps.next_obs, batch.next_index - row_numbers(mask))
            batch.next_index = None
        batch.steps = steps if self.with_steps else None
        return assembly.lifted(batch, steps.next_obs if spec.across else None)

    @property
    def _vector(self) -> bool:
        part = self.live or self.demos
        return part is not None and VECTOR_REWARD in part.store.schema.columns.template

    def _store_sums(self, estimator: Estimator | None) -> TypeGuard[NStep | None]:
        """Whether the targets are plain sums of the stored rewards, which a store can compute as it gathers."""
        return (estimator is None or fusable(estimator)) and not (self.hindsight or self.with_steps or self._vector)

    def _with_same_goals(self) -> "Reader":
        """A reader whose next read gets the goals that the next read of this one will."""
        return self._replace(rng=copy.deepcopy(self.rng)) if self.hindsight else self

    def _summed_sequences(self, choice: SampledIndices, spec: SequenceSpec, estimator: Estimator) -> Sequences | None:
        """The whole batch from one kernel. None unless it is of the kind that the host has a kernel for."""
        part, index = choice.parts[0]
        store = part.store
        if self.demos or spec.across or not isinstance(store, HostStore) or store.place.compress:
            return None
        if not self._store_sums(estimator) or estimator is None or estimator.n > MAX_SUMMED:
            return None
        require_room(part, len(index), spec.rows)
        shape = spec.burn_in, spec.length, spec.length + spec.look_ahead
        batch, first = store.sequences(nest.to_numpy(index), *shape, estimator.n, estimator.gamma)
        if part.states:
            batch.state = part.states.get(torch.from_numpy(first))
        if choice.weight is not None:
            batch.weight = choice.weight
        return batch

    def _sequence_targets(
        self, choice: SampledIndices, spec: SequenceSpec, estimator: Estimator, steps: Steps, agent: object
    ) -> Targets:
        """The targets of `steps`, the batch's. Some estimators need to see later ones too."""
        rows = len(steps.valid)
        if fusable(estimator) or not (to_the_end(estimator) or crosses(estimator)):
            return estimate(estimator, steps, agent)
        if isinstance(estimator, Streams):
            streams = estimator.streams.values()
            return merged([self._sequence_targets(choice, spec, stream, steps, agent) for stream in streams])
        if crosses(estimator):
            longer = self._steps(choice, spec._replace(length=spec.length + 1), True, True)
            longer.around = {"successor": successors(longer)}
            return estimate(estimator, assembly.first_rows(longer, rows), agent)
        # The last step that a sequence across episodes can have may begin a long one. Rows of `last_obs` push it back.
        last = (spec.length - 1) * spec.across
        more = _reach(choice, last) + 2 * last
        with_obs = reads_obs(estimator)
        longer = self._with_same_goals()._steps(choice, spec._replace(length=max(more, rows)), with_obs, with_obs, True)
        return dict(assembly.cut_to(estimate(estimator, longer, agent), steps.valid))

    def _stream_by_stream(self, choice: SampledIndices, estimator: Streams, agent: object) -> Transitions:
        """Each stream reads a window of its own. With hindsight, all draw the same goals."""
        main, *others = estimator.streams.values()
        batches = [
            self._with_same_goals()._replace(with_steps=False)._estimated(choice, each, agent) for each in others
        ]
        batch = self._estimated(choice, main, agent)
        for other in batches:
            batch.streams = (batch.streams or {}) | (other.streams or {})
            batch.time = other.time if batch.time is None else batch.time
        return batch

    def _check(self, estimator: Estimator) -> None:
        if self.demos is not None:
            _require_infos(estimator, self.demos.store, self.live.store if self.live else None)
        if self.hindsight and (self._vector or crosses(estimator)):
            raise SettingError(
                "hindsight relabels one reward within an episode: no vector reward, and no episodic=False"
            )

    def _summed(self, choice: SampledIndices, estimator: NStep | None) -> Transitions:
        """Plain n-step sums, or raw steps."""
        sums = estimator or _RAW
        batches = []
        for part, index in choice.parts:
            batch = part.store.nstep(index, sums.n, sums.gamma)
            if self.live is not None and self.demos is not None:
                assembly.fill_in(batch.extras, (len(index),), self.live, self.demos)
            if estimator is None:
                _add_raw(batch, part.store.index.window(batch.index, 0, 1, 1))
            batches.append(batch)
        batch = batches[0] if choice.order is None else assembly.joined(batches, choice.order)
        if self.demos is not None:
            batch.index = nest.as_tensor(choice.index)
            batch.extras["demo"] = batch.index < 0
        if choice.weight is not None:
            batch.weight = choice.weight
        return batch

    def _estimated(self, choice: SampledIndices, estimator: Estimator | None, agent: object) -> Transitions:
        """Read each step's window, `[horizon, B]`, let the estimator see it, and serve its first row."""
        raw = estimator is None
        estimator = estimator or _RAW
        self._check(estimator)
        across = crosses(estimator)
        whole = to_the_end(estimator)
        horizon = _reach(choice) if whole else estimator.horizon or 1
        horizon = horizon if self.with_steps else min(horizon, self.capacity)
        rows = horizon + (self.with_steps or across)
        with_obs = bool(self.with_steps or self.hindsight or len(choice.parts) > 1) or reads_obs(estimator)
        steps = self._steps(choice, SequenceSpec(0, rows, across, single=True), with_obs, with_obs, whole)
        served = steps if self.with_steps else None
        if across:
            steps = replace(steps, around={"successor": successors(steps)})
        if rows > horizon:
            steps = assembly.first_rows(steps, horizon)
        targets = nest.apply(_first_row, estimate(estimator, steps, agent))
        span = targets.pop("span") if "span" in targets else steps.valid.sum(0)
        returns = targets.pop("returns")
        discount = targets.pop("discount") if "discount" in targets else torch.zeros_like(returns)
        acted = _acted(steps)
        stored = nest.apply(_first_row, acted | steps.extras)
        if "weight" in stored and "weight" in targets:  # Both scale the batch's weight.
            targets["weight"] = targets["weight"] * stored.pop("weight")
        extras = {name: stored.pop(name) for name in acted} | with_targets(stored, targets)
        if with_obs:
            obs = nest.apply(_first_row, steps.obs)
            next_obs = nest.apply(itemgetter((span - 1, torch.arange(len(span), device=span.device))), steps.next_obs)
        else:
            [(part, own)] = choice.parts
            first = part.store.index.slots_of(nest.as_tensor(own))
            last = part.store.index.slots_of(nest.as_tensor(own) + (span - 1) * part.store.lanes)
            _, obs, next_obs = part.store.gather(None, 2 * first, 2 * last + 1)
        index = nest.as_tensor(choice.index)
        weight = ones_if_none(choice.weight, index)
        batch = Transitions(obs, steps.action[0], returns, discount, next_obs, weight, index, extras, served)
        if raw:
            _add_raw(batch, steps)
        return assembly.lifted(batch)

    def _steps(
        self, choice: SampledIndices, spec: SequenceSpec, obs: bool, next_obs: bool, time: bool = False
    ) -> Steps:
        """`[T, B]`, in the batch's order, and with the same fields whichever parts were drawn."""
        require_room(self.live or self.demos, len(choice.index), spec.rows, obs)
        relabels = self.hindsight is not None
        parts = []
        for part, chosen in choice.parts:
            index = nest.as_tensor(chosen)
            window = spec.window(part.store.index, index)
            steps = part.store.steps(window, obs or relabels, next_obs or relabels)
            if part.states:
                first = window.slots
                if spec.burn_in:  # Padding may come first.
                    first = first.gather(0, (first[: spec.burn_in] < 0).sum(0, keepdim=True))
                steps.state = part.states.get(first[0])
            if self.hindsight:
                steps = self.hindsight.relabel(
                    steps, part.store, index, self.rng, None if spec.single else spec.burn_in
                )
            if time:
                steps = assembly.timed(steps, part.store.index.ages(window.slots))
            parts.append(_filled_in(steps, self.live, self.demos) if self.live and self.demos else steps)
        steps = parts[0] if choice.order is None else assembly.joined(parts, choice.order)
        steps.replayed = True
        if self.demos is not None:
            steps.extras["demo"] = steps.valid & (nest.as_tensor(choice.index) < 0)
        return steps

    def _step_index(self, has_step: Tensor, index: Tensor, spec: SequenceSpec) -> Tensor:
        """int64 `[T, B]`: the index of each row's step, for sequences whose learning parts start at `index`, `[B]`."""
        distance = has_step.cumsum(0) - 1 if spec.last_obs else row_numbers(has_step) - spec.burn_in
        lanes = 1 if self.live is None else self.live.store.lanes
        stride = torch.where(index < 0, -1, lanes)  # The indices of demonstrations count down.
        return torch.where(has_step, index + distance * stride, NO_STEP)


def require_room(part: Partition | None, batch_size: int, rows: int, with_obs: bool = True) -> None:
    """Refuse a read of `[rows, batch_size]` steps like those of `part` that would not fit in memory."""
    assert part is not None
    schema = part.store.schema
    width = schema.read_width if with_obs else schema.width - schema.obs.stop
    require_draw_room(batch_size, rows, width, part.store.device)


def _add_raw(batch: Transitions, rows: Window | Steps) -> None:
    """Give a batch of raw steps its reward and flags, from the first of `rows`."""
    batch.reward = batch.returns.clone()
    batch.terminated = rows.terminated[0]
    batch.truncated = rows.truncated[0]


def _with_last_obs_rows(window: Window) -> Window:
    """`window`, with a row that holds only an observation after each episode's last step. As many rows drop out."""
    rows = len(window.valid)
    stops = ends(window.terminated, window.truncated).long()
    places = row_numbers(stops) + stops.cumsum(0) - stops
    has_step = window.valid.new_zeros(2 * rows, stops.shape[1]).scatter_(0, places, window.valid)[:rows]
    source = (has_step.cumsum(0) - 1).clamp(min=0)  # The row's step, or else the one before it.
    slots = window.slots.gather(0, source)
    follows_step = has_step.roll(1, 0) & (row_numbers(stops) > 0)
    return Window(
        slots=torch.where(has_step, slots, -1),
        addresses=torch.where(has_step, 2 * slots, torch.where(follows_step, 2 * slots + 1, -1)),
        reward=torch.where(has_step, window.reward.gather(0, source), 0.0),
        terminated=has_step & window.terminated.gather(0, source),
        truncated=has_step & window.truncated.gather(0, source),
        first=has_step & window.first.gather(0, source),
        valid=has_step,
    )


def _reach(choice: SampledIndices, skip: int = 0) -> int:
    """Enough rows to read from `skip` steps after each chosen one to the last held step of that episode.

    It looks at a few dozen steps for each, and waits for a device.
    """
    rows = 1
    for part, starts in choice.parts:
        index = part.store.index
        bounds = _bounds(index.keep)
        distance = nest.to_device(bounds, index.device)[:, None]
        later = nest.as_tensor(starts) + (skip + distance) * index.lanes
        slots = index.slots_of(later.flatten()).view_as(later)
        ages = index.ages(slots)
        goes_on = (slots >= 0) & same_episode(ages, ages[0], distance)
        rows = max(rows, int(bounds[int(goes_on.any(1).sum())]))
    return rows


@lru_cache(16)
def _bounds(keep: int) -> np.ndarray:
    """0, then distances that each grow by a quarter, up to one at which no step is held."""
    bounds = [0]
    while bounds[-1] < keep:
        bounds.append(min(bounds[-1] + bounds[-1] // 4 + 1, keep))
    return np.array(bounds)


def _require_infos(estimator: Estimator, demos: Store, live: Store | None) -> None:
    """Refuse demonstrations that lack what a stream is paid from, where the zeros that fill the gap would be wrong."""
    if live is not None and len({VECTOR_REWARD in each.schema.columns.template for each in (demos, live)}) > 1:
        raise SettingError("the reward is a vector in only one of the demonstrations and the live steps")
    for stream in streams_of(estimator):
        source = stream.source
        if isinstance(source, Info) and source.default != 0 and source.key not in demos.schema.columns.template:
            raise SettingError(
                f"stream {stream.name!r} is paid from {source.key!r}, which the demonstrations do not hold. Name it in "
                "their info_keys, or give Info the default 0"
            )


def _acted(steps: Steps) -> dict[str, Nest]:
    return {name: kept for name, kept in (("log_prob", steps.log_prob), ("value", steps.value)) if kept is not None}


def _filled_in(steps: Steps, live: Partition, demos: Partition) -> Steps:
    """`steps` of one part, `[T, B]`, with the fields that only the other has."""
    extras = steps.extras | _acted(steps)
    assembly.fill_in(extras, tuple(steps.valid.shape), live, demos)
    state = steps.state if steps.state is not None or live.states is None else live.states.zeros(steps.valid.shape[1])
    log_prob = extras.pop("log_prob", None)
    value = extras.pop("value", None)
    return replace(steps, extras=extras, log_prob=log_prob, value=value, state=state)
