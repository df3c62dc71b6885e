"""With `background=True` a copy of the agent acts. It follows the learner, or the run is refused."""

import lightning as L
import pytest
import torch

from rl_data import NStep, NStepBuffer, RLDataModule, SettingError


class Switching(L.LightningModule):
    """Takes action 0 until its first update, and action 1 from then on."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("calls", torch.zeros(()))
        self.choice = 0

    def act(self, obs, state, explore):
        return torch.full((len(obs),), self.choice)

    def training_step(self, batch, batch_idx):
        self.choice = 1
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class CountingInAct(Switching):
    def act(self, obs, state, explore):
        self.calls += 1
        return super().act(obs, state, explore)


def fit(agent):
    sizes = {"total_steps": 8, "num_envs": 1, "collect_steps": 2, "updates": 1, "batch_size": 1, "warmup_steps": 0}
    buffer = NStepBuffer(8)
    data = RLDataModule("CartPole-v1", buffer, NStep(1, 0.9), background=True, **sizes)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(accelerator="cpu", enable_model_summary=False, **quiet).fit(agent, datamodule=data)
    return [action for episode in buffer.episodes() for action in episode["actions"].tolist()]


def test_a_plain_attribute_reaches_the_copy_one_round_late():
    assert fit(Switching()) == [0, 0, 0, 0, 1, 1, 1, 1]


def test_a_buffer_that_act_changes_is_refused():
    with pytest.raises(SettingError, match="changes CountingInAct's buffer calls"):
        fit(CountingInAct())
