"""One live process writes a file or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rl_data.settings import RunError


@contextmanager
def sole_writer(of: Path, lock_file: Path, way_out: str) -> Iterator[None]:
    """Hold `lock_file`, or refuse at once. The system frees the lock when its holder dies."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise RunError(f"{of} is in use: another live process is writing it. Wait for that one, or {way_out}") from None
    try:
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()


def is_held(lock_file: Path) -> bool:
    """Whether a live process, this one included, holds the lock."""
    if not lock_file.exists():
        return False
    try:
        with FileLock(lock_file, blocking=False):
            return False
    except Timeout:
        return True
