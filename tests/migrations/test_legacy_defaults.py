"""Runs of format 2 whose settings a new run refuses. `test_formats.py` compares the rows that they go on with."""

from pathlib import Path

import legacy_toys
import numpy as np
import pytest
import scripted
import torch
from commands import Command, checkpoint, result
from toys import make_trainer

from rl_data import EnvRecipe, NStep, NStepBuffer, RLDataModule, load_agent
from rl_data.formats import FORMAT_VERSION
from rl_data.settings import SettingError


def test_the_atari_fixture_was_paid_clipped_rewards():
    assert 0 < np.load(scripted.record_path(2, "clipped"))["returns"].max() <= 3  # Asterix pays 50 at a time.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normalized", "undeclared"])
def test_it_is_inspected_exported_and_resumed_twice(name):
    path = scripted.copy_here(2, name)
    assert "Live steps: 60" in Command("inspect", path).wait()
    assert "Wrote" in Command("export", path, "policy.pt2").wait()
    Command(f"resume={path}", "total_steps=128", "hydra.run.dir=run").wait()
    assert checkpoint("run")["rl_data_run"]["format"] == FORMAT_VERSION
    Command("resume=run", "total_steps=160", "env.vector=sync").wait()
    assert result("run")["env_steps"] >= 160


def test_python_resumes_it_twice_with_the_program_that_a_new_run_refuses():
    env = EnvRecipe(legacy_toys.Undeclared, {"workers": 3})

    def fit(total_steps, ckpt_path):
        settings = {"collect_steps": 8, "updates": 3, "batch_size": 4, "warmup_steps": 16, "eval_episodes": 2}
        data = RLDataModule(env, NStepBuffer(60), NStep(3, 0.99), total_steps=total_steps, **settings)
        trainer = make_trainer()
        trainer.fit(load_agent(path).train(), datamodule=data, ckpt_path=ckpt_path)
        trainer.save_checkpoint("again.ckpt")
        return data.env_steps

    path = scripted.copy_here(2, "undeclared")
    saved = torch.load(path, weights_only=True)
    torch.save({**saved, "callbacks": {}}, "python.ckpt")
    assert fit(128, "python.ckpt") >= 128
    assert fit(160, "again.ckpt") >= 160
    with pytest.raises(SettingError, match="declares no autoreset mode"):  # The resumes have left `env` as it was.
        fit(128, None)


@pytest.mark.slow
def test_resume_auto_takes_it_for_the_same_run():
    path = scripted.copy_here(2, "folder")
    overrides = checkpoint(path)["rl_data_run"]["overrides"]
    Command(*overrides, "resume=auto", f"hydra.run.dir={path}").wait()
    assert not Path(path, "earlier-runs").exists()
