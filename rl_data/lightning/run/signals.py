"""Handles SIGTERM, SIGUSR1 and Ctrl-C. A handler only sets a flag, and the run stops where a checkpoint is exact."""

import contextlib
import os
import signal
import sys
import threading
import time
from types import FrameType

import psutil

STOPS = (signal.SIGTERM, signal.SIGUSR1)  # Slurm sends the second ahead of a time limit, if asked to.
_SAVES_ALLOWED = 3  # A stop may take this many times the last save's duration, beyond its grace.


class Stopped(BaseException):
    """The run has saved, and ends because of this signal."""

    def __init__(self, number: int) -> None:
        self.signal = number


class Signals:
    """Notes a request to stop. If the process still lives `grace` seconds after a SIGTERM, it is ended.

    Attributes:
        received: the signal's number, or 0.
        save_seconds: how long the last save took.
        writing: whether a checkpoint is being written. The process is never ended during that.
    """

    def __init__(self, grace: float) -> None:
        self.grace = grace
        self.received = 0
        self.save_seconds = 0.0
        self.writing = False

    def listen(self) -> None:
        """Replace Lightning's handlers, which can hang under DDP. Lightning installs them after `on_fit_start`."""
        self._interrupt_handler = signal.signal(signal.SIGINT, self._note)
        for stop in STOPS:
            signal.signal(stop, self._note)
        # Python's handlers cannot run during native code, but the wakeup pipe is written at once.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        threading.Thread(target=self._watch, args=(reader,), name="stop-deadline", daemon=True).start()

    def stop_listening(self) -> None:
        """Let a signal end the process at once, as nothing is left to save."""
        signal.signal(signal.SIGINT, self._interrupt_handler)
        for stop in STOPS:
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:  # A second Ctrl-C does not wait for the save.
            raise KeyboardInterrupt
        self.received = number

    def _watch(self, reader: int) -> None:
        while os.read(reader, 1)[0] != signal.SIGTERM:
            pass
        began = time.monotonic()
        while self.writing or time.monotonic() - began < self.grace + _SAVES_ALLOWED * self.save_seconds:
            time.sleep(0.1)
        message = (
            f"Error: the run did not stop within checkpoint.grace={self.grace:g} seconds of SIGTERM; an environment "
            "may hang. It is ended, and its last checkpoint is whole.\n"
        )
        with contextlib.suppress(OSError):
            os.write(2, message.encode())  # The main thread may hold the lock of sys.stderr.
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        os._exit(128 + signal.SIGTERM)
