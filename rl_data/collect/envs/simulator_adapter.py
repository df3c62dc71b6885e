"""One object that steps many environments, as a Gymnasium vector environment."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, Protocol, runtime_checkable

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from rl_data import nest
from rl_data.boundary import ends
from rl_data.collect.envs import intake, simulators
from rl_data.collect.envs.info import FINAL_OBS
from rl_data.collect.envs.simulators import AUTORESET, layers
from rl_data.nest import Nest, Rows
from rl_data.protocols import State
from rl_data.settings import SettingError

Space = gym.Space[Any]
Step = tuple[Nest, Rows, Rows, Rows, Any]
CONTRACT = (
    "A batched simulator has an integer num_envs, and single_observation_space and single_action_space, or else an "
    "observation_space and an action_space with a row for each environment"
)
_IGNORES_MASKS = (
    "reset(options={'reset_mask': ended}) also changed the observations of environments outside the mask. Unless that "
    "is only noise, their episodes are stored wrongly: reset only those in the mask."
)


@runtime_checkable
class StatefulSimulator(Protocol):
    """A simulator whose state is all that its next steps depend on."""

    def state_dict(self) -> State:
        """Tensors, arrays and plain values."""

    def load_state_dict(self, state: State, /) -> None:
        """The inverse of `state_dict`."""


class SimulatorAdapter(VectorEnv[Any, Any, Any]):
    """Gives JAX arrays as tensors, and resets the ended environments of a `simulator` that does not.

    Args:
        simulator: has `num_envs`, Gymnasium's `reset` and `step`, and batched or `single_` spaces.
        autoreset: `env.autoreset`. With neither that nor a declaration, the simulator resets within the step.

    Attributes:
        replayable: False if the same seed and actions are known not to give the same steps.
        keeps_to_masks: whether a reset of some environments is known to leave the others alone. None: not yet seen.
    """

    replayable = True
    keeps_to_masks: bool | None = None

    def __init__(self, simulator: Any, autoreset: str | None = None) -> None:
        self.simulator = simulator
        self.num_envs = int(attribute(simulator, "num_envs"))
        self.single_observation_space = self._single_space("observation_space")
        self.single_action_space = self._single_space("action_space")
        self.metadata = dict(attribute(simulator, "metadata") or {})
        self.autoreset_mode = attribute(simulator, "autoreset_mode")
        declared = simulators.declared_mode(self)
        # Saved configs hold next_step whatever their environment does, so it never overrules a declaration.
        mode = declared if declared and autoreset in (None, "next_step") else AUTORESET[autoreset or "same_step"]
        self.autoreset_mode = AutoresetMode.SAME_STEP if mode == AutoresetMode.DISABLED else mode
        self._needs_resets = mode == AutoresetMode.DISABLED
        self._in_jax = False

    @property
    def observation_space(self) -> Space:  # type: ignore[override]
        """Of all environments."""
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    def action_space(self) -> Space:  # type: ignore[override]
        """Of all environments."""
        return batch_space(self.single_action_space, self.num_envs)

    @property
    def is_plain(self) -> bool:
        """Whether `step` is the simulator's own, and nothing more."""
        return not (self._in_jax or self._needs_resets)

    @property
    def saver(self) -> StatefulSimulator | None:
        """What saves and restores the simulator, if anything can. A module's `state_dict` is only its weights."""
        saves = isinstance(self.simulator, StatefulSimulator) and not isinstance(self.simulator, nn.Module)
        return self.simulator if saves and self.autoreset_mode == AutoresetMode.SAME_STEP else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, Any]:
        """Start all episodes anew."""
        obs, info = intake.unpack_reset(self.simulator.reset(seed=seed))
        self._in_jax = any(map(_is_jax, nest.leaves(obs)))
        return _from_jax((obs, info)) if self._in_jax else (obs, info)

    def step(self, actions: Rows) -> Step:
        """Take `actions`, `[num_envs, ...]`."""
        if self._in_jax:
            actions = import_module("jax.numpy").from_dlpack(actions.contiguous())
        step: Step = intake.unpack_step(self.simulator.step(actions))
        if self._in_jax:
            step = _from_jax(step)
        return self._with_resets(step) if self._needs_resets else step

    def render(self) -> Any:
        """The simulator's picture, as the only one of the vector."""
        picture = nest.to_numpy(self.simulator.render())
        return picture if picture.ndim == 4 else picture[None]

    def close_extras(self, **kwargs: Any) -> None:
        """Close the simulator, if it has anything to close."""
        if close := attribute(self.simulator, "close"):
            close()

    def _reset_where(self, ended: Rows) -> object:
        """The result of resetting only the environments where `ended`, `[num_envs]`, is set."""
        mask = import_module("jax.numpy").from_dlpack(ended) if self._in_jax else ended
        return _from_jax(self.simulator.reset(options={"reset_mask": mask}))

    def _with_resets(self, step: Step) -> Step:
        ended = ends(step[2] != 0, step[3] != 0).reshape(-1)
        if not ended.any():
            return step
        last, reward, terminated, truncated, info = _arrays_copied(step)  # The reset may overwrite any of them.
        _check_not_reset(last, info, ended)
        obs, reset_info = intake.unpack_reset(self._reset_where(ended))
        if self.keeps_to_masks is None and not ended.all():
            self.keeps_to_masks = intake.same(nest.where(ended, last, obs), last)
            if not self.keeps_to_masks:
                warnings.warn(_IGNORES_MASKS, stacklevel=1)
        log = {**(info or {}).get("log", {}), **(reset_info or {}).get("log", {})}
        info = {**(info or {}), "final_obs": last, "log": log}
        return nest.where(ended, obs, last), reward, terminated, truncated, info

    def _single_space(self, name: str) -> Space:
        """A Gymnasium wrapper that changes a space leaves the `single_` one as it was."""
        for layer in layers(self.simulator):
            if (single := getattr(layer, f"single_{name}", None)) is not None:
                return single  # type: ignore[no-any-return]
            if isinstance(layer, gym.Wrapper) and getattr(layer, name) is not getattr(layer.env, name):
                break
        if not hasattr(self.simulator, name):
            raise SettingError(f"env has no single_{name}. {CONTRACT}")
        return _one_row(getattr(self.simulator, name), self.num_envs)


def attribute(simulator: object, name: str) -> Any:
    """From the outermost layer that has it, or None. Simulators share no base class that would promise it."""
    return next((getattr(layer, name) for layer in layers(simulator) if hasattr(layer, name)), None)


def is_batched(env: object) -> bool:
    """Whether `env`, which is no `VectorEnv`, steps a batch. A wrapper may have made one environment of it."""
    num_envs = attribute(env, "num_envs")
    if not isinstance(num_envs, (int, np.integer)) or not callable(attribute(env, "step")):
        return False
    if attribute(env, "single_observation_space") is not None and (num_envs > 1 or not isinstance(env, gym.Env)):
        return True
    shapes = list(_shapes(attribute(env, "observation_space")))
    if attribute(env, "single_action_space") is None:
        shapes += _shapes(attribute(env, "action_space"))
    return all(shape[:1] == (num_envs,) for shape in shapes) and (int(num_envs) > 1 or max(map(len, shapes)) > 1)


def _check_not_reset(last: Nest, info: object, ended: Rows) -> None:
    """A simulator that shows another last observation than the one it returned has already reset."""
    entries = info if isinstance(info, Mapping) else {}
    final = next((entries[key] for key in FINAL_OBS if entries.get(key) is not None), None)
    if final is None:
        return
    lane = int(nest.to_numpy(ended).argmax())
    shown = final[lane] if intake.is_listed(final) else nest.apply(lambda leaf: leaf[lane], final)
    if not intake.same(nest.apply(lambda leaf: leaf[lane], last), shown):
        raise intake.EnvError(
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


def _is_jax(value: object) -> bool:
    return type(value).__module__.startswith("jaxlib")  # Not so an array of random keys, which DLPack cannot carry.


def _from_jax(values: Any) -> Any:
    return _mapped(lambda value: from_dlpack(value) if _is_jax(value) else value, values)


def _arrays_copied(values: Any) -> Any:
    return _mapped(lambda value: nest.copy(value) if isinstance(value, (Tensor, np.ndarray)) else value, values)


def _mapped(function: Callable[[Any], object], values: object) -> object:
    """Like `nest.apply`, but an `info` may hold anything, so only dicts and plain tuples are entered."""
    if isinstance(values, Mapping):
        return {key: _mapped(function, value) for key, value in values.items()}
    return tuple(_mapped(function, value) for value in values) if type(values) is tuple else function(values)
