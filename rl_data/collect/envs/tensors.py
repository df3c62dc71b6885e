"""Turns a batched simulator's step into a `StepResult`, using fixed-shape torch calls that need no GPU sync."""

from collections.abc import Mapping
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.averages import scalar
from rl_data.batch import VECTOR_REWARD
from rl_data.boundary import ends
from rl_data.collect.envs import results
from rl_data.collect.envs.info import FINAL_INFO, FINAL_OBS, SUCCESS_KEYS, Defaults, Info, InfoMerger
from rl_data.conversion import BOOL, FLOAT32, DataError, as_numbers, check_shape, convert, values_of
from rl_data.nest import Nest
from rl_data.protocols import Log, StepResult
from rl_data.settings import suggestion
from rl_data.validator import REWARD, Validator, on_accelerator, with_legal_action

FinalObs = Literal["required", "optional", "ignored"]
_OR_APPROXIMATE = "set env.final_obs=false, with which a truncated episode bootstraps one step early"
_NO_FINAL_OBS = (
    "env is taken to reset within the step, but gives no info['final_obs'] at an episode's end. Return the observation "
    f"from before the reset there; or set env.autoreset, if env resets in another way; or {_OR_APPROXIMATE}"
)
_OVERWRITTEN_FINAL_OBS = (
    "info['final_obs'] shares its memory with the observation that step() returned, so the reset has overwritten it. "
    f"Copy it before the reset, or {_OR_APPROXIMATE}"
)


class SimulatorStep(NamedTuple):
    """The parts of a simulator's step that are needed. The arrays are still the simulator's own, and unchecked."""

    obs: Nest
    reward: object
    terminated: object
    truncated: object
    final: Nest  # `info["final_obs"]`, or None.
    shared: Nest  # For each array of `final`, whether it shares memory with `obs`. None if `final` is a list.
    info: Info
    last_info: Info  # `info["final_info"]`
    success: object
    log: dict[str, Tensor]  # The new entries of `info["log"]` that are on an accelerator.


class TensorSteps:
    """Processes the steps of a simulator that resets within `step`. Call `select`, then `outcome`.

    Args:
        parts: the observation space of one environment, from `spaces.leaf_spaces`.
        info_keys: the entries to put in `StepResult.info`, each with its default for steps that lack it. Without a
            default the entry is 0 there, and it must appear at the first step or in `reset_info`.
        final_obs: how to treat `info["final_obs"]`. Where it is not used, the observation acted on stands in for it.
    """

    def __init__(
        self,
        parts: Nest,
        device: torch.device,
        validator: Validator,
        merger: InfoMerger,
        info_keys: Defaults,
        reset_info: Info,
        final_obs: FinalObs,
    ) -> None:
        self.device = device
        self._parts = parts
        self._final_keys = () if final_obs == "ignored" else FINAL_OBS
        self._requires_final = final_obs == "required"
        self._rows = (merger.num_envs,)
        self._validator = validator
        self._merger = merger
        self._reward_shape: tuple[int, ...] | None = None  # The first step decides whether it is a vector.
        self._info_keys = info_keys
        self._wanted = [name for key in info_keys for name in (key, f"_{key}")]
        self._absent = {key: self._default(key, reset_info) for key in info_keys if reset_info.get(key) is not None}
        self._log = _SimulatorLog()
        self._log.new_entries(reset_info.get("log"))  # It describes no episode of this run.

    def select(self, result: object) -> tuple[SimulatorStep, Log]:
        """Pick what `outcome` needs from a step's `result`. Also returns the new log entries that are on the CPU.

        The rest of `info` may hold any object, so it must not become the input of a CUDA graph.
        """
        obs, reward, terminated, truncated, given = results.unpack_step(result)
        info = self._merger.joined(given)
        last = self._merger.joined(info.get(FINAL_INFO))
        if self._reward_shape is None:
            shape = reward.shape if isinstance(reward, (Tensor, np.ndarray)) else ()
            self._reward_shape = results.reward_shape(shape, self._rows)
        for key in self._info_keys.keys() - self._absent.keys():
            self._absent[key] = self._default(key, {**info, **last})
        obs = self._observation(obs, "the observation", _unconverted)
        final = next((info[key] for key in self._final_keys if info.get(key) is not None), None)
        shared = None
        if final is not None and not results.is_listed(final):
            final = self._observation(final, "info['final_obs']", _unconverted)
            shared = nest.apply(_share_memory, final, obs)
        on_host, on_device = self._log.new_entries(info.get("log"), terminated, truncated)
        wanted = tuple({key: each[key] for key in self._wanted if key in each} for each in (info, last))
        asked = nest.apply(lambda leaf: leaf, wanted)  # Turns any other mapping into a dict.
        rest = asked[0], asked[1], self._success(last, info), on_device
        return SimulatorStep(obs, reward, terminated, truncated, final, shared, *rest), on_host

    def outcome(self, acted_on: Nest, returned: SimulatorStep) -> tuple[StepResult, Nest]:
        """The checked step and the observation to act on next, both copied. A CUDA graph may capture this."""
        validator = self._validator
        reward = self._convert("the reward", returned.reward, self._reward_shape or self._rows, FLOAT32).clone()
        vector = reward if reward.ndim > 1 else None
        reward = reward if vector is None else vector.sum(1)
        validator.check("the reward", reward, REWARD)
        terminated = self._convert("terminated", returned.terminated, self._rows, BOOL).clone()
        truncated = self._convert("truncated", returned.truncated, self._rows, BOOL).clone()
        ended = ends(terminated, truncated)
        obs = nest.copy(self._observation(returned.obs, "the observation", self._convert))
        validator.observation("the observation", obs)
        validator.action_mask(obs)

        if ended.is_cpu and not ended.any():
            next_obs = obs
        elif returned.final is None:
            if self._requires_final:
                validator.refuse(ended, _NO_FINAL_OBS)
            next_obs = nest.where(ended, acted_on, obs)
        else:
            next_obs = self._with_final(obs, acted_on, returned, ended)
            next_obs = with_legal_action(validator.observation("the observation", next_obs, terminated), truncated)
        asked = {key: self._asked(key, returned.info, returned.last_info, ended) for key in self._info_keys}
        if vector is not None:
            asked[VECTOR_REWARD] = vector
        success = None if returned.success is None else self._tensor("success", returned.success).flatten() != 0
        log = {name: value.float().mean() for name, value in returned.log.items()}
        return StepResult(next_obs, reward, terminated, truncated, None, asked, success, log), obs

    def _observation(self, value: Nest, name: str, convert_leaf: results.ConvertLeaf) -> Nest:
        return results.convert_observation(self._parts, value, self._rows, None, name, convert_leaf)

    def _convert(self, name: str, value: object, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        """`conversion.convert`, giving a tensor on `device` that may share memory with `value`."""
        if not isinstance(value, Tensor):
            return nest.to_device(np.array(convert(name, value, shape, dtype)), self.device)
        check_shape(name, tuple(value.shape), shape)
        given = nest.to_device(value.detach(), self.device).reshape(shape)
        wanted = torch.from_numpy(np.empty(0, dtype)).dtype
        if wanted.is_floating_point and not given.is_floating_point():
            return given.to(wanted)  # A space of floats rounds large integers too.
        if given.dtype == wanted:
            return given
        return self._validator.cast(given, wanted, f"{name} of {{}} is not {values_of(dtype)}")

    def _with_final(self, obs: Nest, acted_on: Nest, returned: SimulatorStep, ended: Tensor) -> Nest:
        """`obs`, with the episode's last observation in the `ended` rows."""
        if returned.shared is None:
            return results.with_listed_last(self._parts, obs, returned.final, nest.to_numpy(ended))
        last = self._observation(returned.final, "info['final_obs']", self._convert)
        return nest.where(ended, nest.apply(partial(self._final_leaf, ended), last, acted_on, returned.shared), obs)

    def _final_leaf(self, ended: Tensor, last: Tensor, acted_on: Tensor, shared: bool) -> Tensor:
        """The reset has overwritten a `shared` array. That is harmless if it is constant."""
        if not shared:
            return last
        if self._requires_final:
            self._validator.refuse(last != acted_on, _OVERWRITTEN_FINAL_OBS, ended)
        return acted_on.to(last.dtype)

    def _asked(self, key: str, info: Info, last: Info, ended: Tensor) -> Nest:
        """An entry of `info`. In the `ended` rows it comes from the last step's info, not from the reset's."""
        entry = self._entry(key, info)
        return nest.where(ended, self._entry(key, last), entry) if key in last else nest.copy(entry)

    def _entry(self, key: str, info: Info) -> Nest:
        absent = self._absent[key]
        if info.get(key) is None:
            return absent
        entry = nest.apply(lambda leaf: self._as_rows(key, leaf), info[key])
        mask = info.get(f"_{key}")
        return entry if mask is None else nest.where(self._as_rows(f"_{key}", mask).bool(), entry, absent)

    def _default(self, key: str, info: Info) -> Nest:
        """What to store for `key` in a step that lacks it, `[num_envs, ...]`."""
        default = self._info_keys[key]
        if info.get(key) is not None:
            zeros = nest.apply(lambda leaf: torch.zeros_like(self._as_rows(key, leaf)), info[key])
            return zeros if default is None else nest.apply(lambda leaf: leaf + float(default), zeros)
        if default is not None:
            return torch.full(self._rows, float(default), device=self.device)
        known = sorted(str(name) for name in info)
        raise DataError(
            f"the simulator's info has no {key!r} at the first step.{suggestion(key, known)} If the entry comes "
            "later, also give it in the info of reset()"
        )

    def _as_rows(self, key: str, value: object) -> Tensor:
        """An entry of `info` as `[num_envs, ...]`. A single number applies to all environments."""
        tensor = self._tensor(f"info[{key!r}]", value)
        if tensor.ndim and tensor.shape[:1] != self._rows:
            raise DataError(f"info[{key!r}] has shape {list(tensor.shape)}; expected a row for each environment")
        return tensor if tensor.ndim else tensor.expand(self._rows)

    def _tensor(self, name: str, value: object) -> Tensor:
        array = value.detach() if isinstance(value, Tensor) else np.array(as_numbers(name, value))
        return nest.to_device(array, self.device)

    def _success(self, last: Info, info: Info) -> object:
        """The success flags, `[num_envs]`, or None. Only ended rows are read, so `last` comes first."""
        shapes = self._rows, (*self._rows, 1)
        for holder in (last, info):
            for key in SUCCESS_KEYS:
                flags = holder.get(key)
                if isinstance(flags, (Tensor, np.ndarray)) and flags.shape in shapes and not results.is_listed(flags):
                    return flags
        return None


class _SimulatorLog:
    """Finds the new entries of `info["log"]`.

    Isaac Lab writes its log at a reset, and returns it unchanged until the next. Counting it at every step would
    weight each episode by the time until another ends.
    """

    def __init__(self) -> None:
        self._log: object = None
        self._entries: dict[object, tuple[object, float | None]] = {}

    def new_entries(self, log: object, *end_flags: object) -> tuple[Log, dict[str, Tensor]]:
        """The means of the new entries on the CPU, and the new entries on an accelerator.

        An entry is stale if it is the same unchanged object, in the same dict, and no episode is seen to end.
        """
        before = self._entries if log is self._log else {}
        self._log = log
        self._entries = {}
        if not isinstance(log, Mapping):
            return {}, {}
        if before and any(not on_accelerator(flags) and nest.to_numpy(flags).any() for flags in end_flags):
            before = {}
        on_host = {}
        on_device = {}
        for name, value in log.items():
            content = _write_count(value) if on_accelerator(value) else _mean(value)
            self._entries[name] = value, content
            if content is None or (name in before and before[name][0] is value and before[name][1] == content):
                continue
            if on_accelerator(value):
                on_device[str(name)] = value.detach()
            else:
                on_host[str(name)] = content
        return on_host, on_device


def _write_count(tensor: Tensor) -> int | None:
    """How often `tensor` has been changed in place, which shows a change without a GPU sync. None if it is empty."""
    if not tensor.numel():
        return None
    return 0 if tensor.is_inference() else tensor._version


def _mean(value: object) -> float | None:
    """The mean of a number or an array on the CPU. None for anything else."""
    if isinstance(value, (Tensor, np.ndarray)) and value.ndim and 0 not in value.shape:
        value = (value.float() if isinstance(value, Tensor) else value).mean()
    number = scalar(value)
    return None if number is None else float(number)


def _unconverted(name: str, leaf: object, *_: object) -> object:
    """Keeps a tensor as it is. A list becomes an array, or `nest` might take it for a nest."""
    return leaf if isinstance(leaf, Tensor) else as_numbers(name, leaf)


def _share_memory(*leaves: Tensor | np.ndarray) -> bool:
    return len({leaf.data_ptr() if isinstance(leaf, Tensor) else leaf.ctypes.data for leaf in leaves}) == 1
