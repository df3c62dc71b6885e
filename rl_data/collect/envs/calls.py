"""Calls of the environments' own methods, as `RLDataModule.call_envs` makes them and a resume repeats them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rl_data import nest_core as nest
from rl_data.settings import SettingError

BEFORE_RESET = -1
QUEUED = 2**62


class EnvCall(NamedTuple):
    """One call of the method `name` on every training environment.

    Attributes:
        step: how many vector steps lay between the environments' latest full reset and the call. It is `BEFORE_RESET`
            for a call before that reset, and `QUEUED` for one that has not been made yet.
    """

    step: int
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def queued(cls, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "EnvCall":
        """A new call, with its own copy of the arguments. Refuses one that a resume could not repeat."""
        if name in ("step", "reset", "close"):
            raise SettingError(f"call_envs cannot call {name}(), which would break the stored episodes")
        for value in (*args, *kwargs.values()):
            if not is_plain(value):
                raise SettingError(
                    f"call_envs({name!r}) got a {type(value).__name__} that a checkpoint cannot hold. Pass numbers, "
                    "strings, arrays or tensors, or lists, tuples and dicts of them"
                )
        return cls(QUEUED, name, *copy.deepcopy((args, kwargs)))

    def make_on(self, env: gym.Env[Any, Any]) -> Any:
        """Call the method of a single environment, or of one of its wrappers."""
        return self.make(env.get_wrapper_attr(self.name) if env.has_wrapper_attr(self.name) else None)

    def make(self, method: Callable[..., Any] | None) -> Any:
        """Call `method`, which is None if the environment lacks it. It gets a copy of the arguments."""
        if not callable(method):
            raise SettingError(f"call_envs({self.name!r}): the environment has no method of that name")
        return method(*copy.deepcopy(self.args), **copy.deepcopy(self.kwargs))


def is_plain(value: object) -> bool:
    """Whether a checkpoint can hold `value`, and load it without running code."""
    if isinstance(value, Mapping):
        return all(type(key) in (str, int) and is_plain(item) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return all(map(is_plain, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str) or nest.is_tensor(value)
