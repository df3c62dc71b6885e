"""Presents a batched simulator, one object that steps many environments, as a Gymnasium vector environment."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from rl_data import nest
from rl_data.boundary import ends
from rl_data.collect.envs import results, simulators
from rl_data.collect.envs.info import FINAL_OBS
from rl_data.collect.envs.simulators import AUTORESET, is_instance, layers
from rl_data.conversion import DataError
from rl_data.nest import Nest, Rows
from rl_data.protocols import State
from rl_data.settings import SettingError

Space = gym.Space[Any]
Step = tuple[Nest, Rows, Rows, Rows, Any]
CONTRACT = (
    "A batched simulator has an integer num_envs, and single_observation_space and single_action_space, or else an "
    "observation_space and an action_space with a row for each environment"
)
# These keep the state of one episode and clear it in `reset`, which a simulator's own autoreset never calls.
_EPISODE_WRAPPERS = (
    wrappers.Autoreset,
    wrappers.DelayObservation,
    wrappers.FrameStackObservation,
    wrappers.MaxAndSkipObservation,
    wrappers.StickyAction,
    wrappers.TimeAwareObservation,
    wrappers.TimeLimit,
)


@runtime_checkable
class StatefulSimulator(Protocol):
    """A simulator that can save and restore everything that its next steps depend on."""

    def state_dict(self) -> State:
        """Tensors, arrays and plain values."""

    def load_state_dict(self, state: State, /) -> None:
        """The inverse of `state_dict`."""


class SimulatorAdapter(VectorEnv[Any, Any, Any]):
    """Converts JAX arrays to tensors, and resets ended environments if `simulator` has no autoreset.

    Args:
        simulator: has `num_envs`, Gymnasium's `reset` and `step`, and batched or `single_` spaces.
        autoreset: the simulator's mode. By default the one that it declares, or else `same_step`.
        legacy_defaults: a declared mode overrules an `autoreset` of `next_step`.

    Attributes:
        own_mode: the simulator's autoreset mode. If that is disabled, this adapter's `autoreset_mode` is same-step.
        replayable: False if the same seed and actions are known not to give the same steps.
        mask_checks_left: how many more partial resets to check. Each check costs a GPU sync.
    """

    replayable = True
    mask_checks_left = 100

    def __init__(self, simulator: Any, autoreset: str | None = None, legacy_defaults: bool = False) -> None:
        self.simulator = simulator
        self.num_envs = int(attribute(simulator, "num_envs"))
        self.metadata = dict(attribute(simulator, "metadata") or {})
        self.autoreset_mode = attribute(simulator, "autoreset_mode")
        if legacy_defaults and autoreset == "next_step" and simulators.declared_mode(self):
            autoreset = None
        self.own_mode = AUTORESET[autoreset] if autoreset else simulators.declared_mode(self) or AutoresetMode.SAME_STEP
        self._needs_resets = self.own_mode == AutoresetMode.DISABLED
        self.autoreset_mode = AutoresetMode.SAME_STEP if self._needs_resets else self.own_mode
        self._in_jax = False
        if self.num_envs > 1 or not self._needs_resets:
            _refuse_episode_wrappers(simulator)
        self.single_observation_space = self._single_space("observation_space")
        self.single_action_space = self._single_space("action_space")

    @property
    def observation_space(self) -> Space:  # type: ignore[override]
        """The batched observation space."""
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    def action_space(self) -> Space:  # type: ignore[override]
        """The batched action space."""
        return batch_space(self.single_action_space, self.num_envs)

    @property
    def is_plain(self) -> bool:
        """Whether `step` only calls the simulator's, with no conversions and no resets."""
        return not (self._in_jax or self._needs_resets)

    @property
    def saver(self) -> StatefulSimulator | None:
        """The simulator, if it can save its state. The `state_dict` of an `nn.Module` holds only weights."""
        saves = isinstance(self.simulator, StatefulSimulator) and not isinstance(self.simulator, nn.Module)
        return self.simulator if saves and self.autoreset_mode == AutoresetMode.SAME_STEP else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, Any]:
        """Start a new episode in every environment."""
        obs, info = results.unpack_reset(self.simulator.reset(seed=seed))
        self._in_jax = any(map(_is_jax, nest.leaves(obs)))
        return _from_jax((obs, info)) if self._in_jax else (obs, info)

    def step(self, actions: Rows) -> Step:
        """Take `actions`, `[num_envs, ...]`."""
        if self._in_jax:
            actions = _to_jax(actions)
        step: Step = results.unpack_step(self.simulator.step(actions))
        if self._in_jax:
            step = _from_jax(step)
        return self._with_resets(step) if self._needs_resets else step

    def render(self) -> Any:
        """The simulator's frames, `[pictures, height, width, 3]`. Most draw one for the whole batch."""
        picture = nest.to_numpy(self.simulator.render())
        return picture if picture.ndim == 4 else picture[None]

    def close_extras(self, **kwargs: Any) -> None:
        """Close the simulator, if it has anything to close."""
        if close := attribute(self.simulator, "close"):
            close()

    def _reset_where(self, ended: Rows) -> object:
        """Reset only the environments where `ended`, `[num_envs]`, is set. Returns what `reset` returned."""
        mask = nest.copy(ended)
        return _from_jax(self.simulator.reset(options={"reset_mask": _to_jax(mask) if self._in_jax else mask}))

    def _with_resets(self, step: Step) -> Step:
        """Reset the environments that ended in `step`, and give the step as the same-step mode would."""
        ended = ends(step[2] != 0, step[3] != 0).reshape(-1)
        if not ended.any():
            return step
        last, reward, terminated, truncated, info = _arrays_copied(step)  # The reset may overwrite any of them.
        _check_not_reset(last, info, ended)
        after_reset, reset_info = results.unpack_reset(self._reset_where(ended))
        obs = nest.where(ended, after_reset, last)
        if self.mask_checks_left and not ended.all():
            self.mask_checks_left -= 1
            check_masked_reset(after_reset, obs)
        step_log, log = ((each or {}).get("log", {}) for each in (info, reset_info))
        if step_log.keys() - log.keys():  # Otherwise keep the reset's own dict, by which a stale log is recognised.
            log = {**step_log, **log}
        return obs, reward, terminated, truncated, {**(info or {}), "final_obs": last, "log": log}

    def _single_space(self, name: str) -> Space:
        """One environment's space. A wrapper that changes the batched space makes the `single_` one below it stale."""
        for layer in layers(self.simulator):
            if (single := getattr(layer, f"single_{name}", None)) is not None:
                return single  # type: ignore[no-any-return]
            if isinstance(layer, gym.Wrapper) and getattr(layer, name) is not getattr(layer.env, name):
                break
        if not hasattr(self.simulator, name):
            raise SettingError(f"env has no single_{name}. {CONTRACT}")
        return _one_row(getattr(self.simulator, name), self.num_envs)


def attribute(simulator: object, name: str) -> Any:
    """The attribute `name` of the outermost wrapper that has it, or None. Simulators share no base class."""
    return next((getattr(layer, name) for layer in layers(simulator) if hasattr(layer, name)), None)


def is_batched(env: object) -> bool:
    """Whether `env` is a batched simulator. A wrapper that removes the batch axis makes it a single environment."""
    num_envs = attribute(env, "num_envs")
    if not isinstance(num_envs, (int, np.integer)) or not callable(attribute(env, "step")):
        return False
    if attribute(env, "single_observation_space") is not None and (num_envs > 1 or not isinstance(env, gym.Env)):
        return True
    shapes = list(_shapes(attribute(env, "observation_space")))
    if attribute(env, "single_action_space") is None:
        shapes += _shapes(attribute(env, "action_space"))
    return all(shape[:1] == (num_envs,) for shape in shapes) and (int(num_envs) > 1 or max(map(len, shapes)) > 1)


def check_masked_reset(returned: Nest, expected: Nest) -> None:
    """Refuse a partial reset that `returned` other observations than `expected` for the rows outside its mask."""
    if not results.same(returned, expected):
        raise DataError(
            "reset(options={'reset_mask': ended}) also changed environments outside the mask, which would splice "
            "their episodes. Reset only those in the mask, and return the others' observations unchanged"
        )


def _refuse_episode_wrappers(simulator: object) -> None:
    for layer in layers(simulator):
        if isinstance(layer, _EPISODE_WRAPPERS):
            raise SettingError(
                f"{type(layer).__name__} follows the episodes of one environment, and does not fit a batched "
                "simulator, which resets its rows by itself. Remove the wrapper, and use the simulator's own setting"
            )


def _check_not_reset(last: Nest, info: object, ended: Rows) -> None:
    """Refuse a simulator whose `final_obs` differs from the observation that it returned: it has reset already."""
    entries = info if isinstance(info, Mapping) else {}
    final = next((entries[key] for key in FINAL_OBS if entries.get(key) is not None), None)
    if final is None:
        return
    lane = int(nest.to_numpy(ended).argmax())
    shown = final[lane] if results.is_listed(final) else nest.apply(lambda leaf: leaf[lane], final)
    if not results.same(nest.apply(lambda leaf: leaf[lane], last), shown):
        raise DataError(
            "env is taken never to reset by itself (disabled), but it gives an episode's last observation in its "
            "info, so it resets within the step. Set env.autoreset=same_step"
        )


def _shapes(space: object) -> Iterator[tuple[int, ...]]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)) and space.spaces:
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _shapes(part)
    else:
        yield (space.shape or ()) if isinstance(space, gym.Space) else ()


def _one_row(space: Space, num_envs: int) -> Space:
    """The inverse of Gymnasium's `batch_space`."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _one_row(part, num_envs)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_one_row(part, num_envs) for part in space)
    if (space.shape or ())[:1] == (num_envs,):
        if isinstance(space, spaces.Box):
            return spaces.Box(space.low[0], space.high[0], space.shape[1:], space.low.dtype.type)
        if isinstance(space, spaces.MultiDiscrete):
            return space[0]
        if isinstance(space, spaces.MultiBinary) and len(space.shape) > 1:
            return spaces.MultiBinary(space.shape[1:])
    raise SettingError(
        f"env steps {num_envs} environments at once, but its space {space} has no row for each. A wrapper for one "
        "environment, such as that of frame_stack, does not fit a batched simulator"
    )


def _is_jax(value: Any) -> bool:
    """Whether `value` is a JAX array of numbers. DLPack cannot carry an array of random keys."""
    return is_instance(value, "jax.Array") and isinstance(value.dtype, np.dtype)


def _to_jax(tensor: Tensor) -> Any:
    """`tensor` as a JAX array, on the device chosen by `jax.default_device` if there is one."""
    jax = sys.modules["jax"]
    return jax.numpy.from_dlpack(tensor.contiguous(), device=jax.config.jax_default_device)


def _from_jax(values: Any) -> Any:
    return _mapped(lambda value: from_dlpack(value) if _is_jax(value) else value, values)


def _arrays_copied(values: Any) -> Any:
    return _mapped(lambda value: nest.copy(value) if isinstance(value, (Tensor, np.ndarray)) else value, values)


def _mapped(function: Callable[[Any], object], values: object) -> object:
    """Like `nest.apply`, but it descends only into mappings and plain tuples, because an `info` may hold anything."""
    if isinstance(values, Mapping):
        return {key: _mapped(function, value) for key, value in values.items()}
    return tuple(_mapped(function, value) for value in values) if type(values) is tuple else function(values)
