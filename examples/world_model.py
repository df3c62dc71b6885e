"""A small world model. It sees CartPole's positions but no velocities, and acts by planning with the model.

python examples/world_model.py

Sequences run across episodes, so no row is padding, and an episode's last observation is a target like any other.
Each sequence starts from the recurrent state that is stored with its first step. Updates write fresh states back.
"""

import argparse

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from torch import nn

from rl_data import Draw, NStepBuffer, RLDataModule

MEMORY = 48
CHANGE = 0.1  # The usual size of an observation's change in one step.


def positions_only() -> gym.Env:
    scale = np.array([2, 10], np.float32)
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2] * scale, space)


class WorldModel(L.LightningModule):
    def __init__(self, plans: int = 32, horizon: int = 12):
        super().__init__()
        self.plans = plans
        self.horizon = horizon
        self.cell = nn.GRUCell(3, MEMORY)
        self.head = nn.Sequential(nn.Linear(MEMORY, 64), nn.SiLU(), nn.Linear(64, 3))

    def initial_state(self, num_envs):
        return torch.zeros(num_envs, MEMORY, device=self.device)

    def advance(self, state, obs, action):
        return self.cell(torch.cat([obs, 2.0 * action[:, None] - 1], -1), state)

    def predict(self, state, obs):
        """The next observation, and the logit of termination, from the state after a step."""
        outputs = self.head(state)
        return obs + CHANGE * outputs[..., :2], outputs[..., 2]

    def act(self, obs, state, explore):
        """The first action of the random plan that is least likely to end the episode."""
        plans = torch.randint(2, (self.horizon, len(obs) * self.plans), device=self.device)
        imagined_state = state.repeat_interleave(self.plans, 0)
        imagined_obs = obs.repeat_interleave(self.plans, 0)
        risk = 0.0
        for action in plans:
            imagined_state = self.advance(imagined_state, imagined_obs, action)
            imagined_obs, end_logit = self.predict(imagined_state, imagined_obs)
            risk = risk + nn.functional.softplus(end_logit)
        action = plans[0].view(len(obs), -1).gather(1, risk.view(len(obs), -1).argmin(1, keepdim=True))[:, 0]
        if explore:
            action = torch.where(torch.rand_like(obs[:, 0]) < 0.3, torch.randint_like(action, 2), action)
        return {"action": action, "state": self.advance(state, obs, action)}

    def training_step(self, batch, batch_idx):
        rows = batch["model"]
        state = rows.state
        before, after = [], []
        for obs, action, first in zip(rows.obs, rows.action, rows.first, strict=True):
            before.append(state.masked_fill(first[:, None], 0.0))
            state = self.advance(before[-1], obs, action)
            after.append(state)
        next_obs, end_logit = self.predict(torch.stack(after), rows.obs)
        errors = ((next_obs[:-1] - rows.obs[1:]) / CHANGE).square().sum(-1)
        end_loss = nn.functional.binary_cross_entropy_with_logits(end_logit, rows.terminated.float(), reduction="none")
        loss = errors[rows.mask[:-1]].mean() + end_loss[rows.mask].mean()
        return {"loss": loss, "write": {"model": {"state": torch.stack(before)}}}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 5e-3)


def main(seed: int = 0, total_steps: int = 8_000) -> tuple[WorldModel, RLDataModule]:
    L.seed_everything(seed)
    draws = {"model": Draw(32, length=16, cross_episodes=True, last_obs=True)}
    schedule = {"num_envs": 8, "collect_steps": 4, "updates": 8, "warmup_steps": 500, "total_steps": total_steps}
    data = RLDataModule(positions_only, NStepBuffer(20_000), draws=draws, seed=seed, eval_episodes=10, **schedule)
    agent = WorldModel()
    L.Trainer(max_epochs=-1, devices=1, logger=False, enable_checkpointing=False).fit(agent, datamodule=data)
    print(f"return: {data.evaluate(agent):.1f}")
    return agent, data


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args().seed)
