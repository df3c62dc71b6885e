"""Soft Actor-Critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor, nn

from rl_data.agents.base import Agent, Outputs
from rl_data.agents.distributions import Bounds, gaussian_log_prob
from rl_data.agents.networks import MLP, Critics, Encoder, Keys, Target, observation_groups
from rl_data.agents.smooth import SmoothActor
from rl_data.batch import Transitions
from rl_data.nest import Nest
from rl_data.settings import positive, within


class SAC(Agent):
    """Minimises J_Q + J_pi + J_alpha, which share no weights. See `Agent` for the optimizer's options.

        V(s) = min Q_target(s, a) - alpha * log pi(a | s), where a is drawn from pi(. | s)
        J_Q = the mean over both critics of (Q(s, a_taken) - returns - discount * V(s')) ** 2
        J_pi = alpha * log pi(a | s) - min Q(s, a)
        J_alpha = -log(alpha) * (log pi(a | s) + target_entropy)

    The networks work on actions in [-1, 1].

    Args:
        hidden: the layer sizes of the actor, and of each critic.
        actor_obs: the keys of a Dict observation that the actor reads. None is every key, except a global state that
            `critic_obs` names.
        critic_obs: the keys that the critics read. If they differ from the actor's, the actor has its own encoder.
        tau: how far the target critics move towards the critics at each update.
        temperature: the initial alpha.
        learn_temperature: False keeps alpha constant.
        target_entropy: defaults to minus the number of action dimensions.
        smooth_steps: explore with gSDE, and resample its noise after this many steps; 0 is plain Gaussian noise.
        log_std: with `smooth_steps`, the initial log standard deviation of the noise's weights.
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
        tau: float = 0.005,
        temperature: float = 1.0,
        learn_temperature: bool = True,
        target_entropy: float | None = None,
        smooth_steps: int = 0,
        log_std: float = -3.0,
        lr: float = 3e-4,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **options)
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.bounds = Bounds(action_space, type(self).__name__)
        self.tau = within("tau", tau)
        entropy = -self.bounds.size if target_entropy is None else target_entropy
        self.target_entropy = within("target_entropy", entropy, -math.inf, math.inf)
        if target_entropy is not None and not learn_temperature:
            self.unused_options["target_entropy"] = "with learn_temperature=False"
        if log_std != -3 and not smooth_steps:
            self.unused_options["log_std"] = "without smooth_steps"

        actor_keys, critic_keys = observation_groups(actor_obs, critic_obs, observation_space)
        self.critics = Critics(observation_space, self.bounds.size, hidden, critic_keys)
        self.target = Target(self.critics)
        self.actor_encoder = None if actor_keys == critic_keys else Encoder(observation_space, actor_keys)
        features = (self.actor_encoder or self.critics.encoder).size
        self.actor: MLP
        if smooth_steps:
            self.actor = SmoothActor(features, hidden, self.bounds.size, "relu", smooth_steps, log_std, squashed=True)
        else:
            self.actor = MLP(features, hidden, 2 * self.bounds.size)
        log_temperature = torch.tensor(math.log(positive("temperature", temperature)))
        self.log_temperature = nn.Parameter(log_temperature, requires_grad=bool(learn_temperature))

    def choose(self, obs: Nest, state: None, explore: bool) -> dict[str, Nest]:
        """An `action` `[B, ...]` within the space's bounds: sampled from pi if `explore`, and otherwise tanh(mu)."""
        encoder = self.actor_encoder or self.critics.encoder
        features = encoder(self.see(encoder.select(obs)))
        if explore and isinstance(self.actor, SmoothActor):
            return {"action": self.bounds.to_space(self.actor.explore(features).tanh())}
        mu, log_sigma = self.actor(features).chunk(2, -1)
        u = mu + log_sigma.clamp(-20, 2).exp() * torch.randn_like(mu) if explore else mu
        return {"action": self.bounds.to_space(u.tanh())}

    def act(self, obs: Nest, state: None = None, explore: bool = False) -> dict[str, Nest]:
        """The result of `choose`. During the warm-up, exploring actions are uniformly random."""
        result = super().act(obs, state, explore)
        if explore and self.data and self.data.warming_up:
            result["action"] = self.bounds.uniform_like(result["action"])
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
        """The soft value V `[B]` of `obs` `[B, ...]`, from one sampled action."""
        s = self.see(obs)
        a, log_pi = self.sample((self.actor_encoder or self.critics.encoder)(s))
        q: Tensor = self.target.network(self.target.network.encoder(s), a)
        return q.amin(-1) - self.log_temperature.exp() * log_pi

    def loss(self, batch: Transitions) -> Outputs:
        """The loss, each row's absolute TD error `[B]` as its `priority`, and the diagnostics."""
        self.require_one_reward(batch)
        obs = self.see(batch.obs)
        s = self.critics.encoder(obs)
        a_taken = self.bounds.to_unit(batch.action)
        y = batch.returns + batch.discount * self.value(batch.next_obs)
        q = self.critics(s, a_taken)
        delta = q - y[:, None]
        J_Q = (batch.weight[:, None] * delta.square()).mean()

        s = s.detach()  # Only the critics train their encoder.
        alpha = self.log_temperature.detach().exp()
        a, log_pi = self.sample(s if self.actor_encoder is None else self.actor_encoder(obs))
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
        self.target.follow(self.tau)
