"""Replay of sequences, for recurrent agents and world models."""

from typing import TYPE_CHECKING, Unpack

from rl_data.attributes import guard_arguments
from rl_data.batch import Sequences
from rl_data.buffers.base import MAX_LENGTH, StorageOptions
from rl_data.buffers.estimator_traits import sequence_refusal
from rl_data.buffers.hindsight import Hindsight, checked_hindsight
from rl_data.buffers.partition import ItemSpec
from rl_data.buffers.replay import Replay
from rl_data.buffers.samplers import Sampler
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError, count, switch


@guard_arguments("capacity", "sampler", "hindsight", change=Replay._change)
class SequenceBuffer(Replay):
    """Serves `[T, B]` sequences whose learning part starts at row `burn_in`. See `Buffer` for the other options.

        row     0 .. burn_in-1   burn_in .. burn_in+length-1   the estimator's horizon
                pad  burn-in     learning part                 what its returns read    pad

    Args:
        capacity: steps held, split evenly over the environments.
        length: steps to learn from; fewer at an episode's end.
        burn_in: at most this many earlier steps of the episode come first.
        overlap: consecutive learning parts share this many steps.
        sampler: `Prioritized(...)`, `Recent(...)` or another `Sampler`; None for uniform draws.
        cross_episodes: serve unpadded runs of `burn_in + length` steps, with `first` at episode starts.
        hindsight: gives some sequences a new goal as they are drawn. It excludes `cross_episodes`.
    """

    kind = "sequence"
    capturable = True
    sequential = True

    def __init__(
        self,
        capacity: int = 100_000,
        length: int = 40,
        burn_in: int = 0,
        overlap: int = 0,
        sampler: Sampler | None = None,
        seed: int | None = None,
        *,
        cross_episodes: bool = False,
        hindsight: Hindsight | None = None,
        frame_stack: int | None = 1,
        **options: Unpack[StorageOptions],
    ) -> None:
        self.length = count("length", length, maximum=MAX_LENGTH)
        self.burn_in = count("burn_in", burn_in, 0, maximum=MAX_LENGTH)
        self.overlap = count("overlap", overlap, 0)
        self.cross_episodes = switch("cross_episodes", cross_episodes)
        if self.overlap >= self.length:
            raise SettingError(f"overlap must be less than length ({self.length}); got {self.overlap}")
        self.hindsight = checked_hindsight(hindsight, cross_episodes)
        self._items = ItemSpec(self.burn_in, self.length, self.length - self.overlap, self.cross_episodes)
        super().__init__(capacity, sampler, frame_stack=frame_stack, seed=seed, **options)

    def refusal(self, estimator: Estimator) -> str | None:
        """Why `estimator` cannot work on these sequences. None if it can."""
        return super().refusal(estimator) or sequence_refusal(estimator, self.cross_episodes)

    if TYPE_CHECKING:

        def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Sequences:
            """Draw sequences, `[T, batch_size, ...]`. Pass the `agent` if the estimator needs values."""

    def settings(self) -> dict[str, object]:
        """See `Buffer.settings`. This adds the shape of a sequence."""
        return {
            **super().settings(),
            "buffer.length": self.length,
            "buffer.burn_in": self.burn_in,
            "buffer.overlap": self.overlap,
            "buffer.cross_episodes": self.cross_episodes,
        }
