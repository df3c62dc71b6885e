"""Checks of bad data, which raise at once on the host and collect on a device, where looking would wait."""

from functools import partial

import numpy as np
from torch import Tensor

from rl_data.nest import Rows, to_device
from rl_data.transfer import Deferred


class Faults:
    """For each message, the rows that have been bad since the last read."""

    def __init__(self) -> None:
        self.bad: dict[tuple[str, int], Tensor] = {}

    def check(self, bad: Rows, message: str, targets: np.ndarray | None = None) -> None:
        """Refuse the rows where `bad`, bool `[rows]`, is set, unless `targets` is -1 there. `{row}` names the first."""
        if isinstance(bad, Tensor) and not bad.is_cpu:
            if targets is not None:
                bad = bad & to_device(targets >= 0, bad.device)
            key = message, len(bad)
            self.bad[key] = self.bad[key] | bad if key in self.bad else bad
            return
        rows = np.asarray(bad)
        _refuse(message, rows if targets is None else rows & (targets >= 0))

    def deferred(self) -> list[Deferred]:
        """What has collected, which is then forgotten."""
        collected = self.bad
        self.bad = {}
        return [Deferred(bad, partial(_refuse, message)) for (message, _), bad in collected.items()]


def _refuse(message: str, bad: np.ndarray) -> None:
    if bad.any():
        raise ValueError(message.replace("{row}", str(bad.argmax())))
