"""The lower bounds in pyproject.toml are true.

The slow test installs exactly those versions in `.venv-lowest`, once. On Linux that takes about 5 GB, because PyPI's
torch is a CUDA build. The extras are not part of it.
"""

import json
import os
import shutil
import subprocess
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / ".venv-lowest"
DISK_NEEDED = 12 * 10**9  # Downloads and what they unpack to.
RUNS = {
    "dqn": "sampler=prioritized warmup_steps=32 updates=2 buffer.capacity=1000",
    "ppo": "buffer=rollout passes=1 collect_steps=16 agent.normalize_obs=true",
    "sac": "experiment=sac_pendulum num_envs=4 collect_steps=8 warmup_steps=32",
}


def lowest_versions():
    pins = []
    for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(text)
        bounds = [part.version for part in requirement.specifier if part.operator == ">="]
        assert bounds, f"{text} needs a lower bound"
        pins.append(f"{requirement.name}=={bounds[0]}")
    return pins


def python(*arguments):
    # A cache of its own, or the two releases of numba would keep replacing each other's kernels.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": str(HOME / "numba")}
    done = subprocess.run([HOME / "bin/python", *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(pins):
    installed = HOME / "installed.txt"
    if installed.exists() and installed.read_text().split() == pins:
        return
    if shutil.disk_usage(ROOT).free < DISK_NEEDED:
        pytest.skip(f"installing the lowest versions needs {DISK_NEEDED // 10**9} GB of free disk")
    venv.create(HOME, with_pip=True, symlinks=True)
    python("-m", "pip", "install", "--quiet", "--no-cache-dir", "--no-compile", *pins)
    installed.write_text("\n".join(pins))


def test_every_dependency_has_a_lower_bound():
    assert lowest_versions()


@pytest.mark.slow
def test_runs_train_resume_and_evaluate_on_the_lowest_versions():
    install(lowest_versions())
    short = "trainer.accelerator=cpu", "agent.hidden=[8]", "eval.episodes=1", "total_steps=128"
    for name, overrides in RUNS.items():
        python("-m", "rl_data", *overrides.split(), *short, f"hydra.run.dir={name}")
        python("-m", "rl_data", f"resume={name}", "total_steps=256")
        assert json.loads(Path(name, "result.json").read_text())["env_steps"] == 256
        assert "mean return" in python("-m", "rl_data", "eval", name, "--episodes", "1")
    assert "Curves" in python("-m", "rl_data", "report", ".")
