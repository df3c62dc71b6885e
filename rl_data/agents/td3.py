"""TD3 (Fujimoto et al. 2018, "Addressing Function Approximation Error in Actor-Critic Methods")."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_data.agents.base import Agent, Outputs
from rl_data.agents.distributions import Bounds
from rl_data.agents.networks import MLP, Critics, Encoder, Keys, Target, observation_groups, select, with_frozen_weights
from rl_data.batch import Transitions
from rl_data.nest import Nest
from rl_data.settings import count, within


class TD3(Agent):
    """Minimises J_Q at every update, and J_pi at every d-th. They share no weights. See `Agent` for the other options.

        a~ = pi_target(s') + clip(epsilon, -c, c), where epsilon is drawn from N(0, sigma~)
        y = returns + discount * min Q_target(s', a~)
        J_Q = the sum over both critics of (Q(s, a) - y) ** 2
        J_pi = -Q_1(s, pi(s))

    The networks work on actions in [-1, 1], and noisy actions are clipped to that range. Noise is on that scale too.

    Args:
        hidden: the layer sizes of the actor, and of each critic.
        actor_obs: the keys of a Dict observation that the actor reads. None is every key, except a global state that
            `critic_obs` names.
        critic_obs: the keys that the critics read.
        tau: how far the target networks move at each update of the actor.
        policy_delay: d, the number of critic updates for each update of the actor.
        noise: the standard deviation of the exploration noise.
        target_noise: sigma~, the standard deviation of the target policy's smoothing noise.
        target_noise_clip: c, the limit of that noise.
    """

    learns_from = ("nstep",)
    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden: Sequence[int] = (400, 300),
        actor_obs: Keys = None,
        critic_obs: Keys = None,
        tau: float = 0.005,
        policy_delay: int = 2,
        noise: float = 0.1,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        lr: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **options)
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.bounds = Bounds(action_space, type(self).__name__)
        self.tau = within("tau", tau)
        self.policy_delay = count("policy_delay", policy_delay)
        self.noise = within("noise", noise, 0, math.inf)
        self.target_noise = within("target_noise", target_noise, 0, math.inf)
        self.target_noise_clip = within("target_noise_clip", target_noise_clip, 0, math.inf)
        self.actor_is_due = True

        self.actor_keys, critic_keys = observation_groups(actor_obs, critic_obs, observation_space)
        encoder = Encoder(observation_space, self.actor_keys)
        self.actor = nn.Sequential(encoder, MLP(encoder.size, hidden, self.bounds.size), nn.Tanh())
        self.critics = Critics(observation_space, self.bounds.size, hidden, critic_keys)
        self.target_actor = Target(self.actor)
        self.target = Target(self.critics)

    def choose(self, obs: Nest, state: None, explore: bool) -> dict[str, Nest]:
        """The `action` `[B, ...]` pi(s), within the space's bounds, and with noise if `explore`."""
        a = self.actor(self.see(select(obs, self.actor_keys)))
        if explore:
            a = (a + self.noise * torch.randn_like(a)).clamp(-1, 1)
        return {"action": self.bounds.to_space(a)}

    def act(self, obs: Nest, state: None = None, explore: bool = False) -> dict[str, Nest]:
        """The result of `choose`. During the warm-up, exploring actions are uniformly random."""
        chosen = super().act(obs, state, explore)
        at_random = explore and self.data and self.data.warming_up
        return chosen | {"action": self.bounds.uniform_like(chosen["action"])} if at_random else chosen

    @torch.no_grad()
    def value(self, obs: Nest, state: None = None) -> Tensor:
        """min Q_target(s, a~) `[B]` of `obs` `[B, ...]`."""
        s = self.see(obs)
        a = self.target_actor.network(s)
        epsilon = (self.target_noise * torch.randn_like(a)).clamp(-self.target_noise_clip, self.target_noise_clip)
        q: Tensor = self.target.network(self.target.network.encoder(s), (a + epsilon).clamp(-1, 1))
        return q.amin(-1)

    def before_update(self) -> None:
        """Decide whether this update includes the actor."""
        self.actor_is_due = (self.global_step + 1) % self.policy_delay == 0

    def loss(self, batch: Transitions) -> Outputs:
        """The loss, each row's absolute TD error `[B]` as its `priority`, and the diagnostics."""
        self.require_one_reward(batch)
        s = self.see(batch.obs)
        features = self.critics.encoder(s)
        y = batch.returns + batch.discount * self.value(batch.next_obs)
        q = self.critics(features, self.bounds.to_unit(batch.action))
        delta = q - y[:, None]
        J_Q = (batch.weight * delta.square().sum(-1)).mean()

        error = delta.detach().abs().mean(-1)
        outputs = {"priority": error, "critic_loss": J_Q, "q": q.detach().mean(), "td_error": error.mean()}
        if not self.actor_is_due:
            # DDP needs a gradient for every parameter, so the actor gets one of 0.
            return outputs | {"loss": J_Q + 0 * sum(weight.sum() for weight in self.actor.parameters())}
        J_pi = -with_frozen_weights(self.critics.first, torch.cat([features.detach(), self.actor(s)], -1)).mean()
        return outputs | {"loss": J_Q + J_pi, "actor_loss": J_pi}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Between the actor's updates, drop its zero gradient, or Adam's momentum would still move it."""
        if not self.actor_is_due:
            self.actor.zero_grad(set_to_none=True)
        super().on_before_optimizer_step(optimizer)

    def after_update(self, updates_done: int) -> None:
        """Move both target networks after each update of the actor."""
        if self.actor_is_due:
            self.target_actor.follow(self.tau)
            self.target.follow(self.tau)
