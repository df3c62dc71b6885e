"""Replay of single steps with their n-step returns."""

from typing import TYPE_CHECKING, Unpack

from rl_data.attributes import guard_arguments
from rl_data.batch import Transitions
from rl_data.buffers.base import StorageOptions
from rl_data.buffers.hindsight import Hindsight, checked_hindsight
from rl_data.buffers.replay import Replay
from rl_data.buffers.samplers import Sampler
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError, switch


@guard_arguments("capacity", "sampler", "hindsight", "replace", change=Replay._change)
class NStepBuffer(Replay):
    """Serves single steps, drawn from all that are held, the newest included. See `Buffer` for the other options.

    Args:
        capacity: transitions held, split evenly over the environments.
        sampler: `Prioritized(...)`, `Recent(...)` or another `Sampler`; None for uniform draws.
        replace: False draws uniformly without replacement. A `Draw` with a sampler of its own is not affected.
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
        self.replace = switch("replace", replace)
        if sampler is not None and not replace:
            raise SettingError("replace=False cannot follow priorities, or any sampler: use sampler=uniform")
        self.hindsight = checked_hindsight(hindsight)

    def refusal(self, estimator: Estimator) -> str | None:
        """Why `estimator` cannot work on a window of a few steps. None if it can."""
        if estimator.horizon is None:
            return f"{type(estimator).__name__} reads whole rollouts or episodes, but buffer=nstep serves windows"
        return super().refusal(estimator)

    if TYPE_CHECKING:

        def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Transitions:
            """Draw steps, each field `[batch_size, ...]`. Pass the `agent` if the estimator needs values."""
