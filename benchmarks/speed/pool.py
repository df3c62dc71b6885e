"""`env.vector=pool` beside Gymnasium's vector classes, our own `sync`, EnvPool and Stable-Baselines3."""

import argparse
import contextlib
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import lightning as L
import numpy as np
import psutil
import torch

from benchmarks.race import OURS, QUIET, Race, interleave, print_header, print_row, train, train_sb3
from rl_data import NStep, NStepBuffer, RLDataModule
from rl_data.collect.envs import EnvRecipe
from rl_data.collect.envs.pool import usable_cores

NUM_ENVS = 64
CHEETAH, CARTPOLE = "HalfCheetah-v5", "CartPole-v1"
TIMED_STEPS = {CHEETAH: 256, CARTPOLE: 1536}  # Vector steps in one measurement.
WARMUP_STEPS = ROUND_STEPS = 128
MINIBATCHES = 32
# Steps of each environment in a rollout, and steps in the run. The first keeps the minibatch of 64, as SB3's defaults
# do; the second keeps the 2,048 steps and the number of minibatches, as CleanRL does when given more environments.
PPO_RUNS = {"ppo-64": (128, 20_480), "ppo-1024": (2048, 65_536)}
UNIT = "µs a step of one environment"
PARTS = ("cheetah", "cartpole", *PPO_RUNS, "workers")


class IdleAgent(L.LightningModule):
    """Plays back `actions` and learns nothing. It notes the time of each step, and the memory of the workers."""

    def __init__(self, actions: np.ndarray) -> None:
        super().__init__()
        self.actions = list(torch.from_numpy(actions))
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.times: list[float] = []
        self.worker_bytes = 0
        self.other_processes = psutil.Process().children()

    def act(self, obs: torch.Tensor, state: None, explore: bool) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return self.actions[len(self.times) - 1]

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return 0 * self.weight

    def on_train_batch_end(self, *_: object) -> None:
        if len(self.times) == len(self.actions):
            workers = [child for child in psutil.Process().children() if child not in self.other_processes]
            self.worker_bytes = max((worker.memory_info().rss for worker in workers), default=0)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def report(rounds: int, parts: tuple[str, ...] = PARTS) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    columns = "Work", "Pool", "Peers", "Beside the fastest", "Goal", "EnvPool, the ceiling"
    print_header(f"The pool, on {usable_cores()} cores", *columns)
    if "cheetah" in parts:
        _collection(CHEETAH, ("Gymnasium sync", "Gymnasium async"), "1.5x", rounds)
    if "cartpole" in parts:
        cartpole_costs = _collection(CARTPOLE, ("our sync",), "1x", rounds)
    for name, lengths in PPO_RUNS.items():
        if name in parts:
            print_row(*_ppo(*lengths, rounds).row(), "1.3x", "")
    if "cartpole" in parts:
        print_header("A pool's costs, for CartPole", "A worker's memory (RSS)", "First step, beyond `sync`", "Goals")
        print_row(*cartpole_costs, "under 80 MB; under 3 s")
    if "workers" in parts:
        _scaling(rounds)


def _collection(env_id: str, peers: tuple[str, ...], goal: str, rounds: int) -> tuple[str, str]:
    """Prints one row. Our entrants collect and store under a Trainer; the others only step their environments."""
    actions = _actions(env_id)
    starts: dict[str, list[float]] = {"pool": [], "sync": []}
    memory: list[int] = []

    def ours(vector: str) -> float:
        microseconds, start, worker_bytes = _fit(EnvRecipe(env_id, vector=vector), actions)
        starts[vector].append(start)
        memory.append(worker_bytes)
        return microseconds

    with contextlib.ExitStack() as closing:
        entrants: dict[str, Callable[[], float]] = {OURS: partial(ours, "pool")}
        for name in (*peers, "EnvPool"):
            if name == "our sync":
                entrants[name] = partial(ours, "sync")
            else:
                entrants[name] = partial(_step, closing.enter_context(_bare(name, env_id)), actions)
        times = interleave(entrants, rounds)
    envpool_times = times.pop("EnvPool")
    ceiling = Race("", UNIT, {**times, OURS: envpool_times})
    race = Race(f"{NUM_ENVS} of {env_id}, collected and stored", UNIT, times)
    print_row(*race.row(), goal, f"{ceiling.cell(OURS)}: {ceiling.speedup_over(race.fastest_peer):.2f}x")
    delay = statistics.median(starts["pool"]) - statistics.median(starts["sync"] or [0])
    return f"{max(memory) / 1e6:.0f} MB", f"{delay:+.2f} s"


def _ppo(collect_steps: int, total_steps: int, rounds: int) -> Race:
    """`experiment=ppo_halfcheetah`, with its 10 passes of 32 minibatches, on 16 environments."""
    batch_size = 16 * collect_steps // MINIBATCHES
    ours = "experiment=ppo_halfcheetah", "num_envs=16", f"collect_steps={collect_steps}", f"batch_size={batch_size}"
    rest = "env.vector=pool", "threads=1", "trainer.accelerator=cpu", "eval.episodes=1", "eval.max_steps=1"
    sizes = "--num-envs=16", f"--n-steps={collect_steps}", f"--batch-size={batch_size}"
    sb3 = partial(train_sb3, "ppo_halfcheetah", str(total_steps), *sizes)
    train(*ours, *rest, "collect_steps=128", "total_steps=2048", "passes=1")  # Fills numba's cache on disk.
    runs = {
        OURS: partial(train, *ours, *rest, f"total_steps={total_steps}"),
        "SB3 DummyVecEnv": sb3,
        "SB3 SubprocVecEnv": partial(sb3, "--subprocesses"),
    }
    results = interleave(runs, rounds)
    batches = {name: 1 if name == OURS else MINIBATCHES for name in runs}  # SB3's PPO counts passes as updates.
    work = {(run["env_steps"], run["updates"] * batches[name]) for name, own in results.items() for run in own}
    if len(work) != 1:
        raise RuntimeError(f"the entrants' steps and updates differ: {work}")
    times = {name: [run["seconds"] for run in own] for name, own in results.items()}
    return Race(f"PPO on 16 HalfCheetahs, minibatches of {batch_size:,}, {total_steps:,} steps", "s", times)


def _scaling(rounds: int) -> None:
    print_header(f"{NUM_ENVS} of {CHEETAH}, by `env.workers`", "Workers", UNIT, "Beside one worker")
    actions = _actions(CHEETAH)
    counts = sorted({min(2**power, usable_cores()) for power in range(NUM_ENVS.bit_length())})
    recipes = {str(count): EnvRecipe(CHEETAH, vector="pool", workers=count) for count in counts}
    fits = interleave({name: partial(_fit, recipe, actions) for name, recipe in recipes.items()}, rounds)
    medians = {name: statistics.median(microseconds for microseconds, _, _ in own) for name, own in fits.items()}
    for name, median in medians.items():
        print_row(name, f"{median:.1f}", f"{medians['1'] / median:.2f}x")


def _actions(env_id: str) -> np.ndarray:
    """The random actions that every entrant takes, `[steps, NUM_ENVS, ...]`."""
    with contextlib.closing(gym.make(env_id)) as env:
        space = gym.vector.utils.batch_space(env.action_space, NUM_ENVS)
    space.seed(0)
    return np.stack([space.sample() for _ in range(WARMUP_STEPS + TIMED_STEPS[env_id])])


def _fit(recipe: EnvRecipe, actions: np.ndarray) -> tuple[float, float, int]:
    """The microseconds a step, the seconds until the first step is done, and the bytes of the largest worker."""
    agent = IdleAgent(actions)
    started = time.perf_counter()
    sizes = {"total_steps": len(actions) * NUM_ENVS, "num_envs": NUM_ENVS, "collect_steps": ROUND_STEPS}
    data = RLDataModule(recipe, NStepBuffer(sizes["total_steps"]), NStep(1, 0.99), **sizes)
    with warnings.catch_warnings(action="ignore"):
        L.Trainer(accelerator="cpu", max_epochs=-1, **QUIET).fit(agent, datamodule=data)
    timed = agent.times[WARMUP_STEPS:]
    return 1e6 * (timed[-1] - timed[0]) / (len(timed) - 1) / NUM_ENVS, agent.times[1] - started, agent.worker_bytes


@contextlib.contextmanager
def _bare(name: str, env_id: str) -> Iterator[Any]:
    if name == "EnvPool":
        import envpool

        envs = envpool.make_gymnasium(env_id, num_envs=NUM_ENVS)
    else:
        envs = gym.make_vec(env_id, NUM_ENVS, vectorization_mode=name.split()[-1])
    with contextlib.closing(envs):
        yield envs


def _step(envs: Any, actions: np.ndarray) -> float:
    envs.reset()
    for action in actions[:WARMUP_STEPS]:
        envs.step(action)
    started = time.perf_counter()
    for action in actions[WARMUP_STEPS:]:
        envs.step(action)
    return 1e6 * (time.perf_counter() - started) / (len(actions) - WARMUP_STEPS) / NUM_ENVS


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.speed.pool", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    report(args.rounds, tuple(args.parts) or PARTS)
