"""The checks of `intake`, for tensors: on a device they collect there, and are read later with one wait."""

import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.collect.envs import intake
from rl_data.collect.envs.intake import EnvError, Intake
from rl_data.nest import Nest
from rl_data.transfer import PendingRead

if TYPE_CHECKING:
    from rl_data.collect.envs.adapter import Actions

_NEVER = 2**62


class _Complaint(NamedTuple):
    message: str  # Its `{}` stands for the environment's number.
    warning: str | None = None  # The kind of warning that it is. None: an error.


_Check = tuple[_Complaint, _Complaint]  # For a level of NaN, and for an infinite one.


class Screen:
    """Each check gives a level for each environment, which is finite if all is well. The CPU's are read at once.

    A device's checks lie between `begin` and `end`. They set error flags in tensors that never move, so a graph may
    hold them. A flag stays set, so a fault is raised at every read.
    """

    def __init__(self, checks: Intake, actions: "Actions", device: torch.device) -> None:
        self.device = device
        self.rows = checks.rows
        self.parts = checks.parts
        self._warn = checks.warn
        self._actions = actions
        self._low, self._high = (self._tensor(bound[0].astype(actions.dtype)) for bound in (actions.low, actions.high))
        self._noted: list[tuple[Tensor, _Check]] = []
        # For checks that are made together, `[checks, 2]`: the `_clock` of the first fault, plus its environment.
        self._flags: dict[tuple[_Check, ...], Tensor] = {}
        self._clock = self._filled((), 0)

    def begin(self) -> None:
        """Checks begin. Those of a capture that failed are dropped."""
        self._noted = []

    def end(self) -> None:
        """Set the flags of the checks since `begin`."""
        if not self._noted:
            return
        levels, checks = zip(*self._noted, strict=True)
        self._noted = []
        if checks not in self._flags:
            self._flags[checks] = self._filled((len(checks), 2), _NEVER)
        worst, lane = torch.stack(levels).abs().max(1, keepdim=True)  # A NaN is the largest.
        failed = torch.cat([worst != worst, worst == math.inf], 1)
        self._flags[checks].clamp_(max=(self._clock + lane).where(failed, _NEVER))
        self._clock.add_(self.rows[0])

    def deferred(self) -> list[PendingRead]:
        """The flags so far. The earliest fault is the one that is raised, since it may have caused the others."""
        flags = dict(self._flags)
        return [PendingRead(tuple(flags.values()), partial(self._read, tuple(flags)))] if flags else []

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
        self.begin()
        taken = action
        if action.is_floating_point():
            self._note(
                _peak(action), _either("act()'s action", "{}; expected a finite number. Have the weights diverged?")
            )
            taken = action.nan_to_num(0, 0, 0)
            taken = taken if self._low.is_floating_point() else taken.round()
        taken = taken.clamp(self._low, self._high)
        if not actions.clips:
            self.refuse(taken != action, f"act()'s action of environment {{}} is not one in {actions.space}")
        self.end()
        return taken.to(self._low.dtype)

    def reward(self, value: object) -> Tensor:
        """A float32 copy, `[num_envs]`."""
        reward = self.fit("the reward", value, self.rows, intake.FLOAT32).clone()
        self._note(reward, _either("the reward", "{}; expected a finite number"))
        return reward

    def observation(self, obs: Nest, terminated: Tensor | None = None) -> Nest:
        """Refuse NaN and warn of infinity. In the `terminated` rows, which nothing is learned from, both become 0."""
        screened = iter([self._leaf(*named, terminated) for named in nest.named_leaves(obs, "the observation")])
        return nest.apply(lambda _: next(screened), obs)

    def refuse(self, wrong: Tensor, message: str, warning: str | None = None) -> None:
        """Raise `message`, with the environment's number for its `{}`, if `wrong`, `[num_envs, ...]`, is set.

        With a kind of `warning`, say it once instead.
        """
        level = torch.where(wrong if wrong.ndim == 1 else wrong.flatten(1).any(1), math.nan, 0.0)
        self._note(level, (_Complaint(message, warning),) * 2)

    def _leaf(self, name: str, leaf: Tensor, terminated: Tensor | None) -> Tensor:
        if not leaf.is_floating_point() or (leaf.is_cpu and intake.is_small(leaf.numpy())):
            return leaf
        peak = _peak(leaf)
        if terminated is not None:
            self._note(peak.where(terminated, 0), _either(name, intake.TERMINAL, "terminal"))
            peak = peak.masked_fill(terminated, 0)
            leaf = nest.where(terminated, leaf.nan_to_num(0, 0, 0), leaf)  # 0 times NaN would still spoil a loss.
        self._note(peak, (_either(name, "{}; expected a number")[0], _either(name, intake.INFINITE, "infinite")[1]))
        return leaf

    def _note(self, level: Tensor, check: _Check) -> None:
        if not level.is_cpu:
            self._noted.append((level, check))
        elif not intake.is_small(level.numpy()):
            worst, lane = level.abs().max(0)
            if not worst.isfinite():
                self._complain(check[int(worst.isinf())], int(lane))

    def _read(self, groups: tuple[tuple[_Check, ...], ...], flags: tuple[np.ndarray, ...]) -> None:
        faults = []
        for checks, firsts in zip(groups, flags, strict=True):
            for number, kind in np.argwhere(firsts < _NEVER).tolist():
                time, lane = divmod(int(firsts[number, kind]), self.rows[0])
                faults.append((time, number, lane, checks[number][kind]))
        for *_, lane, complaint in sorted(faults, key=lambda fault: fault[:2]):
            self._complain(complaint, lane)

    def _complain(self, complaint: _Complaint, lane: int) -> None:
        message = complaint.message.replace("{}", str(lane), 1)
        if complaint.warning is None:
            raise EnvError(message)
        self._warn(complaint.warning, message)

    def _filled(self, shape: tuple[int, ...], value: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.full(shape, value, device=self.device)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return nest.to_device(np.array(array), self.device)


def _peak(values: Tensor) -> Tensor:
    """Each row's largest magnitude, which is NaN if any entry is."""
    return values.reshape(len(values), -1).abs().amax(1).float()


def _either(name: str, sentence: str, warning: str | None = None) -> _Check:
    """The complaints that `sentence` makes of a bad entry, for which it has a `{}`."""
    entry = f"{name} of environment {{}} is "
    return _Complaint(sentence.format(f"{entry}NaN"), warning), _Complaint(sentence.format(f"{entry}infinite"), warning)
