"""The long learning checks. Each run is a fresh process with one thread, and scores its final weights."""

import argparse
import os
import re
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.race import print_header, print_row, python, train

Figures = dict[str, float]


@dataclass
class Check:
    command: str  # overrides of train.py, or an example with its options
    seeds: int
    bar: float
    needed: int | None = None  # seeds that must pass; default: all
    below: bool = False  # must stay below the bar, as a control or a cost does
    figure: str = "return"  # an example prints each as `name: number`

    def passes(self, score: float) -> bool:
        return score < self.bar if self.below else score >= self.bar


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
    "sac_pendulum": Check("experiment=sac_pendulum", 1, -200),
    "r2d2": Check("experiment=r2d2_cartpole_novel", 5, 400, needed=4),
    "ppo_lstm": Check("experiment=ppo_lstm_cartpole_novel", 5, 475, needed=4),
    "no_memory": Check("buffer=rollout env=cartpole_novel total_steps=300_000", 1, 150, below=True),
    "dqfd": Check("experiment=dqfd_mountaincar", 3, -160),
    "no_demos": Check("env.id=MountainCar-v0 total_steps=20_000", 3, -190, below=True),
    "hindsight": Check("experiment=her_bitflip", 1, -9),
    "no_hindsight": Check("experiment=her_bitflip buffer.hindsight=null", 1, -14, below=True),
    "ppo_mujoco": Check("experiment=ppo_mujoco total_steps=100_000", 1, 950),
    "ppo_batched": Check("experiment=ppo_batched", 3, 42),
    "sac_batched": Check("experiment=sac_batched", 3, 39),
    "td3_pendulum": Check("experiment=td3_pendulum", 1, -200),
    "iql": Check("experiment=iql_pendulum", 5, -400),
    "cloning": Check("experiment=iql_pendulum agent.beta=0", 5, -400, below=True),
    "rlpd": Check("examples/rlpd.py", 3, -300),
    "lagrangian": Check("examples/ppo_lagrangian.py", 3, 15),
    "lagrangian_cost": Check("examples/ppo_lagrangian.py", 3, 1, below=True, figure="cost"),
    "no_lagrangian": Check("examples/ppo_lagrangian.py --plain", 3, 1, figure="cost"),
    "rnd": Check("examples/rnd.py", 3, 0.9),
    "no_rnd": Check("examples/rnd.py --plain", 3, 0.1, below=True),
    "world_model": Check("examples/world_model.py", 3, 100),
    "ippo": Check("experiment=ippo_spread", 1, -60),
    "mappo": Check("experiment=mappo_spread", 1, -60),
    "groups": Check("experiment=mappo_speaker_listener", 1, -30),
    "self_play": Check("experiment=selfplay_connect_four", 3, 0.9),
    "value_decomposition": Check("examples/value_decomposition.py", 1, -60),
    "decision_transformer": Check("examples/decision_transformer.py", 3, 150),
    "fast_td3": Check("examples/fast_td3.py", 3, 39),
    "contrastive": Check("examples/contrastive.py", 3, 0.9, figure="success rate"),
}
RECORDERS = {
    "examples/record_demonstrations.py": {"dqfd"},
    "examples/record_mixed.py": {"iql", "cloning", "rlpd"},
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
        for recorder, users in RECORDERS.items():
            if users & checks.keys():
                python(recorder)
        # Checks of two figures of one command share its runs.
        wanted = dict.fromkeys((check.command, seed) for check in checks.values() for seed in range(check.seeds))
        runs = {run: pool.submit(_run, *run) for run in wanted}
        print_header("Learning", "Run", "Figure", "With the final weights, by seed", "Bar", "Seeds that pass")
        failed = [name for name, check in checks.items() if not _report(check, runs)]
    if failed:
        raise SystemExit(f"Failed: {' '.join(failed)}")


def _run(command: str, seed: int) -> Figures:
    if command.startswith("examples/"):
        printed = re.findall(r"^(.+): (-?[\d.]+)$", python(*command.split(), f"--seed={seed}"), re.MULTILINE)
        figures = {name: float(number) for name, number in printed}
    else:
        figures = {"return": train(*command.split(), f"seed={seed}", "trainer.accelerator=cpu")["eval_return"]}
    listed = ", ".join(f"{name} {number:.2f}" for name, number in figures.items())
    print(f"{command}, seed {seed}: {listed}", file=sys.stderr, flush=True)
    return figures


def _report(check: Check, runs: dict[tuple[str, int], Future[Figures]]) -> bool:
    scores = [runs[check.command, seed].result()[check.figure] for seed in range(check.seeds)]
    passed = sum(map(check.passes, scores))
    print_row(
        f"`{check.command}`",
        check.figure,
        ", ".join(f"{round(score, 1 if abs(score) >= 10 else 2):g}" for score in scores),
        f"{'below ' * check.below}{check.bar:g}",
        f"{passed} of {check.seeds}",
    )
    return passed >= (check.needed or check.seeds)


if __name__ == "__main__":
    main()
