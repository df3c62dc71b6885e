"""Soft Actor-Critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_data.agents.base import Agent, Outputs, Target
from rl_data.agents.mlp import MLP
from rl_data.agents.networks import Encoder
from rl_data.agents.policies import gaussian_log_prob
from rl_data.batch import Transitions
from rl_data.nest import Nest
from rl_data.settings import SettingError, positive, within


class Critics(nn.Module):
    def __init__(self, space: Any, actions: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.encoder = Encoder(space)
        self.first, self.second = (MLP(self.encoder.size + actions, hidden, 1) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """Both Q values, `[B, 2]`."""
        x = torch.cat([features, action], -1)
        return torch.cat([self.first(x, frozen), self.second(x, frozen)], -1)


class SAC(Agent):
    """The networks work on actions in [-1, 1]. The three losses share no weights, so one backward pass serves all.

    Args:
        tau: how far the target critics move at each update.
        target_entropy: defaults to minus the number of action dimensions.
    """

    learns_from = ("nstep",)
    centre: Tensor
    reach: Tensor

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden: Sequence[int] = (256, 256),
        lr: float = 3e-4,
        tau: float = 0.005,
        temperature: float = 1.0,
        target_entropy: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **options)
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        if not isinstance(action_space, spaces.Box):
            raise SettingError(f"SAC needs Box actions, but env has {action_space}: use agent=dqn or buffer=rollout")
        if not action_space.is_bounded():
            raise SettingError(f"SAC needs finite action bounds, but env has {action_space}: use buffer=rollout")
        low, high = (np.ravel(bound).astype(np.float64) for bound in (action_space.low, action_space.high))
        self.register_buffer("centre", torch.tensor((high + low) / 2).float(), persistent=False)
        self.register_buffer("reach", torch.tensor((high - low) / 2).float().clamp(min=1e-30), persistent=False)
        self.tau, self.target_entropy = within("tau", tau), -len(low) if target_entropy is None else target_entropy
        self.critics = Critics(observation_space, len(low), hidden)
        self.target = Target(self.critics)
        self.actor = MLP(self.critics.encoder.size, hidden, 2 * len(low))
        self.log_temperature = nn.Parameter(torch.tensor(math.log(positive("temperature", temperature))))

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(features).chunk(2, -1)
        log_std, noise = log_std.clamp(-20, 2), torch.randn_like(mean)
        raw = mean + log_std.exp() * noise
        # log(1 - tanh(raw)**2), in a form that stays finite.
        squash = 2 * (math.log(2) - raw - F.softplus(-2 * raw))
        return raw.tanh(), gaussian_log_prob(noise, log_std + squash)

    def act(self, obs: Nest, state: None = None, explore: bool = False) -> dict[str, Any]:
        result = super().act(obs, state, explore)
        if explore and self.data and self.data.warming_up:
            uniform = 2 * torch.rand_like(result["action"]).flatten(1) - 1
            result["action"] = (self.centre + self.reach * uniform).view_as(result["action"])
        return result

    def choose(self, obs: Nest, state: None, explore: bool) -> dict[str, Any]:
        mean, log_std = self.actor(self.critics.encoder(self.see(obs))).chunk(2, -1)
        raw = mean + log_std.clamp(-20, 2).exp() * torch.randn_like(mean) if explore else mean
        return {"action": (self.centre + self.reach * raw.tanh()).view(len(raw), *self.action_space.shape)}

    @torch.no_grad()
    def value(self, obs: Nest, state: None = None) -> Tensor:
        seen, target = self.see(obs), self.target.network
        action, log_prob = self.sample(self.critics.encoder(seen))
        return target(target.encoder(seen), action).amin(-1) - self.log_temperature.exp() * log_prob

    def loss(self, batch: Transitions) -> Outputs:
        features = self.critics.encoder(self.see(batch.obs))
        taken = (batch.action.reshape(len(features), -1).float() - self.centre) / self.reach
        target = batch.returns + batch.discount * self.value(batch.next_obs)
        errors = self.critics(features, taken) - target[:, None]
        critic_loss = (batch.weight[:, None] * errors.square()).mean()

        # Only the critics train the encoder, and the actor's loss leaves their weights alone.
        features, temperature = features.detach(), self.log_temperature.detach().exp()
        action, log_prob = self.sample(features)
        actor_loss = (temperature * log_prob - self.critics(features, action, frozen=True).amin(-1)).mean()
        temperature_loss = -self.log_temperature * (log_prob.detach().mean() + self.target_entropy)
        return {
            "loss": critic_loss + actor_loss + temperature_loss,
            "priority": errors.detach().abs().mean(-1),
            "critic_loss": critic_loss,
            "temperature": temperature,
        }

    def after_update(self, updates_done: int) -> None:
        self.target.follow(self.tau)
