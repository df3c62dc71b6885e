"""Replay of single steps with their n-step returns."""

from dataclasses import replace as replace_fields
from operator import itemgetter
from pathlib import Path

import torch
from torch import Tensor, from_numpy

from rl_data import nest
from rl_data.batch import Steps, Transitions, device_of
from rl_data.buffers.estimators import fusable, reads_obs
from rl_data.buffers.extras import with_targets
from rl_data.buffers.hindsight import Hindsight
from rl_data.buffers.part import Part
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.replay import Replay
from rl_data.returns.protocol import Estimator, estimate
from rl_data.settings import SettingError

BYTES_PER_DRAW = 1 << 20
_first_row = itemgetter(0)


class NStepBuffer(Replay):
    """Draws from everything held, the newest step included. See `Buffer` for the other options.

    Args:
        capacity: transitions held, split evenly over the environments.
        sampler: `Prioritized(...)`, or None for uniform draws.
        replace: False draws each step at most once a batch.
        hindsight: relabels goals as steps are drawn.
    """

    kind = "nstep"

    def __init__(
        self,
        capacity: int = 100_000,
        sampler: Prioritized | None = None,
        replace: bool = True,
        frame_stack: int | None = 1,
        seed: int | None = None,
        *,
        hindsight: Hindsight | None = None,
        steps: bool = False,
        storage: str = "auto",
        directory: str | Path | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(
            capacity,
            sampler,
            frame_stack=frame_stack,
            seed=seed,
            steps=steps,
            storage=storage,
            directory=directory,
            device=device,
        )
        if sampler is not None and not replace:
            raise SettingError("replace=False cannot follow priorities: use sampler=uniform")
        self.replace = replace
        self.hindsight = hindsight

    def refusal(self, estimator: Estimator) -> str | None:
        """Why this buffer cannot serve `estimator`, if it cannot."""
        if estimator.horizon is None:
            return f"{type(estimator).__name__} reads whole rollouts or episodes, but buffer=nstep serves windows"
        return super().refusal(estimator)

    def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Transitions:
        """Draw steps, each field `[batch_size, ...]`. `agent` is for an estimator that needs its values."""
        batch_size = self._ready_for(batch_size)
        live = self._plain_part()
        if live is not None and live.store.on_host and fusable(estimator):
            index, masses = self._choose(live, batch_size)
            (extras, obs, next_obs), sums = live.store.nstep(index, estimator.n, estimator.gamma)
            returns = from_numpy(sums[0])
            discount = from_numpy(sums[1])
            weight = from_numpy(sums[2]) if self.sampler is None else self.sampler.weights(masses)
            action = extras.pop("action")
            batch = Transitions(obs, action, returns, discount, next_obs, weight, from_numpy(index), extras)
        else:
            batch = self._sample_windows(batch_size, estimator, agent)
        if "weight" in batch.extras:
            batch.weight *= batch.extras.pop("weight")
        return batch

    def sample_many(self, batches: int, batch_size: int, estimator: Estimator, agent: object) -> list[Transitions]:
        """At least one of the next `batches` batches: more where drawing them at once changes nothing."""
        live = self._plain_part()
        independent = self.sampler is None and self.replace and fusable(estimator)
        if batches == 1 or live is None or not independent:
            return [self.sample(batch_size, estimator, agent)]
        batch_size = self._ready_for(batch_size)
        batches = max(1, min(batches, BYTES_PER_DRAW // (live.store.schema.read_width * batch_size)))
        joined = self.sample(batches * batch_size, estimator).to(device_of(agent, live.store.device))
        parts = nest.apply(lambda leaf: iter(leaf.split(batch_size)), joined)
        return [nest.apply(next, parts) for _ in range(batches)]

    def _plain_part(self) -> Part | None:
        """The live part, if a draw is nothing more than its rows."""
        live = self.live
        return None if live is None or self.demos or self.hindsight or self.serve_steps or live.states else live

    def _sample_windows(self, batch_size: int, estimator: Estimator, agent: object) -> Transitions:
        """Read each step's window, `[horizon, B]`, let the estimator see it, and serve its first row."""
        self._require(estimator)
        horizon = estimator.horizon or 1
        rows = horizon + 1 if self.serve_steps else min(horizon, self.capacity)
        with_obs = bool(self.serve_steps or self.hindsight or self.demos) or reads_obs(estimator)
        self._require_room(batch_size, rows, with_obs)
        draw = self._draw(batch_size)

        def read(part: Part, index: Tensor) -> Steps:
            steps = part.store.steps(part.store.index.window(index, 0, rows, rows), with_obs, with_obs)
            if part.states:
                steps.state = part.states.get(part.store.index.slots_of(index))
            return self.hindsight.relabel(steps, part.store, index, self.rng) if self.hindsight else steps

        steps = self._read(draw, read)
        served = steps if self.serve_steps else None
        if self.serve_steps:
            window = nest.apply(lambda leaf: leaf[:horizon] if isinstance(leaf, Tensor) else leaf, steps)
            steps = replace_fields(window, state=steps.state)
        targets = nest.apply(_first_row, estimate(estimator, steps, agent))
        span = targets.pop("span") if "span" in targets else steps.valid.sum(0)
        returns = targets.pop("returns")
        discount = targets.pop("discount") if "discount" in targets else torch.zeros_like(returns)
        acted = {
            name: leaf[0] for name, leaf in (("log_prob", steps.log_prob), ("value", steps.value)) if leaf is not None
        }
        stored = nest.apply(_first_row, steps.extras)
        if "weight" in stored and "weight" in targets:  # Both scale the batch's weight.
            targets["weight"] = targets["weight"] * stored.pop("weight")
        extras = acted | with_targets(stored, targets)
        if with_obs:
            obs = nest.apply(_first_row, steps.obs)
            next_obs = nest.apply(itemgetter((span - 1, torch.arange(len(span), device=span.device))), steps.next_obs)
        else:
            store = draw.rows[0][0].store
            first = store.index.slots_of(draw.index)
            last = store.index.slots_of(draw.index + (span - 1) * store.lanes)
            _, obs, next_obs = store.gather(None, 2 * first, 2 * last + 1)
        weight = self._weights(draw)
        return Transitions(obs, steps.action[0], returns, discount, next_obs, weight, draw.index, extras, served)
