"""The checks of `intake`, for tensors: on a device they collect there, and are read later with one wait."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rl_data import nest, transfer
from rl_data.collect.envs import intake
from rl_data.collect.envs.intake import Actions, EnvError
from rl_data.nest import Nest
from rl_data.transfer import Deferred

Complaint = Callable[[int, float], None]  # Takes an environment, and its level: NaN or infinity.


class Screen:
    """Each check leaves a level for each environment, which is finite if all is well. The CPU's are read at once."""

    def __init__(self, actions: Actions, device: torch.device) -> None:
        self.device = device
        self.rows = actions.shape[:1]
        self._actions = actions
        self._low, self._high = (self._tensor(bound[0].astype(actions.dtype)) for bound in (actions.low, actions.high))
        self._levels: list[Tensor] = []
        self._complaints: list[Complaint] = []
        self._warned: set[str] = set()

    def fit(self, name: str, value: object, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        """As `intake.fit`, but a tensor on the device. It may still be the simulator's own memory."""
        if not isinstance(value, Tensor):
            return self._tensor(intake.fit(name, value, shape, dtype))
        intake.check_shape(name, tuple(value.shape), shape)
        given = nest.to_device(value.detach(), self.device).reshape(shape)
        cast = given.to(torch.from_numpy(np.empty(0, dtype)).dtype)
        if cast.dtype != given.dtype and not cast.is_floating_point():
            expected = "True or False" if dtype == intake.BOOL else f"values that {dtype} can hold"
            self.refuse(cast != given, f"{name} of environment {{}} is not {expected}")
        return cast

    def action(self, action: Tensor) -> Tensor:
        """What the simulator gets: a copy that lies in its space, even where the agent's is about to be refused."""
        actions = self._actions
        if self.device.type == "cpu":
            return torch.from_numpy(actions.take(nest.to_numpy(action)))
        if action.shape != actions.shape:
            raise EnvError(f"act() gave actions of shape {list(action.shape)}; expected {list(actions.shape)}")
        taken = action
        if action.is_floating_point():
            self._note(_peak(action), partial(_not_finite, "act()'s action", ". Have the weights diverged?"))
            taken = action.nan_to_num(0, 0, 0)
            taken = taken if self._low.is_floating_point() else taken.round()
        taken = taken.clamp(self._low, self._high)
        if not actions.clips:
            self.refuse(taken != action, f"act()'s action of environment {{}} is not one in {actions.space}")
        return taken.to(self._low.dtype)

    def reward(self, value: object) -> Tensor:
        """A float32 copy, `[num_envs]`."""
        reward = self.fit("the reward", value, self.rows, intake.FLOAT32).clone()
        self._note(reward, partial(_not_finite, "the reward", ""))
        return reward

    def observation(self, obs: Nest, terminated: Tensor | None = None) -> Nest:
        """Refuse NaN and warn of infinity. In the `terminated` rows, which nothing is learned from, both become 0."""
        screened = iter([self._leaf(*named, terminated) for named in nest.named_leaves(obs, "the observation")])
        return nest.apply(lambda _: next(screened), obs)

    def refuse(self, wrong: Tensor, message: str) -> None:
        """Raise `message`, with the environment's number for its `{}`, if `wrong`, `[num_envs, ...]`, is set."""

        def complain(lane: int, level: float) -> None:
            raise EnvError(message.replace("{}", str(lane), 1))

        self._note(_as_level(wrong), complain)

    def warn(self, marked: Tensor, message: str) -> None:
        """Say `message` once, if `marked`, `[num_envs]`, is ever set."""
        if message not in self._warned:
            self._note(_as_level(marked), lambda *_: self._warn(message, message))

    def deferred(self) -> list[Deferred]:
        """The checks so far. The earliest fault is the one that is raised, since it may have caused the others."""
        if not self._levels:
            return []
        worst = torch.stack(self._levels).abs().max(1)  # A NaN is the largest.
        complaints = self._complaints
        self._levels = []
        self._complaints = []
        return [Deferred((worst.indices, worst.values), partial(_complain, complaints))]

    def _leaf(self, name: str, leaf: Tensor, terminated: Tensor | None) -> Tensor:
        if not leaf.is_floating_point() or (leaf.is_cpu and intake.is_small(leaf.numpy())):
            return leaf
        peak = _peak(leaf)
        if terminated is not None:
            self._note(peak.where(terminated, 0), partial(self._odd_at_the_end, name))
            peak = peak.masked_fill(terminated, 0)
            leaf = nest.where(terminated, leaf.nan_to_num(0, 0, 0), leaf)  # 0 times NaN would still spoil a loss.
        self._note(peak, partial(self._odd_observation, name))
        return leaf

    def _odd_at_the_end(self, name: str, lane: int, level: float) -> None:
        self._warn("terminal", f"At a terminal step, {_entry(name, lane, level)}. It is stored as 0.")

    def _odd_observation(self, name: str, lane: int, level: float) -> None:
        if math.isnan(level):
            raise EnvError(f"{_entry(name, lane, level)}; expected a number")
        self._warn("infinite", f"Most networks turn infinity into NaN, and {_entry(name, lane, level)}.")

    def _note(self, level: Tensor, complaint: Complaint) -> None:
        if level.is_cpu and intake.is_small(level.numpy()):
            return
        self._levels.append(level)
        self._complaints.append(complaint)
        if level.is_cpu:
            transfer.settle(self.deferred())

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=1)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return nest.to_device(np.array(array), self.device)


def _peak(values: Tensor) -> Tensor:
    """Each row's largest magnitude, which is NaN if any entry is."""
    return values.reshape(len(values), -1).abs().amax(1).float()


def _as_level(marked: Tensor) -> Tensor:
    return torch.where(marked if marked.ndim == 1 else marked.flatten(1).any(1), math.nan, 0.0)


def _complain(complaints: list[Complaint], worst: tuple[np.ndarray, np.ndarray]) -> None:
    lanes, levels = worst
    for number in np.flatnonzero(~np.isfinite(levels)):
        complaints[number](int(lanes[number]), float(levels[number]))


def _entry(name: str, lane: int, level: float) -> str:
    return f"{name} of environment {lane} is {'NaN' if math.isnan(level) else 'infinite'}"


def _not_finite(name: str, advice: str, lane: int, level: float) -> None:
    raise EnvError(f"{_entry(name, lane, level)}; expected a finite number{advice}")
