"""The spaces that the store can hold."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from rl_data import nest_core as nest
from rl_data.nest_core import Nest
from rl_data.settings import SettingError

if TYPE_CHECKING:
    from rl_data.buffers.replay import Replay

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
ArraySpace: TypeAlias = "spaces.Box | spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary"


def leaf_spaces(space: Space[Any], path: str = "obs") -> Nest:
    """A nest like the space's samples, holding its array spaces."""
    if isinstance(space, spaces.Dict) and space.spaces:
        return {key: leaf_spaces(part, f"{path}.{key}") for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple) and space.spaces:
        return tuple(leaf_spaces(part, f"{path}.{number}") for number, part in enumerate(space.spaces))
    if not isinstance(space, ARRAY_SPACES):
        raise SettingError(
            f"{path} has the unsupported space {space}. Use Box, Discrete, MultiDiscrete or MultiBinary, in any Dict "
            "or Tuple; a wrapper can drop or encode it"
        )
    return space


def bounds(space: ArraySpace) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each entry, both allowed, in the space's shape."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.ones(space.shape, np.int64)
    size = space.n if isinstance(space, spaces.Discrete) else space.nvec
    low = np.asarray(space.start, np.int64)
    return low, low + np.asarray(size, np.int64) - 1


def converted(space: Any) -> Space[Any]:
    """Gymnasium's counterpart of a space of the old Gym, or of mjlab's own."""
    kind = type(space).__name__
    if isinstance(space, Space):
        return space
    if kind == "Dict":
        return spaces.Dict([(key, converted(part)) for key, part in space.spaces.items()])
    if kind in ("Discrete", "MultiDiscrete"):
        return spaces.Discrete(space.n) if kind == "Discrete" else spaces.MultiDiscrete(space.nvec)
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return spaces.Box(low, high, dtype=low.dtype.type)


def sample(space: Space[Any], allowed: np.ndarray | None) -> np.ndarray:
    """A random action, among those that one environment's action mask allows."""
    mask = None if allowed is None else (allowed != 0).astype(np.int8).ravel()
    if mask is not None and isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        return space.sample(tuple(np.split(mask, np.cumsum(space.nvec)[:-1])))
    return np.asarray(space.sample(mask if isinstance(space, spaces.Discrete) else None))


def check(observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Refuse spaces whose samples are not arrays, or nests of arrays for observations."""
    leaf_spaces(observation_space)
    if not isinstance(action_space, ARRAY_SPACES):
        raise SettingError(
            f"action has the unsupported space {action_space}. Use Box, Discrete, MultiDiscrete or MultiBinary"
        )


def check_demonstrations(buffer: "Replay", observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Refuse demonstrations that were recorded in other spaces, and give the buffer the dtypes of these."""

    def example(space: Space[Any]) -> np.ndarray:
        return np.empty((0, *(space.shape or ())), space.dtype)

    actions = buffer.check_demonstrations(nest.apply(example, leaf_spaces(observation_space)), example(action_space))
    if isinstance(action_space, spaces.Discrete):
        for action in np.unique(actions).tolist():
            if action not in action_space:
                raise SettingError(f"the demonstrations take action {action}, outside the environment's {action_space}")


def to_plain(space: Space[Any]) -> dict[str, Any]:
    """For checkpoints: names, numbers and arrays."""
    if isinstance(space, spaces.Dict):
        return {"class": "Dict", "spaces": [(key, to_plain(part)) for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"class": "Tuple", "spaces": [to_plain(part) for part in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"class": "MultiBinary", "n": space.n}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Discrete):
        return {"class": "Discrete", "n": space.n, "start": space.start, "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"class": "MultiDiscrete", "nvec": space.nvec, "start": space.start, "dtype": dtype}
    assert isinstance(space, spaces.Box), space
    return {"class": "Box", "low": space.low, "high": space.high, "dtype": dtype}


def from_plain(plain: dict[str, Any]) -> Space[Any]:
    """The inverse of `to_plain`."""
    if plain["class"] == "Dict":
        return spaces.Dict([(key, from_plain(part)) for key, part in plain["spaces"]])
    if plain["class"] == "Tuple":
        return spaces.Tuple(map(from_plain, plain["spaces"]))
    if plain["class"] == "MultiBinary":
        return spaces.MultiBinary(plain["n"])
    dtype = np.dtype(plain["dtype"]).type
    if plain["class"] == "Box":
        return spaces.Box(plain["low"], plain["high"], dtype=dtype)
    if plain["class"] == "MultiDiscrete":
        return spaces.MultiDiscrete(plain["nvec"], dtype, start=plain["start"])
    if dtype is np.int64:  # Before Gymnasium 1.2.2, Discrete takes no dtype.
        return spaces.Discrete(plain["n"], start=plain["start"])
    return spaces.Discrete(plain["n"], start=plain["start"], dtype=dtype)


def describe(space: Space[Any]) -> str:
    """Short, and the same in every Gymnasium release."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return "{" + ", ".join(f"{key}: {describe(part)}" for key, part in parts) + "}"
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n}, start={space.start})"
    return f"{type(space).__name__}({np.dtype(space.dtype).name} {list(space.shape or ())})"
