"""Replay of sequences, for recurrent agents and world models."""

from functools import lru_cache
from operator import itemgetter
from pathlib import Path

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Sequences, Steps
from rl_data.buffers.base import MAX_LENGTH
from rl_data.buffers.estimators import reads_obs
from rl_data.buffers.extras import with_targets
from rl_data.buffers.part import Items, Part
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.replay import Replay
from rl_data.nest import Rows
from rl_data.returns.protocol import Estimator, Targets, estimate
from rl_data.returns.scan import window_ends
from rl_data.settings import SettingError, count


class SequenceBuffer(Replay):
    """Serves `[T, B]` sequences whose learning part starts at row `burn_in`. See `Buffer` for the other options.

        row     0 .. burn_in-1   burn_in .. burn_in+length-1   the estimator's horizon
                pad  burn-in     learning part                 what its returns read    pad

    Args:
        capacity: steps held, split evenly over the environments.
        length: steps to learn from; fewer at an episode's end.
        burn_in: at most this many earlier steps of the episode come first.
        overlap: consecutive learning parts share this many steps.
        sampler: `Prioritized(...)`, or None for uniform draws.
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
        frame_stack: int | None = 1,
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
        self.length = count("length", length, maximum=MAX_LENGTH)
        self.burn_in = count("burn_in", burn_in, 0, maximum=MAX_LENGTH)
        self.overlap = count("overlap", overlap, 0)
        self.cross_episodes = bool(cross_episodes)
        if self.overlap >= self.length:
            raise SettingError(f"overlap must be less than length ({self.length}); got {self.overlap}")
        self._items = Items(self.burn_in, self.length, self.length - self.overlap, self.cross_episodes)

    def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Sequences:
        """Draw sequences, `[T, batch_size, ...]`. `agent` is for an estimator that needs its values."""
        self._require(estimator)
        batch_size = self._ready_for(batch_size)
        # The last row of a padded sequence is no step: it holds the observation that the one before it led to.
        after = self.length + (0 if self.cross_episodes else min(estimator.horizon or 1, self.capacity) - 1)
        rows = self.burn_in + after + (not self.cross_episodes)
        with_next_obs = self.serve_steps or self.cross_episodes or reads_obs(estimator)
        self._require_room(batch_size, rows, with_obs=True)
        draw = self._draw(batch_size)

        def read(part: Part, index: Tensor) -> Steps:
            window = part.store.index.window(index, self.burn_in, after, rows, self.cross_episodes)
            steps = part.store.steps(window, next_obs=with_next_obs)
            if part.states:
                padding = (window.slots[: self.burn_in] < 0).sum(0, keepdim=True)
                steps.state = part.states.get(window.slots.gather(0, padding)[0])
            return steps

        steps = self._read(draw, read)
        learns = nest.cheapest(steps.valid) & True  # A copy, in NumPy or torch.
        learns[: self.burn_in] = False
        learns[self.burn_in + self.length :] = False
        mask = nest.as_tensor(learns)
        batch = sequences(steps, estimate(estimator, steps, agent), mask, self._weights(draw), draw.index)
        if self.cross_episodes and batch.next_index is not None:
            last = window_ends(batch.next_index - row_numbers(mask))
            columns = torch.arange(batch_size, device=mask.device)
            batch.next_obs = nest.apply(itemgetter((last, columns)), steps.next_obs)
            batch.next_index = None
        batch.steps = steps if self.serve_steps else None
        return batch

    def settings(self) -> dict[str, object]:
        """What must match for saved steps to mean the same."""
        return {
            **super().settings(),
            "buffer.length": self.length,
            "buffer.burn_in": self.burn_in,
            "buffer.overlap": self.overlap,
            "buffer.cross_episodes": self.cross_episodes,
        }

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
                valid = part.store.index.window(own_index, 0, self.length, self.length, self.cross_episodes).valid
                mask |= valid & (part.store.index.slots_of(own_index) >= 0)
        errors = torch.where(mask, errors.abs(), 0.0)
        return self.sampler.eta * errors.amax(0) + (1 - self.sampler.eta) * errors.sum(0) / mask.sum(0).clamp(min=1)


def row_numbers(like: Tensor) -> Tensor:
    """`[T, 1]`: 0 to T - 1, for `like` `[T, ...]`. Shared between callers, so not to be changed."""
    return nest.as_tensor(_row_numbers(len(like), like.device))


@lru_cache(64)
def _row_numbers(rows: int, device: torch.device) -> Rows:
    return nest.cheapest(torch.arange(rows, device=device)[:, None])


def sequences(steps: Steps, targets: Targets, mask: Tensor, weight: Tensor, index: Tensor) -> Sequences:
    """The batch of `steps`, `[T, B]`, whose `obs` has the last observation in the row after the last step."""
    has_step = nest.cheapest(steps.valid)
    valid = has_step | False  # A copy, in NumPy or torch.
    valid[1:] |= has_step[:-1]
    returns = targets.pop("returns")
    discount = targets.pop("discount") if "discount" in targets else torch.zeros_like(returns)
    advantage = targets.pop("advantage", None)
    span = nest.cheapest(targets.pop("span", steps.valid))
    return Sequences(
        obs=steps.obs,
        action=steps.action,
        reward=steps.reward,
        returns=returns,
        discount=discount,
        extras=with_targets(steps.extras, targets),
        valid=nest.as_tensor(valid),
        mask=mask,
        first=steps.first,
        terminated=steps.terminated,
        next_index=nest.as_tensor(_row_numbers(len(mask), mask.device) + span),
        state=steps.state,
        weight=weight,
        index=index,
        log_prob=steps.log_prob,
        value=steps.value,
        advantage=advantage,
    )
