"""What passes between an environment and us: values are taken as they are meant, or refused by name."""

import warnings
from collections.abc import Callable, Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from rl_data import nest_core as nest
from rl_data.collect import spaces
from rl_data.nest_core import Nest
from rl_data.settings import RunError, SettingError

if TYPE_CHECKING:  # Environment workers import this module, and must not import torch.
    from torch import Tensor

BOOL = np.dtype(bool)
FLOAT = np.dtype(np.float64)
FLOAT32 = np.dtype(np.float32)
MAX_FLOAT32 = float(np.finfo(np.float32).max)
UNNUMBERED = -1  # As a `lane`: one environment, which does not know its number.
_INFOS = (dict, list, NoneType, Mapping)
FitLeaf = Callable[[str, object, tuple[int, ...], np.dtype], Nest]
TERMINAL = "At a terminal step, {}. It is stored as 0."
INFINITE = "Most networks turn infinity into NaN, and {}."
OLD_API = "An environment in the old Gym interface needs a wrapper, such as Shimmy's GymV21CompatibilityV0"


class EnvError(SettingError, RunError):
    """An environment gave, or was about to get, something that cannot be stored as it is meant."""


def fit(name: str, value: object, shape: tuple[int, ...], dtype: np.dtype, lane: int | None = None) -> np.ndarray:
    """`value` in `shape` and `dtype`, which may round floats and add or drop axes of size 1, and nothing more.

    Args:
        lane: the environment that gave `value`. None if the first axis of `shape` counts environments.
    """
    if type(value) is np.ndarray and value.dtype == dtype and value.shape == shape:
        return value
    array = as_numbers(name, value, lane)
    if array.shape != shape:
        check_shape(_whose(name, lane), array.shape, shape)
        array = array.reshape(shape)
    if array.dtype == dtype or np.can_cast(array.dtype, dtype) or (dtype == FLOAT32 and is_small(array)):
        return array.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    lost = np.isinf(cast) > np.isinf(array) if dtype.kind == "f" else cast != array
    refuse(name, array, lost, "True or False" if dtype == BOOL else f"a value that {dtype} can hold", lane)
    return cast


def check_shape(name: str, given: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Refuse a `given` shape that differs in more than axes of size 1."""
    if given != shape and [size for size in given if size != 1] != [size for size in shape if size != 1]:
        expected = f"shape {list(shape)}" if shape else "one number"
        raise EnvError(f"{name} has shape {list(given)}; expected {expected}")


def as_numbers(name: str, value: object, lane: int | None = None) -> np.ndarray:
    """`value` as an array of bools, integers or floats."""
    try:
        array = nest.to_numpy(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        raise EnvError(f"{_whose(name, lane)} has parts of different shapes; expected one array") from None
    if array.dtype.kind not in "biuf":
        raise EnvError(f"{_whose(name, lane)} is {_describe(value)}; expected numbers")
    return array


def refuse(name: str, array: np.ndarray, wrong: np.ndarray, expected: str, lane: int | None = None) -> None:
    """Raise for the first entry of `array` at which `wrong`, of the same shape, is set."""
    if np.count_nonzero(wrong):
        raise EnvError(f"{first_entry(name, array, wrong, lane)}; expected {expected}")


def first_entry(name: str, array: np.ndarray, marked: np.ndarray, lane: int | None = None) -> str:
    """The first marked entry, in words: "the observation of environment 2 is NaN at [0]"."""
    index = np.argwhere(marked)[0].tolist()
    value = array[tuple(index)]
    if lane is None:
        lane = index.pop(0)
    place = f" at {index}" if index else ""
    return f"{_whose(name, lane)} is {'NaN' if np.isnan(value) else value}{place}"


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """The five parts of what `step` returned."""
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise EnvError(
            f"step() gave {_describe(result)}; expected (obs, reward, terminated, truncated, info). {OLD_API}"
        )
    return tuple(result)


def unpack_reset(result: Any) -> tuple[Any, Any]:
    """The two parts of what `reset` returned."""
    if not isinstance(result, (tuple, list)) or len(result) != 2 or not isinstance(result[1], _INFOS):
        raise EnvError(f"reset() gave {_describe(result)}; expected (obs, info). {OLD_API}")
    return tuple(result)


def explain_old_api(error: Exception) -> None:
    """Name the cause, where a wrapper or a call met the old interface before we could look at its result."""
    if "(expected 5, got 4)" in str(error):
        raise EnvError(
            f"step() gave 4 values; expected (obs, reward, terminated, truncated, info). {OLD_API}"
        ) from error
    if "reset() got an unexpected keyword argument" in str(error):
        raise EnvError(f"{error}; it must take seed and options. {OLD_API}") from error


def fit_observation(
    parts: Nest,
    value: Nest,
    rows: tuple[int, ...],
    lane: int | None = None,
    name: str = "the observation",
    fit_leaf: FitLeaf | None = None,
) -> Nest:
    """`value` with the structure, shapes and dtypes of its space. Tensors of a whole vector stay tensors.

    Args:
        parts: the space, from `spaces.leaf_spaces`.
        rows: `(num_envs,)` for a vector, or `()` for the one environment `lane`.
        fit_leaf: stands in for `fit`.
    """
    if type(parts) is dict:
        # Gymnasium leaves a single environment's further keys out. In a vector, nothing says what they are.
        if not isinstance(value, Mapping) or parts.keys() - value.keys() or (rows and value.keys() - parts.keys()):
            raise EnvError(f"{_whose(name, lane)} is {_describe(value)}; expected the keys {list(parts)}")
        return {
            key: fit_observation(parts[key], value[key], rows, lane, f"{name}.{key}", fit_leaf)
            for key in value
            if key in parts
        }
    if type(parts) is tuple:
        if not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(parts):
            raise EnvError(f"{_whose(name, lane)} is {_describe(value)}; expected a tuple of {len(parts)}")
        return tuple(
            fit_observation(part, value[i], rows, lane, f"{name}.{i}", fit_leaf) for i, part in enumerate(parts)
        )
    if fit_leaf:
        return fit_leaf(name, value, rows + parts.shape, parts.dtype)
    array = fit(name, value, rows + parts.shape, parts.dtype, lane)
    if rows and nest.is_tensor(value):
        same = value.shape == array.shape and str(value.dtype) == f"torch.{array.dtype}"
        return value.detach() if same else like(value, array)
    return array


def reward_shape(given: tuple[int, ...], rows: tuple[int, ...]) -> tuple[int, ...]:
    """What a reward of the shape `given` is meant as: `[num_envs, K]` for a vector reward, or else `rows`."""
    return tuple(given) if len(given) == 2 and given[:1] == rows and given[1] > 1 else rows


def is_listed(entry: object) -> bool:
    """Whether an entry of `info` has one object for each environment, as Gymnasium's `final_obs` does."""
    return isinstance(entry, list) or (isinstance(entry, np.ndarray) and entry.dtype == object)


def with_listed_last(parts: Nest, obs: Nest, final: Nest, ended: np.ndarray) -> Nest:
    """A copy of `obs`, `[num_envs, ...]`, with the listed last observations `final` in the rows that `ended`."""
    merged = nest.copy(obs)
    for lane in np.flatnonzero(ended).tolist():
        last = fit_observation(parts, final[lane], (), lane, "info['final_obs']")
        nest.apply(lambda leaf, row, lane=lane: leaf.__setitem__(lane, like(leaf, row)), merged, last)
    return merged


def like(leaf: "np.ndarray | Tensor", value: "np.ndarray | Tensor") -> "np.ndarray | Tensor":
    """`value` as a tensor on the device of `leaf`, or as an array if `leaf` is one."""
    if not nest.is_tensor(leaf):
        return nest.to_numpy(value)
    from rl_data.nest import to_device  # It imports torch, which is loaded if there is a tensor.

    return to_device(value, leaf.device)


class Intake:
    """Checks the observations and rewards of a whole vector, each `[num_envs, ...]`."""

    def __init__(self, observation_space: gym.Space[Any], num_envs: int) -> None:
        self.parts = spaces.leaf_spaces(observation_space)
        self.rows = (num_envs,)
        self._warned: set[str] = set()

    def step(self, result: object) -> tuple[Nest, np.ndarray, np.ndarray, np.ndarray, object]:
        """What `step` returned, as the spaces declare it. Only the observation may be the environment's own memory."""
        obs, reward, terminated, truncated, info = unpack_step(result)
        terminated = fit("terminated", terminated, self.rows, BOOL).copy()
        truncated = fit("truncated", truncated, self.rows, BOOL).copy()
        reward = as_numbers("the reward", reward)
        reward = fit("the reward", reward, reward_shape(reward.shape, self.rows), FLOAT).copy()
        return fit_observation(self.parts, obs, self.rows), reward, terminated, truncated, info

    def screen_observation(self, obs: Nest, terminated: np.ndarray | None = None) -> None:
        """Refuse NaN and warn of infinity. In the `terminated` rows, which nothing is learned from, both become 0."""
        if not all(map(is_small, nest.leaves(obs))):
            for name, leaf in nest.named_leaves(obs, "the observation"):
                self._screen(name, leaf, terminated)

    def _screen(self, name: str, leaf: "np.ndarray | Tensor", terminated: np.ndarray | None) -> None:
        array = nest.to_numpy(leaf)
        odd = ~np.isfinite(array)
        if terminated is not None:
            unused = odd & terminated.reshape(-1, *[1] * (array.ndim - 1))
            if unused.any():
                # The discount there is 0, but 0 times NaN would still spoil a loss.
                self.warn("terminal", TERMINAL.format(first_entry(name, array, unused)))
                leaf[unused] = 0
                odd &= ~unused
        refuse(name, array, odd & np.isnan(array), "a number")
        if odd.any():
            self.warn("infinite", INFINITE.format(first_entry(name, array, odd)))

    def warn(self, kind: str, message: str) -> None:
        """Say the first `message` of each `kind`."""
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=1)


def check_action_mask(obs: Nest, resetting: np.ndarray | None) -> None:
    """Refuse a mask that allows nothing, except in the `resetting` rows, whose action is ignored."""
    if type(obs) is not dict or "action_mask" not in obs:
        return
    mask = nest.to_numpy(obs["action_mask"])
    stuck = ~mask.reshape(len(mask), -1).any(1)
    if resetting is not None:
        stuck &= ~resetting
    if stuck.any():
        raise EnvError(f"action_mask of environment {stuck.argmax()} allows no action")


def same(first: Nest, second: Nest) -> bool:
    """Whether two nests of arrays or tensors hold equal values."""

    def equal(one: object, other: object) -> np.ndarray:
        return np.array(np.array_equal(nest.to_numpy(one), nest.to_numpy(other)))

    return all(nest.leaves(nest.apply(equal, first, second)))


def is_small(leaf: "np.ndarray | Tensor") -> bool:
    """A test in one call, for every step: if it holds, no entry is NaN, infinite, or too large for float32."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind != "f" or float(np.vdot(leaf, leaf)) < MAX_FLOAT32
    return bool((leaf.float().abs() < MAX_FLOAT32).all())


def _whose(name: str, lane: int | None) -> str:
    return name if lane in (None, UNNUMBERED) else f"{name} of environment {lane}"


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)} values"
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} {list(value.shape)}"
    return f"{value!r:.60}"
