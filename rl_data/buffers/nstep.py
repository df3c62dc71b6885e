"""Replay of single steps with their n-step returns."""

from dataclasses import replace as replace_fields
from typing import Any

import torch
from torch import Tensor, from_numpy

from rl_data import nest
from rl_data.batch import Steps, Transitions, device_of
from rl_data.buffers.hindsight import Hindsight
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.replay import Draw, Part, Replay
from rl_data.returns.protocol import Estimator, estimate
from rl_data.settings import SettingError

BYTES_PER_DRAW = 1 << 20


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
        **options: Any,
    ) -> None:
        super().__init__(capacity, sampler, frame_stack=frame_stack, seed=seed, **options)
        if sampler is not None and not replace:
            raise SettingError("replace=False cannot follow priorities: use sampler=uniform")
        self.replace, self.hindsight = replace, hindsight

    def refusal(self, estimator: Estimator) -> str | None:
        if estimator.horizon is None:
            return f"{type(estimator).__name__} reads whole rollouts or episodes, but buffer=nstep serves windows"
        return super().refusal(estimator)

    def sample(self, batch_size: int, estimator: Any, agent: Any = None) -> Transitions:
        batch_size = self._ready_for(batch_size)
        if self._fuses(estimator):
            found, masses = self._choose(self.live, batch_size)
            (extras, obs, next_obs), sums = self.store.nstep(found, estimator.n, estimator.gamma)
            index, returns, discount, steps = from_numpy(found), from_numpy(sums[0]), from_numpy(sums[1]), None
            weight = from_numpy(sums[2]) if self.sampler is None else self.sampler.weights(masses)
        else:
            self._require(estimator)
            draw = self._draw(batch_size)
            steps, extras, obs, next_obs, returns, discount = self._estimate(draw, estimator, agent)
            index, weight = draw.index, self._weights(draw)
        if "weight" in extras:
            weight *= extras.pop("weight")
        return Transitions(obs, extras.pop("action"), returns, discount, next_obs, weight, index, extras, steps)

    def sample_many(self, batches: int, batch_size: int, estimator: Any, agent: Any) -> list[Transitions]:
        coupled = (
            self.sampler or self.demos or self.live.states or self.hindsight or self.serve_steps or not self.replace
        )
        if batches == 1 or coupled or not getattr(estimator, "fusable", False):
            return super().sample_many(batches, batch_size, estimator, agent)
        row_bytes = self.store.columns.stop + 2 * self.frame_stack * self.store.obs.stop
        batches = max(1, min(batches, BYTES_PER_DRAW // (row_bytes * batch_size)))
        joined = self.sample(batches * batch_size, estimator).to(device_of(agent, self.store.device))
        parts = nest.apply(lambda leaf: iter(leaf.split(batch_size)), joined)
        return [nest.apply(next, parts) for _ in range(batches)]

    def _fuses(self, estimator: Estimator) -> bool:
        plain = not (self.demos or self.hindsight or self.serve_steps or self.live.states)
        return plain and self.store.on_host and getattr(estimator, "fusable", False)

    def _estimate(self, draw: Draw, estimator: Any, agent: Any) -> tuple[Any, ...]:
        horizon = min(estimator.horizon, self.capacity) if not self.serve_steps else estimator.horizon
        rows = horizon + self.serve_steps
        reads_obs = bool(self.serve_steps or self.hindsight or self.demos) or getattr(estimator, "reads_obs", True)

        def read(part: Part, index: Tensor) -> Steps:
            steps = part.store.steps(part.store.window(index, 0, rows, rows), reads_obs, reads_obs)
            if part.states:
                steps.state = part.states.get(part.store.slots_of(index))
            return self.hindsight.relabel(steps, part.store, index, self.rng) if self.hindsight else steps

        served = steps = self._read(draw, read, axis=1)
        self._flag_demos(steps, draw)
        if self.serve_steps:
            window = nest.apply(lambda leaf: leaf[:horizon] if isinstance(leaf, Tensor) else leaf, steps)
            steps = replace_fields(window, state=steps.state)
        targets = estimate(estimator, steps, agent)
        span = targets.pop("span")[0] if "span" in targets else steps.valid.sum(0)
        known = {"action": steps.action, "log_prob": steps.log_prob, "value": steps.value, **steps.extras, **targets}
        extras = nest.apply(lambda leaf: leaf[0], {key: value for key, value in known.items() if value is not None})
        returns = extras.pop("returns")
        discount = extras.pop("discount") if "discount" in extras else torch.zeros_like(returns)
        if reads_obs:
            last = span - 1, torch.arange(len(span), device=span.device)
            obs, next_obs = nest.apply(lambda x: x[0], steps.obs), nest.apply(lambda x: x[last], steps.next_obs)
        else:
            first, final = (
                self.store.slots_of(draw.index),
                self.store.slots_of(draw.index + (span - 1) * self.store.lanes),
            )
            _, obs, next_obs = self.store.gather(None, 2 * first, 2 * final + 1)
        return served if self.serve_steps else None, extras, obs, next_obs, returns, discount
