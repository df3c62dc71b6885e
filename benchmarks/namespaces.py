"""Isolated machines for tests and benchmarks: Linux network namespaces with no route out. Ray starts only in these."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import psutil

_UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
_HOLD = [
    "sh",
    "-c",
    "ip link set lo up && echo up && exec cat",
]  # The namespace lasts until this process's stdin is closed.


class Machine:
    """One network namespace. When it is joined to another, its interface `eth0` has the IP `address`."""

    address = "127.0.0.1"

    def __init__(self, launcher: Sequence[str], environment: dict[str, str]) -> None:
        self.environment = environment
        self.holder = subprocess.Popen([*launcher, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if self.holder.stdout.readline().strip() != "up":
            raise OSError("the namespace did not come up")
        self.identity = os.readlink(f"/proc/{self.holder.pid}/ns/net")
        assert self.identity != os.readlink("/proc/self/ns/net")
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--net", "--preserve-credentials"]

    def start(self, *command: str, env: dict[str, str] | None = None, **options: Any) -> subprocess.Popen[str]:
        return subprocess.Popen([*self.enter, *command], env=self.environment | (env or {}), text=True, **options)

    def run(self, *command: str, timeout: float = 900, **options: Any) -> str:
        """The output of a command that must succeed."""
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        output, errors = process.communicate(timeout=timeout)
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{output}\n{errors}")
        return output

    def processes(self) -> list[psutil.Process]:
        """Every process in this namespace."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.holder.pid and os.readlink(f"/proc/{process.pid}/ns/net") == self.identity:
                    found.append(process)
        return found

    def kill_all(self) -> None:
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def close(self) -> None:
        self.kill_all()
        self.holder.communicate()


@cache
def obstacle() -> str | None:
    """The reason why this system cannot make network namespaces, or None if it can."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"a network namespace needs Linux with util-linux and iproute2, and there is no {missing[0]}"
    trial = subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return f"no network namespace can be made: {trial.stderr.strip()}" if trial.returncode else None


@contextlib.contextmanager
def machines(count: int = 1, environment: dict[str, str] | None = None) -> Iterator[list[Machine]]:
    """One machine, or two that a veth pair joins. Afterwards they are gone, with all their processes."""
    if reason := obstacle():
        raise OSError(reason)
    with contextlib.ExitStack() as closing:

        def machine(launcher: Sequence[str]) -> Machine:
            folder = closing.enter_context(tempfile.TemporaryDirectory())  # Short: socket paths have a length limit.
            return closing.enter_context(contextlib.closing(Machine(launcher, shared | {"RAY_TMPDIR": folder})))

        shared = {name: value for name, value in (environment or os.environ).items() if not name.startswith("RAY_")}
        shared |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16), "OMP_NUM_THREADS": "1"}
        made = [machine(_UNSHARE)]
        if count == 2:
            made.append(machine([*made[0].enter, "unshare", "--net"]))
            made[0].run(*f"ip link add eth0 type veth peer name eth0 netns {made[1].holder.pid}".split())
            for number, each in enumerate(made, 1):
                each.address = f"10.77.0.{number}"
                each.run("sh", "-c", f"ip address add {each.address}/24 dev eth0 && ip link set eth0 up")
        yield made


def start_cluster(head: Machine, node: Machine, head_cpus: int, node_cpus: int) -> str:
    """Start Ray on two joined machines, as `docs/how-to/clusters.md` says. Gives the cluster's address."""
    address = f"{head.address}:6379"
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    start.append(f"--object-store-memory={2**29}")
    own = "--head", "--port=6379", "--include-dashboard=false"
    head.run(*start, *own, f"--node-ip-address={head.address}", f"--num-cpus={head_cpus}")
    node.run(*start, f"--address={address}", f"--node-ip-address={node.address}", f"--num-cpus={node_cpus}")
    return address
