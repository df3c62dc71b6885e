"""Serves a recurrent state in the agent's own dtypes, where a store holds it in others.

Half precision may be held as float32, which loses nothing. Complex numbers are held as pairs of reals.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.nest import Nest

STATE_KEYS = ("state", "next_state")  # The extras that hold the state from before and after a step.
_RESTORED = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.complex64, torch.complex128)}


@dataclass(frozen=True)
class StateDtypes:
    """The dtype's name for each leaf of a state that needs converting, by the leaf's path. False if none does."""

    names: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.names)

    @classmethod
    def of(cls, state: Nest) -> Self:
        """The dtypes of an example `state`, each leaf `[N, ...]`."""
        arrays = {path: leaf for path, leaf in nest.named_leaves(state) if isinstance(leaf, (Tensor, np.ndarray))}
        names = {path: f"torch.{str(leaf.dtype).removeprefix('torch.')}" for path, leaf in arrays.items()}
        return cls({path: name for path, name in names.items() if name in _RESTORED})

    def encode(self, extras: dict[str, Nest]) -> dict[str, Nest]:
        """`extras`, in whose states each complex leaf `[...]` has become a real one `[..., 2]`."""
        return extras | {key: nest.apply(_as_pairs, extras[key]) for key in STATE_KEYS if key in extras}

    def decode(self, state: Nest) -> Nest:
        """A `state` that was read from a store, in its original dtypes."""
        dtypes = (_RESTORED.get(self.names.get(path, "")) for path, _ in nest.named_leaves(state))
        return nest.apply(lambda leaf: _as_dtype(leaf, next(dtypes)), state)


def _as_pairs(leaf: Nest) -> Nest:
    if isinstance(leaf, Tensor):
        return torch.stack([leaf.real, leaf.imag], -1) if leaf.is_complex() else leaf
    return np.stack([leaf.real, leaf.imag], -1) if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "c" else leaf


def _as_dtype(leaf: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        return leaf
    return torch.complex(leaf[..., 0], leaf[..., 1]) if dtype.is_complex else leaf.to(dtype)
