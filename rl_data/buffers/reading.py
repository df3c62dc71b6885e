"""Turns sampled indices into a batch: `Transitions` of single steps, or `Sequences` that start at them."""

import copy
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import VECTOR_REWARD, Sequences, Steps, Transitions
from rl_data.boundary import ends
from rl_data.buffers import assembly
from rl_data.buffers.assembly import row_numbers
from rl_data.buffers.estimator_traits import ignores_episode_ends, reads_obs, reads_to_episode_end
from rl_data.buffers.extras import with_targets
from rl_data.buffers.hindsight import Hindsight
from rl_data.buffers.index_sampler import SampledIndices, ones_if_none
from rl_data.buffers.partition import Partition
from rl_data.buffers.state_dtypes import StateDtypes
from rl_data.buffers.windows import SequenceSpec, rows_to_episode_end
from rl_data.nest import Nest
from rl_data.returns.estimators import NStep, Retrace, VTrace, fusable
from rl_data.returns.info import Info
from rl_data.returns.protocol import Estimator, Targets, discount_infos, estimate, parts_of
from rl_data.returns.streams import Streams, merged, streams_of, with_successors
from rl_data.settings import SettingError
from rl_data.storage.index import Window
from rl_data.storage.kernels import NO_STEP
from rl_data.storage.ops.host import MAX_SUMMED, HostStore
from rl_data.storage.room import require_draw_room
from rl_data.storage.store import Store

_RAW = NStep(1, 1.0)  # The targets of a draw without an estimator.
_first_row = itemgetter(0)


class Reader(NamedTuple):
    """Reads batches from a replay buffer's partitions.

    Attributes:
        with_steps: whether each batch also gets the raw `steps` behind it.
        capacity: the buffer's. No window needs more rows.
        rng: chooses hindsight's goals.
    """

    live: Partition | None
    demos: Partition | None
    with_steps: bool
    capacity: int
    state_dtypes: StateDtypes
    hindsight: Hindsight | None
    rng: np.random.Generator

    def batch(
        self, chosen: SampledIndices, spec: SequenceSpec | None, estimator: Estimator | None, agent: object
    ) -> Transitions | Sequences:
        """Single steps, each field `[B, ...]`; or, given a `spec`, sequences, each field `[T, B, ...]`."""
        if spec is not None:
            return self._sequences(chosen, spec, estimator, agent)
        if self._store_can_sum(estimator) and not (self.live and self.live.states):
            batch = self._nstep_transitions(chosen, estimator)
        elif isinstance(estimator, Streams):
            batch = self._stream_transitions(chosen, estimator, agent)
        else:
            batch = self._estimated_transitions(chosen, estimator, agent)
        if "weight" in batch.extras:
            batch.weight *= batch.extras.pop("weight")
        return batch

    # Single steps

    def _nstep_transitions(self, chosen: SampledIndices, estimator: NStep | None) -> Transitions:
        """Plain n-step sums or raw steps, which a store computes while it gathers."""
        sums = estimator or _RAW
        batches = []
        for partition, index in chosen.by_partition:
            batch = partition.store.nstep(index, sums.n, sums.gamma)  # type: ignore[arg-type]
            if self.live is not None and self.demos is not None:
                assembly.add_missing_extras(batch.extras, (len(index),), self.live, self.demos)
            if estimator is None:
                _add_raw_fields(batch, partition.store.index.window(batch.index, 0, 1, 1))
            batches.append(batch)
        batch = batches[0] if chosen.order is None else assembly.merged_rows(batches, chosen.order)
        if self.demos is not None:
            batch.index = nest.as_tensor(chosen.index)
            batch.extras["demo"] = batch.index < 0
        if chosen.weight is not None:
            batch.weight = chosen.weight
        return batch

    def _stream_transitions(self, chosen: SampledIndices, estimator: Streams, agent: object) -> Transitions:
        """Each stream reads a window of its own length. With hindsight, all streams get the same goals."""
        main, *others = estimator.streams.values()
        batches = [
            self._with_same_goals()._replace(with_steps=False)._estimated_transitions(chosen, stream, agent)
            for stream in others
        ]
        batch = self._estimated_transitions(chosen, main, agent)
        for other in batches:
            batch.streams = (batch.streams or {}) | (other.streams or {})
            batch.time = other.time if batch.time is None else batch.time
        return batch

    def _estimated_transitions(self, chosen: SampledIndices, estimator: Estimator | None, agent: object) -> Transitions:
        """Read a window `[horizon, B]` from each step on, run the estimator on it, and serve its first row."""
        is_raw = estimator is None
        estimator = estimator or _RAW
        self._check(estimator)
        across = ignores_episode_ends(estimator)
        to_end = reads_to_episode_end(estimator)
        horizon = _rows_to_episode_end(chosen) if to_end else estimator.horizon or 1
        horizon = horizon if self.with_steps else min(horizon, self.capacity)
        rows = horizon + (self.with_steps or across)
        with_obs = bool(self.with_steps or self.hindsight) or reads_obs(estimator)
        steps = self._steps(chosen, SequenceSpec(0, rows, across, single=True), with_obs, with_obs, to_end)
        served_steps = steps if self.with_steps else None
        if across:
            steps = _linked_across_episodes(steps)
        if rows > horizon:
            steps = assembly.first_rows(steps, horizon)
        targets = nest.apply(_first_row, estimate(estimator, steps, agent))
        span = targets.pop("span") if "span" in targets else steps.valid.sum(0)
        returns = targets.pop("returns")
        discount = targets.pop("discount") if "discount" in targets else torch.zeros_like(returns)
        policy_outputs = _policy_outputs(steps)
        stored = nest.apply(_first_row, policy_outputs | steps.extras)
        if "weight" in stored and "weight" in targets:  # Both scale the batch's weight.
            targets["weight"] = targets["weight"] * stored.pop("weight")
        extras = {name: stored.pop(name) for name in policy_outputs} | with_targets(stored, targets)
        if with_obs:
            obs = nest.apply(_first_row, steps.obs)
            next_obs = nest.apply(itemgetter((span - 1, torch.arange(len(span), device=span.device))), steps.next_obs)
        else:
            obs, next_obs = _window_end_obs(chosen, span)
        index = nest.as_tensor(chosen.index)
        weight = ones_if_none(chosen.weight, index)
        batch = Transitions(obs, steps.action[0], returns, discount, next_obs, weight, index, extras, served_steps)
        if is_raw:
            _add_raw_fields(batch, steps)
        return assembly.with_target_fields(batch)

    # Sequences

    def _sequences(
        self, chosen: SampledIndices, spec: SequenceSpec, estimator: Estimator | None, agent: object
    ) -> Sequences:
        is_raw = estimator is None
        estimator = estimator or _RAW
        self._check(estimator)
        read = spec if spec.across else spec._replace(look_ahead=min(estimator.horizon or 1, self.capacity) - 1)
        if (batch := self._nstep_sequences(chosen, read, estimator)) is not None:
            return batch
        serves_next_obs = spec.across and not (is_raw and spec.last_obs)
        with_next_obs = self.with_steps or serves_next_obs or (not fusable(estimator) and reads_obs(estimator))
        rereader = self._with_same_goals()
        steps = self._steps(chosen, read, True, with_next_obs)
        mask = steps.valid.clone()
        mask[: spec.burn_in].fill_(False)
        mask[spec.burn_in + spec.length :].fill_(False)
        linked = None
        if ignores_episode_ends(estimator):
            longer = self._steps(chosen, spec._replace(length=spec.length + 1), True, True)
            linked = assembly.first_rows(_linked_across_episodes(longer), len(mask))
            mask &= linked.valid
        targets = rereader._sequence_targets(chosen, spec, estimator, steps, linked, agent)
        index = nest.as_tensor(chosen.index)
        batch = assembly.sequences(steps, targets, mask, ones_if_none(chosen.weight, index), index)
        batch.step_index = self._step_index(steps.valid, index, spec)
        if spec.across and batch.next_index is not None:
            if serves_next_obs:
                batch.next_obs = assembly.bootstrap_obs(steps.next_obs, batch.next_index - row_numbers(mask))
            batch.next_index = None
        batch.steps = steps if self.with_steps else None
        return assembly.with_target_fields(batch, steps.next_obs if spec.across else None)

    def _nstep_sequences(self, chosen: SampledIndices, spec: SequenceSpec, estimator: Estimator) -> Sequences | None:
        """The fast path: one numba kernel makes the whole batch. None if that kernel does not cover this case."""
        partition, index = chosen.by_partition[0]
        store = partition.store
        if self.demos or spec.across or not isinstance(store, HostStore) or store.allocator.compress:
            return None
        if not self._store_can_sum(estimator) or estimator is None or estimator.n > MAX_SUMMED:
            return None
        require_room(partition, len(index), spec.rows)
        shape = spec.burn_in, spec.length, spec.length + spec.look_ahead
        batch, first_slots = store.sequences(nest.to_numpy(index), *shape, estimator.n, estimator.gamma)  # type: ignore[arg-type]
        if partition.states:
            state = partition.states.get(torch.from_numpy(first_slots))
            batch.state = self.state_dtypes.decode(state) if self.state_dtypes.names else state
        if chosen.weight is not None:
            batch.weight = chosen.weight
        return batch

    def _sequence_targets(
        self,
        chosen: SampledIndices,
        spec: SequenceSpec,
        estimator: Estimator,
        steps: Steps,
        linked: Steps | None,
        agent: object,
    ) -> Targets:
        """The targets of the batch's `steps`, `[T, B]`. Streams with `episodic=False` are estimated on `linked`."""
        if fusable(estimator) or not (reads_to_episode_end(estimator) or ignores_episode_ends(estimator)):
            return estimate(estimator, steps, agent)
        if isinstance(estimator, Streams):
            streams = estimator.streams.values()
            return merged([self._sequence_targets(chosen, spec, stream, steps, linked, agent) for stream in streams])
        if linked is not None and ignores_episode_ends(estimator):
            return estimate(estimator, linked, agent)
        # Across episodes, the sequence's last step may begin a long episode, and `last_obs` may double the rows before.
        last = (spec.length - 1) * spec.across
        length = max(_rows_to_episode_end(chosen, last) + 2 * last, len(steps.valid))
        with_obs = reads_obs(estimator)
        longer = self._with_same_goals()._steps(chosen, spec._replace(length=length), with_obs, with_obs, True)
        return dict(assembly.masked(estimate(estimator, longer, agent), steps.valid))

    def _step_index(self, has_step: Tensor, index: Tensor, spec: SequenceSpec) -> Tensor:
        """int64 `[T, B]`: the index of each row's step, for sequences whose learning parts start at `index`, `[B]`."""
        distance = has_step.cumsum(0) - 1 if spec.last_obs else row_numbers(has_step) - spec.burn_in
        lanes = 1 if self.live is None else self.live.store.lanes
        stride = torch.where(index < 0, -1, lanes)  # The indices of demonstrations count down.
        return torch.where(has_step, index + distance * stride, NO_STEP)

    # Both

    def _steps(
        self, chosen: SampledIndices, spec: SequenceSpec, obs: bool, next_obs: bool, time: bool = False
    ) -> Steps:
        """The raw steps `[T, B]` in the batch's order. They have the same fields whichever partitions were drawn.

        `obs`, `next_obs` and `time` say whether to read those too.
        """
        require_room(self.live or self.demos, len(chosen.index), spec.rows, obs)
        relabels = self.hindsight is not None
        pieces = []
        for partition, own_index in chosen.by_partition:
            store = partition.store
            index = nest.as_tensor(own_index)
            window = spec.window(store.index, index)
            steps = store.steps(window, obs or relabels, next_obs or relabels)
            if partition.states:
                first = window.slots
                if spec.burn_in:  # Skip the padding before an episode's start.
                    first = first.gather(0, (first[: spec.burn_in] < 0).sum(0, keepdim=True))
                steps.state = partition.states.get(first[0])
            if self.hindsight:
                steps = self.hindsight.relabel(steps, store, index, self.rng, None if spec.single else spec.burn_in)
            if time:
                steps = assembly.with_time(steps, store.index.ages(window.slots))
            pieces.append(_with_all_fields(steps, self.live, self.demos) if self.live and self.demos else steps)
        steps = pieces[0] if chosen.order is None else assembly.merged_rows(pieces, chosen.order)
        steps.replayed = True
        if self.state_dtypes.names:
            steps.state = self.state_dtypes.decode(steps.state)
        if self.demos is not None:
            steps.extras["demo"] = steps.valid & (nest.as_tensor(chosen.index) < 0)
        return steps

    @property
    def _has_vector_reward(self) -> bool:
        partition = self.live or self.demos
        return partition is not None and VECTOR_REWARD in partition.store.schema.columns.template

    def _store_can_sum(self, estimator: Estimator | None) -> TypeGuard[NStep | None]:
        """Whether the targets are plain sums of the stored rewards."""
        is_plain = estimator is None or fusable(estimator)
        return is_plain and not (self.hindsight or self.with_steps or self._has_vector_reward)

    def _with_same_goals(self) -> "Reader":
        """A reader whose next read draws the same hindsight goals as this reader's next read."""
        return self._replace(rng=copy.deepcopy(self.rng)) if self.hindsight else self

    def _check(self, estimator: Estimator) -> None:
        if self.demos is not None:
            _check_demonstrations(estimator, self.demos.store, self.live.store if self.live else None)
        if self.hindsight and (self._has_vector_reward or ignores_episode_ends(estimator)):
            raise SettingError(
                "hindsight relabels one reward within an episode: no vector reward, and no episodic=False"
            )


def add_future(
    batch: Transitions | Sequences,
    scale: float,
    live: Partition | None,
    demos: Partition | None,
    rng: np.random.Generator,
) -> None:
    """Set `batch.future_obs` and `batch.future_steps`. See `Store.future` for `scale`."""
    index = batch.step_index
    assert index is not None
    is_time_major = isinstance(batch, Sequences)
    flat = index.flatten() if is_time_major else index
    found = live.store.future(flat, rng, scale) if live else None
    if demos:
        of_demos = demos.store.future(~flat, rng, scale)
        found = nest.where(flat < 0, of_demos, found) if found else of_demos
    if is_time_major:
        found = nest.apply(lambda leaf: leaf.unflatten(0, index.shape), found)
    assert found
    batch.future_obs, batch.future_steps = found


def require_room(partition: Partition | None, batch_size: int, rows: int, with_obs: bool = True) -> None:
    """Refuse to read `[rows, batch_size]` steps from `partition` if they would not fit in memory."""
    assert partition is not None
    schema = partition.store.schema
    width = schema.read_width if with_obs else schema.width - schema.obs.stop
    require_draw_room(batch_size, rows, width, partition.store.device)


def _linked_across_episodes(steps: Steps) -> Steps:
    """`steps`, `[T + 1, B]`, for a stream with `episodic=False`. The last row only supplies a successor.

    A step that ends an episode leads to the next episode's first observation. If that is not stored yet, the step
    becomes padding, and the rows before it bootstrap from its `obs`.
    """
    is_waiting = ends(steps.terminated, steps.truncated) & ~steps.valid.roll(-1, 0)
    return replace(with_successors(steps), valid=steps.valid & ~is_waiting)


def _window_end_obs(chosen: SampledIndices, span: Tensor) -> tuple[Nest, Nest]:
    """Each leaf `[B, ...]`: the `obs` of each chosen step, and the `next_obs` at the end of its `span`, `[B]`."""
    sizes = [len(index) for _, index in chosen.by_partition]
    if chosen.order is not None:
        span = span.new_ones(sum(sizes)).scatter_(0, chosen.order, span)
    pieces = []
    for (partition, index), own_span in zip(chosen.by_partition, span.split_with_sizes(sizes), strict=True):
        store = partition.store
        first = store.index.slots_of(nest.as_tensor(index))
        last = store.index.slots_of(nest.as_tensor(index) + (own_span - 1) * store.lanes)
        pieces.append(store.gather(None, 2 * first, 2 * last + 1)[1:])
    if chosen.order is None:
        return pieces[0]
    obs, next_obs = nest.apply(lambda *leaves: torch.cat(leaves)[chosen.order], *pieces)
    return obs, next_obs


def _rows_to_episode_end(chosen: SampledIndices, skip: int = 0) -> int:
    """Enough rows to read from `skip` steps after each chosen step to the end of that episode."""
    stores = [(partition.store, nest.as_tensor(index)) for partition, index in chosen.by_partition]
    return max(rows_to_episode_end(store.index, index + skip * store.lanes) for store, index in stores)


def _add_raw_fields(batch: Transitions, window: Window | Steps) -> None:
    """Give a batch of raw steps its reward, and its flags from the first row of `window`."""
    batch.reward = batch.returns.clone()
    batch.terminated = window.terminated[0]
    batch.truncated = window.truncated[0]


def _check_demonstrations(estimator: Estimator, demos: Store, live: Store | None) -> None:
    """Refuse demonstrations that lack a field which `estimator` reads, where filling in zeros would be wrong."""
    stored = demos.schema.columns.template
    if live is not None and (VECTOR_REWARD in stored) != (VECTOR_REWARD in live.schema.columns.template):
        raise SettingError("the reward is a vector in only one of the demonstrations and the live steps")
    for info in discount_infos(estimator):
        if live is not None and (info.key in stored) != (info.key in live.schema.columns.template):
            raise SettingError(
                f"only one of the demonstrations and the live steps has the discount {info.key!r}: give it to both"
            )
    for stream in streams_of(estimator):
        source = stream.source
        if isinstance(source, Info) and source.default != 0 and source.key not in stored:
            raise SettingError(
                f"stream {stream.name!r} is paid from {source.key!r}, which the demonstrations do not hold. Name it in "
                "their info_keys, or give Info the default 0"
            )
    # With discrete actions, a `log_prob` of 0 turns Retrace into Tree Backup, which is right for any behaviour policy.
    is_discrete = all(field.dtype.kind != "f" for field in demos.schema.action)
    for part in parts_of(estimator) if "log_prob" not in stored else ():
        if isinstance(part, VTrace) or (isinstance(part, Retrace) and not is_discrete):
            raise SettingError(
                f"{type(part).__name__} needs the log_prob of each action, which the demonstrations do not hold. Name "
                "it in their info_keys, or use estimator=nstep"
            )


def _policy_outputs(steps: Steps) -> dict[str, Nest]:
    """The stored `log_prob` and `value`, where there are any."""
    return {name: kept for name, kept in (("log_prob", steps.log_prob), ("value", steps.value)) if kept is not None}


def _with_all_fields(steps: Steps, live: Partition, demos: Partition) -> Steps:
    """`steps` of one partition, `[T, B]`, with fillers for the fields that only the other partition has."""
    extras = steps.extras | _policy_outputs(steps)
    assembly.add_missing_extras(extras, tuple(steps.valid.shape), live, demos)
    state = steps.state if steps.state is not None or live.states is None else live.states.zeros(steps.valid.shape[1])
    log_prob = extras.pop("log_prob", None)
    value = extras.pop("value", None)
    return replace(steps, extras=extras, log_prob=log_prob, value=value, state=state)
