"""Replay of single steps with their n-step returns."""

from typing import TYPE_CHECKING, Unpack

from rl_data.batch import Transitions
from rl_data.buffers.base import StorageOptions
from rl_data.buffers.hindsight import Hindsight
from rl_data.buffers.replay import Replay
from rl_data.buffers.samplers import Sampler
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError


class NStepBuffer(Replay):
    """Draws from everything held, the newest step included. See `Buffer` for the other options.

    Args:
        capacity: transitions held, split evenly over the environments.
        sampler: `Prioritized(...)`, `Recent(...)` or another `Sampler`; None for uniform draws.
        replace: False draws each step at most once a batch.
        hindsight: relabels goals as steps are drawn.
    """

    kind = "nstep"
    capturable = True

    def __init__(
        self,
        capacity: int = 100_000,
        sampler: Sampler | None = None,
        replace: bool = True,
        frame_stack: int | None = 1,
        seed: int | None = None,
        *,
        hindsight: Hindsight | None = None,
        **options: Unpack[StorageOptions],
    ) -> None:
        super().__init__(capacity, sampler, frame_stack=frame_stack, seed=seed, **options)
        if sampler is not None and not replace:
            raise SettingError("replace=False cannot follow priorities, or any sampler: use sampler=uniform")
        self.replace = replace
        self.hindsight = hindsight

    def refusal(self, estimator: Estimator) -> str | None:
        """Why `estimator` cannot work on a window of a few steps, if it cannot."""
        if estimator.horizon is None:
            return f"{type(estimator).__name__} reads whole rollouts or episodes, but buffer=nstep serves windows"
        return super().refusal(estimator)

    if TYPE_CHECKING:

        def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Transitions:
            """Draw steps, each field `[batch_size, ...]`. `agent` is for an estimator that needs its values."""
