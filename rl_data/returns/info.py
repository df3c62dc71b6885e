"""`Info`, with which a reward stream or an estimator's `gamma` reads an entry of each step's `info`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rl_data.batch import Steps
from rl_data.settings import SettingError, suggestion, within


@dataclass(frozen=True)
class Info:
    """An entry of each step's `info`, as a stream's `source` or an estimator's `gamma`. The run stores it as an extra.

    Args:
        key: the entry's name. It is a number, or for a stream also a vector.
        default: the value where the entry is absent. Without one, a stream's entry must appear at some step, and a
            discount at every step.
    """

    capturable = True
    key: str
    default: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            raise SettingError(f"key must be the name of an entry of info; got {self.key!r}")
        if self.default is not None:
            within("default", self.default, -1e38, 1e38)

    def __call__(self, steps: Steps) -> Tensor:
        """The stored entry, `[T, B]` or `[T, B, K]`."""
        if self.key in steps.extras:
            entry: Tensor = steps.extras[self.key]
            return entry
        if self.default is None:
            known = list(steps.extras)
            raise SettingError(f"the steps have no extra {self.key!r}, only {known}.{suggestion(self.key, known)}")
        return torch.full_like(steps.reward, self.default)
