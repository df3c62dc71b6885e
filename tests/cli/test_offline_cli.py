"""A dataset and no environment, from the command line."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import (
    ROOT,
    SHORT,
    Command,
    assert_same_weights,
    metrics,
    refused,
    result,
    train,
    train_on_two_ranks,
    wait_for,
)
from gymnasium import spaces
from offline_toys import places, recorded

from rl_data import NStepBuffer, export_minari, load_agent

pytestmark = pytest.mark.slow
OFFLINE = ["env=none", "demos.dataset=toy-v0", "demos.updates=20", "demos.holdout=0.25", "eval.every=10"]


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    """It has CartPole's shapes."""
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    buffer = NStepBuffer()
    buffer.add_demonstrations(recorded(width=4), info_keys=["cost"])
    shutil.copytree(
        export_minari(buffer, "toy-v0", spaces.Box(-torch.inf, torch.inf, (4,)), spaces.Discrete(2)), "toy-v0"
    )


def test_train_resume_inspect_report_and_eval():
    steady = [*OFFLINE, "agent.final_lr=null", "env.info_keys=[cost]", "buffer.storage=memmap"]
    assert "Finished after 0 steps and 20 updates" in train("runs/whole", *steady)
    assert result("runs/whole")["eval_return"] is None
    assert [row["updates"] for row in metrics("runs/whole") if row["val/loss"]] == ["10", "20"]
    train("runs/parts", *steady, "trainer.max_steps=13")
    Command("resume=runs/parts", "trainer.max_steps=-1").wait()
    assert_same_weights("runs/whole", "runs/parts")
    assert load_agent("runs/whole").action_space == spaces.Discrete(2)

    shown = Command("inspect", "runs/whole").wait()
    assert "which the checkpoint leaves in their dataset" in shown
    assert "cost" in shown
    assert "final val/loss" in Command("report", "runs", "--metric", "val/loss").wait()
    assert "no run has logged eval/final_return" in refused("report", "runs")
    assert "mean return" in Command("eval", "runs/whole", "--env", "CartPole-v1", "--episodes", "2").wait()
    assert "name one with --env" in refused("eval", "runs/whole")
    assert "obs has the shape [4] in the run, but [6]" in refused("eval", "runs/whole", "--env", "Acrobot-v1")


def test_a_killed_memmap_run_leaves_no_copy_of_its_dataset_once_it_has_finished():
    settings = *OFFLINE, "buffer.storage=memmap", "agent.final_lr=null", "checkpoint.every=10"
    settings += ("buffer.directory=run/buffer",)  # Without one, the dataset's file has no name.
    command = *SHORT, *settings, "resume=auto", "hydra.run.dir=run"
    for _ in range(2):
        before = len(metrics("run"))
        killed = Command(*command, "demos.updates=1e8")
        wait_for(lambda before=before: len(metrics("run")) > before + 2)
        killed.process.kill()
        killed.wait(-signal.SIGKILL)
        assert list(Path("run/buffer").glob("*.bin"))
    updates = int(metrics("run")[-1]["updates"]) + 20
    # A real interpreter, because a forked `Command` skips the exit handlers.
    subprocess.run([sys.executable, ROOT / "train.py", *command, f"demos.updates={updates}"], check=True)
    assert result("run")["updates"] == updates and not Path("run/earlier-runs").exists()
    assert not list(Path("run/buffer").glob("*"))


def test_a_finished_run_goes_on_online():
    train("run", *OFFLINE)
    online = ["env=cartpole", "total_steps=64", "warmup_steps=0", "num_envs=2", "updates=1", "demos.share=0.5"]
    Command("resume=run", *online, "eval.every=32").wait()
    assert (result("run")["env_steps"], result("run")["updates"]) == (64, 20 + 64 // (2 * 8))
    assert [row["env_steps"] for row in metrics("run") if row["eval/return"]] == ["32", "64"]
    assert "cannot resume" in refused("resume=run", "env.id=CartPole-v0")


def test_two_ranks_share_the_split_draw_apart_and_resume_exactly():
    own = ["agent._target_=offline_toys.Validating", "~agent.hidden", "+callbacks.traces._target_=offline_toys.Traces"]
    for folder, more in (("whole", []), ("parts", ["trainer.max_steps=13"])):
        train_on_two_ranks(folder, *OFFLINE, *own, "sampler=prioritized", *more)
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert (first["held_out"], first["val"], first["weight"]) == (second["held_out"], second["val"], second["weight"])
    assert not torch.equal(first["obs"], second["obs"])
    for each in (first, second):
        assert not {number for number, _ in places(each["obs"][:, :3])} & set(each["held_out"])
    train_on_two_ranks("parts", *OFFLINE, *own, "sampler=prioritized", "resume=auto", "trainer.max_steps=-1")
    assert_same_weights("whole", "parts")
    shown = Command("inspect", "parts").wait()
    assert "Demonstrations of rank 1" in shown
    assert "priority" in shown


def test_refusals():
    assert "needs demos.dataset and demos.updates" in refused("env=none", "demos.dataset=toy-v0")
    assert "has no 'cots'" in refused(*OFFLINE, "env.info_keys=[cots]")
    assert "demos.holdout has no effect" in refused("demos.holdout=0.1")


def test_the_releases_run_with_demonstrations_is_inspected():
    assert "Demonstrations: " in Command("inspect", str(ROOT / "tests/fixtures/format1/demonstrations")).wait()
