"""Hindsight relabelling at sample time (Andrychowicz et al. 2017, "Hindsight Experience Replay")."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import itemgetter
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from rl_data import graphs, nest
from rl_data.attributes import guard_arguments
from rl_data.batch import Steps
from rl_data.boundary import ends
from rl_data.buffers.assembly import masked, rows_with_obs
from rl_data.buffers.draw import Draw
from rl_data.nest import Nest
from rl_data.settings import SettingError, choice, switch, within
from rl_data.storage.kernels import episode_bounds
from rl_data.storage.layout import Field
from rl_data.storage.store import Store

GOAL_KEYS = ("achieved_goal", "desired_goal")
_STEP_FIELDS = ("action", "reward", "next_obs", "terminated", "truncated", "first", "extras", "log_prob", "value")
_ROUNDING = 1e-4  # A bound on the relative error that storing goals and rewards as float32 causes.
GoalFunction = Callable[[np.ndarray, np.ndarray, dict[str, np.ndarray]], ArrayLike]


@runtime_checkable
class _HasKeys(Protocol):
    def keys(self) -> Iterable[str]: ...


@guard_arguments("strategy", "share", "compute_reward", "compute_terminated", "additive")
class Hindsight:
    """Replaces the goal of some drawn rows by one that their episode reached, and recomputes their rewards and ends.

    A stored reward must equal what `compute_reward` gives for the real goal. If it does not, as with a reward wrapper
    or a crash penalty, relabelled rows would be paid by another rule than the rest, so the draw is refused.

    Args:
        strategy: the new goal was reached by this step or a later one (`future`), by the episode's newest step
            (`final`), or by any held step of the episode (`episode`).
        share: the fraction of drawn steps or sequences that is relabelled.
        compute_reward: gives `[N]` from `(achieved_goal, desired_goal, info)`, each with `N` rows; `info` holds the
            stored extras. If it is None, `RLDataModule` takes it from the environment.
        compute_terminated: has the same signature. Without it, an episode's end does not depend on its goal.
            `RLDataModule` takes a missing one from the environment whenever it takes `compute_reward`.
        additive: declares that the stored reward is `compute_reward` plus terms that do not depend on the goal, such
            as a constant or a crash penalty. Relabelled rows keep those terms. This is wrong for a scaled reward.
    """

    def __init__(
        self,
        strategy: str = "future",
        share: float = 0.8,
        compute_reward: GoalFunction | None = None,
        compute_terminated: GoalFunction | None = None,
        *,
        additive: bool = False,
    ) -> None:
        self.strategy = choice("strategy", strategy, ("future", "final", "episode"))
        self.share = within("share", share)
        self.compute_reward = compute_reward
        self.compute_terminated = compute_terminated
        self.additive = switch("additive", additive)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"additive": False} | state)  # Older pickles lack it.

    def check(self, obs: object) -> GoalFunction:
        """Return `compute_reward`. Refuse if it is missing, or if `obs`, an observation or a space, has no goals."""
        keys = set(obs.keys()) if isinstance(obs, (dict, _HasKeys)) else set()
        for key in GOAL_KEYS:
            if key not in keys:
                raise SettingError(f"hindsight needs Dict observations with the key {key!r}")
        if self.compute_reward is None:
            raise SettingError("hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info)")
        return self.compute_reward

    def refusal(self, draw: Draw) -> str | None:
        """Why the rows of `draw` cannot be relabelled. None if they can."""
        if draw.future is not None and not draw.cross_episodes:
            return "future excludes hindsight: a future observation would keep the real goal. Use one of the two"
        if draw.full and self.compute_terminated is not None:
            return "full excludes hindsight with compute_terminated, since reaching the new goal ends a sequence early"
        return None

    def relabel(
        self, steps: Steps, store: Store, index: Tensor, rng: np.random.Generator, burn_in: int | None
    ) -> Steps:
        """Relabel some columns of `steps`, `[T, B]`, in place. All rows of a column get the same goal.

        Reaching the new goal ends a column, except during its burn-in. The rows after that end become padding.

        Args:
            index: `[B]`: the steps of `store` that were drawn.
            burn_in: for sequences, the row of those steps. None for the windows of single steps.
        """
        if burn_in is None:
            return self._relabel(steps, store, index, rng, steps.valid, 0)
        steps = self._relabel(steps, store, index, rng, rows_with_obs(steps.valid), burn_in)
        fields = {name: value for name, value in vars(steps).items() if name in _STEP_FIELDS}
        return replace(steps, **masked(fields, steps.valid), obs=masked(steps.obs, rows_with_obs(steps.valid)))

    def _relabel(
        self, steps: Steps, store: Store, index: Tensor, rng: np.random.Generator, has_obs: Tensor, burn_in: int
    ) -> Steps:
        graphs.refuse("hindsight computes rewards on the host")
        compute_reward = self.check(steps.obs)
        device = store.device
        goals = self._choose_goals(store, index, rng)
        relabelled = nest.to_device(rng.random(len(index)) < self.share, device)
        rows = (steps.valid & relabelled).nonzero(as_tuple=True)
        if not len(rows[0]):
            return steps
        needed = *map(steps.next_obs.get, GOAL_KEYS), steps.obs["desired_goal"], steps.reward, steps.extras
        achieved, old_goal, goal_before, stored, info = nest.apply(lambda leaf: nest.to_numpy(leaf[rows]), needed)
        new_goal = nest.to_numpy(goals[rows[1]])
        offset = _unexplained_reward(compute_reward, stored, achieved, old_goal, goal_before, info)
        if offset.any() and not self.additive:
            row = np.abs(offset).argmax()
            raise SettingError(
                f"hindsight cannot relabel a step that was paid {stored[row]:g}, where compute_reward gives "
                f"{stored[row] - offset[row]:g} for its goal. If the difference is a constant or a penalty that does "
                "not depend on the goal, set buffer.hindsight.additive=true. Otherwise remove the reward wrapper, or "
                "give Hindsight a compute_reward that includes it"
            )
        obs_rows = (has_obs & relabelled).nonzero(as_tuple=True)
        steps.obs["desired_goal"][obs_rows] = goals[obs_rows[1]]
        steps.next_obs["desired_goal"][rows] = goals[rows[1]]
        reward = _call(compute_reward, "compute_reward", achieved, new_goal, info) + offset
        steps.reward[rows] = nest.to_device(reward, device)
        if self.compute_terminated is None:
            return steps
        reached_old, reached_new = (
            nest.to_device(_call(self.compute_terminated, "compute_terminated", achieved, goal, info) != 0, device)
            for goal in (old_goal, new_goal)
        )
        # Under the new goal, reaching the old one is only a truncation. Any other termination still counts.
        was_terminal = steps.terminated[rows]
        steps.terminated[rows] = (reached_new & (rows[0] >= burn_in)) | (was_terminal & ~reached_old)
        steps.truncated[rows] |= was_terminal & ~steps.terminated[rows]
        is_end = ends(steps.terminated, steps.truncated).long()
        return replace(steps, valid=steps.valid & (is_end.cumsum(0) == is_end))

    def _choose_goals(self, store: Store, index: Tensor, rng: np.random.Generator) -> Tensor:
        """`[B, ...]`: for each step, a goal that its episode achieved, in the dtype of the desired goals."""
        before, after = episode_bounds(store.index.step_meta, store.index.cursor, nest.to_numpy(index))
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
        # An environment may report whole numbers as floats when achieved, and as integers when desired.
        return nest.to_device(cast if np.array_equal(cast, achieved) else desired.cast(achieved, "goal"), store.device)


def checked_hindsight(hindsight: object, cross_episodes: bool = False) -> Hindsight | None:
    """`hindsight`, if it is None, or a `Hindsight` for a buffer whose sequences do not `cross_episodes`."""
    if hindsight is not None and not isinstance(hindsight, Hindsight):
        raise SettingError(f"hindsight must be Hindsight(...) or None; got {hindsight!r}")
    if hindsight is not None and cross_episodes:
        raise SettingError("hindsight gives a sequence one goal of its episode, so it excludes cross_episodes")
    return hindsight


def _unexplained_reward(
    compute_reward: GoalFunction,
    stored: np.ndarray,
    achieved: np.ndarray,
    goal: np.ndarray,
    goal_before: np.ndarray,
    info: dict[str, Nest],
) -> np.ndarray:
    """float32 `[N]`: the `stored` rewards minus what `compute_reward` gives for the real `goal`, or 0 where they agree.

    They also agree if the step was paid for `goal_before`, the goal in its `obs`, or if rounding has moved a goal
    across the threshold of a sparse reward.
    """
    alternatives = [(achieved, goal_before)]
    if achieved.dtype.kind == "f" and achieved.shape == goal.shape:
        alternatives += [(achieved + step * (achieved - goal), goal) for step in (-_ROUNDING, _ROUNDING)]
    offset: np.ndarray = stored - _call(compute_reward, "compute_reward", achieved, goal, info)
    tolerance = _ROUNDING * (1 + np.abs(stored))
    offset[np.abs(offset) <= tolerance] = 0
    for goals in alternatives:
        if len(rows := np.flatnonzero(offset)):
            computed = _call(compute_reward, "compute_reward", *nest.apply(itemgetter(rows), (*goals, info)))
            offset[rows[np.abs(stored[rows] - computed) <= tolerance[rows]]] = 0
    return offset


def _call(
    function: GoalFunction, name: str, achieved: np.ndarray, goal: np.ndarray, info: dict[str, Nest]
) -> np.ndarray:
    """float32 `[N]`: `function` of N rows. It gets copies, so it may work in place."""
    arguments = achieved, goal, info
    result = np.array(function(*nest.copy(arguments)))
    if not result.ndim:  # Not vectorised, like Gymnasium-Robotics' compute_terminated, so call it row by row.
        result = np.array([function(*nest.copy(nest.apply(itemgetter(row), arguments))) for row in range(len(goal))])
    with np.errstate(over="ignore"):
        result = result.astype(np.float32)
    if result.shape != (len(goal),) or not np.isfinite(result).all():
        raise ValueError(f"{name} must give one finite float32 for each of {len(goal)} rows; got {list(result.shape)}")
    return result
