"""On-policy buffers: a round's steps are estimated once, served for some passes, and dropped."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Samples, Steps, device_of
from rl_data.buffers.base import Buffer
from rl_data.buffers.sequence import row_numbers, sequences
from rl_data.nest import Nest
from rl_data.returns.protocol import Estimator, Targets, estimate
from rl_data.settings import SettingError, count
from rl_data.storage.kernels import OLDEST

_STATE_KEYS = ("state", "next_state")
_SETTINGS = int, float, str


class OnPolicy(Buffer):
    """See `Buffer` for the other options.

    Args:
        length: serve sequences of at most this many steps, split at episode starts; `batch_size` counts them.
        recompute: estimate again before each pass, under the weights of that moment.
    """

    on_policy = True
    taken: Any  # The steps of each lane that belong to the round being served.
    steps: Any
    targets: Targets
    rows: Any
    places: Tensor | None
    order: list[np.ndarray]
    passes: int
    estimated_with: Any

    def __init__(self, length: int | None = None, *, recompute: bool = False, **options: Any) -> None:
        super().__init__(**options)
        if self.storage == "memmap":
            raise SettingError("storage=memmap is for replay; an on-policy buffer holds one round: use ram or device")
        self.length = None if length is None else count("length", length)
        self.sequential, self.recompute = length is not None, recompute
        self._clear_round()

    def sample(self, batch_size: int, estimator: Estimator, agent: Any = None) -> Any:
        """The next batch of a shuffled pass. The first call after `add` starts a new round."""
        if self.taken is None:
            self.start_round(estimator, agent)
        self._reread(agent)
        if self.estimated_with not in (None, _settings_of(estimator)):
            self._require(estimator)
            self._estimate_again(estimator, agent)
        self.estimated_with = _settings_of(estimator)
        return self.next_batch(batches_per_pass(self._count_items(), batch_size), estimator, agent)

    def batches(self, batch_size: int, estimator: Estimator, agent: Any = None, passes: int = 1) -> Iterator[Any]:
        """Every step of the round once a pass, spread evenly over batches of about `batch_size`."""
        for _ in range(passes):
            self.order = []
            yield self.sample(batch_size, estimator, agent)
            while self.order:
                yield self.sample(batch_size, estimator, agent)

    def items(self, steps: Any) -> Any:
        """How many rows (steps or sequences) this many steps of one environment give at least."""
        return -(-steps // (self.length or 1))

    def can_serve(self, batches: int, planned_steps: int) -> bool:
        """Whether enough steps wait to fill `batches` batches, in a round planned to have `planned_steps`."""
        if self.store is None or self.taken is not None:
            return False
        fewest = batches if self.sequential else min(2 * batches, planned_steps)
        return self.items(self._servable()).sum() >= fewest

    def start_round(self, estimator: Estimator, agent: Any) -> None:
        self._require(estimator)
        if self.store is None or not self._servable().any():
            reason = "no episode has ended yet" if len(self) else "the buffer is empty"
            raise ValueError(f"nothing is ready to draw: {reason}. Add more steps first")
        taken = self._servable()
        steps = self._read(taken, agent)
        self.targets = estimate(estimator, steps, agent)
        self.taken, self.steps = taken, steps

    def next_batch(self, batches: int, estimator: Estimator, agent: Any) -> Any:
        self._reread(agent)
        if not self.order:
            if self.recompute and self.passes:
                self._estimate_again(estimator, agent)
            order = self.rng.permutation(self._count_items())
            self.order = [order[part::batches] for part in range(batches)]
            self.passes += 1
        if self.rows is None:
            self.rows = self._flatten()
        chosen = nest.to_device(self.order.pop(), self.steps.reward.device)
        batch = self._sequences(chosen) if self.sequential else self._samples(chosen)
        batch.steps = self.steps if self.serve_steps else None
        return batch

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "buffer.length": self.length}

    def _servable(self) -> np.ndarray:
        return self.store.held

    def _estimate_again(self, estimator: Estimator, agent: Any) -> None:
        self.targets, self.rows = estimate(estimator, replace(self.steps, replayed=True), agent), None

    def _clear_round(self) -> None:
        self.taken = self.steps = self.rows = self.places = self.estimated_with = None
        self.targets, self.order, self.passes = {}, [], 0

    def _open(self, obs: Nest, columns: dict[str, Any], lanes: int) -> None:
        self.store, self.room = self._make_store(obs, columns, lanes, 16), 0

    def _write(self, targets: np.ndarray | None, step: tuple[Any, ...], extras: dict[str, Any]) -> None:
        store = self.store
        if self.room == 0:
            if store.held.max() == store.keep:
                store.grow(2 * store.keep)
            self.room = store.keep - int(store.held.max())
        store.write(*step, extras, targets)
        self.room -= 1
        if self.taken is not None:
            store.release(self.taken)
            self._clear_round()

    def _read(self, taken: np.ndarray, agent: Any) -> Steps:
        store, rows = self.store, int(taken.max())
        index, lengths = nest.to_device(
            np.stack([store.cursor[OLDEST] * store.lanes + store.all_lanes, taken]), store.device
        )
        window = store.window(index, 0, rows, rows, across=True)
        valid = row_numbers(window.valid) < lengths
        places = (torch.where(valid, place, -1) for place in window[:2])
        steps = store.steps(type(window)(*places, *(field * valid for field in window[2:])))
        steps.on_policy, steps.state = True, nest.apply(lambda leaf: leaf[0], steps.extras.get("state"))
        return steps.to(device_of(agent, store.device))

    def _reread(self, agent: Any) -> None:
        """A checkpoint holds the round's targets, and its steps only in the store."""
        if self.steps is None:
            self.steps = self._read(self.taken, agent)
            self.targets = nest.apply(lambda leaf: leaf.to(self.steps.reward.device), self.targets)

    def _count_items(self) -> int:
        return len(self._places()) if self.sequential else int(self.taken.sum())

    def _places(self) -> Tensor:
        """Where each item lies in the flattened round: `[N]` for steps, and `[N, length + 1]` for sequences."""
        if self.places is None:
            valid, lanes = self.steps.valid, self.store.lanes
            if self.length is None:
                self.places = valid.flatten().nonzero()[:, 0]
                return self.places
            t = row_numbers(valid).expand_as(valid)
            began = torch.where(self.steps.first, t, 0).cummax(0).values
            start_t, lane = (valid & ((t - began) % self.length == 0)).nonzero(as_tuple=True)
            offset = torch.arange(self.length + 1, device=valid.device)
            t, lane = start_t[:, None] + offset, lane[:, None]
            inside = (offset < self.length) & (t < len(valid))
            t = t.clamp(max=len(valid) - 1)
            inside &= valid[t, lane] & (began[t, lane] == began[start_t[:, None], lane])
            self.places = torch.where(inside, t * lanes + lane, -1)
        return self.places

    def _flatten(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self.steps).items() if not isinstance(value, bool)}
        extras = self.steps.extras
        fields |= {"state": extras.get("state"), "extras": {k: v for k, v in extras.items() if k not in _STATE_KEYS}}
        return nest.apply(lambda leaf: leaf.flatten(0, 1), {**fields, "targets": self.targets})

    def _samples(self, chosen: Tensor) -> Samples:
        places = self._places().index_select(0, chosen)
        names = "obs", "action", "next_obs", "log_prob", "value", "extras", "targets"
        rows = nest.apply(lambda leaf: leaf.index_select(0, places), {name: self.rows[name] for name in names})
        targets = rows.pop("targets")
        returns, advantage = targets.pop("returns"), targets.pop("advantage")
        rows["extras"] |= targets
        return Samples(**rows, returns=returns, discount=torch.zeros_like(returns), advantage=advantage)

    def _sequences(self, chosen: Tensor) -> Any:
        places = self._places()[chosen].T.contiguous()
        inside = places >= 0

        def fill(where: Tensor, leaf: Tensor, other: Any) -> Tensor:
            return torch.where(where.view(*where.shape, *[1] * (leaf.ndim - 2)), leaf, other)

        state = nest.apply(lambda leaf: leaf[places[0]], self.rows["state"])
        rows = nest.apply(lambda leaf: fill(inside, leaf[places], leaf.new_zeros(())), {**self.rows, "state": None})
        rows["obs"] = nest.apply(lambda obs, later: fill(inside, obs, later.roll(1, 0)), rows["obs"], rows["next_obs"])
        targets = rows.pop("targets")
        weight = torch.ones_like(chosen, dtype=torch.float32)
        return sequences(Steps(**{**rows, "state": state}), targets, inside, weight, chosen)

    def _state(self) -> dict[str, Any]:
        store = None if self.store is None else self.store.state_dict()
        own = {name: getattr(self, name) for name in ("taken", "targets", "order", "passes")}
        return {"rng": self.rng.bit_generator.state, "store": store, **own}

    def _load(self, state: dict[str, Any]) -> None:
        self._clear_round()
        self.store, self.room = state["store"] and self._load_store(state["store"]), 0
        self.rng.bit_generator.state, self.passes = state["rng"], state["passes"]
        self.taken, self.targets = nest.copy(state["taken"]), nest.copy(state["targets"])
        self.order = [part.copy() for part in state["order"]]


class RolloutBuffer(OnPolicy):
    """Serves all the steps added since the last round."""

    kind = "rollout"


class EpisodeBuffer(OnPolicy):
    """Serves whole episodes. An open episode's steps wait for a later round, up to `max_episode_steps` of them."""

    kind = "episode"

    def __init__(self, length: int | None = None, *, max_episode_steps: int = 100_000, **options: Any) -> None:
        super().__init__(length, **options)
        self.max_episode_steps = count("max_episode_steps", max_episode_steps)

    def can_serve(self, batches: int, planned_steps: int) -> bool:
        return super().can_serve(batches, planned_steps) and self._servable().sum() >= planned_steps

    def _servable(self) -> np.ndarray:
        return self.store.held - self.store.open_steps()

    def _write(self, targets: np.ndarray | None, step: tuple[Any, ...], extras: dict[str, Any]) -> None:
        limit = self.max_episode_steps
        if self.store.keep >= limit and (open_steps := self.store.open_steps()).max() >= limit:
            raise SettingError(
                f"the episode of environment {open_steps.argmax()} outgrew buffer.max_episode_steps={limit:,}. "
                "Raise that, give the environment a time limit, or use buffer=rollout"
            )
        super()._write(targets, step, extras)


def _settings_of(part: Any) -> Any:
    """Equal for two estimators that are set up alike, so that one made anew for each call keeps the round's targets."""
    numbers = {key: value for key, value in getattr(part, "__dict__", {}).items() if isinstance(value, _SETTINGS)}
    return type(part), numbers, dict(getattr(part, "clips", {})), [*map(_settings_of, getattr(part, "transforms", ()))]


def batches_per_pass(items: int, batch_size: int) -> int:
    """As many as `batch_size` asks for, but never so many that one is a lone row."""
    return max(1, min(-(-items // count("batch_size", batch_size)), items // 2))
