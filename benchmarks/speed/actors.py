"""Actors: how collection scales, what a step costs the learner, and the two experiments' scores.

Ray starts only in network namespaces with no route out, so this needs Linux. Nothing else should be running.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import psutil

from benchmarks.namespaces import Machine, machines, start_cluster
from benchmarks.race import ROOT, print_header, print_row
from rl_data import NStep, NStepBuffer, RayOptions, RLDataModule
from rl_data.agents import DQN
from rl_data.collect.envs import EnvRecipe

Figures = dict[str, float]
SLEEP = 0.02
SETTLING = 5  # Rounds before the timed ones.
ACTORS = 2  # in the measurement of cost, each with
ENVS = 8  # environments.
PONG = EnvRecipe("ALE/Pong-v5", {"num_threads": 1, "autoreset_mode": "SameStep"}, vector="native")
KINDS = {  # the environment, its frame stack, the steps that each takes in a round, and the timed rounds
    "vectors (CartPole)": (EnvRecipe("CartPole-v1"), 1, 64, 200),
    "vectors, in short rounds": (EnvRecipe("CartPole-v1"), 1, 4, 500),
    "Atari frames (Pong)": (PONG, 4, 64, 12),
}
EXPERIMENTS = ("impala_cartpole", "apex_cartpole")


class Sleeping(gym.Wrapper):
    def step(self, action):
        time.sleep(SLEEP)
        return super().step(action)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.actors", description=__doc__)
    parser.add_argument("section", choices=["scaling", "cost", "learning"])
    parser.add_argument("experiments", nargs="*", default=EXPERIMENTS, help="for learning")
    parser.add_argument("--inside", help=argparse.SUPPRESS)  # The address of a Ray, in its namespace.
    args = parser.parse_args()
    if args.inside:
        print(json.dumps(_scaling() if args.section == "scaling" else _cost(args.inside)))
    elif args.section == "scaling":
        report_scaling()
    elif args.section == "cost":
        report_cost()
    else:
        report_learning(args.experiments)


def report_scaling() -> None:
    with machines() as (machine,):
        rates = _run_in_namespace(machine, "scaling", "local")
    print_header(f"An environment that sleeps {SLEEP * 1e3:g} ms a step", "Actors", "Steps a second", "Beside one")
    for actors, rate in rates.items():
        print_row(actors, f"{rate:.1f}", f"{rate / rates['1']:.2f}x")


def report_cost() -> None:
    with machines(2) as (head, node):
        costs = _run_in_namespace(head, "cost", start_cluster(head, node, 0, ACTORS))
    columns = "Learner's µs a step", "Bytes received a step", "Bytes sent a round", "An actor's steps a second"
    print_header("What a step costs the learner", "Steps", *columns, "Actors it can serve (estimate)")
    for kind, cost in costs.items():
        served = 1e6 / cost["microseconds"] / cost["rate"]
        whole = (f"{figure:,.0f}" for figure in (cost["received"], cost["sent"], cost["rate"]))
        print_row(kind, f"{cost['microseconds']:.0f}", *whole, f"{served:.1f}")


def report_learning(experiments: list[str]) -> None:
    print_header("Learning", "Experiment", "Return with the final weights, seeds 0 to 4", "At 475 or more")
    passed = []
    for experiment in experiments:
        scores = [_score(experiment, seed) for seed in range(5)]
        passed.append(sum(score >= 475 for score in scores))
        print_row(f"`{experiment}`", ", ".join(f"{score:g}" for score in scores), f"{passed[-1]} of 5")
    if min(passed) < 4:
        raise SystemExit("Failed: each experiment must reach 475 on four seeds")


def _score(experiment: str, seed: int) -> float:
    with machines() as (machine,), tempfile.TemporaryDirectory() as folder:
        settings = f"experiment={experiment}", f"seed={seed}", "trainer.accelerator=cpu", f"hydra.run.dir={folder}"
        machine.run(sys.executable, "train.py", *settings, cwd=ROOT, timeout=3600)
        score = json.loads(Path(folder, "result.json").read_text())["eval_return"]
    print(f"{experiment}, seed {seed}: {score:g}", file=sys.stderr, flush=True)
    return score


def _run_in_namespace(machine: Machine, section: str, address: str) -> dict:
    output = machine.run(sys.executable, "-m", "benchmarks.speed.actors", section, f"--inside={address}", cwd=ROOT)
    return json.loads(output.splitlines()[-1])


def _scaling() -> Figures:
    """Measure collection by the number of actors, while DQN learns from one batch a round."""
    rates = {}
    for actors in (1, 8):
        env = EnvRecipe("CartPole-v1", wrappers=[Sleeping])
        total = (SETTLING + 40) * 16 * actors
        data = RLDataModule(env, NStepBuffer(), NStep(3, 0.99), total_steps=total, collect_steps=16, actors=actors)
        spent = _meter_deltas(data, lambda: {"seconds": time.perf_counter()})
        rates[str(actors)] = spent["steps"] / spent["seconds"]
    return rates


def _cost(address: str) -> dict[str, Figures]:
    """The run never leaves its warm-up, so the learner only sends weights, and receives and stores steps."""
    costs = {}
    for kind, (env, frames, steps, rounds) in KINDS.items():
        size = ACTORS * ENVS * steps
        total = (SETTLING + rounds) * size
        settings = {"total_steps": total, "warmup_steps": total, "num_envs": ACTORS * ENVS, "collect_steps": steps}
        buffer = NStepBuffer(SETTLING * size, frame_stack=frames)
        data = RLDataModule(env, buffer, NStep(3, 0.99), **settings, actors=ACTORS, ray=RayOptions(address))
        spent = _meter_deltas(data, partial(_meters, data, _raylet()))
        costs[kind] = {
            "microseconds": 1e6 * spent["cpu"] / spent["steps"],
            "received": spent["received"] / spent["steps"],
            "sent": spent["sent"] / rounds,
            "rate": spent["steps"] / ACTORS / spent["acting"],
        }
    return costs


def _raylet() -> psutil.Process:
    """This machine's raylet process, which holds its object store."""
    own = Path("/proc/self/ns/net").readlink()
    raylets = (process for process in psutil.process_iter(["name"]) if process.info["name"] == "raylet")
    living = (each for each in raylets if each.status() != psutil.STATUS_ZOMBIE)
    return next(each for each in living if Path(f"/proc/{each.pid}/ns/net").readlink() == own)


def _meters(data: RLDataModule, raylet: psutil.Process) -> Figures:
    wire = psutil.net_io_counters(pernic=True)["eth0"]
    seconds = data.metrics.parts
    return {
        "cpu": time.process_time() + sum(raylet.cpu_times()[:2]),
        "received": wire.bytes_recv,
        "sent": wire.bytes_sent,
        "acting": seconds["acting"] + seconds["environment"],
    }


def _meter_deltas(data: RLDataModule, meters: Callable[[], Figures]) -> Figures:
    """How much the `meters` and the step count grow over the timed rounds."""
    size = data.num_envs * data.collect_steps
    readings: dict[int, Figures] = {}

    def read() -> None:
        if data.env_steps not in readings and (data.env_steps == SETTLING * size or data.progress == 1):
            readings[data.env_steps] = {**meters(), "steps": data.env_steps}

    data.rounds.listeners.append(read)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(accelerator="cpu", max_epochs=-1, **quiet).fit(DQN(data.observation_space, data.action_space), data)
    first, last = readings.values()
    return {name: last[name] - first[name] for name in first}


if __name__ == "__main__":
    main()
