"""A payload that compresses each observation losslessly and separately, so that any row can be read alone.

Zstandard uses the first frame as its dictionary, so a static background costs almost nothing. Compressed frames are
appended to segments, in RAM or on disk. A segment is freed when all its frames have been overwritten.
"""

from collections import Counter
from collections.abc import Iterator
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from rl_data.protocols import State
from rl_data.settings import require
from rl_data.storage.damage import expect, expect_array
from rl_data.storage.payload import WHOLE_ROW, Allocator, Payload
from rl_data.storage.spans import Spans, first_rows

# Columns of `addresses`, int64 `[slots, 3]`. A slot that was never written has no length.
SEGMENT, START, LENGTH = range(3)
ADDRESS_BYTES = 24
SMALLEST_SEGMENT = 1 << 20
_SEGMENTS = 16  # In a large ring. The oldest segment is partly overwritten, which wastes about 1/16.


def zstandard() -> ModuleType:
    """The library, or a `SettingError` that says how to install it."""
    return require("zstandard", "compress")


class Codec:
    """Compresses frames of the same size as `reference`, using it as the dictionary."""

    def __init__(self, reference: bytes) -> None:
        library = zstandard()
        dictionary = library.ZstdCompressionDict(reference, library.DICT_TYPE_RAWCONTENT)
        self.reference = reference
        self._compressor = library.ZstdCompressor(level=3, dict_data=dictionary, write_checksum=True)
        self._decompressor = library.ZstdDecompressor(dictionary)

    def __reduce__(self) -> tuple[object, ...]:
        return Codec, (self.reference,)

    def encode(self, frames: np.ndarray) -> list[bytes]:
        """Compress each of `frames`, uint8 `[N, bytes]`."""
        return [self._compressor.compress(frame) for frame in frames]

    def decode(self, packed: np.ndarray) -> np.ndarray:
        """Decompress one frame to uint8 `[bytes]`."""
        return np.frombuffer(self._decompressor.decompress(packed), np.uint8)


class CompressedPayload(Payload):
    """A `Payload` that compresses the first `split` bytes of each row, and stores the rest uncompressed."""

    def __init__(self, allocator: Allocator, slots: int, width: int, split: int) -> None:
        self.allocator = allocator
        self.shape = slots, width
        self.split = split
        self.columns = allocator.allocate(slots, width - split)
        self.addresses = np.zeros((slots, 3), np.int64)
        self.codec: Codec | None = None
        self.segments: dict[int, Payload] = {}  # Each is `[bytes, 1]`.
        self.filled: Counter[int] = Counter()  # Bytes written to each segment.
        self.needed: Counter[int] = Counter()  # Bytes of each segment that a slot still points to.
        self.open = 0  # The segment that is appended to.

    def read(self, slots: Tensor | slice, part: slice = WHOLE_ROW) -> Tensor:
        """See `Payload.read`. Frames are decompressed only if `part` overlaps the observation."""
        low, high, _ = part.indices(self.shape[1])
        columns = self.columns.read(slots, slice(max(low - self.split, 0), max(high - self.split, 0)))
        if low >= self.split:
            return columns
        frames = torch.from_numpy(self._frames(self._numbers(slots), slice(low, min(high, self.split))))
        return frames if high <= self.split else torch.cat([frames, columns], 1)

    def will_write(self, slots: np.ndarray | slice, part: slice = WHOLE_ROW) -> None:
        """Reserve space for the rows at `slots`, so that running out of it fails before the store has changed."""
        self.columns.will_write(slots)
        self._reserve(len(self.addresses[slots]) * (self.split + self.split // 256 + 128))  # Above the worst case.

    def write(self, slots: Tensor | slice, rows: Tensor, part: slice = WHOLE_ROW) -> None:
        """Replace the rows at `slots`, or a `part` past their observations. An interrupted call can be repeated."""
        if part is not WHOLE_ROW:
            return self.columns.write(slots, rows, slice(part.start - self.split, part.stop - self.split))
        if not len(rows):
            return
        frames = rows.numpy()[:, : self.split]
        self.codec = self.codec or Codec(frames[0].tobytes())
        packed = self.codec.encode(frames)
        self._reserve(sum(map(len, packed)))
        self.columns.write(slots, rows[:, self.split :])
        self._append(self._numbers(slots), packed)

    def state_dict(self, spans: Spans) -> State:
        """Views of the segments, so that saving neither copies nor decompresses."""
        return {
            "compressed": {
                "reference": np.frombuffer(self.codec.reference if self.codec else b"", np.uint8),
                "segments": {number: self._packed(number, 0, self.filled[number]) for number in self.segments},
                "addresses": spans.of(self.addresses),
                "columns": spans.of(self.columns.memory),
            }
        }

    def _numbers(self, slots: Tensor | slice) -> np.ndarray:
        return np.arange(*slots.indices(self.shape[0])) if isinstance(slots, slice) else slots.numpy()

    def _frames(self, slots: np.ndarray, part: slice) -> np.ndarray:
        frames = np.empty((len(slots), part.stop - part.start), np.uint8)
        decoded: dict[int, np.ndarray] = {}  # Stacks overlap, so a frame is often wanted several times.
        for row, (slot, address) in enumerate(zip(slots.tolist(), self.addresses[slots].tolist(), strict=True)):
            if slot in decoded:
                frames[row] = decoded[slot]
            elif self.codec and address[LENGTH]:
                frames[row] = self.codec.decode(self._packed(*address))[part]
                decoded[slot] = frames[row]
            else:
                frames[row] = 0
        return frames

    def _packed(self, segment: int, start: int, length: int) -> np.ndarray:
        return self.segments[segment].memory[start : start + length, 0]

    def _append(self, slots: np.ndarray, packed: list[bytes]) -> None:
        """Append the `packed` frames to the open segment, point `slots` to them, and free their old frames."""
        old = self.addresses[slots].tolist()
        lengths = np.array([len(each) for each in packed], np.int64)
        joined = np.frombuffer(b"".join(packed), np.uint8)
        start = self.filled[self.open]
        self._packed(self.open, start, len(joined))[:] = joined
        addresses = np.empty((len(slots), 3), np.int64)
        addresses[:, SEGMENT] = self.open
        addresses[:, START] = start + lengths.cumsum() - lengths
        addresses[:, LENGTH] = lengths
        # In this order, an interrupt can keep a segment too long, but never drop one that a slot points to.
        self.filled[self.open] += len(joined)
        self.needed[self.open] += len(joined)
        self.addresses[slots] = addresses
        for segment, _, length in old:
            if length:
                self.needed[segment] -= length
                self._drop_if_unused(segment)

    def _drop_if_unused(self, segment: int) -> None:
        if not self.needed[segment]:
            del self.needed[segment], self.filled[segment]
            self.segments.pop(segment, None)

    def _reserve(self, nbytes: int) -> None:
        """Open a new segment unless the open one has room for `nbytes`."""
        if self.open in self.segments and self.filled[self.open] + nbytes <= self.segments[self.open].shape[0]:
            return
        compacted = self._slots_to_compact()
        packed = [self._packed(*address).tobytes() for address in self.addresses[compacted].tolist()]
        # The last `nbytes` of a segment may stay unused, so it is at least twice that size.
        size = sum(map(len, packed)) + nbytes + max(SMALLEST_SEGMENT, self.needed.total() // _SEGMENTS, nbytes)
        self.allocator.require_room("the compressed buffer's next part (buffer.capacity)", 1, size)
        segment = self.allocator.allocate(size, 1)
        self._drop_if_unused(self.open)
        self.open += 1
        self.segments[self.open] = segment
        self._append(compacted, packed)

    def _slots_to_compact(self) -> np.ndarray:
        """The slots to move out of the emptiest segment, if over half of all bytes are garbage.

        A lane that rarely steps would otherwise keep old segments alive.
        """
        if self.filled.total() <= 2 * self.needed.total():
            return np.empty(0, np.int64)
        emptiest = min(self.segments, key=lambda number: self.needed[number] / max(self.filled[number], 1))
        return np.flatnonzero((self.addresses[:, SEGMENT] == emptiest) & (self.addresses[:, LENGTH] > 0))


def saved_rows(state: State, spans: Spans, width: int, split: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Decompress a saved `CompressedPayload`. Yields chunks of slots and their rows, uint8 `[N, width]`."""
    if not spans.total:
        return
    library = zstandard()
    codec = Codec(expect_array(state["reference"], (split,), np.uint8, "frames").tobytes())
    segments = {number: expect_array(each, (None,), np.uint8, "frames") for number, each in state["segments"].items()}
    addresses = spans.put(np.zeros((spans.starts[-1] + spans.lengths[-1], 3), np.int64), state["addresses"], "frames")
    for saved, columns in spans.saved(state["columns"], (width - split,), np.uint8, "steps"):
        for part in first_rows(len(saved)).chunks(width):
            rows = np.empty((len(part), width), np.uint8)
            rows[:, split:] = columns[part]
            for row, (segment, start, length) in zip(rows, addresses[saved[part]].tolist(), strict=True):
                packed = segments[segment][start : start + length]
                try:
                    expect(library.frame_content_size(packed) == split, "frames")
                    row[:split] = codec.decode(packed)
                except library.ZstdError:
                    expect(False, "frames")
            yield saved[part], rows
