"""Checks of bad data, which raise at once on the host and collect on a device, where looking would wait."""

from functools import partial

import numpy as np
from torch import Tensor

from rl_data.nest import Rows, to_device
from rl_data.transfer import Deferred


class Faults:
    """For each message, the rows that have been bad. They are stored by then, so a check that fails comes again."""

    def __init__(self) -> None:
        self.bad: dict[tuple[str, int], Tensor] = {}

    def check(self, bad: Rows, message: str, targets: np.ndarray | None = None) -> None:
        """Refuse the rows where `bad`, bool `[rows]`, is set, unless `targets` is -1 there. `{row}` names the first."""
        if isinstance(bad, Tensor) and not bad.is_cpu:
            if targets is not None and targets.min() < 0:
                bad = bad & to_device(targets >= 0, bad.device)
            key = message, len(bad)
            self.bad[key] = self.bad[key] | bad if key in self.bad else bad
            return
        rows = np.flatnonzero(np.asarray(bad))
        _refuse(message, rows if targets is None else targets[rows][targets[rows] >= 0])

    def deferred(self) -> list[Deferred]:
        """What has collected."""
        return [Deferred(bad, partial(self._judge, key, bad)) for key, bad in self.bad.items()]

    def _judge(self, key: tuple[str, int], read: Tensor, bad: np.ndarray) -> None:
        _refuse(key[0], np.flatnonzero(bad))
        if self.bad.get(key) is read:
            del self.bad[key]


def _refuse(message: str, rows: np.ndarray) -> None:
    if len(rows):
        raise ValueError(message.replace("{row}", str(rows[0])))
