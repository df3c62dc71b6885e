"""File locks, so that only one live process writes a file or a folder. The system frees a lock when its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from rl_data.settings import RunError

Lock = BaseFileLock


def try_lock(lock_file: Path) -> Lock | None:
    """The acquired lock, which any thread may `release`. None if it is held already, by this process or another."""
    lock = FileLock(lock_file, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


@contextmanager
def sole_writer(of: Path, lock_file: Path, way_out: str) -> Iterator[None]:
    """Hold `lock_file` while writing the path `of`. If it is held already, raise a `RunError` that names `way_out`."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = try_lock(lock_file)
    if lock is None:
        raise RunError(f"{of} is in use: another live process is writing it. Wait for that one, or {way_out}")
    try:
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()


def is_held(lock_file: Path) -> bool:
    """Whether a live process, this one included, holds the lock."""
    if not lock_file.exists():
        return False
    if lock := try_lock(lock_file):
        lock.release()
    return lock is None
