"""Checksums of an environment's attributes. A resume compares them, to see whether replaying actions restored it."""

import math
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import common, rendering

from rl_data import nest_core as nest
from rl_data.collect.envs.layers import layers

# These limits keep a checksum fast, however much an environment holds.
_MAX_DEPTH = 3
_MAX_VALUES = 1_000
_MAX_ELEMENTS = 1 << 16
# These wrappers only count, time and record, so no later episode depends on their attributes.
_BOOKKEEPING = {vars(module)[name] for module in (common, rendering) for name in module.__all__}


def fingerprints(env: gym.Env[Any, Any]) -> dict[str, int]:
    """A checksum of the numbers in each attribute of `env` and its wrappers, by "Class.attribute".

    A checksum that differs after an episode is replayed reveals state that outlives episodes, such as a running mean.
    """
    checksums: dict[str, int] = {}
    for layer in layers(env):
        if type(layer) in _BOOKKEEPING:
            continue
        for attribute, value in vars(layer).items():
            name = f"{type(layer).__name__}.{attribute}"
            for data in islice(_contents(value, _MAX_DEPTH), _MAX_VALUES):
                if data:
                    checksums[name] = zlib.crc32(data, checksums.get(name, 0))
    return checksums


def _contents(value: object, depth: int) -> Iterator[bytes]:
    """The bytes of the numbers in `value`. Other objects yield empty bytes, so they count towards `_MAX_VALUES` too."""
    yield _own_bytes(value)
    if depth:
        for part in _parts(value):
            yield from _contents(part, depth - 1)


def _own_bytes(value: object) -> bytes:
    if isinstance(value, (int, float, np.number, np.bool_)):
        return str(value).encode()
    if (isinstance(value, np.ndarray) or nest.is_tensor(value)) and math.prod(value.shape) <= _MAX_ELEMENTS:
        array = nest.to_numpy(value)
        return b"" if array.dtype.hasobject else array.tobytes()
    if isinstance(value, (dict, list, deque, set)):
        return str(len(value)).encode()
    return b""


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, (gym.Env, gym.Space)) or callable(value):
        return
    if isinstance(value, dict):  # Not any Mapping: one may read from a file, and raise if that is closed.
        yield from value.values()
    elif isinstance(value, (list, tuple, deque)):
        yield from value
    elif isinstance(value, np.random.Generator):
        yield from value.bit_generator.state.values()
    elif isinstance(value, np.random.RandomState):
        yield from value.get_state(legacy=False).values()
    elif type(value) is random.Random:
        yield np.array(value.getstate()[1])
    elif isinstance(value, SimpleNamespace) or _package(type(value)) not in sys.stdlib_module_names:
        yield from getattr(value, "__dict__", {}).values()


def _package(kind: type) -> str:
    """The top-level package of a type. Empty for SWIG types, such as Box2D's pointers, which have no module."""
    return getattr(kind, "__module__", "").partition(".")[0]
