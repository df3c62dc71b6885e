"""Payloads in memory-mapped files, for buffers larger than memory.

A checkpoint does not copy the observations: it names the ring's file. The file holds an int64 stamp for each slot, and
then the rows. A slot gets a new stamp before a new step is written to it, and a checkpoint keeps the stamps and the
observations' checksums. So a resume can tell a slot that was overwritten after the checkpoint from a damaged one.

The rest of each row, the action and the extras, is copied into the checkpoint, because `Buffer.write` changes extras
in place. Such a change negates the slot's stamp, which is how checkpoints without that copy tell it from damage.
"""

import copy
import gc
import glob
import os
import secrets
import shutil
import sys
import tempfile
import weakref
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar

import numpy as np

from rl_data.locks import Lock, try_lock
from rl_data.protocols import State
from rl_data.settings import RunError, SettingError
from rl_data.storage.payload import ADVICE, WHOLE_ROW, Allocator, Payload
from rl_data.storage.room import require_room
from rl_data.storage.spans import Spans

STAMP_BYTES = 8
_UNSAVED = ".unsaved"  # The suffix of an empty marker file, which exists until a checkpoint names the ring's file.


@dataclass(frozen=True)
class FileAllocator(Allocator):
    """The `Allocator` of `storage=memmap`.

    Attributes:
        directory: where files go. Without one they are temporary, and a checkpoint copies the rows.
        run_directory: the default `directory` of the run that the buffer serves, if it serves one.
        owner: a token that identifies the buffer, the only one that may write the files.
        compress: the files then have no names, and a checkpoint copies the compressed rows.
    """

    directory: Path | None
    run_directory: Path | None
    owner: object
    compress: bool = False

    def require_room(self, what: str, slots: int, width: int) -> None:
        """Refuse a ring larger than the free disk, once the files that killed processes left are removed."""
        folder = self._folder()
        _remove_orphans(folder)
        require_room(what, slots * (width + STAMP_BYTES), shutil.disk_usage(folder).free, f"disk in {folder}", ADVICE)

    def allocate(self, slots: int, width: int) -> Payload:
        """A table of zeros, in a file without a name."""
        if slots * width == 0:
            return super().allocate(slots, width)
        with tempfile.TemporaryFile(dir=self._folder()) as file:
            _reserve(file, slots * width)
            return MappedPayload(np.asarray(np.memmap(file, np.uint8, "r+", shape=(slots, width))), self)

    def allocate_ring(self, slots: int, width: int, obs_bytes: int) -> Payload:
        """A table of zeros, in a new file that checkpoints can name."""
        if self.directory is None:
            return self.allocate(slots, width)
        claim = FileClaim(self._folder() / f"steps-{secrets.token_hex(6)}.bin", self.owner)
        claim.file.with_suffix(_UNSAVED).touch()
        with claim.file.open("xb") as file:
            _reserve(file, slots * (STAMP_BYTES + width))
        return FilePayload(claim, slots, obs_bytes, self)

    def find(self, saved: Path, checkpoint: Path | None) -> Path:
        """Locate the file that a checkpoint recorded as `saved`, also in a run folder that was moved or copied."""
        folders = [parent / saved.parent.name for parent in checkpoint.resolve().parents] if checkpoint else []
        for folder in (*folders, self.directory or saved.parent, saved.parent):
            if (folder / saved.name).is_file():
                return folder.resolve() / saved.name
        # A later run in the same folder moves the file to `earlier-runs/<number>`. Its random name is unique.
        for moved in saved.parent.parent.glob(f"*/*/{glob.escape(saved.parent.name)}/{saved.name}"):
            return moved
        raise SettingError(f"the checkpoint's steps are in {saved}, which is missing")

    def claim(self, file: Path, saved_run: str | None, checkpoint: Path | None) -> "FileClaim | None":
        """Lock `file` for writing, if the run that wrote it is resuming. None for a branch, which needs a copy."""
        if self.compress or file.parent != self.directory:
            return None
        run = self.run_directory
        if self.directory != run:  # Several runs may share this directory.
            elsewhere = run and checkpoint and not checkpoint.resolve().is_relative_to(run.parent)
            if elsewhere or saved_run != (run and str(run)):
                return None
        return FileClaim.of(file, self.owner)

    def _folder(self) -> Path:
        folder = self.directory or Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        return folder


class FileClaim:
    """Holds the lock of a ring's file while this object lives, and then deletes the file if no checkpoint names it."""

    _alive: ClassVar["weakref.WeakValueDictionary[tuple[int, Path], FileClaim]"] = weakref.WeakValueDictionary()

    def __init__(self, file: Path, owner: object) -> None:
        self.file = file
        self.owner = owner
        lock = try_lock(file.with_suffix(".lock"))
        if lock is None:
            raise RunError(
                f"another process is writing {file}. Stop it, or resume into another folder, which takes a copy"
            )
        weakref.finalize(self, _release, lock, file, os.getpid())
        self._alive[os.getpid(), file] = self

    @classmethod
    def of(cls, file: Path, owner: object) -> "FileClaim | None":
        """Claim `file` for `owner`. None if another buffer in this process has it; `RunError` for another process."""
        key = os.getpid(), file
        if key in cls._alive and cls._alive[key].owner is not owner:
            gc.collect()  # The buffer of a finished fit often lives on in a reference cycle only.
        claim = cls._alive.get(key) or cls(file, owner)
        return claim if claim.owner is owner else None

    def keep(self) -> None:
        """Leave the file on disk: a checkpoint names it."""
        self.file.with_suffix(_UNSAVED).unlink(missing_ok=True)


class MappedPayload(Payload):
    """A `Payload` in a mapped file. A deep copy has a file of its own."""

    def __init__(self, memory: np.ndarray, disk: FileAllocator) -> None:
        super().__init__(memory)
        self.disk = disk
        self.process = os.getpid()

    def __deepcopy__(self, memo: dict[int, object]) -> Payload:
        disk = copy.deepcopy(self.disk, memo)
        disk.require_room("a copy of the buffer", *self.shape)
        twin = self._allocate_like(disk)
        twin.will_write(slice(None))
        twin.memory[:] = self.memory
        return twin

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the file, and so shares its bytes."""
        return self.process != os.getpid()

    def will_write(self, slots: np.ndarray | slice, part: slice = WHOLE_ROW) -> None:
        """Refuse a write from a forked process, which would change its parent's buffer."""
        if self.inherited:
            raise RunError("a forked process cannot add to its parent's memmap buffer: give it copy.deepcopy(buffer)")

    def _allocate_like(self, disk: FileAllocator) -> Payload:
        return disk.allocate(*self.shape)


class FilePayload(MappedPayload):
    """A ring in a named file. The first `obs_bytes` of each row are its observation.

    Attributes:
        checksums: uint32 `[slots]`, of the observations. 0 marks a row that has changed since the last checkpoint.
        columns: the rest of each row at the last checkpoint, contiguous, so that saving it needs no memory.
    """

    def __init__(self, claim: FileClaim, slots: int, obs_bytes: int, disk: FileAllocator) -> None:
        self.claim = claim
        self.mapped = np.memmap(claim.file, np.uint8, "r+")
        self.stamps, rows = split_file(self.mapped, slots)
        super().__init__(rows, disk)
        self.obs_bytes = obs_bytes
        self.checksums = np.zeros(slots, np.uint32)
        self.columns = disk.allocate(slots, rows.shape[1] - obs_bytes).memory
        self.stamp = secrets.randbits(62) + 1  # Random, so that it differs from every other run's stamps.

    def will_write(self, slots: np.ndarray | slice, part: slice = WHOLE_ROW) -> None:
        """Give the rows at `slots` a new stamp, or negate their stamps if only a `part` changes."""
        super().will_write(slots)
        self.stamp += 1
        self.stamps[slots] = self.stamp if part is WHOLE_ROW else -np.abs(self.stamps[slots])
        self.checksums[slots] = 0

    def state_dict(self, spans: Spans) -> State:
        """The file's name, stamps, checksums and columns. Only rows that changed since the last call are read."""
        for slots in spans.chunks(self.shape[1]):
            changed = slots[self.checksums[slots] == 0]
            rows = self.memory[changed]
            self.columns[changed] = rows[:, self.obs_bytes :]
            self.checksums[changed] = checksums_of(rows[:, : self.obs_bytes])
        self.mapped.flush()
        self.claim.keep()
        return {
            "file": str(self.claim.file),
            "run": self.disk.run_directory and str(self.disk.run_directory),
            "stamps": [part.copy() for part in spans.of(self.stamps)],
            "checksums": [part.copy() for part in spans.of(self.checksums.view(np.int32))],
            "column_bytes": spans.of(self.columns),
        }

    def _allocate_like(self, disk: FileAllocator) -> Payload:
        return disk.allocate_ring(*self.shape, self.obs_bytes)


def split_file(mapped: np.ndarray, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """The stamps, int64 `[slots]`, and the rows, uint8 `[slots, width]`, of a mapped ring."""
    data = np.asarray(mapped)
    return data[: STAMP_BYTES * slots].view(np.int64), data[STAMP_BYTES * slots :].reshape(slots, -1)


def checksums_of(rows: np.ndarray) -> np.ndarray:
    """uint32 `[N]`: the checksum of each of `rows`, uint8 `[N, width]`."""
    return np.fromiter(map(zlib.crc32, rows), np.uint32, len(rows))


def _reserve(file: IO[bytes], nbytes: int) -> None:
    file.truncate(nbytes)
    if sys.platform == "linux":  # A full disk under a sparse file would kill the process later.
        os.posix_fallocate(file.fileno(), 0, nbytes)


def _remove_orphans(folder: Path) -> None:
    for marker in folder.glob(f"steps-*{_UNSAVED}"):
        with suppress(RunError):  # Its process is alive.
            FileClaim(marker.with_suffix(".bin"), None)  # Dropping the claim deletes the file.


def _release(lock: Lock, file: Path, process: int) -> None:
    if os.getpid() == process:  # A fork must leave its parent's lock and files alone.
        if file.with_suffix(_UNSAVED).exists():
            for suffix in (".bin", ".lock", _UNSAVED):
                file.with_suffix(suffix).unlink(missing_ok=True)
        lock.release()
