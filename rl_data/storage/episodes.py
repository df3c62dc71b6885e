"""Reads a store as whole episodes, and compares two stores by their episodes."""

from collections.abc import Iterator
from itertools import pairwise, zip_longest

import numpy as np
import torch

from rl_data import nest
from rl_data.nest import Nest
from rl_data.storage.store import Store


def episodes_of(store: Store) -> Iterator[dict[str, Nest]]:
    """Each lane's held steps, oldest first, as `Buffer.episodes` gives them."""
    index = store.index
    for oldest, held in zip(index.oldest.tolist(), index.held.tolist(), strict=True):
        start = torch.tensor([oldest], device=store.device)
        firsts = index.window(start, 0, held, held + 1, across=True).first[1:held, 0].nonzero()[:, 0] + 1
        for low, high in pairwise([0, *firsts.tolist(), held] if held else []):
            window = index.window(start + low * store.lanes, 0, high - low, high - low + 1)
            steps = nest.apply(_first_column, store.steps(window, next_obs=False))
            steps.truncated[-2] |= not steps.terminated[-2]
            known = {"log_prob": steps.log_prob, "value": steps.value, **steps.extras}
            yield {
                "observations": steps.obs,
                "actions": steps.action[:-1],
                "rewards": steps.reward[:-1],
                "terminations": steps.terminated[:-1],
                "truncations": steps.truncated[:-1],
                "extras": {k: nest.apply(lambda leaf: leaf[:-1], v) for k, v in known.items() if v is not None},
            }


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


def _first_column(leaf: object) -> object:
    return nest.to_numpy(leaf[:, 0]) if isinstance(leaf, torch.Tensor) else leaf
