"""One on-policy round: its steps, read in place from the store, its targets, and the batches made from both."""

import weakref
from collections.abc import Mapping
from functools import partial
from operator import methodcaller

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import VECTOR_REWARD, Lazy, Samples, Sequences, Steps
from rl_data.boundary import ends
from rl_data.buffers.assembly import masked, sequences, with_target_fields, with_time
from rl_data.buffers.estimator_traits import ignores_episode_ends, reads_to_episode_end
from rl_data.buffers.extras import with_targets
from rl_data.buffers.state_dtypes import STATE_KEYS, StateDtypes
from rl_data.graphs.copies import refilled
from rl_data.graphs.recording import current
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.returns.estimators import TIME, BuiltIn, ReturnToGo
from rl_data.returns.group_relative import GROUP, SERVED
from rl_data.returns.protocol import Estimator, Targets, estimate
from rl_data.returns.streams import STREAMS, with_successors
from rl_data.storage.index import Window
from rl_data.storage.room import require_draw_room
from rl_data.storage.store import Store

_SAMPLE_FIELDS = ("action", "log_prob", "value", "returns", "advantage", "extras")
_flattened = methodcaller("flatten", 0, 1)


class Round:
    """The oldest steps of a store, served as items: single steps, or sequences within an episode.

    Observations stay in the store and are gathered for each batch. If the agent is on another device, they are copied
    there once, into `table`. One `Round` is reused for round after round. While graphs are on, it also reuses its
    tensors for rounds of the planned shape, so that captured graphs stay valid.

    Args:
        group_size: see `EpisodeBuffer`.

    Attributes:
        positions: where each item lies in the flattened steps: `[N]` for single steps, and `[N, length + 1]` for
            sequences, padded with -1.
        columns: the fields of `Steps` except the observations, each `[T, lanes, ...]`.
        addresses: int64 `[2, T * lanes]`: where each `obs` and each `next_obs` is, in the store or else in `table`.
    """

    columns: dict[str, Nest]
    table: Nest
    _targets: Targets
    _sample_fields: dict[str, Nest]  # Each `[T * lanes, ...]`.
    _steps: Steps | None

    def __init__(self, group_size: int | None = None) -> None:
        self.group_size = group_size
        self._static: dict[str, Nest] = {}  # The tensors that graphs read, which are refilled in place.
        self._spare_table_rows = 0  # For each `next_obs` that is not also some step's `obs`.
        self._most_rows = 0  # The longest round so far, which is known to fit in memory.
        self._lazy_next_obs: list[weakref.ref[Lazy]] = []  # Of the batches served.
        self.clear()

    def __getstate__(self) -> State:
        return {**vars(self), "_lazy_next_obs": []}  # A copy has served no batches.

    def begin(
        self,
        store: Store,
        taken: np.ndarray,
        length: int | None,
        device: torch.device,
        planned: int,
        state_dtypes: StateDtypes,
    ) -> None:
        """Begin a round of the oldest steps in `store`.

        Args:
            taken: `[lanes]`: how many steps of each lane.
            length: the most steps in a sequence. None serves single steps.
            device: the agent's.
            planned: the usual number of steps in a lane. Only rounds of that shape are captured in graphs.
        """
        self.store = store
        self.device = device
        self.obs_bytes = store.schema.frames * store.schema.obs.stop
        self._state_dtypes = state_dtypes
        self._valid = np.arange(taken.max())[:, None] < taken
        self._is_static = length is None and graphs.are_on(device) and bool((taken == planned).all())
        if len(self._valid) > self._most_rows:
            width = store.schema.width - store.schema.obs.stop
            require_draw_room(store.lanes, len(self._valid), width, store.device, "num_envs")
            self._most_rows = len(self._valid)
        captured = self._is_static and device == store.device
        columns, addresses, self._slots = graphs.run("estimate", self._read, key=self) if captured else self._read()
        if length is None:
            self.positions = np.flatnonzero(self._valid)
        else:
            self.positions = _sequence_positions(nest.to_numpy(columns["first"]), self._valid, length)
        if device != store.device:
            table, addresses = self._copy_observations(columns, addresses)
            self.table = self._on_device("table", table)
            columns, addresses = transfer.moved((columns, addresses), device)
        self.columns, self.addresses = self._on_device("steps", (columns, addresses))

    @property
    def steps(self) -> Steps:
        """The steps with their observations, `[T, lanes]`."""
        if self._steps is None:
            self._steps = self._as_steps(with_obs=True)
        return self._steps

    def estimate(self, estimator: Estimator, agent: object, replayed: bool, upcoming_obs: Nest) -> Targets:
        """The round's targets, each `[T, lanes, ...]`.

        Args:
            replayed: whether the round has been estimated before, so that the stored values are stale.
            upcoming_obs: see `OnPolicyBuffer`.
        """
        is_built_in = isinstance(estimator, BuiltIn)
        ages = following = None
        if isinstance(estimator, ReturnToGo) or (not is_built_in and reads_to_episode_end(estimator)):
            ages = nest.to_device(self.store.index.ages(self._slots), self.device)
        if not is_built_in and ignores_episode_ends(estimator):
            following = self._following_obs(upcoming_obs)
        self._estimating = estimator, agent
        try:
            return graphs.run("estimate", self._estimate, ages, following, replayed, key=(self, self._is_static))
        finally:
            del self._estimating

    def set_targets(self, targets: Targets) -> None:
        """Serve these targets from now on, each `[T, lanes, ...]`."""
        targets = dict(targets)
        if SERVED in targets:  # A sequence is served if its first step is.
            firsts = self.positions if self.positions.ndim == 1 else self.positions[:, 0]
            self.positions = self.positions[nest.to_numpy(targets.pop(SERVED)).ravel()[firsts]]
        self._targets = self._on_device("targets", targets)
        others = dict(self._targets)
        fields = self.columns | {"returns": others.pop("returns"), "advantage": others.pop("advantage")}
        fields["extras"] = with_targets(self._extras(), others) if others else self._extras()
        present = {name: fields[name] for name in _SAMPLE_FIELDS if fields[name] is not None}
        self._sample_fields = nest.apply(_flattened, present)

    def batch(self, items: np.ndarray) -> Samples | Sequences:
        """The batch of these `items`, `[B]`, which index `positions`."""
        self._batch_positions = self.positions[items]
        if self.positions.ndim > 1:
            return graphs.run("draw", self._sequences, nest.to_device(items, self.device), key=(self, "sequences"))
        batch = graphs.run("draw", self._samples, key=(self, self._is_static and len(items)))
        if batch.next_obs is None:
            lazy = batch.defer_next_obs(partial(self._next_obs, self._batch_positions))
            self._lazy_next_obs.append(weakref.ref(lazy))
        return batch

    def observations(self, places: Tensor | slice, successors: bool) -> Nest:
        """Each leaf `[N, ...]`: see `ObservationSource`."""
        return self._gather(self.addresses[int(successors)][places])

    def detach_batches(self) -> None:
        """Gather `next_obs` for the served batches that are still alive, before the round's steps are overwritten."""
        for reference in self._lazy_next_obs:
            if (lazy := reference()) is not None:
                lazy()
        self._lazy_next_obs = []

    def clear(self) -> None:
        """Free all that the next round does not reuse. Call `detach_batches` first."""
        self.columns = self._targets = self._sample_fields = {}
        self.table = self._steps = None

    # The functions that graphs capture

    def _read(self) -> tuple[dict[str, Nest], Tensor, Tensor]:
        """The `columns`, the `addresses` in the store, and the steps' slots."""
        store, rows = graphs.depends_on(lambda: (self.store, len(self._valid)))
        window = store.index.window(graphs.from_host(lambda: store.index.oldest, store.device), 0, rows, rows, True)
        if not self._valid.all():  # Leave out the steps that wait for a later round.
            valid = nest.to_device(self._valid, store.device)
            slots_and_addresses = [torch.where(valid, field, -1) for field in window[:2]]
            window = Window(*slots_and_addresses, *(field * valid for field in window[2:]))
        columns = vars(store.steps(window, obs=False, next_obs=False))
        del columns["on_policy"], columns["replayed"]
        if self._state_dtypes.names:
            extras = columns["extras"]
            extras |= {key: self._state_dtypes.decode(extras[key]) for key in STATE_KEYS if key in extras}
        return columns, torch.stack([window.addresses, 2 * window.slots + 1]).flatten(1), window.slots

    def _estimate(self, ages: Tensor | None, following: tuple[Nest, Tensor] | None, replayed: bool) -> Targets:
        if current.recording is not None:
            self._declare_tensors()
        estimator, agent = graphs.depends_on(lambda: self._estimating)
        if isinstance(estimator, BuiltIn) and estimator.only_asks_for_values and self._has_plain_values(agent):
            return estimator(self._as_steps(False, replayed, ages), agent, self)
        steps = self._as_steps(True, replayed, ages)
        return estimate(estimator, steps if following is None else with_successors(steps, following), agent)

    def _samples(self) -> Samples:
        if current.recording is None:
            positions = nest.to_device(self._batch_positions, self.device)
        else:
            self._declare_tensors(with_targets=True)
            positions = graphs.from_host(lambda: self._batch_positions, self.device)
        pick = methodcaller("index_select", 0, positions)
        fields: dict[str, Nest] = {"log_prob": None, "value": None, "extras": {}, "next_obs": None}
        for name, rows in self._sample_fields.items():
            if isinstance(rows, Tensor):
                fields[name] = pick(rows)
            elif rows:
                fields[name] = nest.apply(pick, rows)
        batch = Samples(self._gather(pick(self.addresses[0])), discount=torch.zeros_like(fields["returns"]), **fields)
        if STREAMS in batch.extras:  # Each stream refers to `next_obs`, so it cannot be lazy.
            batch.next_obs = self._gather(pick(self.addresses[1]))
        return with_target_fields(batch) if STREAMS in batch.extras or TIME in batch.extras else batch

    def _sequences(self, items: Tensor) -> Sequences:
        graphs.refuse("its sequences differ in number")
        rows = self._batch_positions.shape[1]
        require_draw_room(len(items), rows, self.obs_bytes, self.device, "the batch's sequences")
        positions = nest.to_device(self._batch_positions.T.copy(), self.device)
        has_step = positions >= 0
        wanted = self.columns | {"extras": self._extras()}, self._targets
        fields, targets = masked(nest.apply(lambda leaf: leaf.flatten(0, 1)[positions], wanted), has_step)
        fields["state"] = nest.apply(lambda leaf: leaf.flatten(0, 1)[positions[0]], self.columns["extras"].get("state"))
        # The row after a sequence's last step holds that step's `next_obs`.
        obs = self._gather(torch.where(has_step, self.addresses[0][positions], self.addresses[1][positions.roll(1, 0)]))
        fields["obs"] = masked(obs, has_step | has_step.roll(1, 0))
        weight = torch.ones_like(items, dtype=torch.float32)
        return with_target_fields(sequences(Steps(**fields), targets, has_step, weight, items))

    def _declare_tensors(self, with_targets: bool = False) -> None:
        if self._is_static:
            graphs.depends_on(lambda: (self.store, self.columns, self.table, with_targets and self._targets))
        else:
            graphs.refuse("its rounds differ in shape")

    # Reading

    def _gather(self, addresses: Tensor) -> Nest:
        if self.table is None:
            return self.store.gather(obs_at=addresses)[1]
        return nest.apply(lambda leaf: leaf[addresses], self.table)

    def _extras(self) -> dict[str, Nest]:
        return {name: extra for name, extra in self.columns["extras"].items() if name not in STATE_KEYS}

    def _next_obs(self, positions: np.ndarray) -> Nest:
        return self.observations(nest.to_device(positions, self.device), successors=True)

    def _following_obs(self, upcoming_obs: Nest) -> tuple[Nest, Tensor]:
        """The `obs` of the step after each lane's last in this round, `[lanes, ...]`, and whether it is known."""
        store = self.store
        after = store.index.oldest + self._valid.sum(0) * store.lanes
        slots = store.index.slots_of(nest.to_device(after, store.device))
        obs = store.gather(obs_at=2 * slots)[1]
        known = slots >= 0
        if upcoming_obs is not None:
            upcoming = nest.apply(lambda like, leaf: leaf.to(like), obs, transfer.upload(upcoming_obs, store.device))
            obs = nest.where(known, obs, upcoming)
            known = torch.ones_like(known)
        following: tuple[Nest, Tensor] = transfer.moved((obs, known), self.device)
        return following

    def _as_steps(self, with_obs: bool, replayed: bool = False, ages: Tensor | None = None) -> Steps:
        # A user's code may keep steps that have observations, so those must not share tensors that are refilled.
        columns = nest.copy(self.columns) if with_obs and self._is_static else self.columns
        steps = Steps(**columns, on_policy=True, replayed=replayed)
        if "state" in steps.extras:
            steps.state = nest.apply(lambda leaf: leaf[0], steps.extras["state"])
        if with_obs:
            require_draw_room(self.store.lanes, len(self._valid), 2 * self.obs_bytes, self.device, "num_envs")
            steps.obs, steps.next_obs = map(self._gather, self.addresses.unflatten(1, self._valid.shape))
        if size := self.group_size:
            groups = torch.arange(self.store.lanes, device=steps.valid.device).view(-1, 1, size)
            steps.around = {GROUP: groups.expand(-1, size, -1).flatten(0, 1).expand(len(self._valid), -1, -1)}
        return steps if ages is None else with_time(steps, ages)

    def _has_plain_values(self, agent: object) -> bool:
        """Whether each step has a single value, which the agent computes from that step's observation alone."""
        extras = self.columns["extras"]
        if "state" in extras or VECTOR_REWARD in extras or isinstance(self.columns["value"], Mapping):
            return False
        return callable(getattr(agent, "value", None)) or not callable(getattr(agent, "evaluate", None))

    def _copy_observations(self, columns: dict[str, Nest], addresses: Tensor) -> tuple[Nest, Tensor]:
        """A table of every `obs`, then of each `next_obs` that is not the next step's `obs`; and addresses in it."""
        store = self.store
        require_draw_room(store.lanes, len(self._valid), store.schema.read_width, store.device, "num_envs")
        continues = columns["valid"].roll(-1, 0) & ~ends(columns["terminated"], columns["truncated"])
        continues[-1] = False
        last = (columns["valid"] & ~continues).flatten().nonzero()[:, 0]
        steps = continues.numel()
        if len(last) > self._spare_table_rows:  # Over-allocate, so that the table keeps its shape between rounds.
            self._spare_table_rows = max(2 * len(last), steps // 16)
        unused = last.new_full((min(self._spare_table_rows, steps) - len(last),), -1)
        table = store.gather(obs_at=torch.cat([addresses[0], addresses[1][last], unused]))[1]
        rows = torch.arange(2 * steps, device=store.device)
        successors = rows[:steps] + store.lanes * continues.flatten()
        successors[last] = rows[steps : steps + len(last)]
        return table, torch.stack([rows[:steps], successors])

    def _on_device(self, name: str, values: Nest) -> Nest:
        """`values` on the agent's device. A round of the planned shape copies them into the static tensors `name`."""
        if self._is_static:
            self._static[name] = refilled(self._static.get(name), values, self.device)
            return self._static[name]
        return values if self.device == self.store.device else transfer.moved(values, self.device)


def _sequence_positions(first: np.ndarray, valid: np.ndarray, length: int) -> np.ndarray:
    """`Round.positions` for steps `[T, lanes]`. A sequence begins at each episode start, and then every `length`."""
    t = np.arange(len(valid))[:, None]
    began = np.maximum.accumulate(np.where(first, t, 0))
    start, lane = np.argwhere(valid & ((t - began) % length == 0)).T[..., None]
    require_draw_room(len(start), length + 1, 0, nest.CPU, "the round's sequences")
    offset = np.arange(length + 1)
    t = np.minimum(start + offset, len(valid) - 1)
    inside = (offset < length) & (start + offset < len(valid)) & valid[t, lane] & (began[t, lane] == began[start, lane])
    return np.where(inside, t * valid.shape[1] + lane, -1)
