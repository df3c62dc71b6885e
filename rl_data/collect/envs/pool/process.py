"""The parent's handle on one worker process: start it, talk to it, notice its death or hang, and end it."""

import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from rl_data.collect.envs.pool import worker
from rl_data.collect.envs.pool.shared import LANE, NO_LANE
from rl_data.settings import RunError

_CHECK_SECONDS = 0.25  # While a reply is late, the worker is checked this often.
# Not `multiprocessing`: its spawn imports the user's `__main__`, and with it torch; a fork can hang after CUDA.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    f"from {worker.__name__} import main; main(int(sys.argv[1]), int(sys.argv[2]))"
)


class WorkerProcess:
    """Starts a process, in a process group of its own, that runs the environments `lanes`.

    Args:
        memory: the descriptor of the file that holds the `SharedArrays`.
        progress: this worker's row of `SharedArrays.progress`.
        threads: for the worker's numerical libraries, unless `OMP_NUM_THREADS` is set.
        timeout: the seconds without progress after which the worker is taken to hang.
    """

    def __init__(self, lanes: range, memory: int, progress: np.ndarray, threads: int, timeout: float) -> None:
        self.lanes = lanes
        self._progress = progress
        self.timeout = timeout
        progress[LANE] = NO_LANE
        with contextlib.ExitStack() as owned, contextlib.ExitStack() as temporary:
            self._socket, worker_socket = socket.socketpair()
            owned.enter_context(self._socket)
            temporary.enter_context(worker_socket)
            lifeline, parent_end = os.pipe()
            owned.callback(os.close, parent_end)
            temporary.callback(os.close, lifeline)
            for end in (self._socket, worker_socket):
                end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
            self._connection = owned.enter_context(Connection(os.dup(self._socket.fileno())))
            # The worker inherits the mask, and so is safe from these signals until it has installed its handlers.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.Signals[name] for name in worker.IGNORED_SIGNALS])
            temporary.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(worker_socket.fileno()), str(memory), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env={"OMP_NUM_THREADS": str(threads), **os.environ},
                pass_fds=(worker_socket.fileno(), memory, lifeline),
                process_group=0,
            )
            _kill_when_closed(lifeline, self.process.pid)
            self._owned = owned.pop_all()
        self._readable = select.poll()
        self._readable.register(self._connection, select.POLLIN)

    def send(self, request: bytes) -> None:
        """Send a request for `Worker.reply`."""
        try:
            self._connection.send_bytes(request)
        except ConnectionError:
            self._raise_death()

    def receive(self) -> Any:
        """Wait for the reply. Raises `RunError` if the worker dies or hangs."""
        progress = b""
        idle_seconds = 0.0  # Counted, not read from a clock, so that a suspended job does not time out.
        while not self._readable.poll(1000 * _CHECK_SECONDS):
            if self.process.poll() is not None:  # A process that it forked may still hold the socket open.
                self._raise_death()
            idle_seconds = idle_seconds + _CHECK_SECONDS if progress == self._progress.tobytes() else 0.0
            progress = self._progress.tobytes()
            if idle_seconds >= self.timeout:
                raise RunError(
                    f"{self._name()} hangs: it made no progress for {self.timeout:g} seconds. If it is only slow, "
                    "raise env.worker_timeout"
                )
        try:
            reply = self._connection.recv_bytes()
        except (EOFError, OSError):
            self._raise_death()
        return pickle.loads(reply) if reply else None

    def request_exit(self) -> None:
        """Ask the worker to close its environments and exit."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        """End the worker, and any process that its environments have started."""
        with self._owned:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _name(self) -> str:
        lane = self._progress[LANE]
        if lane == NO_LANE:
            return f"the worker of environments {self.lanes[0]} to {self.lanes[-1]}"
        return f"the worker that was running environment {lane}"

    def _raise_death(self) -> NoReturn:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode
        cause = "it closed its connection" if code is None else f"it exited with code {code}"
        if code is not None and code < 0:
            cause = f"it got signal {-code} ({signal.strsignal(-code)})"
        advice = "The system may be out of memory" if code == -signal.SIGKILL else "To debug it, set env.vector=sync"
        raise RunError(f"{self._name()} died: {cause}. {advice}") from None


def _kill_when_closed(pipe: int, group: int) -> None:
    """Have Linux kill the process `group` when the writing end of `pipe` closes, as it does when the parent dies.

    The kernel does this, so it also ends a worker that hangs in native code. On other systems, a worker exits when it
    finds its socket closed.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
