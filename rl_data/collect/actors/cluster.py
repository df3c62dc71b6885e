"""Joins a Ray cluster, or starts a local Ray that listens only on the loopback interface."""

import contextlib
import logging
import math
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from types import ModuleType
from unittest.mock import patch

import psutil

from rl_data.collect.actors.options import RayOptions
from rl_data.settings import SettingError, require

_TIMEOUT = 10  # Seconds, for a connection or for a process to end.
_NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0"}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, it also binds Ray to loopback on Linux.
# Ray has no settings for these, so its private names are patched. It reads `_LOOPBACK` only once, at import. And with
# the dashboard off it still starts the dashboard's process, which then queries cloud metadata servers.
_CLUSTER_FLAG = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
_START_DASHBOARD = "ray._private.node.Node.start_api_server"
_KILL_PROCESSES = "ray._private.node.Node.kill_all_processes"


@contextlib.contextmanager
def connected(options: RayOptions, actors: int) -> Iterator[None]:
    """Ray is connected within this context. If the program has called `ray.init` itself, nothing is changed."""
    ray = require("ray", "ray")
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as on_exit:
        own: list[psutil.Process] = []
        on_exit.callback(_shut_down, ray, own)
        with _shielded_from_sigterm(), patch.dict(os.environ, _NO_USAGE_STATS):
            if options.address in (None, "local"):
                before = psutil.Process().children()
                _start(ray, options, actors)
                own += [child for child in psutil.Process().children() if child not in before]
            else:
                _join(ray, str(options.address))
        yield


def _start(ray: ModuleType, options: RayOptions, actors: int) -> None:
    for name in (_CLUSTER_FLAG, _START_DASHBOARD, _KILL_PROCESSES):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise SettingError(
                f"Ray {ray.__version__} has no {name}, which rl_data needs to start a Ray that stays on this machine. "
                "Install ray==2.61.0, or start Ray yourself: call ray.init before the fit, or give ray.address"
            ) from None
    with patch.dict(os.environ, _LOOPBACK), patch(_CLUSTER_FLAG, False), patch(_START_DASHBOARD):
        cpus = math.ceil(actors * options.cpus)  # Not the core count: actors that mostly wait may outnumber the cores.
        ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=logging.WARNING)


def _join(ray: ModuleType, address: str) -> None:
    advice = "It needs a running `ray start --head`, and that head's token. Leave it out for a Ray on this machine"
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and int(port) < 2**16):
        raise SettingError(f"ray.address must be host:port, auto or null; got {address!r}")
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _TIMEOUT).close()
        ray.init(address, logging_level=logging.WARNING)
    except OSError as error:
        raise SettingError(f"ray.address={address} cannot be joined ({error}). {advice}") from None


@contextlib.contextmanager
def _shielded_from_sigterm() -> Iterator[None]:
    """Restore the run's SIGTERM handler, which `ray.init` replaces, and block the signal in Ray's new processes.

    A scheduler signals every process of a job, and Ray must survive until the run has saved.
    """
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as afterwards:
        if sys.platform != "win32":
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            afterwards.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        if handler is not None and threading.current_thread() is threading.main_thread():
            afterwards.callback(signal.signal, signal.SIGTERM, handler)
        yield


def _shut_down(ray: ModuleType, own: list[psutil.Process]) -> None:
    """Disconnect from Ray. `own` are the processes of a local Ray; they are killed with their descendants."""
    processes = list(own)
    for process in own:
        with contextlib.suppress(psutil.Error):
            processes += process.children(recursive=True)
    # Ray would send each process a SIGTERM, which is blocked, and wait a second for it.
    with patch(_KILL_PROCESSES) if own else contextlib.nullcontext():
        ray.shutdown()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(own, _TIMEOUT)
    deadline = time.monotonic() + _TIMEOUT
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A dead orphan is a zombie until it is reaped. A zombie that has several threads is still exiting.
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    except psutil.Error:
        return False
