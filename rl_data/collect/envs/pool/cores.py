"""How many cores a process can keep busy."""

import math
import os
import socket
from collections.abc import Callable
from pathlib import Path

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # Set by `docker run --cpus` and by Kubernetes' limits.
Placement = tuple[str, set[int]]  # A process's host, and the cores that it may run on.


def usable_cores(gather: Callable[[Placement], list[Placement]] = lambda own: [own]) -> int:
    """The cores that this process may use, divided among the ranks that may use them too. At least 1.

    Args:
        gather: takes this rank's value, and returns those of all ranks.
    """
    host = socket.gethostname()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    ranks = sum(1 for other_host, other_cores in gather((host, cores)) if other_host == host and other_cores & cores)
    return max(1, int(min(len(cores), _quota())) // ranks)


def _quota() -> float:
    try:
        allowed, period = CPU_QUOTA.read_text().split()
        return math.ceil(int(allowed) / int(period))
    except (OSError, ValueError):  # There is no such file, or it says "max".
        return math.inf
