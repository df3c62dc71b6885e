"""Means of what a run logs, from numbers on the host or on a device."""

from collections import defaultdict
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from rl_data.transfer import Deferred

Sums = dict[str, tuple[float, float]]  # Each name's total and count.
Number = float | Tensor
_MOST_WAITING = 256  # Beyond this, a name's tensors are summed up on their device.


class Averages:
    """Running sums. Those of a device count once they are settled, so neither adding nor reading waits."""

    def __init__(self) -> None:
        self.sums: Sums = {}
        self.waiting: defaultdict[str, tuple[list[Number], list[Number]]] = defaultdict(_no_terms)

    def add(self, name: str, total: Number, count: Number = 1) -> None:
        """Count `count` numbers that sum to `total`. A tensor is `[]`, and must not change afterwards."""
        if isinstance(total, Tensor) and not total.is_cpu:
            totals, counts = self.waiting[name]
            totals.append(total)
            counts.append(count)
            if len(totals) > _MOST_WAITING:
                self.waiting[name] = [_summed(totals)], [_summed(counts)]
            return
        total_before, count_before = self.sums.get(name, (0.0, 0.0))
        self.sums[name] = total_before + float(total), count_before + float(count)

    def deferred(self) -> list[Deferred]:
        """The numbers that are still on a device."""
        waiting = {name: (_summed(totals), _summed(counts)) for name, (totals, counts) in self.waiting.items()}
        self.waiting.clear()
        return [Deferred(waiting, self._add_all)] if waiting else []

    def take(self) -> Sums:
        """The sums so far, after which they start again."""
        sums = self.sums
        self.sums = {}
        return sums

    def _add_all(self, sums: Sums) -> None:
        for name, (total, count) in sums.items():
            self.add(name, total, count)


def scalar(value: object) -> Number | None:
    """`value` as a float, or as a float32 tensor `[]` of its own if it is on a device. None if it is not one number."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            return None
        return float(value.item()) if value.is_cpu else value.detach().reshape(()).to(torch.float32, copy=True)
    if isinstance(value, (float, int, Real)):
        return float(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    return None


def means(parts: list[Sums]) -> dict[str, float]:
    """Each name's mean over all `parts`. One that nothing has counted towards is left out."""
    names = dict.fromkeys(name for part in parts for name in part)
    sums = {name: np.sum([part[name] for part in parts if name in part], axis=0) for name in names}
    return {name: float(total / count) for name, (total, count) in sums.items() if count}


def _no_terms() -> tuple[list[Number], list[Number]]:
    return [], []


def _summed(terms: list[Number]) -> Number:
    plain = sum(term for term in terms if not isinstance(term, Tensor))
    tensors = [term for term in terms if isinstance(term, Tensor)]
    return torch.stack(tensors).sum() + plain if tensors else plain
