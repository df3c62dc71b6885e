"""Counts the files and the Python calls of rl_data in a round on the CPU: 8 steps of 8 environments, and 4 updates.

Lambdas, comprehensions and each resumption of a generator are calls too. The counts do not depend on the machine.
"""

import argparse
import statistics
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import lightning as L

import rl_data
from benchmarks.race import QUIET, print_header, print_row
from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer
from rl_data.agents import DQN, PPO, SAC

ENVS, STEPS, UPDATES = 8, 8, 4
FIRST_ROUNDS, ROUNDS = 8, 32
TOTAL_STEPS = 100_000  # As in a default run, so that reports are as rare. The fit is stopped early.
PACKAGE = Path(rl_data.__file__).parent
AGENTS = {  # As in the config.
    "DQN": partial(DQN, dueling=True, final_lr=0.0, max_grad_norm=10),
    "SAC": SAC,
    "PPO": partial(PPO, final_lr=0.0, entropy_weight=0.01, normalize_obs=True),
}


class CountCalls(L.Callback):
    """Appends to `rounds` the number of calls of each function, for each round after the warm-up."""

    def __init__(self) -> None:
        self.rounds: list[Counter[CodeType]] = []
        self.prefix = str(PACKAGE)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        number, update = divmod(trainer.global_step, UPDATES)
        if update == 0 and number >= FIRST_ROUNDS:
            self.rounds.append(Counter())
            trainer.should_stop = len(self.rounds) > ROUNDS
            sys.setprofile(None if trainer.should_stop else self.count)

    def count(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(self.prefix):
            self.rounds[-1][frame.f_code] += 1


def steady_rounds(name: str) -> list[Counter[CodeType]]:
    env = "Pendulum-v1" if name == "SAC" else "CartPole-v1"
    schedule = {"total_steps": TOTAL_STEPS, "num_envs": ENVS, "collect_steps": STEPS}
    if name == "PPO":
        data = RLDataModule(env, RolloutBuffer(), GAE(0.99, 0.95), batch_size=32, passes=2, **schedule)
    else:
        data = RLDataModule(env, NStepBuffer(10_000), NStep(3, 0.99), batch_size=32, updates=UPDATES, **schedule)
    L.seed_everything(0, verbose=False)
    agent = AGENTS[name](data.observation_space, data.action_space, hidden=[16, 16])
    counter = CountCalls()
    L.Trainer(accelerator="cpu", max_epochs=-1, callbacks=[counter], **QUIET).fit(agent, data)
    return counter.rounds[:ROUNDS]


def print_functions(name: str, rounds: list[Counter[CodeType]]) -> None:
    files: dict[str, Counter[str]] = {}
    for code, calls in sum(rounds, Counter()).items():
        file = str(Path(code.co_filename).relative_to(PACKAGE))
        files.setdefault(file, Counter())[code.co_qualname] += calls / len(rounds)
    print_header(f"{name}: calls in a mean round", "File", "Calls", "By function")
    for file, functions in sorted(files.items(), key=lambda item: -item[1].total()):
        listed = ", ".join(f"{function} {calls:.3g}" for function, calls in functions.most_common())
        print_row(file, f"{functions.total():.1f}", listed)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.calls", description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--by-function", action="store_true", help="also list the calls by file and function")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    found = {name: steady_rounds(name) for name in args.agents}
    for name, rounds in found.items() if args.by_function else ():
        print_functions(name, rounds)
    title = f"Our Python in a round of {STEPS} steps and {UPDATES} updates: the median of {ROUNDS} rounds (the most)"
    print_header(title, "Agent", "Files", "Calls")
    for name, rounds in found.items():
        files = [len({code.co_filename for code in calls}) for calls in rounds]
        totals = [calls.total() for calls in rounds]
        print_row(name, *(f"{statistics.median_high(each):,} ({max(each):,})" for each in (files, totals)))


if __name__ == "__main__":
    main()
