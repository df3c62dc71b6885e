"""Keeps Adam quick on a CPU when many units are dead."""

import torch.nn.functional as F
from torch.optim import Optimizer

EVERY = 100  # Updates. At Adam's usual rate of decay, a moment above `_NEGLIGIBLE` stays a normal float this long.
_NEGLIGIBLE = 1e-32


def clear_negligible(optimizer: Optimizer) -> None:
    """Zero the moments that can no longer move a weight.

    Those of a dead ReLU decay into subnormal floats and stick there, which makes a CPU's step three times as slow.
    """
    for state in optimizer.state.values():
        for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
            state[name].copy_(F.hardshrink(state[name], _NEGLIGIBLE))
