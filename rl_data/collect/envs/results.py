"""Unpacks what an environment's `reset` and `step` return, and converts it to the shapes and dtypes of its spaces.

Environment workers import this module, so it must not import torch.
"""

import inspect
from collections.abc import Callable, Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_data import nest_core as nest
from rl_data.collect.envs.layers import layers
from rl_data.conversion import BOOL, FLOAT, DataError, as_numbers, convert, describe, of_lane
from rl_data.nest_core import Nest

if TYPE_CHECKING:
    from torch import Tensor

ConvertLeaf = Callable[[str, object, tuple[int, ...], np.dtype], Nest]
OLD_API = "An environment in the old Gym interface needs a wrapper, such as Shimmy's GymV21CompatibilityV0"
_STEP = "(obs, reward, terminated, truncated, info)"
_INFO_TYPES = (dict, list, NoneType, Mapping)


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """The five parts of what `step` returned."""
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise DataError(f"step() gave {describe(result)}; expected {_STEP}. {OLD_API}")
    return tuple(result)


def unpack_reset(result: Any) -> tuple[Any, Any]:
    """The two parts of what `reset` returned."""
    if not isinstance(result, (tuple, list)) or len(result) != 2 or not isinstance(result[1], _INFO_TYPES):
        raise DataError(f"reset() gave {describe(result)}; expected (obs, info). {OLD_API}")
    return tuple(result)


def check_reset_signature(env: object) -> None:
    """Refuse an environment, or a wrapper around it, whose `reset` has the old Gym signature."""
    for layer in layers(env):
        kind: Any = type(layer)
        try:
            inspect.signature(kind.reset).bind(layer, seed=None, options=None)
        except TypeError:
            raise DataError(f"{kind.__name__}.reset() must take seed and options. {OLD_API}") from None


def first_step(env: object, step: Callable[[Any], Any], action: object) -> Any:
    """`step(action)`. If a wrapper of `env` fails to unpack the inner environment's result, say what that was."""
    inner: Any = list(layers(env))[-1]
    if inner is env or "step" in vars(inner):
        return step(action)
    inner_step = inner.step
    returned = []

    def watched(action: object) -> object:
        returned.append(inner_step(action))
        return returned[-1]

    inner.step = watched
    try:
        return step(action)
    except ValueError:
        for result in returned:
            unpack_step(result)
        raise
    finally:
        del inner.step


def convert_step(parts: Nest, result: object, num_envs: int) -> tuple[Nest, np.ndarray, np.ndarray, np.ndarray, Any]:
    """What a vector environment's `step` returned, each `[num_envs, ...]`. The reward and the flags are copies.

    Args:
        parts: the observation space of one environment, from `spaces.leaf_spaces`.
    """
    rows = (num_envs,)
    obs, reward, terminated, truncated, info = unpack_step(result)
    terminated = convert("terminated", terminated, rows, BOOL).copy()
    truncated = convert("truncated", truncated, rows, BOOL).copy()
    reward = as_numbers("the reward", reward)
    reward = convert("the reward", reward, reward_shape(reward.shape, rows), FLOAT).copy()
    return convert_observation(parts, obs, rows), reward, terminated, truncated, info


def convert_observation(
    parts: Nest,
    value: Nest,
    rows: tuple[int, ...],
    lane: int | None = None,
    name: str = "the observation",
    convert_leaf: ConvertLeaf | None = None,
) -> Nest:
    """`value` with the structure, shapes and dtypes of its space. A vector environment's tensors stay tensors.

    Args:
        parts: the space, from `spaces.leaf_spaces`.
        rows: `(num_envs,)` for a vector environment, or `()` for the single environment `lane`.
        convert_leaf: converts each array, in place of `conversion.convert`.
    """
    if type(parts) is dict:
        # Gymnasium's vector classes drop a single environment's undeclared keys, so those are allowed.
        if not isinstance(value, Mapping) or parts.keys() - value.keys() or (rows and value.keys() - parts.keys()):
            raise DataError(f"{of_lane(name, lane)} is {describe(value)}; expected the keys {list(parts)}")
        return {
            key: convert_observation(parts[key], value[key], rows, lane, f"{name}.{key}", convert_leaf)
            for key in value
            if key in parts
        }
    if type(parts) is tuple:
        if not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(parts):
            raise DataError(f"{of_lane(name, lane)} is {describe(value)}; expected a tuple of {len(parts)}")
        return tuple(
            convert_observation(part, value[i], rows, lane, f"{name}.{i}", convert_leaf) for i, part in enumerate(parts)
        )
    if convert_leaf:
        return convert_leaf(name, value, rows + parts.shape, parts.dtype)
    array = convert(name, value, rows + parts.shape, parts.dtype, lane)
    if rows and nest.is_tensor(value):
        unchanged = value.shape == array.shape and str(value.dtype) == f"torch.{array.dtype}"
        return value.detach() if unchanged else like(value, array)
    return array


def reward_shape(given: tuple[int, ...], rows: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to convert a reward of shape `given` to: `[num_envs, K]` for a vector reward, otherwise `rows`."""
    return tuple(given) if len(given) == 2 and given[:1] == rows and given[1] > 1 else rows


def is_listed(entry: object) -> bool:
    """Whether an entry of `info` is a list with one object per environment, like Gymnasium's `final_obs`."""
    return isinstance(entry, list) or (isinstance(entry, np.ndarray) and entry.dtype == object)


def with_listed_last(parts: Nest, obs: Nest, final: Nest, ended: np.ndarray) -> Nest:
    """A copy of `obs`, `[num_envs, ...]`, whose `ended` rows come from the list of last observations `final`."""
    merged = nest.copy(obs)
    for lane in np.flatnonzero(ended).tolist():
        last = convert_observation(parts, final[lane], (), lane, "info['final_obs']")
        nest.apply(lambda leaf, row, lane=lane: leaf.__setitem__(lane, like(leaf, row)), merged, last)
    return merged


def like(leaf: "np.ndarray | Tensor", value: "np.ndarray | Tensor") -> "np.ndarray | Tensor":
    """`value` as a tensor on the device of `leaf`, or as an array if `leaf` is one."""
    if not nest.is_tensor(leaf):
        return nest.to_numpy(value)
    from rl_data.nest import to_device  # It imports torch, which is loaded if there is a tensor.

    return to_device(value, leaf.device)


def same(first: Nest, second: Nest) -> bool:
    """Whether two nests of arrays or tensors hold equal values."""

    def equal(one: object, other: object) -> np.ndarray:
        return np.array(np.array_equal(nest.to_numpy(one), nest.to_numpy(other)))

    return all(nest.leaves(nest.apply(equal, first, second)))
