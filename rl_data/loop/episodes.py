"""Reports each finished training episode to the `on_episodes` hooks of the agent and the callbacks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np

from rl_data import graphs, nest, transfer
from rl_data.nest import Nest
from rl_data.protocols import Array, Experience
from rl_data.validator import on_accelerator

# One episode: its undiscounted `return`, its `length` in steps, its environment's number and its last step's `info`.
Episode = TypedDict("Episode", {"return": float, "length": int, "lane": int, "info": dict[str, Any]})


class EpisodeHooks:
    """Gathers the episodes that end during a round, and passes them to each of `hooks` afterwards.

    Args:
        info_keys: the extras that came from `info`. A simulator's episodes have only these, and `success`.
    """

    def __init__(self, hooks: Sequence[Callable[[list[Episode]], object]], info_keys: Sequence[str]) -> None:
        self.hooks = hooks
        self.info_keys = info_keys
        self._steps: list[Nest] = []
        self._last_infos: list[dict[int, dict[str, Any]]] = []

    def add(self, experience: Experience, totals: Array) -> None:
        """Note one vector step. `totals`, `[2, num_envs]`, are the episodes' returns and lengths before that step."""
        ended = experience.game_over
        if on_accelerator(ended):  # Asking whether any episode ended would force a GPU sync.
            graphs.refuse("on_episodes needs the totals of each step")
        elif not ended.any():
            return
        info = {key: experience.extras[key] for key in self.info_keys if key in experience.extras}
        if experience.success is not None and not experience.last_info:
            info = {"success": experience.success, **info}
        self._steps.append(nest.copy((ended, totals, experience.reward, info)))
        self._last_infos.append(experience.last_info or {})

    def report(self) -> None:
        """Call the hooks, if any episode has ended since the last call. The episodes are in the order of their ends."""
        episodes: list[Episode] = []
        steps = zip(transfer.download(tuple(self._steps)), self._last_infos, strict=True)
        for (ended, (returns, lengths), reward, info), last_infos in steps:
            for lane in np.flatnonzero(ended).tolist():
                stored = nest.apply(lambda rows, lane=lane: rows[lane] if rows.ndim > 1 else rows[lane].item(), info)
                total, length = float(returns[lane]) + float(reward[lane]), int(lengths[lane]) + 1
                episodes.append(
                    {"return": total, "length": length, "lane": lane, "info": last_infos.get(lane, {}) | stored}
                )
        self._steps, self._last_infos = [], []
        for hook in self.hooks if episodes else ():
            hook(copy.deepcopy(episodes))
