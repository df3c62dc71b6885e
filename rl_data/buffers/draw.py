"""`Draw` describes one batch of an update. `DrawRequirements` is what a buffer must keep to serve its draws."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from rl_data.buffers.base import MAX_LENGTH
from rl_data.buffers.partition import ItemSpec
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.samplers import Recent, Sampler, TracksSteps, checked_sampler
from rl_data.protocols import Progress
from rl_data.returns.protocol import Estimator, Stateful
from rl_data.returns.schedules import Anneal, Schedule, StartOfRun
from rl_data.settings import SettingError, count, switch, within

MAX_BATCH_SIZE = 2**31 - 1
_HUGE_SCALE = 2.0**40  # Stands in for infinity: such offsets, modulo any episode's length, are uniform.


@dataclass(frozen=True, eq=False)
class Draw:
    """Describes a batch that each update gets. Any number of draws read the same stored steps.

    Args:
        size: steps or sequences in the batch, `B`.
        estimator: computes the targets. None serves raw steps: `returns` is the reward, and `discount` is 0 or 1.
        sampler: chooses the steps. Default: the buffer's.
        share: the fraction of the batch that is demonstrations, on average. It may be a schedule: `Anneal`, or any
            function of the run's `Progress`. Default: the share given with the demonstrations.
        length: serve `Sequences` with this many rows to learn from. They may start at any step. Default: what the
            buffer itself serves.
        repeat: serve this many batches at once, along a new first axis of every field.
        every: serve at updates 0, `every`, `2 * every` and so on. At the other updates the batch is None.
        cross_episodes: the sequences have no padding, and `first` marks where an episode starts.
        last_obs: with `cross_episodes`, give each episode's last observation a row of its own, where `mask` is False.
        full: serve only sequences that have all `length` steps, within one episode.
        future: a discount g, from 0 to 1. Each step also gets `future_obs`, the observation `future_steps` = k steps
            later in its episode. k = 1 is the step's own `next_obs`. Among the held observations, the episode's last
            one included, the probability of k is proportional to `g ** (k - 1)`.
    """

    size: int
    estimator: Estimator | None = None
    _: KW_ONLY
    sampler: Sampler | None = None
    share: float | Schedule | None = None
    length: int | None = None
    repeat: int | None = None
    every: int = 1
    cross_episodes: bool = False
    last_obs: bool = False
    full: bool = False
    future: float | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            size=count("size", self.size, maximum=MAX_BATCH_SIZE),
            sampler=checked_sampler(self.sampler),
            share=self.share if self.share is None or callable(self.share) else within("share", self.share),
            length=None if self.length is None else count("length", self.length, maximum=MAX_LENGTH),
            repeat=None if self.repeat is None else count("repeat", self.repeat, maximum=MAX_BATCH_SIZE),
            every=count("every", self.every),
            cross_episodes=switch("cross_episodes", self.cross_episodes),
            last_obs=switch("last_obs", self.last_obs),
            full=switch("full", self.full),
            future=None if self.future is None else within("future", self.future),
        )
        if isinstance(self.share, Anneal):
            within("share", self.share.end)
        self.follow(StartOfRun())
        if isinstance(self.estimator, type):
            raise SettingError(f"estimator must be an object, not its class: write {self.estimator.__name__}(...)")
        if self.estimator is not None and not isinstance(self.estimator, Estimator):
            raise SettingError(f"estimator must be callable, with `horizon` and `needs`; got {self.estimator!r}")
        if self.cross_episodes and self.length is None:
            raise SettingError("cross_episodes needs a length")
        if self.last_obs and not self.cross_episodes:
            raise SettingError("last_obs needs cross_episodes: within an episode, the last valid row always holds it")
        if self.full and (self.length is None or self.cross_episodes):
            raise SettingError(
                "full needs a length, and excludes cross_episodes, whose sequences have no padding anyway"
            )

    def follow(self, progress: Progress) -> None:
        """Give a scheduled `share` its value at `progress`. `RLDataModule` calls this before each batch."""
        if callable(self.share):
            name = f"share, by its schedule at update {progress.updates_done:,},"
            vars(self)["_scheduled_share"] = within(name, self.share(progress))

    @cached_property
    def future_scale(self) -> float:
        """The mean of the exponential distribution that, rounded down, is geometric with the ratio `future`."""
        return _HUGE_SCALE if self.future == 1 else -1 / math.log(self.future) if self.future else 0.0

    @property
    def current_share(self) -> float | None:
        """`share`, or its schedule's value at the last `follow`."""
        return float(vars(self)["_scheduled_share"]) if callable(self.share) else self.share


def items_of(draw: Draw, own: ItemSpec) -> ItemSpec:
    """The items that `draw` chooses from, in a buffer whose `own` items are its default."""
    if draw.length is None:
        return own
    if draw.full and draw.length > 1:
        return ItemSpec(length=draw.length, full=True)
    # With `last_obs`, the newest step's `next_obs` can fill the last row, so one step fewer is needed.
    return ItemSpec(0, max(draw.length - draw.last_obs, 1), 1, True) if draw.cross_episodes else ItemSpec()


class DrawRequirements:
    """What a buffer with its own `sampler` and `items` must keep to serve `draws`. Its own sampler is named "".

    Attributes:
        trees: the name of the sum tree for each pair of a `Prioritized` and the items that it draws.
        stateful: the samplers that have a `state_dict`, by name.
        listeners: the samplers that have an `added` method.
        all_states: whether a sequence can start at any step, so that every recurrent state must be kept.
        min_lane_steps: how many steps a lane must hold before every draw can be served.
    """

    def __init__(self, sampler: Sampler | None, items: ItemSpec, draws: Mapping[str, Draw]) -> None:
        self.draws = dict(draws)
        uses = [("", sampler, items)]
        uses += [(name, draw.sampler or sampler, items_of(draw, items)) for name, draw in draws.items()]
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
        self.min_lane_steps = max(starts.burn_in + starts.length for _, _, starts in uses)

    def supports(self, sampler: Sampler) -> bool:
        """Whether a draw may use `sampler`: it is registered here, or it needs nothing from the buffer."""
        known = any(sampler is each for each in (*self.stateful.values(), *self.listeners))
        return known or type(sampler) is Recent or not isinstance(sampler, (Stateful, TracksSteps))

    def settings(self) -> dict[str, object]:
        """The settings that must be equal in a buffer that loads these priorities and sampler states."""
        found = {name: type(sampler).__name__ for name, sampler in self.stateful.items()}
        for (sampler, starts), name in self.trees.items():
            steps = f" for runs of {starts.length} steps" if name and starts.across else ""
            steps += f" for full sequences of {starts.length} steps" * starts.full
            found[name] = f"prioritized with alpha={sampler.alpha}{steps}"
        return {
            f"draws.{name}.sampler" if name else "sampler": text for name, text in ({"": "uniform"} | found).items()
        }
