"""Replay of sequences, for recurrent agents and world models."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Sequences, Steps
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.replay import Part, Replay
from rl_data.returns.protocol import Estimator, Targets, estimate
from rl_data.returns.scan import window_ends
from rl_data.settings import SettingError, count


class SequenceBuffer(Replay):
    """Serves `[T, B]` sequences whose learning part starts at row `burn_in`. See `Buffer` for the other options.

        row     0 .. burn_in-1   burn_in .. burn_in+length-1   the estimator's horizon
                pad  burn-in     learning part                 what its returns read    pad

    Args:
        length: steps to learn from; fewer at an episode's end.
        burn_in: at most this many earlier steps of the episode come first.
        overlap: consecutive learning parts share this many steps.
        cross_episodes: serve unpadded runs of `burn_in + length` steps, with `first` at episode starts.
    """

    kind = "sequence"
    sequential = True

    def __init__(
        self,
        capacity: int = 100_000,
        length: int = 40,
        burn_in: int = 0,
        overlap: int = 0,
        sampler: Prioritized | None = None,
        seed: int | None = None,
        *,
        cross_episodes: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(capacity, sampler, seed=seed, **options)
        self.length, self.burn_in = count("length", length), count("burn_in", burn_in, 0)
        self.overlap, self.cross_episodes = count("overlap", overlap, 0), bool(cross_episodes)
        if self.overlap >= self.length:
            raise SettingError(f"overlap must be less than length ({self.length}); got {self.overlap}")
        self.shape = self.burn_in, self.length, self.length - self.overlap

    def sample(self, batch_size: int, estimator: Estimator, agent: Any = None) -> Sequences:
        self._require(estimator)
        draw = self._draw(batch_size)
        # The last row of a padded sequence is no step: it holds the observation that the one before it led to.
        after = self.length + (0 if self.cross_episodes else min(estimator.horizon or 1, self.capacity) - 1)
        rows = self.burn_in + after + (not self.cross_episodes)
        reads_next = self.serve_steps or self.cross_episodes or getattr(estimator, "reads_obs", True)

        def read(part: Part, index: Tensor) -> Steps:
            window = part.store.window(index, self.burn_in, after, rows, self.cross_episodes)
            steps = part.store.steps(window, next_obs=reads_next)
            if part.states:
                padding = (window.slots[: self.burn_in] < 0).sum(0, keepdim=True)
                steps.state = part.states.get(window.slots.gather(0, padding)[0])
            return steps

        steps = self._read(draw, read, axis=1)
        self._flag_demos(steps, draw)
        learns = nest.cheapest(steps.valid) & True
        learns[: self.burn_in] = learns[self.burn_in + self.length :] = False
        mask = nest.as_tensor(learns)
        batch = sequences(steps, estimate(estimator, steps, agent), mask, self._weights(draw), draw.index)
        if self.cross_episodes:
            last = window_ends(batch.next_index - row_numbers(mask)), torch.arange(len(draw.index), device=mask.device)
            batch.next_obs, batch.next_index = nest.apply(lambda leaf: leaf[last], steps.next_obs), None
        batch.steps = steps if self.serve_steps else None
        return batch

    def settings(self) -> dict[str, Any]:
        own = ("length", "burn_in", "overlap", "cross_episodes")
        return {**super().settings(), **{f"buffer.{name}": getattr(self, name) for name in own}}

    def _reduce(self, index: Tensor, errors: Tensor) -> Tensor:
        """Errors are `[B]`; `[T, B]`, like the batch; or `[length, B]`, the learning part alone."""
        if errors.ndim != 2 or errors.shape[1:] != index.shape or self.sampler is None:
            return errors
        if len(errors) != self.length:
            errors = errors[self.burn_in : self.burn_in + self.length]
        if len(errors) != self.length:
            raise ValueError(f"priorities must have the batch's rows, or the {self.length} of its learning part")
        mask = torch.zeros_like(errors, dtype=torch.bool)
        for part, own_index in ((self.live, index), (self.demos, ~index)):
            if part:
                valid = part.store.window(own_index, 0, self.length, self.length, self.cross_episodes).valid
                mask |= valid & (part.store.slots_of(own_index) >= 0)
        errors = torch.where(mask, errors.abs(), 0.0)
        return self.sampler.eta * errors.amax(0) + (1 - self.sampler.eta) * errors.sum(0) / mask.sum(0).clamp(min=1)


def row_numbers(like: Tensor) -> Tensor:
    return nest.as_tensor(_row_numbers(len(like), like.device))


@lru_cache(64)
def _row_numbers(rows: int, device: torch.device) -> Any:
    return nest.cheapest(torch.arange(rows, device=device)[:, None])


def sequences(steps: Steps, targets: Targets, mask: Tensor, weight: Tensor, index: Tensor) -> Any:
    """The batch of `steps`, whose `obs` has the last observation in the row after the last step."""
    has_step, rows = nest.cheapest(steps.valid), _row_numbers(len(mask), mask.device)
    valid = has_step | False
    valid[1:] |= has_step[:-1]
    returns = targets.pop("returns")
    discount = targets.pop("discount") if "discount" in targets else torch.zeros_like(returns)
    next_index = nest.as_tensor(rows + nest.cheapest(targets.pop("span", steps.valid)))
    shared = ("obs", "action", "reward", "first", "terminated", "state", "log_prob", "value")
    return Sequences(
        **{name: getattr(steps, name) for name in shared},
        returns=returns,
        discount=discount,
        advantage=targets.pop("advantage", None),
        extras={**steps.extras, **targets},
        valid=nest.as_tensor(valid),
        mask=mask,
        next_index=next_index,
        weight=weight,
        index=index,
    )
