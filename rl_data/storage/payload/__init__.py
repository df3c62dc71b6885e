"""Where a store's bytes live: in `ram` or in a `memmap` file, either of them `compressed`, or on a `device`."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rl_data.protocols import State
from rl_data.storage.spans import Spans

WHOLE_ROW = slice(None)
ADVICE = "Lower it, or see buffer.storage"


class Payload(Protocol):
    """A table of bytes, uint8 `[slots, width]`. It knows no lane, field or episode."""

    shape: tuple[int, int]
    memory: np.ndarray  # The table itself, for the host's kernels to address. Empty if they cannot.

    def read(self, slots: Tensor | slice, part: slice = WHOLE_ROW) -> Tensor:
        """That `part` of the rows at `slots` `[N]`: uint8 `[N, bytes]`, on the table's device."""
        ...

    def write(self, slots: Tensor | slice, rows: Tensor, part: slice = WHOLE_ROW) -> None:
        """Replace that `part` of the rows at `slots` `[N]` by `rows`, uint8 `[N, bytes]`, on the table's device."""
        ...

    def state_dict(self, spans: Spans) -> State:
        """What a checkpoint needs to get the rows in `spans` back."""
        ...


class Place(Protocol):
    """Makes the payloads of one `buffer.storage`."""

    @property
    def device(self) -> torch.device:
        """Where reads arrive."""
        ...

    @property
    def on_host(self) -> bool:
        """Whether its payloads have `memory`."""
        ...

    @property
    def compress(self) -> bool:
        """Whether a store compresses the observations in its ring."""
        ...

    def require_room(self, what: str, slots: int, width: int) -> None:
        """Raise a `SettingError` about `what` unless such a ring fits."""
        ...

    def allocate(self, slots: int, width: int) -> Payload:
        """A table of zeros that a checkpoint copies."""
        ...

    def allocate_ring(self, slots: int, width: int) -> Payload:
        """A table of zeros for the steps themselves."""
        ...
