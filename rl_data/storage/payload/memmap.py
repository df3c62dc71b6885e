"""Bytes in files, for buffers larger than memory.

A checkpoint names the ring's file instead of copying it. The file holds a stamp for each slot, int64, and then the
rows. A stamp changes before its row does, and a checkpoint keeps the stamps and the rows' checksums. So a resume tells
the rows that were overwritten since from those that are damaged. A row that is amended still holds its step, so its
stamp only turns negative.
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
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar

import numpy as np
from filelock import FileLock, Timeout

from rl_data.protocols import State
from rl_data.settings import RunError, SettingError
from rl_data.storage.payload import ADVICE, WHOLE_ROW, Allocator, Payload
from rl_data.storage.room import require_room
from rl_data.storage.spans import Spans

STAMP_BYTES = 8


@dataclass(frozen=True)
class FileAllocator(Allocator):
    """The `Allocator` of `storage=memmap`.

    Attributes:
        directory: where files go. Without one they are temporary, and a checkpoint copies the rows.
        run_directory: the default `directory` of the run that the buffer serves, if it serves one.
        owner: stands for the buffer, which alone may write the files.
        compress: the files then have no names, and a checkpoint copies the compressed rows.
    """

    directory: Path | None
    run_directory: Path | None
    owner: object
    compress: bool = False

    def require_room(self, what: str, slots: int, width: int) -> None:
        """Refuse a ring larger than the free disk."""
        folder = self._folder()
        require_room(what, slots * (width + STAMP_BYTES), shutil.disk_usage(folder).free, f"disk in {folder}", ADVICE)

    def allocate(self, slots: int, width: int) -> Payload:
        """A table of zeros, in a file without a name."""
        if slots * width == 0:
            return super().allocate(slots, width)
        with tempfile.TemporaryFile(dir=self._folder()) as file:
            _reserve(file, slots * width)
            return MappedPayload(np.asarray(np.memmap(file, np.uint8, "r+", shape=(slots, width))), self)

    def allocate_ring(self, slots: int, width: int) -> Payload:
        """A table of zeros, in a new file."""
        if self.directory is None:
            return self.allocate(slots, width)
        handle, name = tempfile.mkstemp(prefix="steps-", suffix=".bin", dir=self._folder())
        with os.fdopen(handle, "wb") as file:
            claim = Claim(Path(name), self.owner, is_new=True)
            _reserve(file, slots * (STAMP_BYTES + width))
        return FilePayload(claim, slots, self)

    def find(self, saved: Path, checkpoint: Path | None) -> Path:
        """Where the file is that a checkpoint knew as `saved`. That of a moved or copied run folder lies beside it."""
        folders = [parent / saved.parent.name for parent in checkpoint.resolve().parents] if checkpoint else []
        for folder in (*folders, self.directory or saved.parent, saved.parent):
            if (folder / saved.name).is_file():
                return folder.resolve() / saved.name
        # A later run in its folder has set it aside, two levels down. The name is random, so no other file has it.
        for moved in saved.parent.parent.glob(f"*/*/{glob.escape(saved.parent.name)}/{saved.name}"):
            return moved
        raise SettingError(f"the checkpoint's steps are in {saved}, which is missing")

    def reopen(self, file: Path, slots: int, saved_run: str | None, checkpoint: Path | None) -> "FilePayload | None":
        """`file` for writing, if the run that wrote it goes on. None if this is a branch, which needs a copy."""
        if self.compress or file.parent != self.directory:
            return None
        run = self.run_directory
        if self.directory != run:  # Several runs may share this directory.
            elsewhere = run and checkpoint and not checkpoint.resolve().is_relative_to(run.parent)
            if elsewhere or saved_run != (run and str(run)):
                return None
        claim = Claim.of(file, self.owner)
        return None if claim is None else FilePayload(claim, slots, self)

    def _folder(self) -> Path:
        folder = self.directory or Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        return folder


class Claim:
    """The right to write a file, for as long as this object lives. A new file goes with it, unless it is kept."""

    _alive: ClassVar["weakref.WeakValueDictionary[tuple[int, Path], Claim]"] = weakref.WeakValueDictionary()

    def __init__(self, file: Path, owner: object, is_new: bool = False) -> None:
        self.file = file
        self.owner = owner
        lock = FileLock(file.with_suffix(".lock"), blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise RunError(
                f"another process is writing {file}. Stop it, or resume into another folder, which takes a copy"
            ) from None
        self._unwanted = [file, Path(lock.lock_file)] if is_new else []
        weakref.finalize(self, _release, lock, self._unwanted, os.getpid())
        self._alive[os.getpid(), file] = self

    @classmethod
    def of(cls, file: Path, owner: object) -> "Claim | None":
        """A claim for `owner`, or None if another buffer of this process has one. Another process's is refused."""
        key = os.getpid(), file
        if key in cls._alive and cls._alive[key].owner is not owner:
            gc.collect()  # The buffer of a finished fit often lives on in a reference cycle only.
        claim = cls._alive.get(key) or cls(file, owner)
        return claim if claim.owner is owner else None

    def keep(self) -> None:
        """Leave the file on disk: a checkpoint names it."""
        self._unwanted.clear()


class MappedPayload(Payload):
    """A `Payload` in a mapped file. A deep copy has a file of its own."""

    def __init__(self, memory: np.ndarray, disk: FileAllocator) -> None:
        super().__init__(memory)
        self.disk = disk
        self.process = os.getpid()

    def __deepcopy__(self, memo: dict[int, object]) -> Payload:
        disk = copy.deepcopy(self.disk, memo)
        disk.require_room("a copy of the buffer", *self.shape)
        twin = disk.allocate_ring(*self.shape) if isinstance(self, FilePayload) else disk.allocate(*self.shape)
        twin.will_write(slice(None))
        twin.memory[:] = self.memory
        return twin

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the file, and so shares its bytes."""
        return self.process != os.getpid()

    def will_write(self, slots: np.ndarray | slice, part: slice = WHOLE_ROW) -> None:
        """Refuse to change what another process holds."""
        if self.inherited:
            raise RunError("a forked process cannot add to its parent's memmap buffer: give it copy.deepcopy(buffer)")


class FilePayload(MappedPayload):
    """A ring in a file with a name and stamps."""

    def __init__(self, claim: Claim, slots: int, disk: FileAllocator) -> None:
        self.claim = claim
        self.mapped = np.memmap(claim.file, np.uint8, "r+")
        self.stamps, rows = split_file(self.mapped, slots)
        super().__init__(rows, disk)
        self.checksums = np.zeros(slots, np.uint32)
        self.stamp = secrets.randbits(62) + 1  # No other run's stamps are near.
        self.summed = self.stamp  # Rows with a later stamp have no checksum yet.

    def will_write(self, slots: np.ndarray | slice, part: slice = WHOLE_ROW) -> None:
        """Stamp the rows at `slots`. If only a `part` changes, mark them as amended, and as having no checksum."""
        super().will_write(slots)
        if part is WHOLE_ROW:
            self.stamp += 1
            self.stamps[slots] = self.stamp
        else:
            self.stamps[slots] = -np.abs(self.stamps[slots])
            self.checksums[slots] = 0

    def state_dict(self, spans: Spans) -> State:
        """The file's name, stamps and checksums. Only the rows written since the last call are read."""
        written = (self.stamps > self.summed) & (self.stamps <= self.stamp)
        fresh = np.flatnonzero(written | ((self.stamps < 0) & (self.checksums == 0)))
        self.checksums[fresh] = np.fromiter((zlib.crc32(self.memory[slot]) for slot in fresh), np.uint32, len(fresh))
        self.summed = self.stamp
        self.mapped.flush()
        self.claim.keep()
        return {
            "file": str(self.claim.file),
            "run": self.disk.run_directory and str(self.disk.run_directory),
            "stamps": [part.copy() for part in spans.of(self.stamps)],
            "checksums": [part.copy() for part in spans.of(self.checksums.view(np.int32))],
        }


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


def _release(lock: FileLock, unwanted: list[Path], process: int) -> None:
    if os.getpid() == process:  # A fork must leave its parent's lock and files alone.
        lock.release()
        for path in unwanted:
            path.unlink(missing_ok=True)
