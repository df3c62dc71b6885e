"""A user's class gets the settings that were written for it, and not those of the built-in class that it replaces."""

from pathlib import Path

import pytest
import yaml
from commands import TINY, Command, checkpoint, refused, result

from rl_data.cli import arguments
from rl_data.cli.config import to_plain
from rl_data.cli.own_classes import inherited_keys, without_inherited

HERE = __name__
EXPERIMENT = "env: {_target_: toys.Counting}\nagent: {_target_: mine.Mine, lr: 1e-3}\neval: {episodes: 1}\n"
MODULE = """
import lightning, torch

class Mine(lightning.LightningModule):
    def __init__(self, observation_space, action_space, hidden=3, lr=0.5):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(hidden))
        self.lr = lr

    def act(self, obs, state, explore):
        return torch.zeros(len(obs), dtype=torch.long)

    def training_step(self, batch, batch_idx):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)
"""


def with_defaults(observation_space, action_space, hidden=32, lr=0.5): ...


def without_defaults(observation_space, action_space, hidden): ...


def own_estimator(gamma, n=2): ...


def settings_of(*typed):
    overrides = arguments.read(list(typed)).overrides
    with arguments.composer(None, with_hydra=True) as compose:
        inherited = inherited_keys(compose, overrides, compose(overrides))
    with arguments.composer(None) as compose:
        return without_inherited(to_plain(compose(overrides)), inherited)


@pytest.mark.slow
@pytest.mark.parametrize(
    "group, target, typed, expected",
    [
        ("agent", "with_defaults", [], {}),
        ("agent", "with_defaults", ["agent.lr=1e-3"], {"lr": 1e-3}),  # It is DQN's value too.
        ("agent", "with_defaults", ["agent=sac", "~agent.hidden"], {}),
        ("agent", "without_defaults", [], {"hidden": [128, 128]}),
        ("estimator", "own_estimator", ["gamma=0.5"], {"gamma": 0.5}),
    ],
)
def test_an_own_class_keeps_its_defaults(group, target, typed, expected):
    section = settings_of(f"{group}._target_={HERE}.{target}", *typed)[group]
    assert section == {"_target_": f"{HERE}.{target}", **expected}


@pytest.mark.slow
def test_a_subclass_of_a_built_in_agent_keeps_its_settings():
    Path("variant.py").write_text("from rl_data.agents import DQN\n\nclass Variant(DQN): ...\n")
    section = settings_of("agent._target_=variant.Variant")["agent"]
    assert section == settings_of()["agent"] | {"_target_": "variant.Variant"}


@pytest.mark.slow
def test_an_experiment_file_with_own_classes_trains_resumes_and_sweeps():
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text(EXPERIMENT)
    Path("mine.py").write_text(MODULE)
    command = "--config-dir", ".", "experiment=mine", "trainer.accelerator=cpu", *TINY
    for _ in range(2):
        Command(*command, "resume=auto", "hydra.run.dir=run").wait()
    assert not Path("run/earlier-runs").exists()
    Command("resume=run", "total_steps=128").wait()
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert saved["agent"] == {"_target_": "mine.Mine", "lr": 1e-3} and "id" not in saved["env"]
    assert checkpoint("run")["state_dict"]["weight"].shape == (3,) and result("run")["env_steps"] == 128
    # The sweep's check gets past the first job, and so stops at the second.
    assert "passes=2:" in refused("-m", *command, "passes=null,2")


@pytest.mark.slow
def test_a_files_key_for_another_class_is_refused_with_the_way_out():
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text("estimator: {n: 3}")
    line = refused("--config-dir", ".", "experiment=mine", "buffer=rollout")
    assert "rl_data.GAE" in line and "'~estimator.n'" in line
