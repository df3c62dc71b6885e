"""Reads a store as whole episodes."""

from collections.abc import Iterator
from itertools import pairwise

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


def _first_column(leaf: object) -> object:
    return nest.to_numpy(leaf[:, 0]) if isinstance(leaf, torch.Tensor) else leaf
