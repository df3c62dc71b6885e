"""Converts incoming values to arrays of a given shape and dtype, and refuses a conversion that would change a value.

Environment workers import this module, so it must not import torch. `validator` checks the converted values.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from rl_data import nest_core as nest
from rl_data.settings import RunError, SettingError

BOOL = np.dtype(bool)
FLOAT = np.dtype(np.float64)
FLOAT32 = np.dtype(np.float32)
MAX_FLOAT32 = float(np.finfo(np.float32).max)
UNNUMBERED = -1  # As a `lane`: a single environment whose number is unknown.


class DataError(SettingError, RunError):
    """An environment, an agent or a dataset gave a value that cannot be stored or learned from."""


class Range(NamedTuple):
    """The values of a discrete `space`, from `low` to `high` inclusive. A bound that all entries share is a number."""

    low: int | np.ndarray
    high: int | np.ndarray
    space: object


class Limits(NamedTuple):
    """What a run's spaces and streams ask of each step. A buffer outside a run has none.

    Attributes:
        obs: the range of each `Discrete` or `MultiDiscrete` array of an observation, after the keys that lead to it.
        action: the range of a discrete action.
        choices: `[parts]`, the number of choices in each part of an action that has an `action_mask`.
        rewards: the extras that are the rewards of streams.
    """

    obs: tuple[tuple[tuple[Hashable, ...], Range], ...] = ()
    action: Range | None = None
    choices: np.ndarray | None = None
    rewards: tuple[str, ...] = ()


NO_LIMITS = Limits()


def convert(name: str, value: object, shape: tuple[int, ...], dtype: np.dtype, lane: int | None = None) -> np.ndarray:
    """`value` as an array of `shape` and `dtype`. It may round floats, and add or drop axes of size 1.

    Args:
        lane: the environment that gave `value`, for error messages. None if the first axis counts environments.
    """
    if type(value) is np.ndarray and value.dtype == dtype and value.shape == shape:
        return value
    array = as_numbers(name, value, lane)
    if array.shape != shape:
        check_shape(of_lane(name, lane), array.shape, shape)
        array = array.reshape(shape)
    if array.dtype == dtype or np.can_cast(array.dtype, dtype) or (dtype == FLOAT32 and is_finite_float32(array)):
        return array.astype(dtype, copy=False)
    converted, lost = cast(array.astype(FLOAT) if dtype.kind == "f" else array, dtype)
    if lost.any():
        raise DataError(f"{first_entry(name, array, lost, lane=lane)}; expected {values_of(dtype)}")
    return converted


def cast(array: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """`array` in `dtype`, and a bool array that marks the values this changed. Rounding a float is no change."""
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(dtype)
        if dtype.kind != "f":
            return converted, converted != array
        if array.dtype.kind == "f":
            return converted, np.isinf(converted) & np.isfinite(array)
        # Cast back, because comparing an integer with a float would round the integer first.
        return converted, np.isinf(converted) | (converted.astype(array.dtype) != array)


def check_shape(name: str, given: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Refuse a `given` shape that differs from `shape` in more than axes of size 1."""
    if given != shape and [size for size in given if size != 1] != [size for size in shape if size != 1]:
        expected = f"shape {list(shape)}" if shape else "one number"
        raise DataError(f"{name} has shape {list(given)}; expected {expected}")


def as_numbers(name: str, value: object, lane: int | None = None) -> np.ndarray:
    """`value` as a NumPy array of bools, integers or floats, of any shape."""
    try:
        array = nest.to_numpy(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        raise DataError(f"{of_lane(name, lane)} has parts of different shapes; expected one array") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{of_lane(name, lane)} is {describe(value)}; expected numbers")
    return array


def is_finite_float32(array: np.ndarray) -> bool:
    """A fast test: True means that every entry is finite, also as a float32. False means that one may not be."""
    return array.dtype.kind != "f" or float(np.vdot(array, array)) < MAX_FLOAT32


def first_entry(
    name: str, array: np.ndarray, marked: np.ndarray, row: str = "environment", lane: int | None = None
) -> str:
    """Describe the first `marked` entry of `array`, as in "the observation of environment 2 is NaN at [0]".

    Args:
        row: what the first axis counts.
        lane: the environment, if `array` is a single environment's and has no such axis.
    """
    index = np.argwhere(marked)[0].tolist()
    value = array[tuple(index)]
    whose = f"{name} of {row} {index.pop(0)}" if lane is None else of_lane(name, lane)
    shown = "NaN" if np.isnan(value) else "infinite" if np.isinf(value) else value
    return f"{whose} is {shown}{f' at {index}' if index else ''}"


def of_lane(name: str, lane: int | None) -> str:
    """`name`, with the number of its environment if that is known."""
    return name if lane in (None, UNNUMBERED) else f"{name} of environment {lane}"


def values_of(dtype: np.dtype) -> str:
    """What `dtype` can hold, for an error message."""
    return "True or False" if dtype == BOOL else f"a value that {dtype} can hold"


def describe(value: object) -> str:
    """A short description of any value, for an error message."""
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)} values"
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} {list(value.shape)}"
    return f"{value!r:.60}"
