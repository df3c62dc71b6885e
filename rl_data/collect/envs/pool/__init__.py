"""`env.vector=pool` and `async`: environments in worker processes. Nothing in this package imports torch."""

from rl_data.collect.envs.pool.cores import usable_cores
from rl_data.collect.envs.pool.vector import WorkerPool, portable

__all__ = ["WorkerPool", "portable", "usable_cores"]
