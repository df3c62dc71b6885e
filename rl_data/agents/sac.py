"""Soft Actor-Critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from rl_data.agents.base import Agent, Outputs
from rl_data.agents.distributions import gaussian_log_prob
from rl_data.agents.networks import MLP, Encoder, Target
from rl_data.batch import Transitions
from rl_data.nest import Nest
from rl_data.settings import SettingError, positive, within


class Critics(nn.Module):
    """Two Q networks, and the encoder that they and the actor read."""

    def __init__(self, space: Space[Any], actions: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.encoder = Encoder(space)
        self.first = MLP(self.encoder.size + actions, hidden, 1)
        self.second = MLP(self.encoder.size + actions, hidden, 1)

    def forward(self, features: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """Both Q values, `[B, 2]`. With `frozen`, gradients reach the inputs but not the weights."""
        x = torch.cat([features, action], -1)
        return torch.cat([_frozen(q, x) if frozen else q(x) for q in (self.first, self.second)], -1)


def _frozen(network: nn.Module, x: Tensor) -> Tensor:
    constants = {name: weight.detach() for name, weight in network.named_parameters(remove_duplicate=False)}
    output: Tensor = torch.func.functional_call(network, constants, x, tie_weights=False)
    return output


class SAC(Agent):
    """Minimises J_Q + J_pi + J_alpha, which share no weights. See `Agent` for the optimizer's options.

        V(s) = min Q_target(s, a) - alpha * log pi(a | s), where a is drawn from pi(. | s)
        J_Q = the mean over both critics of (Q(s, a_taken) - returns - discount * V(s')) ** 2
        J_pi = alpha * log pi(a | s) - min Q(s, a)
        J_alpha = -log(alpha) * (log pi(a | s) + target_entropy)

    The networks work on actions in [-1, 1].

    Args:
        hidden: the layers of the actor, and of each critic.
        tau: how far the target critics move at each update.
        temperature: where alpha starts.
        target_entropy: defaults to minus the number of action dimensions.
    """

    learns_from = ("nstep",)
    centre: Tensor
    reach: Tensor

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden: Sequence[int] = (256, 256),
        tau: float = 0.005,
        temperature: float = 1.0,
        target_entropy: float | None = None,
        lr: float = 3e-4,
        final_lr: float | None = None,
        max_grad_norm: float | None = None,
        adam_eps: float = 1e-8,
        normalize_obs: bool = False,
        compile: bool | str = False,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            lr=lr,
            final_lr=final_lr,
            max_grad_norm=max_grad_norm,
            adam_eps=adam_eps,
            normalize_obs=normalize_obs,
            compile=compile,
        )
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        if not isinstance(action_space, Box):
            raise SettingError(f"SAC needs Box actions, but env has {action_space}: use agent=dqn or buffer=rollout")
        if not action_space.is_bounded():
            raise SettingError(f"SAC needs finite action bounds, but env has {action_space}: use buffer=rollout")
        low = np.ravel(action_space.low).astype(np.float64)
        high = np.ravel(action_space.high).astype(np.float64)
        self.register_buffer("centre", torch.tensor((high + low) / 2, dtype=torch.float32), persistent=False)
        reach = torch.tensor((high - low) / 2, dtype=torch.float32).clamp(min=1e-30)
        self.register_buffer("reach", reach, persistent=False)
        self.action_shape = action_space.shape
        self.tau = within("tau", tau)
        self.target_entropy = -len(low) if target_entropy is None else target_entropy

        self.critics = Critics(observation_space, len(low), hidden)
        self.target = Target(self.critics)
        self.actor = MLP(self.critics.encoder.size, hidden, 2 * len(low))
        self.log_temperature = nn.Parameter(torch.tensor(math.log(positive("temperature", temperature))))

    def choose(self, obs: Nest, state: None, explore: bool) -> dict[str, Nest]:
        """An `action` `[B, ...]` within the space's bounds: drawn from pi if `explore`, and otherwise its centre."""
        mu, log_sigma = self.actor(self.critics.encoder(self.see(obs))).chunk(2, -1)
        u = mu + log_sigma.clamp(-20, 2).exp() * torch.randn_like(mu) if explore else mu
        return {"action": (self.centre + self.reach * u.tanh()).view(len(u), *self.action_shape)}

    def act(self, obs: Nest, state: None = None, explore: bool = False) -> dict[str, Nest]:
        """What `choose` gives, but uniform actions during the warm-up."""
        result = super().act(obs, state, explore)
        if explore and self.data and self.data.warming_up:
            uniform = 2 * torch.rand_like(result["action"]).reshape(-1, len(self.centre)) - 1
            result["action"] = (self.centre + self.reach * uniform).view_as(result["action"])
        return result

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """a = tanh(u) `[B, actions]` with u drawn from the actor's Gaussian, and log pi(a | s) `[B]`."""
        mu, log_sigma = self.actor(features).chunk(2, -1)
        log_sigma = log_sigma.clamp(-20, 2)
        noise = torch.randn_like(mu)
        u = mu + log_sigma.exp() * noise
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u) ** 2), in a form that stays finite
        return u.tanh(), gaussian_log_prob(noise, log_sigma + log_slope)

    @torch.no_grad()
    def value(self, obs: Nest, state: None = None) -> Tensor:
        """The soft value V `[B]` of `obs` `[B, ...]`, from one drawn action."""
        s = self.see(obs)
        a, log_pi = self.sample(self.critics.encoder(s))
        q: Tensor = self.target.network(self.target.network.encoder(s), a)
        return q.amin(-1) - self.log_temperature.exp() * log_pi

    def loss(self, batch: Transitions) -> Outputs:
        """The loss, the size `[B]` of each row's TD error as its `priority`, and the diagnostics."""
        s = self.critics.encoder(self.see(batch.obs))
        a_taken = (batch.action.reshape(len(s), -1).float() - self.centre) / self.reach
        y = batch.returns + batch.discount * self.value(batch.next_obs)
        q = self.critics(s, a_taken)
        delta = q - y[:, None]
        J_Q = (batch.weight[:, None] * delta.square()).mean()

        s = s.detach()  # Only the critics train the encoder.
        alpha = self.log_temperature.detach().exp()
        a, log_pi = self.sample(s)
        J_pi = (alpha * log_pi - self.critics(s, a, frozen=True).amin(-1)).mean()

        entropy = -log_pi.detach().mean()
        J_alpha = self.log_temperature * (entropy - self.target_entropy)
        return {
            "loss": J_Q + J_pi + J_alpha,
            "priority": delta.detach().abs().mean(-1),
            "critic_loss": J_Q,
            "actor_loss": J_pi,
            "q": q.detach().mean(),
            "temperature": alpha,
            "entropy": entropy,
        }

    def after_update(self, updates_done: int) -> None:
        """Move the target critics."""
        self.target.follow(self.tau, self.critics)
