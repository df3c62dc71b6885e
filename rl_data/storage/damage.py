"""Checks of a saved buffer. The numba kernels have no bounds checks, so every saved index is checked at loading."""

import numpy as np
from numpy.typing import DTypeLike

from rl_data.settings import SettingError


def expect(sound: bool | np.bool_, what: str) -> None:
    """Unless `sound`, raise a `SettingError` that names `what` as damaged."""
    if not sound:
        raise SettingError(f"the saved buffer is damaged, in its {what}")


def expect_array(value: object, shape: tuple[int | None, ...], dtype: DTypeLike, what: str) -> np.ndarray:
    """Return `value` as an array, after checking its dtype and shape. A length of None matches any."""
    array = np.asarray(value)
    expect(array.dtype == dtype and array.ndim == len(shape), what)
    expect(all(length in (None, actual) for length, actual in zip(shape, array.shape, strict=True)), what)
    return array


def expect_places(value: object, low: int, high: int, what: str) -> np.ndarray:
    """Return `value` as int64 `[N]`, after checking that it holds distinct integers in `[low, high)`."""
    places = np.asarray(value)
    expect(places.ndim == 1 and places.dtype.kind == "i", what)
    expect(((low <= places) & (places < high)).all() and np.diff(np.sort(places)).all(), what)
    return places.astype(np.int64)
