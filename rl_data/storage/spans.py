"""The slots that a checkpoint holds. It saves their rows in order, as a list of arrays that may be cut anywhere."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rl_data.storage.damage import expect, expect_array

CHUNK_BYTES = 1 << 24  # Rows are moved in parts, so that a file larger than memory can be.
_FEW = 64
_BYTES_WORTH_A_VIEW = 1 << 18  # Writing so many takes longer than handling one more array.


class Spans(NamedTuple):
    """Runs of slots: int64 `[runs]` each, in rising order."""

    starts: np.ndarray
    lengths: np.ndarray

    @property
    def total(self) -> int:
        """How many slots there are in all."""
        return int(self.lengths.sum())

    def slots(self, low: int = 0, high: int | None = None) -> np.ndarray:
        """The slots from the `low`th up to the `high`th."""
        stops = self.lengths.cumsum()
        high = self.total if high is None else high
        taken = np.diff(stops.clip(low, high), prepend=low)
        slots: np.ndarray = np.repeat(self.starts + self.lengths - stops, taken) + np.arange(low, high)
        return slots

    def chunks(self, width: int, low: int = 0, high: int | None = None) -> Iterator[np.ndarray]:
        """`slots`, in parts whose rows of `width` bytes are soon copied."""
        high = self.total if high is None else high
        rows = CHUNK_BYTES // (width + 8) + 1
        return (self.slots(first, min(first + rows, high)) for first in range(low, high, rows))

    def of(self, table: np.ndarray) -> list[np.ndarray]:
        """Their rows of `table`. They are views, unless the runs are many and short."""
        if self.total == len(table):
            return [table]
        if len(self.starts) > _FEW and self.total * table[:1].nbytes < len(self.starts) * _BYTES_WORTH_A_VIEW:
            return [table[self.slots()]]
        return [table[start : start + length] for start, length in zip(self.starts, self.lengths, strict=True)]

    def saved(
        self, arrays: Sequence[object], row: tuple[int, ...], dtype: DTypeLike, what: str
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The slots and the rows of saved `arrays`, in chunks. They must have a `row` of `dtype` for each slot."""
        checked = [expect_array(array, (None, *row), dtype, what) for array in arrays]
        expect(sum(map(len, checked)) == self.total, what)
        done = 0
        for array in checked:
            first = done
            for slots in self.chunks(array[:1].nbytes, first, first + len(array)):
                yield slots, array[done - first : done - first + len(slots)]
                done += len(slots)

    def put(self, table: np.ndarray, arrays: Sequence[object], what: str) -> np.ndarray:
        """The inverse of `of`. Gives `table` back."""
        for slots, rows in self.saved(arrays, table.shape[1:], table.dtype, what):
            table[slots] = rows
        return table


def first_rows(count: int) -> Spans:
    """The slots below `count`."""
    return Spans(np.zeros(1, np.int64), np.array([count]))
