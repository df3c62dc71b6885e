"""Runs the GPU tests and the GPU benchmark within eight minutes, and prints a table for the docs.

It installs nothing and needs no network. What is not installed, or does not fit in the time, is named and left out.
"""

import argparse
import importlib.util
import subprocess
import sys
import time
from importlib.metadata import version

from benchmarks import batched
from benchmarks.race import OURS, ROOT, print_header

SECONDS = 450
TEST_SECONDS = 220
NEEDED = "torch", "lightning", "numba", "gymnasium", "psutil", "threadpoolctl", "filelock"
# The most telling first, in case the time runs out.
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
VARIANTS = {"`compile=false`": [OURS], "`storage=ram`": [OURS, "--graphs", "--storage=ram"]}
SLOW_ENTRANTS = "SB3", "`storage=ram`"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny run on the CPU, to try this command itself")
    rehearse = parser.parse_args().rehearse
    deadline = time.monotonic() + SECONDS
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
    failures = _test(rehearse) + _race(rehearse, deadline)
    if failures:
        raise SystemExit("\nFAILED\n" + "\n".join(failures))


def _test(rehearse: bool) -> list[str]:
    if missing := _missing("pytest", "hypothesis"):
        return [f"The tests did not run: {sys.executable} lacks {missing}."]
    files = [f"tests/test_{name}.py" for name in TESTS]
    chosen = "gpu and cpu" if rehearse else "cuda or gpu"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", chosen, *files]
    try:
        return ["A test failed."] if subprocess.run(command, cwd=ROOT, timeout=TEST_SECONDS).returncode else []
    except subprocess.TimeoutExpired:
        return [f"The tests were stopped after {TEST_SECONDS} s."]


def _race(rehearse: bool, deadline: float) -> list[str]:
    failures = []
    envs = 8 if rehearse else 4096
    device = "cpu" if rehearse else "cuda"
    peers = {name: [name] for name, module in PEERS.items() if not _missing(module)}
    networks = list(batched.NETWORKS.items())[: 1 if rehearse else None]
    print_header(f"A PPO round: {envs:,} environments, 24 steps, 283 floats", *batched.COLUMNS)
    for number, (title, options) in enumerate(networks):
        entrants = {OURS: [OURS, "--graphs"]} | peers | (VARIANTS if number else {})
        results = {}
        for name, arguments in entrants.items():
            rounds = 6 if rehearse or name in SLOW_ENTRANTS else 22
            size = f"--envs={envs}", f"--rounds={rounds}", f"--device={device}"
            try:
                results[name] = [batched.run(*arguments, *options, *size, timeout=max(deadline - time.monotonic(), 0))]
            except subprocess.TimeoutExpired:
                failures.append(f"{name}, {title}: there was no time left.")
            except RuntimeError as error:
                failures.append(str(error))
        batched.print_results(title, results)
    for name in sorted(PEERS.keys() - peers.keys()):
        print(f"\n{name} is not installed, so it did not race.")
    return failures


def _missing(*modules: str) -> str:
    return ", ".join(name for name in modules if importlib.util.find_spec(name) is None)


if __name__ == "__main__":
    main()
