"""FastTD3 (Seo et al. 2025): TD3 with many environments, large batches and distributional twin critics, on Hover.

Each environment explores with its own noise scale, which is drawn anew for each episode. The scale is the agent's
`state`. Learning does not need it, so it is not stored, and the buffer serves single steps.

With seed 0, it reached a return of 42.9 out of 50 after 600,000 steps, in about 20 seconds on one CPU thread. Random
actions score 4.3. The networks and batches are much smaller than the paper's, which are sized for a GPU.

python examples/fast_td3.py
"""

import argparse
import copy

import lightning as L
import torch
from torch import nn

from rl_data import Draw, NStep, NStepBuffer, RLDataModule
from rl_data.collect.hover import Hover

GAMMA = 0.95
MAX_VALUE = 1 / (1 - GAMMA)  # Hover's rewards are from 0 to 1.
ATOMS = 41
MIN_NOISE, MAX_NOISE = 0.05, 0.8


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class TwinCritics(nn.Module):
    """Two distributions of the return, as logits `[2, B, ATOMS]`. Unlike the actor, the critics observe the wind."""

    def __init__(self, inputs: int):
        super().__init__()
        self.twins = nn.ModuleList(network(inputs, ATOMS) for _ in range(2))

    def forward(self, obs, action):
        inputs = torch.cat([obs["critic"], action], -1)
        return torch.stack([critic(inputs) for critic in self.twins])


def project(values, probs):
    """Split the probability of each of `values` between the two nearest atoms. All three are `[B, ATOMS]`."""
    position = (values / MAX_VALUE).clamp(0, 1) * (ATOMS - 1)
    below = position.long().clamp(max=ATOMS - 2)
    above_probs = probs * (position - below)
    return torch.zeros_like(probs).scatter_add(1, below, probs - above_probs).scatter_add(1, below + 1, above_probs)


class FastTD3(L.LightningModule):
    stores_state = False

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.automatic_optimization = False
        (actions,) = action_space.shape
        self.actor = nn.Sequential(network(observation_space["policy"].shape[0], actions), nn.Tanh())
        self.critics = TwinCritics(observation_space["critic"].shape[0] + actions)
        self.target = copy.deepcopy(self.critics).requires_grad_(False)
        self.register_buffer("atoms", torch.linspace(0, MAX_VALUE, ATOMS))

    def initial_state(self, num_envs):
        """The noise scales, `[num_envs, 1]`. An environment gets its row of a new call when its episode ends.

        To export the policy, return zeros here and draw the scales in `act`, as docs/how-to/agents.md shows.
        """
        return torch.empty(num_envs, 1, device=self.device).uniform_(MIN_NOISE, MAX_NOISE)

    def act(self, obs, state, explore):
        action = self.actor(obs["policy"])
        if explore:
            action = (action + state * torch.randn_like(action)).clamp(-1, 1)
        return {"action": action, "state": state}

    @torch.no_grad()
    def target_distribution(self, batch):
        """The Bellman target, `[B, ATOMS]`, from whichever target critic has the lower mean."""
        action = self.actor(batch.next_obs["policy"])
        action = (action + (0.1 * torch.randn_like(action)).clamp(-0.5, 0.5)).clamp(-1, 1)
        first, second = self.target(batch.next_obs, action).softmax(-1)
        probs = torch.where((first @ self.atoms < second @ self.atoms)[:, None], first, second)
        return project(batch.returns[:, None] + batch.discount[:, None] * self.atoms, probs)

    def training_step(self, batch, batch_idx):
        critic_optimizer, actor_optimizer = self.optimizers()
        log_probs = self.critics(batch.obs, batch.action).log_softmax(-1)
        critic_loss = -(self.target_distribution(batch) * log_probs).sum(-1).mean()
        self.optimize(critic_optimizer, critic_loss)
        for target, online in zip(self.target.parameters(), self.critics.parameters(), strict=True):
            target.lerp_(online.detach(), 0.1)

        if self.trainer.datamodule.updates_done % 2 == 0:
            q = self.critics(batch.obs, self.actor(batch.obs["policy"])).softmax(-1) @ self.atoms
            self.optimize(actor_optimizer, -q.amin(0).mean())
        return {"critic_loss": critic_loss.detach()}

    def optimize(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), lr=3e-3, fused=True) for part in (self.critics, self.actor)]


class RandomActions(L.LightningModule):
    def act(self, obs, state, explore):
        return torch.empty(len(obs["policy"]), 2).uniform_(-1, 1)


def main(seed: int = 0, total_steps: int = 600_000, batch_size: int = 2048) -> None:
    L.seed_everything(seed)
    schedule = {"num_envs": 1024, "updates": 2, "warmup_steps": 10_000, "total_steps": total_steps}
    draw = Draw(batch_size, NStep(1, GAMMA))
    data = RLDataModule(Hover, NStepBuffer(500_000), draws=draw, eval_episodes=1024, seed=seed, **schedule)
    agent = FastTD3(data.observation_space, data.action_space)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    L.Trainer(max_epochs=-1, devices=1, **quiet).fit(agent, data)
    print(f"random actions: {data.evaluate(RandomActions(), final=True):.1f}")
    print(f"return: {data.evaluate(agent, final=True):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
