"""Checks of bad data, which raise at once on the host and set flags on a device, where looking would wait."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs
from rl_data.nest import Rows
from rl_data.transfer import PendingRead

# `{row}` stands for the environment.
BAD_REWARD = "reward of environment {row} is not a finite float32"


def bad_shift(frames: int) -> str:
    """The message for a stack of `frames` that does not follow from the one before."""
    shifted = "next_obs of environment {row} is not obs shifted by one frame along the first axis"
    return f"{shifted}, as frame_stack={frames} requires"


class ErrorFlags:
    """For each message, the rows that have been bad. They are stored by then, so a check that fails comes again."""

    def __init__(self) -> None:
        self.bad: dict[tuple[str, int], Tensor] = {}

    def check(self, bad: Rows, message: str, targets: np.ndarray | None = None) -> None:
        """Refuse the rows where `bad`, bool `[rows]`, is set, unless `targets` is -1 there. `{row}` names the first."""
        if not isinstance(bad, Tensor) or bad.is_cpu:
            return _refuse(message, np.asarray(bad) & (targets is None or targets >= 0))
        if targets is not None:
            bad = bad & graphs.from_host(lambda: targets >= 0, bad.device)
        if (message, len(bad)) not in self.bad:
            with torch.inference_mode(False):  # Or a later check outside that mode could not change it.
                self.bad[message, len(bad)] = torch.zeros_like(bad)
        self.bad[message, len(bad)] |= bad

    def deferred(self) -> list[PendingRead]:
        """The flags, which raise when they are read."""
        return [PendingRead(bad, partial(_refuse, message)) for (message, _), bad in self.bad.items()]


def _refuse(message: str, bad: np.ndarray) -> None:
    if bad.any():
        raise ValueError(message.replace("{row}", str(bad.argmax())))
