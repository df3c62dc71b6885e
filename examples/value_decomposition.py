"""VDN (Sunehag et al. 2018): a team's Q is the sum of its members' Qs, learned from the team's reward.

With `teams=True` a row is a step of the whole team, and `present` says who was in it.

python examples/value_decomposition.py
"""

import argparse
import copy

import lightning as L
import mpe2  # noqa: F401  It registers its tasks.
import pettingzoo
import torch
from torch import nn

from rl_data import NStep, NStepBuffer, RLDataModule


def team_q(network, obs, action):
    """`[B]`: the sum of the Qs of the members that are present, for their actions `[B, agents]`."""
    own = network(obs["obs"]).gather(-1, action[..., None])[..., 0]
    return (own * obs["present"]).sum(-1)


class VDN(L.LightningModule):
    def __init__(self, observation_space, action_space):
        super().__init__()
        inputs = observation_space["obs"].shape[-1]
        actions = int(action_space.nvec[0])
        self.q = nn.Sequential(
            nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, actions)
        )
        self.target = copy.deepcopy(self.q).requires_grad_(False)

    def act(self, obs, state, explore):
        """Actions `[B, agents]`: each member chooses alone."""
        q = self.q(obs["obs"])
        greedy = q.argmax(-1)
        epsilon = max(0.05, 1 - 3 * self.trainer.datamodule.progress) if explore else 0
        at_random = torch.rand(greedy.shape, device=self.device) < epsilon
        return torch.where(at_random, torch.randint_like(greedy, q.shape[-1]), greedy)

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            for target, online in zip(self.target.parameters(), self.q.parameters(), strict=True):
                target.lerp_(online, 0.02)
            best = self.q(batch.next_obs["obs"]).argmax(-1)
            y = batch.returns + batch.discount * team_q(self.target, batch.next_obs, best)
        return nn.functional.mse_loss(team_q(self.q, batch.obs, batch.action), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.q.parameters(), lr=1e-3, fused=True)


def spread():
    return pettingzoo.make("parallel", "mpe/simple_spread-v4")


def main(total_steps: int = 60_000, seed: int = 0, episodes: int = 100) -> None:
    L.seed_everything(seed)
    schedule = {"total_steps": total_steps, "num_envs": 8, "warmup_steps": 1000, "batch_size": 128, "updates": 2}
    data = RLDataModule(
        spread, NStepBuffer(100_000), NStep(3, 0.9), teams=True, seed=seed, eval_episodes=episodes, **schedule
    )
    agent = VDN(data.observation_space, data.action_space)
    L.Trainer(max_epochs=-1, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(agent, data)
    print(f"return: {data.evaluate(agent, final=True):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
