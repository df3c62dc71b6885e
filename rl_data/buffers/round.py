"""Cuts the steps of an on-policy round into items, and gathers batches of them."""

from dataclasses import replace

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Samples, Sequences, Steps
from rl_data.buffers.extras import with_targets
from rl_data.buffers.sequence import row_numbers, sequences
from rl_data.nest import Nest
from rl_data.returns.protocol import Targets
from rl_data.storage.room import require_draw_room

_STATE_KEYS = ("state", "next_state")
_SAMPLE_FIELDS = ("obs", "action", "next_obs", "log_prob", "value", "extras")


class Round:
    """The items of `steps`, `[T, B]`: single steps, or sequences of at most `length` within an episode.

    Attributes:
        rows: the fields of `steps`, flattened to `[T * B, ...]`.
        places: where each item lies in them: `[N]` for steps, and `[N, length + 1]` for sequences, padded with -1.
    """

    def __init__(self, steps: Steps, length: int | None) -> None:
        self.steps = steps
        self.length = length
        self.places = steps.valid.flatten().nonzero()[:, 0] if length is None else _sequence_places(steps, length)
        fields = {name: value for name, value in vars(steps).items() if not isinstance(value, bool)}
        fields["state"] = steps.extras.get("state")
        fields["extras"] = {name: value for name, value in steps.extras.items() if name not in _STATE_KEYS}
        self.rows: dict[str, Nest] = _flat(fields)
        self._targets: Targets = {}
        self._flat_targets: Targets = {}

    def __len__(self) -> int:
        return len(self.places)

    def replayed(self) -> Steps:
        """The steps, marked as having been estimated before."""
        return replace(self.steps, replayed=True)

    def batch(self, chosen: Tensor, targets: Targets) -> Samples | Sequences:
        """The items `chosen`, `[N]`, with their part of the round's `targets`, each `[T, B, ...]`."""
        if targets is not self._targets:
            self._targets = targets
            self._flat_targets = _flat(targets)
        return self._samples(chosen) if self.length is None else self._sequences(chosen)

    def _samples(self, chosen: Tensor) -> Samples:
        places = self.places.index_select(0, chosen)
        wanted = {name: self.rows[name] for name in _SAMPLE_FIELDS} | {"targets": self._flat_targets}
        rows = nest.apply(lambda leaf: leaf.index_select(0, places), wanted)
        targets = rows.pop("targets")
        returns = targets.pop("returns")
        advantage = targets.pop("advantage")
        rows["extras"] = with_targets(rows["extras"], targets)
        return Samples(**rows, returns=returns, discount=torch.zeros_like(returns), advantage=advantage)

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
