"""A step of a simulator that resets within it, in tensors of fixed shapes, so that nothing waits for its device."""

import operator
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.averages import scalar
from rl_data.batch import VECTOR_REWARD
from rl_data.boundary import ends
from rl_data.collect.envs import intake
from rl_data.collect.envs.info import FINAL_INFO, FINAL_OBS, SUCCESS_KEYS, Defaults, Info, Merger
from rl_data.collect.envs.intake import EnvError
from rl_data.collect.envs.screen import Screen
from rl_data.nest import Nest
from rl_data.protocols import Log, Outcome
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


class TensorSteps:
    """Turns what the simulator returned into an `Outcome` that shares no memory with it.

    Args:
        parts: the observation space, from `spaces.leaf_spaces`.
        info_keys: the entries to give in `Outcome.info`, each with the value for steps that lack it. With None that
            is 0, and the entry must be there at the first step or in `reset_info`.
    """

    def __init__(self, screen: Screen, parts: Nest, merger: Merger, info_keys: Defaults, reset_info: Info) -> None:
        self.screen = screen
        self._parts = parts
        self._merger = merger
        self._reward_shape: tuple[int, ...] | None = None
        self._info_keys = info_keys
        self._blanks = {key: self._blank(key, reset_info) for key in info_keys if reset_info.get(key) is not None}

    def outcome(self, acted_on: Nest, result: object) -> tuple[Outcome, Nest]:
        """With what to act on next."""
        screen = self.screen
        returned, reward, terminated, truncated, given = intake.unpack_step(result)
        info = self._merger.joined(given)
        last_info = self._merger.joined(info.get(FINAL_INFO))
        vector = self._vector(reward)
        reward = screen.reward(reward if vector is None else vector.sum(1))
        terminated = screen.fit("terminated", terminated, screen.rows, intake.BOOL).clone()
        truncated = screen.fit("truncated", truncated, screen.rows, intake.BOOL).clone()
        ended = ends(terminated, truncated)
        obs = screen.observation(nest.copy(self._observation(returned, "the observation")))
        if type(obs) is dict and "action_mask" in obs:
            allows = obs["action_mask"].reshape(len(ended), -1).any(1)
            screen.refuse(allows == 0, "action_mask of environment {} allows no action")

        final = next((info[key] for key in FINAL_OBS if info.get(key) is not None), None)
        if ended.is_cpu and not ended.any():
            next_obs = obs
        elif final is None:
            screen.warn(ended, HIDDEN)
            next_obs = nest.where(ended, acted_on, obs)
        elif intake.is_listed(final):
            next_obs = intake.with_listed_last(self._parts, obs, final, nest.to_numpy(ended))
            next_obs = screen.observation(next_obs, terminated)
        else:
            last = self._observation(final, "info['final_obs']")
            shared = nest.apply(operator.eq, self._addresses(final), self._addresses(returned))
            last = nest.apply(partial(self._last_leaf, ended), last, acted_on, shared)
            next_obs = screen.observation(nest.where(ended, last, obs), terminated)
        asked = {key: self._asked(key, info, last_info, ended) for key in self._info_keys}
        if vector is not None:
            asked[VECTOR_REWARD] = vector
        success = self._success(last_info, info)
        return Outcome(next_obs, reward, terminated, truncated, None, asked, success, self._log(info)), obs

    def _vector(self, reward: object) -> Tensor | None:
        """A float32 copy of a `reward` `[num_envs, K]`. The first step fixes whether there is one, and its `K`."""
        if self._reward_shape is None:
            shape = tuple(reward.shape) if isinstance(reward, (Tensor, np.ndarray)) else ()
            is_vector = len(shape) == 2 and shape[:1] == self.screen.rows and shape[1] > 1
            self._reward_shape = shape if is_vector else self.screen.rows
        if self._reward_shape == self.screen.rows:
            return None
        return self.screen.fit("the reward", reward, self._reward_shape, intake.FLOAT32).clone()

    def _observation(self, value: Nest, name: str) -> Nest:
        return intake.fit_observation(self._parts, value, self.screen.rows, None, name, self.screen.fit)

    def _addresses(self, value: Nest) -> Nest:
        """Of the simulator's own arrays, since a cast to the space's dtype would copy them."""
        return intake.fit_observation(self._parts, value, (), fit_leaf=lambda _, leaf, *__: _address(leaf))

    def _last_leaf(self, ended: Tensor, last: Tensor, acted_on: Tensor, shared: bool) -> Tensor:
        """A `shared` leaf shows the next episode. That does no harm, and is not reported, while it is constant."""
        if not shared:
            return last
        self.screen.warn(ended & (last != acted_on).reshape(len(ended), -1).any(1), OVERWRITTEN)
        return acted_on.to(last.dtype)

    def _asked(self, key: str, info: Info, last: Info, ended: Tensor) -> Nest:
        """An ended row's entry is its last step's, never the reset's."""
        if key not in self._blanks:
            self._blanks[key] = self._blank(key, {**info, **last})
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

    def _success(self, last: Info, info: Info) -> Tensor | None:
        """Only the rows that ended are read, so the last steps' `info` serves for all."""
        shapes = self.screen.rows, (*self.screen.rows, 1)
        for holder in (last, info):
            for key in SUCCESS_KEYS:
                flags = holder.get(key)
                if isinstance(flags, (Tensor, np.ndarray)) and flags.shape in shapes and not intake.is_listed(flags):
                    return self._tensor(f"info[{key!r}]", flags).flatten() != 0
        return None

    def _log(self, info: Info) -> Log:
        entries = info.get("log")
        log: dict[str, float | Tensor] = {}
        for name, value in entries.items() if isinstance(entries, Mapping) else ():
            if isinstance(value, (Tensor, np.ndarray)) and 0 not in value.shape and value.ndim:
                value = (value.float() if isinstance(value, Tensor) else value).mean()
            if (number := scalar(value)) is not None:
                log[str(name)] = number.clone() if isinstance(number, Tensor) else number
        return log


def _address(leaf: object) -> int:
    if isinstance(leaf, Tensor):
        return leaf.data_ptr()
    return leaf.ctypes.data if isinstance(leaf, np.ndarray) else id(leaf)
