"""The command answers before its slow imports, and a report of few seeds claims no interval."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from rl_data.cli import dispatch

# Ends the process at the first attempt to import torch, with what has been flushed so far.
UNTIL_TORCH = """
import os, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "torch" and os._exit(7))
from rl_data.cli import main
main()
"""


def until_torch(command):
    done = subprocess.run([sys.executable, "-c", UNTIL_TORCH, *command.split()], capture_output=True, text=True)
    return done.returncode, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", ["", "eval", "export", "inspect", "report", "check"])
def test_help_needs_no_torch(command):
    code, output = until_torch(f"{command} --help")
    assert code == 0 and "rl-data" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, line",
    [
        ("buffer=rollout total_steps=2e3 hydra.run.dir=run", "Starting PPO on CartPole-v1 for 2,000 steps, in "),
        ("resume=run", "Opening run"),
        ("-m seed=0,1", "Checking each job"),
        ("eval run", "Opening run"),
        ("check", "Checking the environment"),
    ],
)
def test_a_command_says_what_it_starts_before_it_imports_torch(command, line):
    code, output = until_torch(command)
    assert code == 7 and output.startswith(line)


def finished_runs(gamma, scores):
    for seed, score in enumerate(scores):
        folder = Path(f"runs/{gamma}-{seed}")
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(f"gamma: {gamma}\nseed: {seed}\n")
        (folder / "metrics.csv").write_text(f"env_steps,updates,train/return\n1,1,0\n2,2,{score}\n")
        counts = {"env_steps": 2, "updates": 2, "seconds": 1.0}
        (folder / "result.json").write_text(json.dumps(counts | {"eval_return": score, "best_eval_return": score}))


@pytest.mark.slow
def test_fewer_than_five_seeds_show_their_range(capsys):
    finished_runs(0.5, [0, 10, 20, 1000])
    dispatch(["report", "runs"])
    output = capsys.readouterr().out
    assert "15.0  0.0 to 1000.0 (range)" in output and "interval" not in output
    finished_runs(0.9, [0, 10, 20, 30, 1000])
    dispatch(["report", "runs"])
    few, many = csv.DictReader(Path("runs/report.csv").read_text().splitlines())
    assert (few["spread"], many["spread"]) == ("range", "95% interval") and 0 < float(many["low"]) < 20
