"""Checks of saved state. Kernels trust what they index with, so nothing reaches them unchecked."""

import numpy as np
from numpy.typing import DTypeLike

from rl_data.settings import SettingError


def expect(sound: bool | np.bool_, what: str) -> None:
    """Refuse a saved buffer unless `what` is `sound`."""
    if not sound:
        raise SettingError(f"the saved buffer is damaged, in its {what}")


def expect_array(value: object, shape: tuple[int | None, ...], dtype: DTypeLike, what: str) -> np.ndarray:
    """`value`, which must be an array of this dtype and shape. None stands for any length."""
    array = np.asarray(value)
    expect(array.dtype == dtype and array.ndim == len(shape), what)
    expect(all(length in (None, actual) for length, actual in zip(shape, array.shape, strict=True)), what)
    return array


def expect_places(value: object, low: int, high: int, what: str) -> np.ndarray:
    """`value` as int64 `[N]`. It must hold distinct integers from `low` up to but not including `high`."""
    places = np.asarray(value)
    expect(places.ndim == 1 and places.dtype.kind == "i", what)
    expect(((low <= places) & (places < high)).all() and np.diff(np.sort(places)).all(), what)
    return places.astype(np.int64)
