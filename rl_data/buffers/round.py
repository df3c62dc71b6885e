"""Cuts the steps of an on-policy round into items, and gathers batches of them."""

from dataclasses import replace
from functools import cached_property, partial
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Later, Samples, Sequences, Steps
from rl_data.buffers.by_address import Copied, InStore, Observations, by_address
from rl_data.buffers.extras import with_targets
from rl_data.buffers.sequence import row_numbers, sequences
from rl_data.buffers.streams import timed, to_the_end
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.returns.protocol import Estimator, Targets, estimate
from rl_data.storage.index import Window
from rl_data.storage.room import require_draw_room
from rl_data.storage.store import Store

_STATE_KEYS = ("state", "next_state")
_SAMPLE_FIELDS = ("action", "log_prob", "value", "extras")
_SMALL_ROUND_BYTES = 1 << 22  # Such a round is copied whole: a small batch is then cheaper to gather.


class Round:
    """The oldest `taken` steps, `[lanes]`, of a store, as items on `device`.

    Items are single steps, or sequences of at most `length` within an episode. The observations of a large round stay
    in the store, and go from there to each batch, unless something needs them all.

    Attributes:
        outline: the steps, `[T, lanes]`, without their observations.
        places: where each item lies in the flattened steps: `[N]` for steps, and `[N, length + 1]` for sequences,
            padded with -1.
    """

    def __init__(self, store: Store, taken: np.ndarray, length: int | None, device: torch.device) -> None:
        self.store = store
        self.length = length
        self.device = device
        self.window = _window(store, taken)
        outline = store.steps(self.window, obs=False, next_obs=False)
        outline.on_policy = True
        outline.state = nest.apply(lambda leaf: leaf[0], outline.extras.get("state"))
        self.outline = outline.to(device)
        if length is None:
            self.places = nest.to_device(np.flatnonzero(np.arange(taken.max())[:, None] < taken), device)
        else:
            self.places = _sequence_places(self.outline, length)
        nbytes = self.window.slots.numel() * store.schema.read_width
        stays = length is None and device == store.device and nbytes >= _SMALL_ROUND_BYTES
        self.observations: Observations = InStore(store, self.window) if stays else Copied(store, self.window, device)
        self._targets: Targets = {}
        self._flat_targets: Targets = {}

    def __len__(self) -> int:
        return len(self.places)

    def __getstate__(self) -> State:
        return {name: value for name, value in vars(self).items() if name != "_unmade"}  # A copy has served nothing.

    @cached_property
    def _unmade(self) -> WeakSet[Later]:
        return WeakSet()

    @cached_property
    def steps(self) -> Steps:
        """The steps with their observations, `[T, lanes]`."""
        obs, next_obs = self.observations.whole()
        return replace(self.outline, obs=obs, next_obs=next_obs)

    def estimate(self, estimator: Estimator, agent: object, replayed: bool) -> Targets:
        """The round's targets, each `[T, lanes, ...]`. `replayed` steps have been estimated before."""
        row_bytes = self.store.schema.frames * self.store.schema.obs.stop
        lean = by_address(self.observations, row_bytes, self.outline, estimator, agent)
        steps, agent = lean or (self.steps, agent)
        if to_the_end(estimator):
            steps = timed(steps, nest.to_device(self.store.index.ages(self.window.slots), self.device))
        return estimate(estimator, replace(steps, replayed=replayed), agent)

    def batch(self, chosen: Tensor, targets: Targets) -> Samples | Sequences:
        """The items `chosen`, `[N]`, with their part of the round's `targets`, each `[T, B, ...]`."""
        if targets is not self._targets:
            self._targets = targets
            self._flat_targets = _flat(targets)
        return self._samples(chosen) if self.length is None else self._sequences(chosen)

    def let_go(self) -> None:
        """Give the batches that someone still holds their `next_obs`, so that they no longer need the round."""
        for later in list(self._unmade):
            later()
        self._unmade.clear()

    @cached_property
    def rows(self) -> dict[str, Nest]:
        """The fields of the steps, flattened to `[T * B, ...]`. Only sequences take their observations from here."""
        steps = self.outline if self.length is None else self.steps
        fields = {name: value for name, value in vars(steps).items() if not isinstance(value, bool)}
        fields["state"] = steps.extras.get("state")
        fields["extras"] = {name: value for name, value in steps.extras.items() if name not in _STATE_KEYS}
        return _flat(fields)

    def _samples(self, chosen: Tensor) -> Samples:
        places = self.places.index_select(0, chosen)
        wanted = {name: self.rows[name] for name in _SAMPLE_FIELDS} | {"targets": self._flat_targets}
        rows = nest.apply(lambda leaf: leaf.index_select(0, places), wanted)
        targets = rows.pop("targets")
        returns = targets.pop("returns")
        advantage = targets.pop("advantage")
        rows["extras"] = with_targets(rows["extras"], targets)
        rows["obs"] = self._observed(self.observations.obs_at, places)
        rows["next_obs"] = Later(partial(self._observed, self.observations.next_obs_at, places))
        self._unmade.add(rows["next_obs"])
        return Samples(**rows, returns=returns, discount=torch.zeros_like(returns), advantage=advantage)

    def _observed(self, addresses: Tensor, places: Tensor) -> Nest:
        return self.observations.read(addresses.flatten().index_select(0, places))

    def _sequences(self, chosen: Tensor) -> Sequences:
        places = self.places[chosen].T.contiguous()
        inside = places >= 0

        def padded(leaf: Tensor, padding: Tensor) -> Tensor:
            return torch.where(inside.view(*inside.shape, *[1] * (leaf.ndim - 2)), leaf, padding)

        wanted = self.rows | {"state": None, "targets": self._flat_targets}
        rows = nest.apply(lambda leaf: padded(leaf[places], leaf.new_zeros(())), wanted)
        rows["obs"] = nest.apply(lambda obs, later: padded(obs, later.roll(1, 0)), rows["obs"], rows["next_obs"])
        rows["state"] = nest.apply(lambda leaf: leaf[places[0]], self.rows["state"])
        targets = rows.pop("targets")
        return sequences(Steps(**rows), targets, inside, torch.ones_like(chosen, dtype=torch.float32), chosen)


def _window(store: Store, taken: np.ndarray) -> Window:
    rows = int(taken.max())
    require_draw_room(store.lanes, rows, store.schema.width - store.schema.obs.stop, store.device, "num_envs")
    oldest, lengths = nest.to_device(np.stack([store.index.oldest, taken]), store.device)
    window = store.index.window(oldest, 0, rows, rows, across=True)
    valid = row_numbers(window.valid) < lengths
    places = [torch.where(valid, place, -1) for place in window[:2]]
    return Window(*places, *(field * valid for field in window[2:]))


def _flat(fields: dict[str, Nest]) -> dict[str, Nest]:
    return {name: nest.apply(lambda leaf: leaf.flatten(0, 1), value) for name, value in fields.items()}


def _sequence_places(steps: Steps, length: int) -> Tensor:
    valid = steps.valid
    t = row_numbers(valid).expand_as(valid)
    began = torch.where(steps.first, t, 0).cummax(0).values
    start, lane = (valid & ((t - began) % length == 0)).nonzero(as_tuple=True)
    require_draw_room(len(start), length + 1, 0, valid.device, "the round's sequences")
    start = start[:, None]
    lane = lane[:, None]
    offset = torch.arange(length + 1, device=valid.device)
    inside = (offset < length) & (start + offset < len(valid))
    t = (start + offset).clamp(max=len(valid) - 1)
    inside &= valid[t, lane] & (began[t, lane] == began[start, lane])
    return torch.where(inside, t * valid.shape[1] + lane, -1)
