"""Cuts the steps of an on-policy round into items, and gathers batches of them."""

import weakref
from collections.abc import Mapping
from functools import partial
from operator import methodcaller

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import VECTOR_REWARD, Later, Samples, Sequences, Steps
from rl_data.boundary import ends
from rl_data.buffers.extras import with_targets
from rl_data.buffers.reading import sequences
from rl_data.buffers.streams import lifted, timed, to_the_end
from rl_data.graphs.copies import refilled
from rl_data.graphs.recording import current
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.returns.estimators import TIME, BuiltIn, ReturnToGo, Targets
from rl_data.returns.protocol import Estimator, estimate
from rl_data.returns.streams import STREAMS
from rl_data.storage.index import Window
from rl_data.storage.room import require_draw_room
from rl_data.storage.store import Store

_STATE_KEYS = ("state", "next_state")
_SAMPLE_FIELDS = ("action", "log_prob", "value", "returns", "advantage", "extras")
_flattened = methodcaller("flatten", 0, 1)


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
        self._unread: list[weakref.ref[Later]] = []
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

        def padded(leaf: Tensor, valid: Tensor = inside) -> Tensor:
            return torch.where(valid.view(*valid.shape, *[1] * (leaf.ndim - 2)), leaf, leaf.new_zeros(()))

        wanted = self.columns | {"extras": self._extras()}, self._targets
        fields, targets = nest.apply(lambda leaf: padded(leaf.flatten(0, 1)[places]), wanted)
        fields["state"] = nest.apply(lambda leaf: leaf.flatten(0, 1)[places[0]], self.columns["extras"].get("state"))
        # The row after a sequence's last step holds that step's successor.
        obs = self._gather(torch.where(inside, self.addresses[0][places], self.addresses[1][places.roll(1, 0)]))
        fields["obs"] = nest.apply(partial(padded, valid=inside | inside.roll(1, 0)), obs)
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


def _sequence_places(first: np.ndarray, valid: np.ndarray, length: int) -> np.ndarray:
    t = np.arange(len(valid))[:, None]
    began = np.maximum.accumulate(np.where(first, t, 0))
    start, lane = np.argwhere(valid & ((t - began) % length == 0)).T[..., None]
    require_draw_room(len(start), length + 1, 0, nest.CPU, "the round's sequences")
    offset = np.arange(length + 1)
    t = np.minimum(start + offset, len(valid) - 1)
    inside = (offset < length) & (start + offset < len(valid)) & valid[t, lane] & (began[t, lane] == began[start, lane])
    return np.where(inside, t * valid.shape[1] + lane, -1)
