"""Hindsight relabelling at sample time (Andrychowicz et al. 2017, "Hindsight Experience Replay")."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import itemgetter
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from rl_data import graphs, nest
from rl_data.batch import Steps
from rl_data.boundary import ends
from rl_data.buffers.assembly import cut_to, with_last_obs
from rl_data.nest import Nest
from rl_data.settings import SettingError, choice, within
from rl_data.storage.kernels import episode_bounds
from rl_data.storage.layout import Field
from rl_data.storage.store import Store

GOAL_KEYS = ("achieved_goal", "desired_goal")
_OF_A_STEP = ("action", "reward", "next_obs", "terminated", "truncated", "first", "extras", "log_prob", "value")
GoalFunction = Callable[[np.ndarray, np.ndarray, dict[str, np.ndarray]], ArrayLike]


@runtime_checkable
class _HasKeys(Protocol):
    def keys(self) -> Iterable[str]: ...


class Hindsight:
    """Gives a `share` of the drawn windows or sequences a goal that their episode reached, and new rewards and ends.

    Args:
        strategy: the goal is reached by this step or a later one (`future`), by the episode's newest step (`final`),
            or by any of its held steps (`episode`).
        share: of the drawn windows.
        compute_reward: gives `[N]` from `(achieved_goal, desired_goal, info)`, each with `N` rows; `info` holds the
            stored extras. `RLDataModule` takes it from the environment.
        compute_terminated: likewise. Without it, an episode's end does not depend on its goal.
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
        self.compute_reward = compute_reward
        self.compute_terminated = compute_terminated

    def check(self, obs: object) -> GoalFunction:
        """Refuse observations, or their space, without the goals, and a missing `compute_reward`. Gives the latter."""
        keys = set(obs.keys()) if isinstance(obs, (dict, _HasKeys)) else set()
        for key in GOAL_KEYS:
            if key not in keys:
                raise SettingError(f"hindsight needs Dict observations with the key {key!r}")
        if self.compute_reward is None:
            raise SettingError("hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info)")
        return self.compute_reward

    def relabel(
        self, steps: Steps, store: Store, index: Tensor, rng: np.random.Generator, burn_in: int | None
    ) -> Steps:
        """Relabel some of the windows `steps`, `[T, B]`, which start at `index` `[B]` of `store`. Changes `steps`.

        With a `burn_in` they are sequences, and that row is the step `index`. All rows of one get the same goal.
        Reaching it ends a sequence, except in its burn-in. The rows after that end become padding.
        """
        if burn_in is None:
            return self._relabel(steps, store, index, rng, steps.valid, 0)
        steps = self._relabel(steps, store, index, rng, with_last_obs(steps.valid), burn_in)
        fields = {name: value for name, value in vars(steps).items() if name in _OF_A_STEP}
        return replace(steps, **cut_to(fields, steps.valid), obs=cut_to(steps.obs, with_last_obs(steps.valid)))

    def _relabel(
        self, steps: Steps, store: Store, index: Tensor, rng: np.random.Generator, has_obs: Tensor, burn_in: int
    ) -> Steps:
        graphs.refuse("hindsight computes rewards on the host")
        compute_reward = self.check(steps.obs)
        goals = self._choose_goals(store, index, rng)
        relabelled = nest.to_device(rng.random(len(index)) < self.share, store.device)
        rows = (steps.valid & relabelled).nonzero(as_tuple=True)
        if not len(rows[0]):
            return steps
        old_goal = steps.next_obs["desired_goal"][rows]
        goal = goals[rows[1]]
        achieved = steps.next_obs["achieved_goal"][rows]
        info = nest.apply(itemgetter(rows), steps.extras)
        seen = (has_obs & relabelled).nonzero(as_tuple=True)
        steps.obs["desired_goal"][seen] = goals[seen[1]]
        steps.next_obs["desired_goal"][rows] = goal
        steps.reward[rows] = _call(compute_reward, "compute_reward", achieved, goal, info)
        if self.compute_terminated is None:
            return steps
        succeeded = _call(self.compute_terminated, "compute_terminated", achieved, old_goal, info).bool()
        succeeds = _call(self.compute_terminated, "compute_terminated", achieved, goal, info).bool()
        # Reaching the old goal no longer ends the episode; the data merely stops there. Any other end still counts.
        was_terminal = steps.terminated[rows]
        steps.terminated[rows] = (succeeds & (rows[0] >= burn_in)) | (was_terminal & ~succeeded)
        steps.truncated[rows] |= was_terminal & ~steps.terminated[rows]
        stops = ends(steps.terminated, steps.truncated).long()
        return replace(steps, valid=steps.valid & (stops.cumsum(0) == stops))

    def _choose_goals(self, store: Store, index: Tensor, rng: np.random.Generator) -> Tensor:
        """`[B, ...]`: for each step, a goal that its episode achieved, in the dtype of the desired goals."""
        before, after = episode_bounds(store.index.marks, store.index.cursor, nest.to_numpy(index))
        lowest = {"future": 0, "final": after, "episode": -before}[self.strategy]
        distance = nest.to_device(rng.integers(lowest, after + 1), store.device)
        slots = store.index.slots_of(index + distance * store.lanes)
        goals: Tensor = store.gather(next_obs_at=2 * slots + 1)[2]["achieved_goal"]
        desired: Field = store.schema.obs.template["desired_goal"]
        if goals.dtype == desired.torch_dtype:
            return goals
        achieved = nest.to_numpy(goals)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = achieved.astype(desired.dtype)
        # Whole numbers may be achieved as floats and desired as integers.
        return nest.to_device(cast if np.array_equal(cast, achieved) else desired.cast(achieved, "goal"), store.device)


def _call(function: GoalFunction, name: str, achieved: Tensor, goal: Tensor, info: dict[str, Nest]) -> Tensor:
    """float32 `[N]`: `function` of N rows."""
    arguments = nest.apply(nest.to_numpy, (achieved, goal, info))
    result = np.array(function(*arguments))
    if not result.ndim:  # One answer for all rows, as from Gymnasium-Robotics' compute_terminated, proves nothing.
        result = np.array([function(*nest.apply(itemgetter(row), arguments)) for row in range(len(goal))])
    with np.errstate(over="ignore"):
        result = result.astype(np.float32)
    if result.shape != (len(goal),) or not np.isfinite(result).all():
        raise ValueError(f"{name} must give one finite float32 for each of {len(goal)} rows; got {list(result.shape)}")
    return nest.to_device(result, goal.device)
