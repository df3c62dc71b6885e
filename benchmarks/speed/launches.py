"""Counts what the host launches on the tests' simulated accelerator. A replay is one launch.

A round costs `steps * step + updates * update + rest`, and three runs with different schedules give the three terms.
So an update includes its draw, wherever in the round that is made. The simulator's own launches are left out.
"""

import argparse
import contextlib
import statistics
import sys
import warnings
from collections import Counter
from functools import partial
from typing import Any

import lightning as L
import numpy as np

from benchmarks.peers.batched_run import Uncapturable
from benchmarks.race import QUIET, print_header, print_row
from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer
from rl_data.agents import DQN, PPO, SAC
from rl_data.collect.hover import Hover
from tests.support import simulated_device as sim

ENVS, STEPS, UPDATES = 8, 4, 4
FIRST_ROUNDS, ROUNDS = 6, 4
GROUPS = {"actor_obs": ["policy"], "critic_obs": ["critic"], "hidden": [64, 64], "normalize_obs": True}
AGENTS = {  # As the config's defaults, `experiment=ppo_batched` and `experiment=sac_batched`.
    "DQN": partial(DQN, dueling=True, final_lr=0.0, max_grad_norm=10),
    "PPO": partial(PPO, activation="elu", desired_kl=0.01, entropy_weight=0.005, max_grad_norm=1.0, **GROUPS),
    "SAC": partial(SAC, **GROUPS),
}
ENVIRONMENTS = {
    "CartPole, on the host": "CartPole-v1",
    "Hover": partial(Hover, ENVS, sim.DEVICE),
    "Hover, not capturable": partial(Uncapturable, ENVS, sim.DEVICE),
}
CASES = {"DQN": list(ENVIRONMENTS)[:1], "PPO": list(ENVIRONMENTS)[1:], "SAC": list(ENVIRONMENTS)[1:]}


def steady_rounds(name: str, env: str, steps: int, updates: int, compile: bool | str) -> list[Counter[str]]:
    """The launches of each round, by the line that made them."""
    rounds = []

    class CountLaunches(L.Callback):
        def on_train_batch_start(self, *_: Any) -> None:
            if data.updates_done % updates == 0:
                rounds.append(Counter({line: n for line, n in sim.launches.items() if not line.startswith("hover.py")}))
                sim.launches.clear()

    total = (FIRST_ROUNDS + ROUNDS) * ENVS * steps
    schedule = {"total_steps": total, "num_envs": ENVS, "collect_steps": steps, "compile": compile}
    if name == "PPO":  # Four batches a pass.
        parts = RolloutBuffer(), GAE(0.99, 0.95)
        schedule |= {"batch_size": ENVS * steps // 4, "passes": updates // 4}
    else:
        parts = NStepBuffer(10_000), NStep(3, 0.99)
        schedule |= {"batch_size": 32, "updates": updates}
    data = RLDataModule(ENVIRONMENTS[env], *parts, **schedule)
    L.seed_everything(0, verbose=False)
    agent = AGENTS[name](data.observation_space, data.action_space, compile=compile)
    with contextlib.redirect_stdout(sys.stderr):  # The run says what it captured.
        L.Trainer(max_epochs=-1, callbacks=[CountLaunches()], **sim.trainer_options(), **QUIET).fit(agent, data)
    return rounds[FIRST_ROUNDS:]


def launches_by_line(name: str, env: str, compile: bool | str) -> dict[str, np.ndarray]:
    """By line: the launches for a step, for an update, and for the rest of a round."""
    schedules = (STEPS, UPDATES), (2 * STEPS, UPDATES), (STEPS, 2 * UPDATES)
    runs = [steady_rounds(name, env, *schedule, compile) for schedule in schedules]
    lines = {line for rounds in runs for launches in rounds for line in launches}
    counts = [(*schedule, 1) for schedule in schedules]
    return {
        line: np.linalg.solve(counts, [statistics.mean(each[line] for each in rounds) for rounds in runs])
        for line in sorted(lines)
    }


def cells(figures: np.ndarray) -> list[str]:
    return [f"{round(figure, 1) + 0:g}" for figure in figures]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.launches", description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--compile", nargs="+", choices=("auto", "false"), default=["auto", "false"])
    parser.add_argument("--by-line", action="store_true", help="also list the lines that launch")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    columns = "Agent", "Environment", "`compile`", "A vector step", "An update with its draw", "The rest of a round"
    print_header("Launches on the simulated device", *columns)
    for name in args.agents:
        for env in CASES[name]:
            for mode in args.compile:
                found = launches_by_line(name, env, mode == "auto" and mode)
                print_row(name, env, mode, *cells(sum(found.values())))
                for line, figures in found.items() if args.by_line else ():
                    print_row("", "", line, *cells(figures))


if __name__ == "__main__":
    main()
