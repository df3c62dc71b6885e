"""IQL (Kostrikov et al. 2021, "Offline Reinforcement Learning with Implicit Q-Learning")."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from rl_data.agents.base import Agent, Outputs
from rl_data.agents.distributions import legal_actions, policy_for
from rl_data.agents.networks import MLP, Critics, Encoder, Keys, Target, observation_groups, select
from rl_data.batch import Transitions
from rl_data.nest import Nest
from rl_data.settings import positive, within


class IQL(Agent):
    """Minimises L_V + L_Q + L_pi, which share no weights. See `Agent` for the other options.

        u = min Q_target(s, a) - V(s)
        L_V = |tau - 1(u < 0)| * u ** 2
        L_Q = the sum over both critics of (returns + discount * V(s') - Q(s, a)) ** 2
        L_pi = -min(exp(beta * u), cap) * log pi(a | s)

    Q is evaluated only at the actions in the data, so the same loss works offline and online.

    Args:
        hidden: the layer sizes of the actor, of V, and of each critic.
        actor_obs: the keys of a Dict observation that the actor reads. None is every key, except a global state that
            `critic_obs` names.
        critic_obs: the keys that V and the critics read.
        expectile: the paper's tau. At 0.5, V is the value of the data's policy; towards 1, of its best actions.
        beta: the inverse temperature. A good value depends on the rewards' scale. 0 is behaviour cloning.
        cap: the largest weight of an action.
        tau: how far the target critics move at each update.
        log_std: the initial log standard deviation of Box actions.
    """

    learns_from = ("nstep",)
    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden: Sequence[int] = (256, 256),
        actor_obs: Keys = None,
        critic_obs: Keys = None,
        expectile: float = 0.7,
        beta: float = 3.0,
        cap: float = 100.0,
        tau: float = 0.005,
        log_std: float = 0.0,
        lr: float = 3e-4,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **options)
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.expectile = within("expectile", expectile)
        self.beta = within("beta", beta, 0, math.inf)
        self.cap = positive("cap", cap)
        self.tau = within("tau", tau)
        if log_std and not isinstance(action_space, Box):
            self.unused_options["log_std"] = "on discrete actions"

        self.actor_keys, critic_keys = observation_groups(actor_obs, critic_obs, observation_space)
        self.policy = policy_for(action_space, log_std)
        actor_encoder = Encoder(observation_space, self.actor_keys)
        self.actor = nn.Sequential(actor_encoder, MLP(actor_encoder.size, hidden, self.policy.size))
        v_encoder = Encoder(observation_space, critic_keys)
        self.v = nn.Sequential(v_encoder, MLP(v_encoder.size, hidden, 1))
        self.action_encoder = Encoder(action_space)  # Discrete actions enter Q as one-hot vectors.
        self.critics = Critics(observation_space, self.action_encoder.size, hidden, critic_keys)
        self.target = Target(self.critics)

    def choose(self, obs: Nest, state: None, explore: bool) -> dict[str, Nest]:
        """An `action` `[B, ...]`: sampled from pi if `explore`, and otherwise the likeliest."""
        s = self.see(select(obs, self.actor_keys))
        action, _ = self.policy.sample(self.actor(s), legal_actions(obs), explore)
        return {"action": action}

    @torch.no_grad()
    def value(self, obs: Nest, state: None = None) -> Tensor:
        """V `[B]` of `obs` `[B, ...]`."""
        V: Tensor = self.v(self.see(obs))
        return V[:, 0]

    def loss(self, batch: Transitions) -> Outputs:
        """The loss, each row's absolute TD error `[B]` as its `priority`, and the diagnostics."""
        self.require_one_reward(batch)
        s = self.see(batch.obs)
        a = self.action_encoder(batch.action)
        V = self.v(s)[:, 0]
        u = self.target.network(self.target.network.encoder(s), a).amin(-1) - V
        L_V = (batch.weight * torch.where(u < 0, 1 - self.expectile, self.expectile) * u.square()).mean()

        y = batch.returns + batch.discount * self.value(batch.next_obs)
        q = self.critics(self.critics.encoder(s), a)
        delta = y[:, None] - q
        L_Q = (batch.weight * delta.square().sum(-1)).mean()

        w = (self.beta * u.detach()).exp().clamp(max=self.cap)
        log_pi, entropy = self.policy.score(self.actor(s), legal_actions(batch.obs), batch.action)
        L_pi = -(batch.weight * w * log_pi).mean()
        return {
            "loss": L_V + L_Q + L_pi,
            "priority": delta.detach().abs().mean(-1),
            "value_loss": L_V,
            "critic_loss": L_Q,
            "actor_loss": L_pi,
            "q": q.detach().mean(),
            "v": V.detach().mean(),
            "action_weight": w.mean(),
            "entropy": entropy.detach().mean(),
        }

    def after_update(self, updates_done: int) -> None:
        """Move the target critics."""
        self.target.follow(self.tau)
