"""A step of a simulator that resets within it, in tensors of fixed shapes, so that nothing waits for its device."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.averages import scalar
from rl_data.batch import VECTOR_REWARD
from rl_data.boundary import ends
from rl_data.collect.envs import intake
from rl_data.collect.envs.info import FINAL_INFO, FINAL_OBS, SUCCESS_KEYS, Defaults, Info, InfoMerger
from rl_data.collect.envs.intake import EnvError
from rl_data.collect.envs.screen import Screen
from rl_data.nest import Nest
from rl_data.protocols import Log, StepResult
from rl_data.settings import suggestion

HIDDEN = (
    "env is taken to reset within the step, but gives no info['final_obs'] at an episode's end, so the observation "
    "acted on stands in for the last one, and a truncated episode bootstraps from it. Isaac Lab gives it with "
    "compute_final_obs=True, and mjlab with auto_reset=False. If env resets otherwise, set env.autoreset."
)
OVERWRITTEN = (
    "info['final_obs'] shares its memory with the observation that step() returned, so the reset has overwritten it. "
    "The observation acted on stands in for the last one, and a truncated episode bootstraps from it. Copy it "
    "before the reset."
)


class SimulatorStep(NamedTuple):
    """All that is needed of a simulator's step, in plain containers. The arrays are its own, and still unchecked."""

    obs: Nest
    reward: object
    terminated: object
    truncated: object
    final: Nest  # The last observations, if it gave any.
    shared: Nest  # Whether each of their arrays is also that of `obs`. None if they are listed.
    info: Info
    last_info: Info
    success: object
    log: dict[str, Tensor]  # Only what is on a device.


class TensorSteps:
    """Turns what the simulator returned into an `StepResult` that shares no memory with it: `select`, then `outcome`.

    Args:
        info_keys: the entries to give in `StepResult.info`, each with the value for steps that lack it. With None that
            is 0, and the entry must be there at the first step or in `reset_info`.
    """

    def __init__(self, screen: Screen, merger: InfoMerger, info_keys: Defaults, reset_info: Info) -> None:
        self.screen = screen
        self._merger = merger
        self._reward_shape: tuple[int, ...] | None = None  # The first step fixes whether it is a vector.
        self._info_keys = info_keys
        self._wanted = [name for key in info_keys for name in (key, f"_{key}")]
        self._blanks = {key: self._blank(key, reset_info) for key in info_keys if reset_info.get(key) is not None}

    def select(self, result: object) -> tuple[SimulatorStep, Log]:
        """What `outcome` needs of a step's `result`, and the figures that the simulator logs on the host.

        The rest may be any object, and differ at each step, so it must not reach a graph.
        """
        obs, reward, terminated, truncated, given = intake.unpack_step(result)
        info = self._merger.joined(given)
        last = self._merger.joined(info.get(FINAL_INFO))
        if self._reward_shape is None:
            shape = reward.shape if isinstance(reward, (Tensor, np.ndarray)) else ()
            self._reward_shape = intake.reward_shape(shape, self.screen.rows)
        for key in self._info_keys.keys() - self._blanks.keys():
            self._blanks[key] = self._blank(key, {**info, **last})
        obs = self._observation(obs, "the observation", _as_it_is)
        final = next((info[key] for key in FINAL_OBS if info.get(key) is not None), None)
        shared = None
        if final is not None and not intake.is_listed(final):
            final = self._observation(final, "info['final_obs']", _as_it_is)
            shared = nest.apply(_share_memory, final, obs)
        on_host, on_device = _log(info.get("log"))
        wanted = tuple({key: each[key] for key in self._wanted if key in each} for each in (info, last))
        asked = nest.apply(lambda leaf: leaf, wanted)  # Any other mapping becomes a dict.
        rest = asked[0], asked[1], self._success(last, info), on_device
        return SimulatorStep(obs, reward, terminated, truncated, final, shared, *rest), on_host

    def outcome(self, acted_on: Nest, returned: SimulatorStep) -> tuple[StepResult, Nest]:
        """With what to act on next. A graph's work may call this."""
        screen = self.screen
        screen.begin()
        vector = None
        if self._reward_shape is not None and self._reward_shape != screen.rows:
            vector = screen.fit("the reward", returned.reward, self._reward_shape, intake.FLOAT32).clone()
        reward = screen.reward(returned.reward if vector is None else vector.sum(1))
        terminated = screen.fit("terminated", returned.terminated, screen.rows, intake.BOOL).clone()
        truncated = screen.fit("truncated", returned.truncated, screen.rows, intake.BOOL).clone()
        ended = ends(terminated, truncated)
        obs = screen.observation(nest.copy(self._observation(returned.obs, "the observation", screen.fit)))
        if type(obs) is dict and "action_mask" in obs:
            allows = obs["action_mask"].reshape(len(ended), -1).any(1)
            screen.refuse(allows == 0, "action_mask of environment {} allows no action")

        if ended.is_cpu and not ended.any():
            next_obs = obs
        elif returned.final is None:
            screen.refuse(ended, HIDDEN, warning=HIDDEN)
            next_obs = nest.where(ended, acted_on, obs)
        elif returned.shared is None:
            next_obs = intake.with_listed_last(screen.parts, obs, returned.final, nest.to_numpy(ended))
            next_obs = screen.observation(next_obs, terminated)
        else:
            last = self._observation(returned.final, "info['final_obs']", screen.fit)
            last = nest.apply(partial(self._last_leaf, ended), last, acted_on, returned.shared)
            next_obs = screen.observation(nest.where(ended, last, obs), terminated)
        screen.end()
        asked = {key: self._asked(key, returned.info, returned.last_info, ended) for key in self._info_keys}
        if vector is not None:
            asked[VECTOR_REWARD] = vector
        success = None if returned.success is None else self._tensor("success", returned.success).flatten() != 0
        log = {name: value.float().mean() for name, value in returned.log.items()}
        return StepResult(next_obs, reward, terminated, truncated, None, asked, success, log), obs

    def _observation(self, value: Nest, name: str, fit_leaf: intake.FitLeaf) -> Nest:
        return intake.fit_observation(self.screen.parts, value, self.screen.rows, None, name, fit_leaf)

    def _last_leaf(self, ended: Tensor, last: Tensor, acted_on: Tensor, shared: bool) -> Tensor:
        """A `shared` leaf shows the next episode. That does no harm, and is not reported, while it is constant."""
        if not shared:
            return last
        self.screen.refuse(ended & (last != acted_on).reshape(len(ended), -1).any(1), OVERWRITTEN, warning=OVERWRITTEN)
        return acted_on.to(last.dtype)

    def _asked(self, key: str, info: Info, last: Info, ended: Tensor) -> Nest:
        """An ended row's entry is its last step's, never the reset's."""
        entry = self._given(key, info)
        return nest.where(ended, self._given(key, last), entry) if key in last else nest.copy(entry)

    def _given(self, key: str, info: Info) -> Nest:
        blank = self._blanks[key]
        if info.get(key) is None:
            return blank
        entry = nest.apply(lambda leaf: self._rows(key, leaf), info[key])
        mask = info.get(f"_{key}")
        return entry if mask is None else nest.where(self._rows(f"_{key}", mask).bool(), entry, blank)

    def _blank(self, key: str, info: Info) -> Nest:
        default = self._info_keys[key]
        if info.get(key) is not None:
            zeros = nest.apply(lambda leaf: torch.zeros_like(self._rows(key, leaf)), info[key])
            return zeros if default is None else nest.apply(lambda leaf: leaf + float(default), zeros)
        if default is not None:
            return torch.full(self.screen.rows, float(default), device=self.screen.device)
        known = sorted(str(name) for name in info)
        raise EnvError(
            f"the simulator's info has no {key!r} at the first step.{suggestion(key, known)} An entry that comes "
            "later is announced by giving it in the info of reset()"
        )

    def _rows(self, key: str, value: object) -> Tensor:
        """One entry as `[num_envs, ...]`. A single number holds for all."""
        tensor = self._tensor(f"info[{key!r}]", value)
        if tensor.ndim and tensor.shape[:1] != self.screen.rows:
            raise EnvError(f"info[{key!r}] has shape {list(tensor.shape)}; expected a row for each environment")
        return tensor if tensor.ndim else tensor.expand(self.screen.rows)

    def _tensor(self, name: str, value: object) -> Tensor:
        array = value.detach() if isinstance(value, Tensor) else np.array(intake.as_numbers(name, value))
        return nest.to_device(array, self.screen.device)

    def _success(self, last: Info, info: Info) -> object:
        """Only the rows that ended are read, so the last steps' `info` serves for all."""
        shapes = self.screen.rows, (*self.screen.rows, 1)
        for holder in (last, info):
            for key in SUCCESS_KEYS:
                flags = holder.get(key)
                if isinstance(flags, (Tensor, np.ndarray)) and flags.shape in shapes and not intake.is_listed(flags):
                    return flags
        return None


def _log(entries: object) -> tuple[Log, dict[str, Tensor]]:
    """The means of the entries on the host, and those on a device as they are."""
    on_host = {}
    on_device = {}
    for name, value in entries.items() if isinstance(entries, Mapping) else ():
        is_array = isinstance(value, (Tensor, np.ndarray)) and 0 not in value.shape
        if is_array and isinstance(value, Tensor) and not value.is_cpu:
            on_device[str(name)] = value.detach()
            continue
        if is_array and value.ndim:
            value = (value.float() if isinstance(value, Tensor) else value).mean()
        if (number := scalar(value)) is not None:
            on_host[str(name)] = number
    return on_host, on_device


def _as_it_is(name: str, leaf: object, *_: object) -> object:
    """Numbers in a list would pass for a nest."""
    return leaf if isinstance(leaf, Tensor) else intake.as_numbers(name, leaf)


def _share_memory(*leaves: Tensor | np.ndarray) -> bool:
    return len({leaf.data_ptr() if isinstance(leaf, Tensor) else leaf.ctypes.data for leaf in leaves}) == 1
