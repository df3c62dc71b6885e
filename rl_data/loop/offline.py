"""Offline datasets in a run: their spaces, the validation split, and continuing an offline run online."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_data import nest
from rl_data.batch import Batch, Served
from rl_data.buffers.flat_arrays import is_flat_file
from rl_data.buffers.recorded import EpisodeArrays, EpisodeDataset
from rl_data.buffers.recorded import Episodes as Episodes
from rl_data.buffers.replay import Replay
from rl_data.buffers.samplers import Held
from rl_data.buffers.summary import summarise
from rl_data.collect import spaces
from rl_data.datasets import MinariEpisodes
from rl_data.loop.feeds import UNNAMED_DRAW, ReplayFeed
from rl_data.loop.schedule import Schedule
from rl_data.nest import Nest, Rows
from rl_data.protocols import Policy, Progress, State
from rl_data.returns.estimators import follow
from rl_data.settings import SettingError, within

Spaces = tuple[Space[Any], Space[Any]]  # of observations, and of actions
_ONLINE_SETTINGS = ("env.id", "num_envs", "buffer.capacity")
_SEED = 0  # Fixed, so that all seeds and ranks validate on the same episodes and batches.


def no_environment() -> NoReturn:
    """The environment factory of a run that has no environment."""
    raise SettingError("this needs an environment, and the run has none: give it one, for instance as eval_env")


class HeldOut(NamedTuple):
    """The validation episodes: their `numbers` in the dataset, and a `buffer` that holds them."""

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
        stream_keys: Mapping[str, float | None],
    ) -> None:
        holdout = within("holdout", holdout)
        if isinstance(episodes, (str, Path)) and not is_flat_file(episodes):
            episodes = MinariEpisodes(episodes)
        recorded = EpisodeDataset(episodes, info_keys, folder, stream_keys)
        held_out = _held_out(len(recorded), holdout)
        self.training = recorded.only(~held_out)
        self.held_out = recorded.only(held_out)

    @property
    def spaces(self) -> Spaces:
        """The spaces that the dataset declares, or else the simplest ones that contain its values."""
        if self.training.spaces:
            return cast(Spaces, self.training.spaces[0])
        return _observation_space(self.training.example["obs"]), _action_space(chain(self.training, self.held_out))

    def add_to(
        self, feed: ReplayFeed, schedule: Schedule, served: Spaces, share: float | None, bonus: float
    ) -> HeldOut | None:
        """Add the training episodes to the feed's buffer, in the dtypes of the spaces `served`. Returns the others."""
        spaces.check(*served)
        _check_declared(self.training.spaces, served)  # Before anything is stored.
        buffer = feed.buffer
        validation = copy.copy(buffer)
        if not schedule.total_steps:
            buffer.capacity = self.training.steps
        buffer.add_demonstrations(self.training, share=share, bonus=bonus)
        check_demonstrations(buffer, *served)
        buffer.expect_limits(limits := spaces.limits(*served))
        if schedule.offline_updates:
            _check_servable(buffer, feed, "training")
        assert buffer.demos is not None
        store = buffer.demos.store
        buffer.demos_stand_in = {"digest": self.training.digest, "summary": summarise(store.index, store.schema)}
        if not len(self.held_out):
            return None
        validation.sampler = None
        validation.set_draws({})  # The training samplers must not be told about these steps.
        validation.replace = True
        validation.capacity = max(buffer.capacity, self.held_out.steps)
        try:
            validation.add_demonstrations(self.held_out)
        except SettingError as error:
            raise SettingError(f"in the held-out episodes: {error}") from None
        check_demonstrations(validation, *served)
        validation.expect_limits(limits)
        _check_servable(validation, feed, "held-out")
        return HeldOut(self.held_out.numbers, validation)


class HeldOutBatches:
    """Validation batches, shaped like those of `training`. Each has all the draws, and every pass is the same.

    One pass of the first draw covers each step of `buffer` once. With sequences, it covers about as many steps.
    """

    def __init__(self, buffer: Replay, training: ReplayFeed, policy: Policy, progress: Progress) -> None:
        self.buffer = buffer
        self.training = training
        self.policy = policy
        self.progress = progress

    def __len__(self) -> int:
        first = next(iter(self.training.draws.values()))
        return math.ceil(len(self.buffer) / self.buffer.steps_in(first))

    def __iter__(self) -> Iterator[Served]:
        training = self.training
        # Copy the estimators, so that these steps do not update their running statistics. The agent is not copied.
        estimators = copy.deepcopy(training.estimators, {id(self.policy.module): self.policy.module})
        draws = {
            name: replace(draw, estimator=estimators.get(name), sampler=_ShuffledPasses())
            for name, draw in training.draws.items()
        }
        for estimator in estimators.values():
            follow(estimator, self.progress)
        self.buffer.rng = np.random.default_rng(_SEED)
        for _ in range(len(self)):
            with self.policy.inference():
                served = {name: self.buffer.draw(draw, self.policy.module) for name, draw in draws.items()}
            yield dict[str, Batch | None](served) if training.named else served[UNNAMED_DRAW]


class _ShuffledPasses:
    """A `Sampler` that serves every held step once, in shuffled order, before it repeats any."""

    fractions: np.ndarray | None = None
    served = 0

    def draw(self, held: Held, n: int, rng: np.random.Generator) -> tuple[Rows, None]:
        if self.fractions is None:
            self.fractions = (rng.permutation(len(held)) + 0.5) / len(held)
        self.served += n
        return held.at(self.fractions[np.arange(self.served - n, self.served) % len(self.fractions)]), None


def check_demonstrations(buffer: Replay, observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Refuse demonstrations that do not fit these spaces, and convert the others to the spaces' dtypes."""

    def example(space: Space[Any]) -> np.ndarray:
        return np.empty((0, *(space.shape or ())), space.dtype)

    _check_declared(buffer.demos_spaces, (observation_space, action_space))
    buffer.check_demonstrations(nest.apply(example, spaces.leaf_spaces(observation_space)), example(action_space))


def _check_declared(declared: Sequence[tuple[Any, Any]], served: Spaces) -> None:
    advice = "Use a dataset that was recorded in this environment, with the same wrappers, and give no other spaces"
    for pair in declared:
        spaces.require_same(pair, served, ("the dataset", "env"), advice, cast=True)


def check_stream_keys(buffer: Replay, stream_keys: Mapping[str, float | None]) -> None:
    """Refuse demonstrations that lack a stream's reward: batches would hold 0 for it, whatever its default is."""
    assert buffer.demos is not None
    for key, default in stream_keys.items():
        if default != 0 and key not in buffer.demos.store.schema.columns.template:
            raise SettingError(
                f"the demonstrations have no {key!r}, which a stream takes its reward from. Put it in their infos and "
                f"pass info_keys=[{key!r}] to add_demonstrations, or set default=0 in the stream's Info"
            )


def tied_settings(state: State) -> State:
    """The settings that a run must share with a saved `state` to resume from it."""
    return _without_online_settings(state["settings"]) if _never_collected(state) else dict(state["settings"])


def unbound(state: State, schedule: Schedule, episodes: State) -> State:
    """Adapt the saved `state` of a purely offline run to a run that may collect steps. Any other is unchanged.

    Args:
        episodes: the new run's empty episode statistics, which have its `num_envs`.
    """
    if not _never_collected(state):
        return state
    ranks = []
    for rank in state["ranks"]:
        loop = {**rank["loop"], "metrics": {**rank["loop"]["metrics"], "episodes": nest.pack(episodes)}}
        if schedule.total_steps:  # These marks counted updates offline, and count environment steps from here on.
            loop["position"] = {**loop["position"], "evaluated_at": 0, "reported_at": 0}
        buffer = rank["buffer"] and {**rank["buffer"], "settings": _without_online_settings(rank["buffer"]["settings"])}
        ranks.append({**rank, "loop": loop, "buffer": buffer})
    return {**state, "ranks": ranks}


def _never_collected(state: State) -> bool:
    position = state["ranks"][0]["loop"]["position"]
    return bool(position["updates_done"] and not position["env_steps"])


def _without_online_settings(settings: State) -> State:
    return {name: value for name, value in settings.items() if name not in _ONLINE_SETTINGS}


def _check_servable(buffer: Replay, feed: ReplayFeed, part: str) -> None:
    for draw in feed.draws.values():
        # The validation buffer has no state for the training samplers, so ask with a stateless one.
        if not buffer.can_serve(replace(draw, sampler=_ShuffledPasses()) if draw.sampler else draw):
            needs = f"hold no episode of {draw.length} steps" if draw.full else "are too few for a batch"
            raise SettingError(f"the dataset's {len(buffer):,} {part} steps {needs}")


def _held_out(episodes: int, holdout: float) -> np.ndarray:
    """Which episodes to hold out, bool `[episodes]`: at least one, unless `holdout` is 0."""
    number = max(round(holdout * episodes), 1) if holdout else 0
    if number >= episodes:
        raise SettingError(f"holdout={holdout:g} leaves none of the dataset's {episodes:,} episodes to train on")
    # NumPy promises that the numbers of RandomState stay the same in every release.
    return np.random.RandomState(_SEED).permutation(episodes) < number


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


def _action_space(episodes: Iterable[EpisodeArrays]) -> Space[Any]:
    extremes = [extreme for episode in episodes for extreme in (episode.action.min(0), episode.action.max(0))]
    low, high = np.min(extremes, 0), np.max(extremes, 0)
    if low.dtype.kind == "f":
        margin = low == high  # Agents divide by the range.
        return Box(np.asarray(low - margin, np.float32), np.asarray(high + margin, np.float32))
    if low.dtype == bool and low.ndim:
        return MultiBinary(low.shape[0] if low.ndim == 1 else low.shape)
    start = np.minimum(low.astype(np.int64), 0)
    sizes = high.astype(np.int64) + 1 - start
    return MultiDiscrete(sizes, start=start) if low.ndim else Discrete(int(sizes), start=int(start))
