"""Runs the GPU tests and the GPU benchmarks within eight minutes, and prints tables for the docs.

It installs nothing and needs no network. What is not installed, or does not fit in the time, is named and left out.
The entrants of a race start and compile side by side, and are then timed one at a time.
"""

import argparse
import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import IO

from benchmarks.race import OURS, READY, ROOT, print_header, print_row, python, train, train_sb3
from benchmarks.speed import batched_ppo, whole_runs

SECONDS = 460
TEST_SECONDS = 180
NEEDED = "torch", "lightning", "numba", "gymnasium", "psutil", "threadpoolctl", "filelock"
# The most important first, in case the time runs out.
TESTS = (
    "gpu",
    "agents",
    "store",
    "returns",
    "rounds_in_place",
    "nstep_buffer",
    "on_policy_buffers",
    "sequence_buffer",
    "priorities",
    "datamodule",
    "resume",
)
PEERS = {"rsl_rl": "rsl_rl", "SB3": "stable_baselines3"}
FASTEST = ["--compile=true", "--bf16"]
ENTRANTS = {
    OURS: [OURS],
    "rl_data, compiled, bf16": [OURS, *FASTEST],
    "rl_data, the simulator not captured": [OURS, "--uncapturable"],
    "rsl_rl": ["rsl_rl"],
    "rsl_rl, compiled, bf16": ["rsl_rl", *FASTEST],
}
SMALL, LARGE = batched_ppo.NETWORKS
PPO_ROUND = "A PPO round of 24 steps, and 5 passes of 4 batches"
RACES = [  # The title, the networks, their options, the rounds to time, and further entrants.
    (
        "A SAC round of 1 step and 8 updates; rsl_rl with its graphs",
        "256-256",
        ["--sac", "--hidden", "256", "256"],
        200,
        {},
    ),
    (PPO_ROUND, SMALL, batched_ppo.NETWORKS[SMALL], 20, {"`compile=false`": [OURS, "--compile=false"], "SB3": ["SB3"]}),
    (PPO_ROUND, LARGE, batched_ppo.NETWORKS[LARGE], 20, {}),
]
WARM_UP_ROUNDS = 8


class Check:
    """Runs the sections. `failures` gets a line for each one that failed or ran out of time."""

    def __init__(self, rehearse: bool) -> None:
        self.rehearse = rehearse
        self.device = "cpu" if rehearse else "cuda"
        self.envs = 8 if rehearse else 4096
        self.deadline = time.monotonic() + SECONDS
        self.absent = [name for name, module in PEERS.items() if _missing(module)]
        self.failures: list[str] = []

    def test(self) -> None:
        missing = _missing("pytest", "hypothesis")
        tester = ROOT / ".venv/bin/python" if missing else Path(sys.executable)  # The peers' environment lacks them.
        if not tester.exists():
            return self.failures.append(f"The tests did not run: {sys.executable} lacks {missing}.")
        files = [next(ROOT.glob(f"tests/**/test_{name}.py")) for name in TESTS]
        chosen = "gpu and cpu" if self.rehearse else "cuda or gpu"
        command = [tester, "-m", "pytest", "-q", "--tb=short", "-k", chosen, *files]
        with self._section("The tests"):
            if subprocess.run(command, cwd=ROOT, timeout=TEST_SECONDS).returncode:
                raise RuntimeError("one failed.")

    def race(self, title: str, networks: str, options: list[str], rounds: int, more: dict[str, list[str]]) -> None:
        print_header(f"{title}: {self.envs:,} environments, 283 floats", *batched_ppo.COLUMNS)
        results = {}
        with contextlib.ExitStack() as stack:
            started = {
                name: stack.enter_context(self._entrant([*arguments, *options], rounds))
                for name, arguments in (ENTRANTS | more).items()
                if arguments[0] not in self.absent
            }
            for process, _ in started.values():
                next((line for line in process.stdout if line.strip() == READY), None)
            for name, (process, errors) in started.items():
                with self._section(f"{name}, {networks}"):
                    with contextlib.suppress(BrokenPipeError):  # It has failed already.
                        process.stdin.close()
                    output = process.stdout.read()
                    if process.wait():
                        errors.seek(0)
                        raise RuntimeError(errors.read()[-3000:] if self._seconds_left() else "there was no time left.")
                    results[name] = [json.loads(output.splitlines()[-1])]
        batched_ppo.print_results(networks, results)
        for name, [result] in results.items():
            if result["eager"] and not self.rehearse and name != "`compile=false`":
                print(f"\n{name} ran these parts eagerly: {result['eager']}")

    def add_and_draw(self) -> None:
        with self._section("Adding and drawing"):
            size = f"--envs={self.envs}", f"--device={self.device}"
            print(python("-m", "benchmarks.speed.device_buffer", *size, timeout=self._seconds_left()), end="")

    def whole_runs(self) -> None:
        if missing := _missing("hydra"):
            return self.failures.append(f"The whole runs were left out: {sys.executable} lacks {missing}.")
        print_header(
            "Whole runs, once each, with starting the device", "Experiment", "Steps", "rl_data, s", "SB3, s", "Speed"
        )
        place = f"trainer.accelerator={self.device}", "eval.episodes=1"
        with self._section("Whole runs"):
            train(*place, "total_steps=1100", timeout=self._seconds_left())  # Fills numba's cache on disk.
            for experiment, tiny in ("dqn_cartpole", 1024), ("sac_pendulum", 110):
                steps = tiny if self.rehearse else whole_runs.SHORT[experiment]
                runs = [train(f"experiment={experiment}", f"total_steps={steps}", *place, timeout=self._seconds_left())]
                if "SB3" not in self.absent:
                    runs.append(
                        train_sb3(experiment, str(steps), f"--device={self.device}", timeout=self._seconds_left())
                    )
                if len(work := {(run["env_steps"], run["updates"]) for run in runs}) > 1:
                    raise RuntimeError(f"the entrants' steps and updates differ in {experiment}: {work}")
                seconds = [run["seconds"] for run in runs]
                speed = [f"{theirs / seconds[0]:.2f}x" for theirs in seconds[1:]] or ["", ""]
                print_row(experiment, f"{steps:,}", *(f"{each:.1f}" for each in seconds), *speed)

    def _seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    @contextlib.contextmanager
    def _section(self, name: str) -> Iterator[None]:
        try:
            yield
        except subprocess.TimeoutExpired:
            self.failures.append(f"{name}: there was no time left.")
        except RuntimeError as error:
            self.failures.append(f"{name}: {error}")

    @contextlib.contextmanager
    def _entrant(self, arguments: list[str], rounds: int) -> Iterator[tuple[subprocess.Popen[str], IO[str]]]:
        """Start a process that warms up, then waits until its stdin closes. Returns it and its stderr file."""
        warm_up, rounds = (1, 5) if self.rehearse or arguments[0] == "SB3" else (WARM_UP_ROUNDS, rounds)
        command = [sys.executable, "-m", "benchmarks.peers.batched_run", *arguments, f"--envs={self.envs}"]
        command += [f"--device={self.device}", f"--wait-after={warm_up}", f"--rounds={warm_up + rounds}"]
        if self.rehearse:  # On a CPU, torch.compile takes minutes.
            command.append("--compile=auto")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(command, cwd=ROOT, stderr=errors, **pipes) as process,
        ):
            alarm = threading.Timer(self._seconds_left(), process.kill)
            alarm.start()
            try:
                yield process, errors
            finally:
                alarm.cancel()
                process.kill()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny run on the CPU, to try this command itself")
    rehearse = parser.parse_args().rehearse
    check = Check(rehearse)
    if missing := _missing(*NEEDED):
        raise SystemExit(
            f"{sys.executable} lacks {missing}. Nothing was checked. Name another Python, with make gpu-check "
            "PYTHON=..., or put a folder that has them on PYTHONPATH."
        )
    import torch

    if not (rehearse or torch.cuda.is_available()):
        raise SystemExit(f"There is no GPU: torch {torch.__version__} finds no CUDA device. Nothing was checked.")
    place = "A rehearsal on the CPU" if rehearse else torch.cuda.get_device_name()
    print(f"{place}; torch {torch.__version__}, Lightning {version('lightning')}\n", flush=True)
    check.test()
    for race in RACES[: 2 if rehearse else None]:
        check.race(*race)
    check.whole_runs()
    check.add_and_draw()
    for name in check.absent:
        print(f"\n{name} is not installed, so it did not race.")
    if check.failures:
        raise SystemExit("\nFAILED\n" + "\n".join(check.failures))


def _missing(*modules: str) -> str:
    return ", ".join(name for name in modules if importlib.util.find_spec(name) is None)


if __name__ == "__main__":
    main()
