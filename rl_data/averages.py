"""Means of what a run logs, from numbers on the host or on a device."""

from numbers import Real

import numpy as np
from torch import Tensor

from rl_data.transfer import Deferred

Sums = dict[str, tuple[float, float]]  # Each name's total and count.
Number = float | Tensor


class Averages:
    """Running sums. Those of a device count once they are settled, so neither adding nor reading waits."""

    def __init__(self) -> None:
        self.sums: Sums = {}
        self.waiting: dict[str, tuple[Tensor, float]] = {}

    def add(self, name: str, total: Number, count: float = 1) -> None:
        """Count `count` numbers that sum to `total`. A tensor is `[]`."""
        if isinstance(total, Tensor):
            on_device, count_before = self.waiting.get(name, (0.0, 0.0))
            self.waiting[name] = on_device + total, count_before + count
        else:
            total_before, count_before = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = total_before + total, count_before + count

    def deferred(self) -> list[Deferred]:
        """The numbers that are still on a device."""
        waiting = self.waiting
        self.waiting = {}
        return [Deferred(waiting, self._add_all)] if waiting else []

    def take(self) -> Sums:
        """The sums so far, after which they start again."""
        sums = self.sums
        self.sums = {}
        return sums

    def _add_all(self, sums: Sums) -> None:
        for name, (total, count) in sums.items():
            self.add(name, float(total), float(count))


def scalar(value: object) -> Number | None:
    """`value` as a float, or as a float32 tensor `[]` if it is on a device. None if it is not one number."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            return None
        return float(value.item()) if value.is_cpu else value.detach().reshape(()).float()
    if isinstance(value, (float, int, Real)):
        return float(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    return None


def means(parts: list[Sums]) -> dict[str, float]:
    """Each name's mean over all `parts`."""
    names = dict.fromkeys(name for part in parts for name in part)
    sums = {name: np.sum([part[name] for part in parts if name in part], axis=0) for name in names}
    return {name: float(total / count) for name, (total, count) in sums.items()}
