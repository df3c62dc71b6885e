"""Means of what a run logs, from numbers on the host or on a device."""

from collections.abc import Iterable, Mapping
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs
from rl_data.transfer import Deferred

Sums = dict[str, tuple[float, float]]  # Each name's total and count.
Number = float | Tensor
Names = tuple[str, ...]
_BLOCK_SIZE = 256


class Averages:
    """Running sums. Those of a device count once they are settled, so neither adding nor reading waits.

    A device's totals lie in blocks that never move, so a graph may add to them.
    """

    def __init__(self) -> None:
        self.sums: Sums = {}
        self._blocks: list[Tensor] = []
        self._used = 0  # Of the last block.
        self._places: dict[tuple[Names, torch.device], tuple[int, slice]] = {}  # For names that are added together.
        self._counts: dict[tuple[Names, torch.device], int] = {}  # Since they were last settled.

    def add(self, name: str, total: Number, count: float = 1) -> None:
        """Count `count` numbers on the host that sum to `total`, or one number `[]` on a device."""
        if isinstance(total, Tensor):
            self.add_all({name: total})
        else:
            total_before, count_before = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = total_before + total, count_before + count

    def add_all(self, numbers: Mapping[str, Number]) -> None:
        """Count one number under each name, as `scalar` gives them. A graph's work may call this."""
        on_device = {}
        on_host = []
        for name, number in numbers.items():
            if isinstance(number, Tensor):
                on_device[name] = number
            else:
                on_host.append((name, number))
        key = None
        if on_device:
            values = torch.stack(list(on_device.values()))
            key = tuple(on_device), values.device
            block, place = self._places.get(key) or self._new_place(key)
            self._blocks[block][place].add_(values)
        graphs.on_host(self._count, on_host, key)

    def deferred(self) -> list[Deferred]:
        """The numbers that are still on a device."""
        return [Deferred(tuple(self._blocks), self._settle)] if self._counts else []

    def take(self) -> Sums:
        """The sums so far, after which they start again."""
        sums = self.sums
        self.sums = {}
        return sums

    def load(self, sums: Sums) -> None:
        """Go on from `sums`, and forget all else."""
        self.sums = dict(sums)
        self._clear_device()

    def _new_place(self, key: tuple[Names, torch.device]) -> tuple[int, slice]:
        names, device = key
        if not self._blocks or self._blocks[-1].device != device or self._used + len(names) > _BLOCK_SIZE:
            with torch.inference_mode(False):
                self._blocks.append(torch.zeros(max(_BLOCK_SIZE, len(names)), dtype=torch.float32, device=device))
            self._used = 0
        self._places[key] = len(self._blocks) - 1, slice(self._used, self._used + len(names))
        self._used += len(names)
        return self._places[key]

    def _count(self, on_host: Iterable[tuple[str, float]], on_device: tuple[Names, torch.device] | None) -> None:
        for name, number in on_host:
            total, count = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = total + number, count + 1
        if on_device is not None:
            self._counts[on_device] = self._counts.get(on_device, 0) + 1

    def _settle(self, blocks: tuple[np.ndarray, ...]) -> None:
        for key, count in self._counts.items():
            block, place = self._places[key]
            for name, total in zip(key[0], blocks[block][place].tolist(), strict=True):
                self.add(name, total, count)
        self._clear_device()

    def _clear_device(self) -> None:
        self._counts = {}
        for block in self._blocks:
            block.zero_()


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
