"""Ranges of slots. A checkpoint saves the rows of the filled ranges in order, as a list of arrays of any lengths."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rl_data.storage.damage import expect, expect_array

CHUNK_BYTES = 1 << 24  # Rows are copied in chunks, because a file may be larger than memory.
_FEW = 64
_BYTES_WORTH_A_VIEW = 1 << 18  # For shorter ranges, one copy is faster to save than many views.


class Spans(NamedTuple):
    """Ranges of consecutive slots, in rising order. Both fields are int64 `[ranges]`."""

    starts: np.ndarray
    lengths: np.ndarray

    @property
    def total(self) -> int:
        """How many slots there are in all."""
        return int(self.lengths.sum())

    def slots(self, low: int = 0, high: int | None = None) -> np.ndarray:
        """int64 `[N]`: entries `low` to `high` of the list of all slots."""
        stops = self.lengths.cumsum()
        high = self.total if high is None else high
        taken = np.diff(stops.clip(low, high), prepend=low)
        slots: np.ndarray = np.repeat(self.starts + self.lengths - stops, taken) + np.arange(low, high)
        return slots

    def chunks(self, width: int, low: int = 0, high: int | None = None) -> Iterator[np.ndarray]:
        """`slots`, split so that each chunk's rows of `width` bytes take about `CHUNK_BYTES`."""
        high = self.total if high is None else high
        rows = CHUNK_BYTES // (width + 8) + 1
        return (self.slots(first, min(first + rows, high)) for first in range(low, high, rows))

    def of(self, table: np.ndarray) -> list[np.ndarray]:
        """The rows of `table` in these ranges: views, or one copy if the ranges are many and short."""
        if self.total == len(table):
            return [table]
        if len(self.starts) > _FEW and self.total * table[:1].nbytes < len(self.starts) * _BYTES_WORTH_A_VIEW:
            return [table[self.slots()]]
        return [table[start : start + length] for start, length in zip(self.starts, self.lengths, strict=True)]

    def saved(
        self, arrays: Sequence[object], row: tuple[int, ...], dtype: DTypeLike, what: str
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Check `arrays`, as `of` returned them, against the shape `row` and `dtype`. Yields slots and their rows."""
        checked = [expect_array(array, (None, *row), dtype, what) for array in arrays]
        expect(sum(map(len, checked)) == self.total, what)
        done = 0
        for array in checked:
            first = done
            for slots in self.chunks(array[:1].nbytes, first, first + len(array)):
                yield slots, array[done - first : done - first + len(slots)]
                done += len(slots)

    def put(self, table: np.ndarray, arrays: Sequence[object], what: str) -> np.ndarray:
        """Copy saved `arrays` into `table`, and return it. The inverse of `of`."""
        for slots, rows in self.saved(arrays, table.shape[1:], table.dtype, what):
            table[slots] = rows
        return table


def first_rows(count: int) -> Spans:
    """The slots below `count`."""
    return Spans(np.zeros(1, np.int64), np.array([count]))
