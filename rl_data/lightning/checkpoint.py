"""Checkpoint files: written atomically by one process, checked for damage, and read without running code."""

import functools
import os
import posixpath
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_data import nest
from rl_data.collect import spaces
from rl_data.formats import VERSION_KEY
from rl_data.lightning import checkpoint_objects
from rl_data.lightning.checkpoint_objects import UnsafeObjectError
from rl_data.locks import sole_writer
from rl_data.protocols import State
from rl_data.settings import SettingError

RUN_KEY = "rl_data_run"  # What the command line records about its run.
ORIGIN_KEY = "rl_data_origin"  # What the weights were trained in. The DataModule's state holds it too.
SPACES_DIFFER = (
    "The weights would not give the same policy. Train in the same spaces (an offline run can be given its "
    "environment, or spaces=), or copy the weights yourself with load_state_dict"
)
_HELD_LOCKS = 16  # A limit, since each lock is an open file and a run may give every checkpoint a new name.
_CHUNK_BYTES = 1 << 22

checkpoint_objects.allow_plain_data()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves checkpoints atomically, with no copy in memory, and verifies their checksums when loading.

    A saved file stays locked against other processes until the fit ends.

    A remote checkpoint passes through a temporary file, and so gets the same checks. It is not locked.

    Attributes:
        before_save, after_load: hooks that get the checkpoint, and may change it.
    """

    def __init__(self) -> None:
        self.before_save: Callable[[State], None] | None = None
        self.after_load: Callable[[State], None] | None = None
        self._locks: dict[Path, ExitStack] = {}
        self._fitting = True

    def save_checkpoint(self, checkpoint: State, path: str | Path, storage_options: Any = None) -> None:
        """Write `checkpoint`, and warn if it cannot be opened without running code."""
        for state in filter(is_run_state, checkpoint.values()):
            checkpoint = {**checkpoint, ORIGIN_KEY: state.get(ORIGIN_KEY)}
        if "optimizer_states" not in checkpoint:  # Lightning adds the DataModule's state to weights-only saves too.
            checkpoint = {key: value for key, value in checkpoint.items() if not is_run_state(value)}
        if self.before_save:
            self.before_save(checkpoint)
        if file := local_file(path):
            self._lock(file)
            try:
                _write(checkpoint, file)
            finally:
                self._keep_locks(_HELD_LOCKS if self._fitting else 0)
        else:
            system, name = url_to_fs(str(path))
            with tempfile.TemporaryDirectory() as folder:
                _write(checkpoint, Path(folder, "draft"))
                system.makedirs(posixpath.dirname(name), exist_ok=True)
                system.put_file(str(Path(folder, "draft")), name)

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: bool | None = None) -> State:
        """`read` the file. Only `weights_only=False` opens objects that may run code."""
        if file := local_file(path):
            checkpoint = read(file, trust=weights_only is False)
        else:
            system, name = url_to_fs(str(path))
            with tempfile.NamedTemporaryFile() as copy:  # Mapped tensors outlive the file's name.
                system.get_file(name, copy.name)
                checkpoint = read(Path(copy.name), trust=weights_only is False, name=path)
        if self.after_load:
            self.after_load(checkpoint)
        return checkpoint

    def remove_checkpoint(self, path: str | Path) -> None:
        """Delete the file, and its lock."""
        super().remove_checkpoint(path)
        if (file := local_file(path)) in self._locks:
            self._locks.pop(file).close()

    def teardown(self) -> None:
        """Release the locks."""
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


def local_file(path: str | Path) -> Path | None:
    """The absolute path that a name or a `file://` URL stands for. None for any other URL."""
    system, name = url_to_fs(str(path))
    return Path(name) if isinstance(system, LocalFileSystem) else None


def is_run_state(entry: object) -> bool:
    """Whether this entry of a checkpoint is the DataModule's."""
    return isinstance(entry, dict) and VERSION_KEY in entry


def find_state(checkpoint: State) -> State:
    """Find the DataModule's state by its content. Its key is the class's name, which differs for a subclass."""
    for entry in checkpoint.values():
        if is_run_state(entry):
            return dict(entry)
    raise SettingError(
        "the checkpoint holds weights, but no run to go on with. Resume from last.ckpt, or load the weights alone: "
        "weights=<checkpoint> on the command line, load_from_checkpoint in Python"
    )


def origin_of(checkpoint: State) -> State:
    """What a checkpoint, or a DataModule's state, says its weights were trained in. Empty if it does not say."""
    for holder in (checkpoint, *filter(is_run_state, checkpoint.values())):
        if holder.get(ORIGIN_KEY):
            return dict(holder[ORIGIN_KEY])
    return {"spaces": checkpoint[RUN_KEY]["spaces"]} if RUN_KEY in checkpoint else {}


def pack_spaces(both: spaces.Spaces) -> State:
    """The entry of an origin that `saved_spaces` reads."""
    return {"spaces": nest.pack([spaces.to_plain(space) for space in both])}


def saved_spaces(checkpoint: State) -> spaces.Spaces | None:
    """The spaces that a checkpoint's weights were trained in, if it holds them."""
    if not (packed := origin_of(checkpoint).get("spaces")):
        return None
    observation_space, action_space = map(spaces.from_plain, nest.unpack(packed))
    return observation_space, action_space


def check_spaces(checkpoint: State, present: spaces.Spaces) -> None:
    """Refuse weights that were trained in other spaces."""
    if saved := saved_spaces(checkpoint):
        spaces.require_same(saved, present, ("the checkpoint", "this run"), SPACES_DIFFER)


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Call `write` on a temporary file next to `path`, then rename it. A link at `path` is not followed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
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


def read(path: Path, entries: Collection[str] | None = None, trust: bool = False, name: object = None) -> State:
    """Verify a checkpoint's checksums, and load it.

    Args:
        path: the file.
        entries: the keys that the caller needs. Unsafe objects under other keys are then no error.
        trust: also open objects that may run code.
        name: what errors call the file, if `path` is a copy.
    """
    name = name or path
    if not path.is_file():
        raise SettingError(f"the checkpoint {path} does not exist")
    status = path.stat()
    if fault := _damage(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)):
        raise SettingError(f"{name} is damaged: it is cut off, changed or no checkpoint ({fault}). Use another copy")
    try:
        if trust:
            checkpoint = torch.load(path, map_location="cpu", weights_only=False, mmap=True)
        else:
            checkpoint = checkpoint_objects.load(path, entries)
    except UnsafeObjectError as error:
        raise SettingError(
            f"{name} holds {error}, so opening it could run code. If you trust the file, add trust=true on the "
            "command line (--trust for eval), trust=True to load_agent, or weights_only=False to Trainer.fit"
        ) from error
    except (RuntimeError, ValueError, EOFError) as error:
        raise SettingError(f"{name} is damaged, or is not a checkpoint") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise SettingError(f"{name} is not an rl_data checkpoint")
    return checkpoint


def _write(checkpoint: State, file: Path) -> None:
    write_atomically(file, lambda stream: torch.save(checkpoint, stream))
    try:
        checkpoint_objects.load(file)
    except UnsafeObjectError as error:
        warnings.warn(
            f"The checkpoint holds {error}, so a resume needs trust=true (in Python, weights_only=False), which "
            "may run code. Save tensors, arrays and plain values instead.",
            stacklevel=1,
        )


@functools.lru_cache(maxsize=8)
def _damage(path: Path, version: tuple[int, ...]) -> str | None:
    """Why the file fails its checksums, or None. Torch writes them but never verifies them.

    `version` identifies the content for the cache, since one command opens a file several times.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                with archive.open(record) as stream:
                    while record.CRC and stream.read(_CHUNK_BYTES):  # 0: torch was told to write no checksums.
                        pass
    except PermissionError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError) as error:
        return repr(error)[:120]
    return None
