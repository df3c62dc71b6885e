"""Checkpoint files: written atomically by one process, checked for damage, and read without running code."""

import functools
import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_data.formats import VERSION_KEY
from rl_data.lightning import checkpoint_objects
from rl_data.lightning.checkpoint_objects import UnsafeObjectError
from rl_data.lightning.locks import sole_writer
from rl_data.protocols import State
from rl_data.settings import SettingError

_HELD_LOCKS = 16  # Each is an open file, and a run may give every checkpoint a new name.
_CHUNK_BYTES = 1 << 22

checkpoint_objects.allow_plain_data()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves with no copy in memory. Until the fit ends, no other process may write the files that it has saved.

    Remote paths go Lightning's own way.

    Attributes:
        before_save, after_load: may change the checkpoint.
    """

    def __init__(self) -> None:
        self.before_save: Callable[[State], None] | None = None
        self.after_load: Callable[[State], None] | None = None
        self._locks: dict[Path, ExitStack] = {}
        self._fitting = True

    def save_checkpoint(self, checkpoint: State, path: str | Path, storage_options: Any = None) -> None:
        """Write `checkpoint`, and warn if it cannot be opened without running code."""
        if "optimizer_states" not in checkpoint:  # Lightning adds the DataModule's state to weights-only saves too.
            checkpoint = {key: value for key, value in checkpoint.items() if not is_run_state(value)}
        if self.before_save:
            self.before_save(checkpoint)
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        file = Path(path).absolute()
        self._lock(file)
        try:
            write_atomically(file, lambda stream: torch.save(checkpoint, stream))
            checkpoint_objects.load(file)
        except UnsafeObjectError as error:
            warnings.warn(
                f"The checkpoint holds {error}, so a resume needs trust=true (in Python, weights_only=False), which "
                "may run code. Save tensors, arrays and plain values instead.",
                stacklevel=1,
            )
        finally:
            self._keep_locks(_HELD_LOCKS if self._fitting else 0)

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: bool | None = None) -> State:
        """`read` the file. Only `weights_only=False` opens objects that may run code."""
        if "://" in str(path):
            checkpoint = super().load_checkpoint(path, weights_only=weights_only is not False)
        else:
            checkpoint = read(Path(path), trust=weights_only is False)
        if self.after_load:
            self.after_load(checkpoint)
        return checkpoint

    def remove_checkpoint(self, path: str | Path) -> None:
        """Delete the file, and its lock."""
        super().remove_checkpoint(path)
        self._locks.pop(Path(path).absolute(), ExitStack()).close()

    def teardown(self) -> None:
        """Free the files for other processes."""
        self._fitting = False
        self._keep_locks(0)

    def _lock(self, file: Path) -> None:
        lock = self._locks.pop(file, None)
        if lock is None:
            lock = ExitStack()
            lock.enter_context(sole_writer(file, file.with_name(f".{file.name}.lock"), "save under another name"))
        self._locks[file] = lock

    def _keep_locks(self, newest: int) -> None:
        while len(self._locks) > newest:
            self._locks.pop(next(iter(self._locks))).close()


def is_run_state(entry: object) -> bool:
    """Whether this entry of a checkpoint is the DataModule's."""
    return isinstance(entry, dict) and VERSION_KEY in entry


def find_state(checkpoint: State) -> State:
    """The DataModule's state. Lightning files it under the class's name, which a subclass or a rename changes."""
    for entry in checkpoint.values():
        if is_run_state(entry):
            return dict(entry)
    raise SettingError(
        "the checkpoint holds weights, but no run to go on with. Resume from last.ckpt, or load the weights alone: "
        "weights=<checkpoint> on the command line, load_from_checkpoint in Python"
    )


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Stream to a neighbour, then rename. The next save reuses a neighbour that a kill left behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # After a failed write, torch's zip writer raises an error of its own on top.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, f"cannot save {path}: {cause.strerror}. Any earlier file is unchanged") from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path, entries: Collection[str] | None = None, trust: bool = False) -> State:
    """The checkpoint in a file, once every byte has passed its checksum.

    Args:
        path: the file.
        entries: all that the caller needs. Other entries may hold anything.
        trust: also open objects that may run code.
    """
    if not path.is_file():
        raise SettingError(f"the checkpoint {path} does not exist")
    status = path.stat()
    _verify(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    try:
        if trust:
            checkpoint = torch.load(path, map_location="cpu", weights_only=False, mmap=True)
        else:
            checkpoint = checkpoint_objects.load(path, entries)
    except UnsafeObjectError as error:
        raise SettingError(
            f"{path} holds {error}, so opening it could run code. If you trust the file, add trust=true on the "
            "command line (--trust for eval), trust=True to load_agent, or weights_only=False to Trainer.fit"
        ) from error
    except (RuntimeError, ValueError, EOFError) as error:
        raise SettingError(f"{path} is damaged, or is not a checkpoint") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise SettingError(f"{path} is not an rl_data checkpoint")
    return checkpoint


@functools.lru_cache(maxsize=8)
def _verify(path: Path, version: tuple[int, ...]) -> None:
    """Torch writes a checksum for each record, and does not read it. One start opens a `version` several times."""
    if not zipfile.is_zipfile(path):
        raise SettingError(f"{path} is damaged: it is cut off, or is not a checkpoint")
    try:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                with archive.open(record) as stream:
                    while record.CRC and stream.read(_CHUNK_BYTES):  # 0: torch was told to write no checksums.
                        pass
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError) as error:
        raise SettingError(f"{path} is damaged ({str(error)[:120]}). Use another checkpoint, or a copy") from None
