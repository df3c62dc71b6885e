"""Hindsight relabelling at sample time (Andrychowicz et al. 2017, "Hindsight Experience Replay")."""

from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.boundary import ends
from rl_data.settings import SettingError, choice, within
from rl_data.storage.kernels import episode_bounds
from rl_data.storage.store import Store

GOAL_KEYS = ("achieved_goal", "desired_goal")
GoalFunction = Callable[[np.ndarray, np.ndarray, dict[str, np.ndarray]], Any]


class Hindsight:
    """Gives a `share` of the drawn windows a goal that their episode reached, and recomputes rewards and ends.

    Args:
        strategy: the goal is reached by this step or a later one (`future`), by the episode's newest step (`final`),
            or by any of its held steps (`episode`).
        compute_reward, compute_terminated: `(achieved_goal, desired_goal, info)` on arrays of many rows; `info` holds
            the stored extras. `RLDataModule` takes both from the environment. Without `compute_terminated`, an
            episode's end does not depend on its goal.
    """

    def __init__(
        self,
        strategy: str = "future",
        share: float = 0.8,
        compute_reward: GoalFunction | None = None,
        compute_terminated: GoalFunction | None = None,
    ) -> None:
        self.strategy = choice("strategy", strategy, ("future", "final", "episode"))
        self.share = within("share", share)
        self.compute_reward, self.compute_terminated = compute_reward, compute_terminated

    def check(self, obs: Any) -> None:
        for key in GOAL_KEYS:
            if not hasattr(obs, "keys") or key not in obs.keys():  # noqa: SIM118 (`in` means more on a space)
                raise SettingError(f"hindsight needs Dict observations with the key {key!r}")
        if self.compute_reward is None:
            raise SettingError("hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info)")

    def relabel(self, steps: Steps, store: Store, index: Tensor, rng: np.random.Generator) -> Steps:
        self.check(steps.obs)
        before, after = episode_bounds(store.marks, store.cursor, nest.to_numpy(index))
        lowest = {"future": 0, "final": after, "episode": -before}[self.strategy]
        distance = nest.to_device(rng.integers(lowest, after + 1), store.device)
        goal = store.gather(next_obs_at=2 * store.slots_of(index + distance * store.lanes) + 1)[2]["achieved_goal"]
        rows = (steps.valid & nest.to_device(rng.random(len(index)) < self.share, store.device)).nonzero(as_tuple=True)
        if not len(rows[0]):
            return steps
        old_goal, goal = steps.next_obs["desired_goal"][rows], goal[rows[1]].to(steps.obs["desired_goal"].dtype)
        achieved, info = nest.apply(lambda leaf: leaf[rows], (steps.next_obs["achieved_goal"], steps.extras))
        steps.obs["desired_goal"][rows] = steps.next_obs["desired_goal"][rows] = goal
        steps.reward[rows] = _call(self.compute_reward, "compute_reward", achieved, goal, info).float()
        if self.compute_terminated is None:
            return steps
        succeeded, succeeds = (
            _call(self.compute_terminated, "compute_terminated", achieved, aim, info).bool() for aim in (old_goal, goal)
        )
        # Reaching the old goal no longer ends the episode; the data merely stops there. Any other end still counts.
        was_terminal = steps.terminated[rows]
        steps.terminated[rows] = succeeds | (was_terminal & ~succeeded)
        steps.truncated[rows] |= was_terminal & ~steps.terminated[rows]
        stops = ends(steps.terminated, steps.truncated).long()
        return replace(steps, valid=steps.valid & (stops.cumsum(0) == stops))


def _call(function: Any, name: str, achieved: Tensor, goal: Tensor, info: dict[str, Any]) -> Tensor:
    arguments = nest.apply(nest.to_numpy, (achieved, goal, info))
    result = np.array(function(*arguments))
    if not result.ndim:  # One answer for all rows, as from Gymnasium-Robotics' compute_terminated, proves nothing.
        result = np.array([function(*nest.apply(itemgetter(row), arguments)) for row in range(len(goal))])
    if result.shape != (len(goal),) or not np.isfinite(result).all():
        raise ValueError(f"{name} must give one finite number for each of {len(goal)} rows; got {list(result.shape)}")
    return nest.to_device(result, goal.device)
