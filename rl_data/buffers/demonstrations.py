"""Checks demonstration episodes, and joins rows drawn from them with live rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.settings import SettingError

_NAMES = ("observations", "actions", "rewards", "terminations", "truncations")


def checked_episodes(episodes: Iterable[Any]) -> list[tuple[Any, ...]]:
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
            obs, next_obs = (nest.apply(lambda leaf, i=i, n=steps: leaf[i : i + n], observations) for i in (0, 1))
            checked.append((obs, action, reward, next_obs, terminated, truncated))
    if not checked:
        raise SettingError("the demonstrations hold no steps")
    return checked


def join(demo: Any, live: Any, demo_rows: int, axis: int, name: str = "") -> Any:
    """Demonstrations hold no extras or state: they get zeros there, and ones for `weight` and `action_mask`."""
    if isinstance(live, Steps):
        fields = {key: value for key, value in vars(live).items() if key != "state" and not isinstance(value, bool)}
        state = join(demo.state, live.state, demo_rows, 0)
        return replace(live, **join(vars(demo), fields, demo_rows, axis), state=state)
    if isinstance(live, dict):
        return {key: join((demo or {}).get(key), value, demo_rows, axis, key) for key, value in live.items()}

    def filler(leaf: Tensor) -> Tensor:
        shape = *leaf.shape[:axis], demo_rows, *leaf.shape[axis + 1 :]
        return leaf.new_full(shape, name in ("weight", "action_mask"))

    demo = nest.apply(filler, live) if demo is None else demo
    return nest.apply(lambda right, left: torch.cat([left.to(right.dtype), right], axis), live, demo)
