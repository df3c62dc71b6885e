"""The long learning checks. Each run is a fresh process with one thread, and scores its final weights."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from benchmarks.race import print_header, print_row, python, train


@dataclass
class Check:
    overrides: str
    seeds: int
    bar: float
    needed: int | None = None  # seeds that must pass; default: all
    control: bool = False  # must stay below the bar

    def passes(self, score: float) -> bool:
        return (score >= self.bar) != self.control


# The defaults were tuned on seeds from 100 up. These checks count from 0.
CHECKS = {
    "nstep": Check("buffer=nstep gamma=0.99", 10, 475, needed=9),
    "sac": Check("agent=sac env.id=Pendulum-v1 total_steps=10_000", 1, -250),
    "rollout": Check("buffer=rollout", 10, 475, needed=9),
    "episode": Check("buffer=episode", 10, 475, needed=9),
    "a2c": Check("buffer=rollout agent=a2c", 1, 200),
    "td_lambda": Check("estimator=td_lambda total_steps=50_000", 1, 200),
    "retrace": Check("estimator=retrace total_steps=50_000", 1, 200),
    "acrobot": Check("buffer=rollout env.id=Acrobot-v1", 1, -100),
    "ddp": Check("buffer=rollout trainer=ddp trainer.devices=2", 1, 475),
    "ppo_cartpole": Check("experiment=ppo_cartpole", 1, 475),
    "dqn_cartpole": Check("experiment=dqn_cartpole", 1, 475),
    "ppo_pendulum": Check("experiment=ppo_pendulum", 1, -250),
    "sac_pendulum": Check("experiment=sac_pendulum", 1, -200),
    "r2d2": Check("experiment=r2d2_cartpole_novel", 5, 400, needed=4),
    "ppo_lstm": Check("experiment=ppo_lstm_cartpole_novel", 5, 475, needed=4),
    "no_memory": Check("buffer=rollout env=cartpole_novel total_steps=300_000", 1, 150, control=True),
    "dqfd": Check("experiment=dqfd_mountaincar", 3, -160),
    "no_demos": Check("env.id=MountainCar-v0 total_steps=20_000", 3, -190, control=True),
    "hindsight": Check("experiment=her_bitflip", 1, -9),
    "no_hindsight": Check("experiment=her_bitflip buffer.hindsight=null", 1, -14, control=True),
    "ppo_mujoco": Check("experiment=ppo_mujoco total_steps=100_000", 1, 950),
    "ppo_batched": Check("experiment=ppo_batched", 3, 42),
    "sac_batched": Check("experiment=sac_batched", 3, 39),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"default: all of {' '.join(CHECKS)}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"there is no check {unknown.pop()}; choose from: {' '.join(CHECKS)}")
    checks = {name: CHECKS[name] for name in args.checks or CHECKS}
    with tempfile.TemporaryDirectory() as datasets, ThreadPoolExecutor(args.jobs) as pool:
        os.environ["MINARI_DATASETS_PATH"] = datasets
        if "dqfd" in checks:
            python("examples/record_demonstrations.py")
        runs = {
            name: [pool.submit(_run, name, seed).result for seed in range(check.seeds)]
            for name, check in checks.items()
        }
        print_header("Learning", "Run", "Final greedy return, by seed", "Bar", "Seeds that pass", "Seconds")
        failed = [name for name, check in checks.items() if not _report(check, runs[name])]
    if failed:
        raise SystemExit(f"Failed: {' '.join(failed)}")


def _run(name: str, seed: int) -> dict[str, Any]:
    result = train(*CHECKS[name].overrides.split(), f"seed={seed}", "trainer.accelerator=cpu")
    print(f"{name}, seed {seed}: {result['eval_return']:.1f}", file=sys.stderr, flush=True)
    return result


def _report(check: Check, runs: list[Callable[[], dict[str, Any]]]) -> bool:
    results = [wait() for wait in runs]
    scores = [result["eval_return"] for result in results]
    passed = sum(map(check.passes, scores))
    print_row(
        f"`{check.overrides}`",
        ", ".join(f"{round(score, 1):g}" for score in scores),
        f"{'below ' * check.control}{check.bar:g}",
        f"{passed} of {check.seeds}",
        f"{statistics.median(result['seconds'] for result in results):.0f}",
    )
    return passed >= (check.needed or check.seeds)


if __name__ == "__main__":
    main()
