"""RLPD (Ball et al. 2023): SAC that draws half of each batch from a dataset, and updates its critics many times a step.

python examples/record_mixed.py
python examples/rlpd.py
"""

import argparse
import copy

import lightning as L
import torch
from torch import nn
from torch.distributions import Normal

from rl_data import Draw, NStep, NStepBuffer, RLDataModule, returns


class Ensemble(nn.Module):
    """Q `[members, B]`. Layer normalisation bounds the values of actions that the data lacks."""

    def __init__(self, inputs: int, members: int = 4, width: int = 64):
        super().__init__()
        shapes = (inputs, width), (width, width), (width, 1)
        self.weights = nn.ParameterList(torch.randn(members, i, o) / i**0.5 for i, o in shapes)
        self.biases = nn.ParameterList(torch.randn(members, 1, o) / i**0.5 for i, o in shapes)

    def forward(self, obs, action):
        x = torch.cat([obs, action], -1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            output = x @ weight + bias
            x = nn.functional.layer_norm(output, output.shape[-1:]).relu()
        return output[..., 0]


class RLPD(L.LightningModule):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.automatic_optimization = False
        (inputs,), (self.actions,) = observation_space.shape, action_space.shape
        self.limit = float(action_space.high.max())
        layers = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2 * self.actions)
        self.actor = nn.Sequential(*layers)
        self.critics = Ensemble(inputs + self.actions)
        self.target = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(-3.0))

    def sample(self, obs, explore=True):
        """An action, and its log-density before it is scaled to the limit."""
        mean, log_std = self.actor(obs).chunk(2, -1)
        pi = Normal(mean, log_std.clamp(-5, 2).exp())
        u = pi.rsample() if explore else mean
        return self.limit * u.tanh(), (pi.log_prob(u) - (1 + 1e-6 - u.tanh() ** 2).log()).sum(-1)

    def act(self, obs, state, explore):
        return self.sample(obs, explore)[0]

    def training_step(self, batch, batch_idx):
        critic_optimizer, actor_optimizer = self.optimizers()
        alpha = self.log_alpha.detach().exp()
        steps = batch["critic"]  # Every field is [repeat, B, ...].
        with torch.no_grad():
            next_action, next_log_pi = self.sample(steps.next_obs)
        for i in range(len(steps.obs)):
            next_q = self.target(steps.next_obs[i], next_action[i])
            next_value = next_q[torch.randperm(len(next_q))[:2]].amin(0) - alpha * next_log_pi[i]
            y = steps.returns[i] + steps.discount[i] * next_value
            critic_loss = (self.critics(steps.obs[i], steps.action[i]) - y).square().mean()
            self.optimize(critic_optimizer, critic_loss)
            for target, online in zip(self.target.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(online.detach(), 0.02)

        obs = batch["actor"].obs
        action, log_pi = self.sample(obs)
        actor_loss = (alpha * log_pi - self.critics(obs, action).mean(0)).mean()
        alpha_loss = self.log_alpha * (self.actions / 2 - log_pi.detach().mean())
        self.optimize(actor_optimizer, actor_loss + alpha_loss)
        return {"critic_loss": critic_loss.detach(), "actor_loss": actor_loss.detach()}

    def optimize(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        groups = self.critics.parameters(), [*self.actor.parameters(), self.log_alpha]
        return [torch.optim.Adam(group, lr=3e-3, fused=True) for group in groups]


def main(total_steps: int = 1000, seed: int = 0, share: float = 0.5) -> None:
    L.seed_everything(seed)
    draws = {
        "critic": Draw(128, NStep(1, 0.98, [returns.Scale(0.1)]), share=share, repeat=5),
        "actor": Draw(128, share=share),
    }
    data = RLDataModule("Pendulum-v1", NStepBuffer(30_000), draws=draws, total_steps=total_steps, seed=seed)
    data.add_dataset("pendulum/mixed-v0")
    agent = RLPD(data.observation_space, data.action_space)
    L.Trainer(max_epochs=-1, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(agent, data)
    print(f"return: {data.evaluate(agent, final=True):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=0.5, help="the dataset's part of each batch")
    main(**vars(parser.parse_args()))
