"""SB3's DQN as a user would write it: a plain LightningModule, with nothing of the reference agents."""

import copy
from typing import Any

import lightning as L
import torch
from torch import nn


class PlainDQN(L.LightningModule):
    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.actions = int(action_space.n)
        hidden = nn.Linear(observation_space.shape[0], 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
        self.q = nn.Sequential(*hidden, nn.Linear(256, self.actions))
        self.target = copy.deepcopy(self.q).requires_grad_(False)

    def act(self, obs: torch.Tensor, state: None, explore: bool) -> torch.Tensor:
        epsilon = max(0.04, 1 - 6 * self.trainer.datamodule.progress) if explore else 0.0
        greedy = self.q(obs).argmax(-1)
        return torch.where(
            torch.rand(len(obs), device=self.device) < epsilon, torch.randint_like(greedy, self.actions), greedy
        )

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        if self.global_step % 128 == 0:
            self.target.load_state_dict(self.q.state_dict())
        y = batch.returns + batch.discount * self.target(batch.next_obs).amax(-1)
        return nn.functional.smooth_l1_loss(self.q(batch.obs).gather(1, batch.action[:, None])[:, 0], y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.q.parameters(), 2.3e-3)
