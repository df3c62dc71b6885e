"""The store with its steps in a file, for buffers larger than memory."""

import os
import secrets
import shutil
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from rl_data.settings import SettingError
from rl_data.storage.kernels import COUNT, OLDEST
from rl_data.storage.store import MARK_BYTES, Store


class MemmapStore(Store):
    """A checkpoint names the file instead of copying it.

    Each slot in the file has a stamp that changes before the slot does. A checkpoint keeps the stamps that it saw,
    so a resume finds exactly the slots that were overwritten since, by whichever run.
    """

    def __init__(self, *args: Any, directory: Path | None, saved_file: str | None = None) -> None:
        self.temporary = directory is None
        self.directory = Path(directory or tempfile.gettempdir()).resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.file = None if saved_file is None else self._find(Path(saved_file))
        self.stamp = secrets.randbits(62) + 1
        super().__init__(*args)

    def _find(self, saved: Path) -> Path:
        for path in (self.directory / saved.name, saved):  # The run folder may have moved.
            if path.is_file():
                return path
        raise SettingError(f"the checkpoint's steps are in {saved}, which is missing")

    def _room(self, slots: int) -> list[tuple[str, int, int]]:
        on_disk = 0 if self.file else slots * (self.columns.stop + 8)
        return [
            (f"disk in {self.directory}", on_disk, shutil.disk_usage(self.directory).free),
            ("memory", slots * MARK_BYTES, psutil.virtual_memory().available),
        ]

    def _allocate_ring(self, keep: int) -> None:
        self._allocate_marks(keep)
        slots = len(self.marks)
        nbytes = slots * (8 + self.columns.stop)
        if self.file is None:
            handle, name = tempfile.mkstemp(prefix="steps-", suffix=".bin", dir=self.directory)
            self.file = Path(name)
            if self.temporary:
                weakref.finalize(self, self.file.unlink, missing_ok=True)
            with os.fdopen(handle, "wb") as file:
                file.truncate(nbytes)
                if hasattr(os, "posix_fallocate"):  # A full disk under a sparse file would kill the process later.
                    os.posix_fallocate(handle, 0, nbytes)
        if self.file.stat().st_size != nbytes:
            raise SettingError(f"{self.file} is cut off or belongs to another buffer")
        self.mapped = np.memmap(self.file, np.uint8, "r+")
        self.stamps = np.asarray(self.mapped[: 8 * slots]).view(np.int64)
        self.payload = np.asarray(self.mapped[8 * slots :]).reshape(slots, -1)

    def _allocate(self, rows: int, width: int) -> np.ndarray:
        if rows * width == 0:
            return super()._allocate(rows, width)
        with tempfile.TemporaryFile(dir=self.directory) as file:
            return np.asarray(np.memmap(file, np.uint8, "w+", shape=(rows, width)))

    def _write(self, values: list[Any], targets: np.ndarray) -> int:
        lanes = targets[targets >= 0]
        later = np.arange(len(lanes)) if self.lanes == 1 else 0
        self.stamp += 1
        self.stamps[lanes * self.size + (self.cursor[COUNT, lanes] + later) % self.size] = self.stamp
        return super()._write(values, targets)

    def _payload_state(self, filled: list[slice]) -> dict[str, Any]:
        if self.temporary:
            return super()._payload_state(filled)
        self.mapped.flush()
        return {"file": str(self.file), "stamps": [self.stamps[part].copy() for part in filled]}

    def _load_payload(self, state: dict[str, Any]) -> None:
        if "payload" in state:
            return super()._load_payload(state)
        before = len(self)
        for (lane, count), stamps in zip(self._counts(), state["stamps"], strict=True):
            changed = np.flatnonzero(self.stamps[lane * self.size :][: len(stamps)] != stamps)
            if len(changed):
                newest_lost = (count - 1 - (count - 1 - changed) % self.size).max()
                intact = min(newest_lost + 1 + self.frames, count)
                self.cursor[OLDEST, lane] = max(self.cursor[OLDEST, lane], intact)
                if intact == count:  # The next step must not lean on lost frames.
                    self.newest[lane] = ~self.newest[lane]
        if len(self) < before:
            message = f"Dropped {before - len(self):,} steps: {self.file} was overwritten after the checkpoint."
            warnings.warn(message, stacklevel=2)
