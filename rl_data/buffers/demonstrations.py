"""Tells whether a checkpoint's demonstrations are those of the run that it is loaded into."""

from itertools import zip_longest

import numpy as np

from rl_data import nest
from rl_data.storage.episodes import episodes_of
from rl_data.storage.store import Store


def same_episodes(first: Store, second: Store) -> bool:
    """Whether two stores hold the same steps, apart from extras, which `write` may have changed.

    Either may have been rounded to the environment's floats.
    """
    for ours, theirs in zip_longest(episodes_of(first), episodes_of(second)):
        if ours is None or theirs is None:
            return False
        left = dict(nest.named_leaves({**ours, "extras": {}}))
        right = dict(nest.named_leaves({**theirs, "extras": {}}))
        if left.keys() != right.keys() or not all(_same_values(left[name], right[name]) for name in left):
            return False
    return True


def _same_values(left: np.ndarray, right: np.ndarray) -> bool:
    if left.dtype.kind == right.dtype.kind == "f":
        narrower = min(left.dtype, right.dtype)
        return np.array_equal(left.astype(narrower), right.astype(narrower), equal_nan=True)
    return np.array_equal(left, right)
