"""Checks demonstration episodes, and gives the rows drawn from them the layout of live rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import zip_longest
from operator import itemgetter
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.buffers.part import Part
from rl_data.nest import Nest
from rl_data.settings import SettingError
from rl_data.storage.episodes import episodes_of
from rl_data.storage.store import Step, Store

_NAMES = ("observations", "actions", "rewards", "terminations", "truncations")


class EpisodeData(Protocol):
    """An episode as Minari gives it: `observations` is `[T + 1, ...]`, and the others are `[T, ...]`."""

    observations: Nest
    actions: Nest
    rewards: Nest
    terminations: Nest
    truncations: Nest


Episode = Mapping[str, Nest] | EpisodeData


def checked_episodes(episodes: Iterable[Episode]) -> list[Step]:
    """Each episode as the six arguments of `add`, with time in the place of environments."""
    checked = []
    for number, episode in enumerate(episodes):
        given = episode if isinstance(episode, Mapping) else {name: getattr(episode, name, None) for name in _NAMES}
        if missing := [name for name in _NAMES if given.get(name) is None]:
            raise SettingError(f"demonstration episode {number} has no {missing[0]}")
        parts = nest.apply(nest.to_numpy, {name: given[name] for name in _NAMES})
        steps = len(parts["actions"])
        for name, leaf in nest.named_leaves(parts):
            expected = steps + name.startswith("observations")
            if len(leaf) != expected:
                raise SettingError(
                    f"demonstration episode {number} has {steps} actions and {len(leaf)} {name}; expected {expected}"
                )
        if steps:
            observations, action, reward, terminated, truncated = parts.values()
            truncated = np.append(truncated[:-1], truncated[-1] or not terminated[-1])
            obs = nest.apply(itemgetter(slice(None, -1)), observations)
            next_obs = nest.apply(itemgetter(slice(1, None)), observations)
            checked.append((obs, action, reward, next_obs, terminated, truncated))
    if not checked:
        raise SettingError("the demonstrations hold no steps")
    return checked


def same_episodes(first: Store, second: Store) -> bool:
    """Whether two stores hold the same steps. Either may have been rounded to the environment's floats."""
    for ours, theirs in zip_longest(episodes_of(first), episodes_of(second)):
        left = dict(nest.named_leaves(ours))
        right = dict(nest.named_leaves(theirs))
        if left.keys() != right.keys() or not all(_same_values(left[name], right[name]) for name in left):
            return False
    return True


def like_live(demo: Steps, live: Part) -> Steps:
    """`demo`, `[T, B]`, with the extras and state of live steps: zeros, and ones for `weight` and `action_mask`."""

    def filler(name: str, example: Nest) -> Nest:
        fill = name in ("weight", "action_mask")
        shape = demo.reward.shape
        return nest.apply(lambda f: demo.reward.new_full((*shape, *f.shape), fill, dtype=f.torch_dtype), example)

    extras = {name: filler(name, part) for name, part in live.store.schema.columns.template.items() if name != "action"}
    log_prob = extras.pop("log_prob", None)
    value = extras.pop("value", None)
    state = None if live.states is None else live.states.zeros(demo.reward.shape[1])
    return replace(demo, extras=extras, log_prob=log_prob, value=value, state=state)


def join(demo: Steps, live: Steps) -> Steps:
    """The columns of `demo` and then those of `live`, which has the same layout."""

    def side_by_side(right: Tensor | bool, left: Tensor) -> Tensor | bool:
        return torch.cat([left, right], 1) if isinstance(right, Tensor) else right

    joined: Steps = nest.apply(side_by_side, replace(live, state=None), demo)
    joined.state = nest.apply(lambda right, left: torch.cat([left, right]), live.state, demo.state)
    return joined


def _same_values(left: np.ndarray, right: np.ndarray) -> bool:
    if left.dtype.kind == right.dtype.kind == "f":
        narrower = min(left.dtype, right.dtype)
        return np.array_equal(left.astype(narrower), right.astype(narrower), equal_nan=True)
    return np.array_equal(left, right)
