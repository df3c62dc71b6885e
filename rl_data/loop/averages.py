"""Means of the scalars that `training_step` returns."""

from numbers import Real

import numpy as np
from torch import Tensor

from rl_data.protocols import State


class Averages:
    """Running sums. Those of a device stay there until they are read, so adding never waits."""

    def __init__(self) -> None:
        self.sums: dict[str, float | Tensor] = {}
        self.counts: dict[str, int] = {}

    def add(self, name: str, value: float | Tensor) -> None:
        """Count one number, as `scalar` gives it."""
        self.sums[name] = self.sums.get(name, 0.0) + value
        self.counts[name] = self.counts.get(name, 0) + 1

    def state_dict(self) -> State:
        """Each name's sum and count."""
        return {name: (float(total), self.counts[name]) for name, total in self.sums.items()}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.sums = {name: total for name, (total, _) in state.items()}
        self.counts = {name: count for name, (_, count) in state.items()}


def scalar(value: object) -> float | Tensor | None:
    """`value` as a float, or as a float32 tensor `[]` if it is on a device. None if it is not one real number."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            return None
        return float(value.item()) if value.is_cpu else value.detach().reshape(()).float()
    if isinstance(value, (float, int, Real)):
        return float(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    return None


def pooled(states: list[State]) -> dict[str, float]:
    """The means over several `Averages.state_dict`s."""
    names = dict.fromkeys(name for state in states for name in state)
    totals = {name: np.sum([state[name] for state in states if name in state], axis=0) for name in names}
    return {name: float(total / count) for name, (total, count) in totals.items()}
