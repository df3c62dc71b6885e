"""The spaces that the store can hold."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_data import nest
from rl_data.settings import SettingError

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaf_spaces(space: Any, path: str = "obs") -> Any:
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


def check(observation_space: Any, action_space: Any) -> None:
    leaf_spaces(observation_space)
    if not isinstance(action_space, ARRAY_SPACES):
        raise SettingError(
            f"action has the unsupported space {action_space}. Use Box, Discrete, MultiDiscrete or MultiBinary"
        )


def check_demonstrations(store: Any, observation_space: Any, action_space: Any) -> None:
    def example(space: Any) -> np.ndarray:
        return np.empty((0, *space.shape), space.dtype)

    store.check_like(nest.apply(example, leaf_spaces(observation_space)), example(action_space), "the demonstrations")
    if isinstance(action_space, spaces.Discrete):
        slots = store.slots_of(nest.to_device(np.arange(len(store)), store.device))
        for action in store.gather(slots)[0]["action"].unique().tolist():
            if action not in action_space:
                raise SettingError(f"the demonstrations take action {action}, outside the environment's {action_space}")


def to_plain(space: Any) -> dict[str, Any]:
    """For checkpoints: names, numbers and arrays."""
    if isinstance(space, spaces.Dict):
        return {"class": "Dict", "spaces": [(key, to_plain(part)) for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"class": "Tuple", "spaces": [to_plain(part) for part in space.spaces]}
    kind = next(kind for kind in ARRAY_SPACES if isinstance(space, kind))
    names = {"Box": ("low", "high"), "Discrete": ("n", "start"), "MultiDiscrete": ("nvec", "start")}
    plain = {name: getattr(space, name) for name in names.get(kind.__name__, ("n",))}
    return {"class": kind.__name__, **plain, **({} if kind is spaces.MultiBinary else {"dtype": space.dtype.name})}


def from_plain(plain: dict[str, Any]) -> Any:
    if plain["class"] == "Dict":
        return spaces.Dict([(key, from_plain(part)) for key, part in plain["spaces"]])
    if plain["class"] == "Tuple":
        return spaces.Tuple(map(from_plain, plain["spaces"]))
    kind = {kind.__name__: kind for kind in ARRAY_SPACES}[plain["class"]]
    return kind(**{name: np.dtype(v) if name == "dtype" else v for name, v in plain.items() if name != "class"})


def describe(space: Any) -> str:
    """Short, and the same in every Gymnasium release."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return "{" + ", ".join(f"{key}: {describe(part)}" for key, part in parts) + "}"
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n}, start={space.start})"
    return f"{type(space).__name__}({space.dtype.name} {list(space.shape)})"
