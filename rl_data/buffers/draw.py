"""One way of reading a replay buffer, and what a buffer keeps for those that it is told of."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from rl_data.buffers.base import MAX_LENGTH
from rl_data.buffers.partition import ItemSpec
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.samplers import Recent, Sampler, TracksSteps, checked_sampler
from rl_data.returns.protocol import Estimator, Stateful
from rl_data.settings import SettingError, count, within

MAX_BATCH_SIZE = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Draw:
    """A batch that each update gets. Any number of draws read the same stored steps.

    Args:
        size: steps or sequences in the batch, `B`.
        estimator: gives the targets. None serves raw steps: `returns` is the reward, and `discount` is 0 or 1.
        sampler: chooses the steps. Default: the buffer's.
        share: this part of the batch is demonstrations. Default: the one given with them.
        length: serve `Sequences` with this many rows to learn from, which start at any step. Default: what the buffer
            itself serves.
        repeat: serve this many batches at once, along a new first axis of every field.
        every: serve only at every so many updates, from the first on. At the others the batch is None.
        cross_episodes: the sequences have no padding, and `first` marks where an episode starts.
        last_obs: across episodes, each one's last observation is a row of its own, which `mask` leaves out.
    """

    size: int
    estimator: Estimator | None = None
    _: KW_ONLY
    sampler: Sampler | None = None
    share: float | None = None
    length: int | None = None
    repeat: int | None = None
    every: int = 1
    cross_episodes: bool = False
    last_obs: bool = False

    def __post_init__(self) -> None:
        vars(self).update(
            size=count("size", self.size, maximum=MAX_BATCH_SIZE),
            sampler=checked_sampler(self.sampler),
            share=None if self.share is None else within("share", self.share),
            length=None if self.length is None else count("length", self.length, maximum=MAX_LENGTH),
            repeat=None if self.repeat is None else count("repeat", self.repeat, maximum=MAX_BATCH_SIZE),
            every=count("every", self.every),
        )
        if isinstance(self.estimator, type):
            raise SettingError(f"estimator must be an object, not its class: write {self.estimator.__name__}(...)")
        if self.estimator is not None and not isinstance(self.estimator, Estimator):
            raise SettingError(f"estimator must be callable, with `horizon` and `needs`; got {self.estimator!r}")
        if self.cross_episodes and self.length is None:
            raise SettingError("cross_episodes needs a length")
        if self.last_obs and not self.cross_episodes:
            raise SettingError("last_obs needs cross_episodes: within an episode, the last valid row always holds it")


def starts_of(draw: Draw, own: ItemSpec) -> ItemSpec:
    """Which steps it can serve or start at, on a buffer that draws `own`."""
    if draw.length is None:
        return own
    # With `last_obs`, the newest step's next observation makes a row.
    return ItemSpec(0, max(draw.length - bool(draw.last_obs), 1), 1, True) if draw.cross_episodes else ItemSpec()


class DrawRequirements:
    """What a buffer with `sampler` and `items` must keep for `draws`. Its own sampler has the name "".

    Attributes:
        trees: the name of the priorities of each `Prioritized`, for each kind of item that it draws.
        stateful: the samplers that have a state.
        listeners: those that hear of every step.
        all_states: whether a sequence can start at any step, and so needs every recurrent state.
        longest: the most steps that a lane must hold before a draw can be served.
    """

    def __init__(self, sampler: Sampler | None, items: ItemSpec, draws: Mapping[str, Draw]) -> None:
        self.draws = dict(draws)
        uses = [("", sampler, items)]
        uses += [(name, draw.sampler or sampler, starts_of(draw, items)) for name, draw in draws.items()]
        self.trees: dict[tuple[Prioritized, ItemSpec], str] = {}
        samplers: dict[str, Sampler] = {}
        for name, used, starts in uses:
            if isinstance(used, Prioritized):
                self.trees.setdefault((used, starts), name)
            if used is not None and all(used is not other for other in samplers.values()):
                samplers[name] = used
        self.stateful = {name: each for name, each in samplers.items() if isinstance(each, Stateful)}
        self.listeners = [each for each in samplers.values() if isinstance(each, TracksSteps)]
        self.all_states = any(draw.length for draw in draws.values())
        self.longest = max(starts.burn_in + starts.length for _, _, starts in uses)

    def serves(self, sampler: Sampler) -> bool:
        """Whether a draw may use `sampler`: it needs nothing from the buffer, or gets it."""
        known = any(sampler is each for each in (*self.stateful.values(), *self.listeners))
        return known or type(sampler) is Recent or not isinstance(sampler, (Stateful, TracksSteps))

    def settings(self) -> dict[str, object]:
        """What must match for saved priorities and states to mean the same."""
        found = {name: type(sampler).__name__ for name, sampler in self.stateful.items()}
        for (sampler, starts), name in self.trees.items():
            steps = f" for runs of {starts.length} steps" if name and starts.across else ""
            found[name] = f"prioritized with alpha={sampler.alpha}{steps}"
        return {
            f"draws.{name}.sampler" if name else "sampler": text for name, text in ({"": "uniform"} | found).items()
        }
