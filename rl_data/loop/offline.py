"""A dataset in a run: its spaces, the episodes that are held out of training, and going on online from it."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol, runtime_checkable

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_data import nest
from rl_data.batch import Batch, Served
from rl_data.buffers.recorded import Episode, EpisodeDataset
from rl_data.buffers.replay import Replay
from rl_data.buffers.samplers import Held
from rl_data.buffers.summary import summarise
from rl_data.collect import spaces
from rl_data.datasets import MinariEpisodes
from rl_data.loop.feeds import LONE, ReplayFeed
from rl_data.loop.schedule import Schedule
from rl_data.nest import Nest, Rows
from rl_data.protocols import Policy, Progress, State
from rl_data.returns.estimators import follow
from rl_data.settings import SettingError, within

Episodes = Iterable[Episode] | str | Path
Spaces = tuple[Space[Any], Space[Any]]  # of observations, and of actions
_TIED_TO_LIVE_STEPS = ("env.id", "num_envs", "buffer.capacity")
_SEED = 0  # Not the run's, so that all seeds and ranks are judged on the same episodes and batches.


@runtime_checkable
class _HasSpaces(Protocol):
    observation_space: Space[Any]
    action_space: Space[Any]


def no_environment() -> NoReturn:
    """Stands where the function that makes an environment would."""
    raise SettingError("this needs an environment, and the run has none: give it one, for instance as eval_env")


class HeldOut(NamedTuple):
    """The episodes that are not trained on: their `numbers` in the dataset, and a `buffer` like training's."""

    numbers: list[int]
    buffer: Replay


class Dataset:
    """`episodes`, split for training and validation. See `RLDataModule.add_dataset` for the arguments."""

    def __init__(
        self,
        episodes: Episodes,
        holdout: float,
        info_keys: Sequence[str],
        folder: Path | None,
        optional_keys: Sequence[str],
    ) -> None:
        holdout = within("holdout", holdout)
        if isinstance(episodes, (str, Path)):
            episodes = MinariEpisodes(episodes)
        recorded = EpisodeDataset(episodes, info_keys, folder, optional_keys)
        self._declared = episodes if isinstance(episodes, _HasSpaces) else None
        self._action_range = _checked_range(recorded)
        kept_out = _kept_out(len(recorded), holdout)
        self.training = recorded.only(~kept_out)
        self.held_out = recorded.only(kept_out)

    @property
    def spaces(self) -> Spaces:
        """Those that the dataset declares, or else the plainest that hold its values."""
        if self._declared is not None:
            return self._declared.observation_space, self._declared.action_space
        return _observation_space(self.training.example["obs"]), _action_space(*self._action_range)

    def add_to(
        self, feed: ReplayFeed, schedule: Schedule, served: Spaces, has_env: bool, share: float | None, bonus: float
    ) -> HeldOut | None:
        """Make the training part the demonstrations of the feed's buffer, in the dtypes of the spaces `served`."""
        spaces.check(*served)
        if self._declared is not None and has_env:
            advice = "Use a dataset that was recorded in this environment, with the same wrappers"
            spaces.require_same(self.spaces, served, ("the dataset", "env"), advice, cast=True)
        buffer = feed.buffer
        other = copy.copy(buffer)
        if not schedule.total_steps:
            buffer.capacity = self.training.steps
        buffer.add_demonstrations(self.training, share=share, bonus=bonus)
        spaces.check_demonstrations(buffer, *served)
        if schedule.offline_updates:
            _check_servable(buffer, feed, "training")
        assert buffer.demos is not None
        store = buffer.demos.store
        buffer.demos_stand_in = {"digest": self.training.digest, "summary": summarise(store.index, store.schema)}
        if not len(self.held_out):
            return None
        other.sampler = None
        other.set_draws({})  # The samplers of training must not hear of these steps.
        other.replace = True
        other.capacity = max(buffer.capacity, self.held_out.steps)
        try:
            other.add_demonstrations(self.held_out)
        except SettingError as error:
            raise SettingError(f"in the held-out episodes: {error}") from None
        spaces.check_demonstrations(other, *served)
        _check_servable(other, feed, "held-out")
        return HeldOut(self.held_out.numbers, other)


class HeldOutBatches:
    """Batches like those of `training`, with every draw due in each. Every pass serves the same steps.

    There are enough for the first draw to serve each step of `buffer`, or as many rows of sequences.
    """

    def __init__(self, buffer: Replay, training: ReplayFeed, actor: Policy, progress: Progress) -> None:
        self.buffer = buffer
        self.training = training
        self.actor = actor
        self.progress = progress

    def __len__(self) -> int:
        first = next(iter(self.training.draws.values()))
        return math.ceil(len(self.buffer) / self.buffer.steps_in(first))

    def __iter__(self) -> Iterator[Served]:
        training = self.training
        # Copies, so that an estimator's running statistics learn nothing from these steps. The agent stays itself.
        estimators = copy.deepcopy(training.estimators, {id(self.actor.module): self.actor.module})
        draws = {
            name: replace(draw, estimator=estimators.get(name), sampler=_InTurn())
            for name, draw in training.draws.items()
        }
        for estimator in estimators.values():
            follow(estimator, self.progress)
        self.buffer.rng = np.random.default_rng(_SEED)
        for _ in range(len(self)):
            with self.actor.inference():
                served = {name: self.buffer.draw(draw, self.actor.module) for name, draw in draws.items()}
            yield dict[str, Batch | None](served) if training.named else served[LONE]


class _InTurn:
    """A `Sampler` that serves all that is held, shuffled, before it repeats any."""

    fractions: np.ndarray | None = None
    served = 0

    def draw(self, held: Held, n: int, rng: np.random.Generator) -> tuple[Rows, None]:
        if self.fractions is None:
            self.fractions = (rng.permutation(len(held)) + 0.5) / len(held)
        self.served += n
        return held.at(self.fractions[np.arange(self.served - n, self.served) % len(self.fractions)]), None


def tied_settings(state: State) -> State:
    """The settings that a run must share with a saved `state` to go on from it."""
    return _untied(state["settings"]) if _never_collected(state) else dict(state["settings"])


def unbound(state: State, schedule: Schedule, episodes: State) -> State:
    """A saved `state`, for a run with `schedule` and the open `episodes`: it may be the first to collect."""
    if not _never_collected(state):
        return state
    ranks = []
    for rank in state["ranks"]:
        loop = {**rank["loop"], "metrics": {**rank["loop"]["metrics"], "episodes": nest.pack(episodes)}}
        if schedule.total_steps:  # The clock may have counted updates so far, and now counts steps.
            loop["position"] = {**loop["position"], "evaluated_at": 0, "reported_at": 0}
        buffer = rank["buffer"] and {**rank["buffer"], "settings": _untied(rank["buffer"]["settings"])}
        ranks.append({**rank, "loop": loop, "buffer": buffer})
    return {**state, "ranks": ranks}


def _never_collected(state: State) -> bool:
    position = state["ranks"][0]["loop"]["position"]
    return bool(position["updates_done"] and not position["env_steps"])


def _untied(settings: State) -> State:
    return {name: value for name, value in settings.items() if name not in _TIED_TO_LIVE_STEPS}


def _check_servable(buffer: Replay, feed: ReplayFeed, part: str) -> None:
    for draw in feed.draws.values():
        # The held-out buffer keeps nothing for training's samplers, so one that needs nothing stands in.
        if not buffer.can_serve(replace(draw, sampler=_InTurn()) if draw.sampler else draw):
            raise SettingError(f"the dataset's {len(buffer):,} {part} steps are too few for a batch")


def _kept_out(episodes: int, holdout: float) -> np.ndarray:
    """bool `[episodes]`. At least one is set, unless `holdout` is 0."""
    number = max(round(holdout * episodes), 1) if holdout else 0
    if number >= episodes:
        raise SettingError(f"holdout={holdout:g} leaves none of the dataset's {episodes:,} episodes to train on")
    # NumPy promises that the numbers of RandomState stay the same in every release.
    return np.random.RandomState(_SEED).permutation(episodes) < number


def _checked_range(episodes: EpisodeDataset) -> tuple[Nest, Nest]:
    """The lowest and the highest value of each entry of an action. NaN is refused, except in a last observation."""
    extremes = []
    for number, episode in zip(episodes.numbers, episodes, strict=True):
        for name, leaf in nest.named_leaves({"observations": episode.step[0], "actions": episode.action}):
            if leaf.dtype.kind == "f" and (bad := np.isnan(leaf)).any():
                raise SettingError(f"demonstration episode {number} has NaN in {name}, at step {bad.nonzero()[0][0]}")
        extremes += [episode.action.min(0), episode.action.max(0)]
    return np.min(extremes, 0), np.max(extremes, 0)


def _observation_space(example: Nest) -> Space[Any]:
    if isinstance(example, dict):
        return Dict({key: _observation_space(part) for key, part in example.items()})
    if nest.is_sequence(example):
        return Tuple(map(_observation_space, example))
    shape = example.shape[1:]
    if example.dtype.kind == "f":
        return Box(-np.inf, np.inf, shape, np.float32)
    low, high = (0, 1) if example.dtype == bool else (np.iinfo(example.dtype).min, np.iinfo(example.dtype).max)
    return Box(low, high, shape, example.dtype)


def _action_space(low: np.ndarray, high: np.ndarray) -> Space[Any]:
    if low.dtype.kind == "f":
        margin = low == high  # Agents divide by the range.
        return Box(np.asarray(low - margin, np.float32), np.asarray(high + margin, np.float32))
    if low.dtype == bool and low.ndim:
        return MultiBinary(low.shape[0] if low.ndim == 1 else low.shape)
    start = np.minimum(low.astype(np.int64), 0)
    sizes = high.astype(np.int64) + 1 - start
    return MultiDiscrete(sizes, start=start) if low.ndim else Discrete(int(sizes), start=int(start))
