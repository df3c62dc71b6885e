"""The networks that the on-policy agents share, and how they act. Each algorithm's loss is in its own file."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor

from rl_data.agents.base import Agent
from rl_data.agents.distributions import legal_actions, policy_for, standardized
from rl_data.agents.networks import MLP, Encoder, Keys, Memories, Pair, observation_groups, orthogonal
from rl_data.agents.smooth import SmoothActor, SmoothGaussian
from rl_data.batch import Samples, Sequences, Steps
from rl_data.nest import Nest
from rl_data.settings import within


class ActorCritic(Agent):
    """A policy pi and a value function V. See `Agent` for the optimizer's options.

    Args:
        hidden: the layer sizes of the actor, and of the critic. The two share only an image encoder.
        activation: `tanh`, `relu` or `elu`.
        actor_obs: the keys of a Dict observation that the actor reads. None is every key, except a global state that
            `critic_obs` names.
        critic_obs: the keys that the critic reads. If they differ from the actor's, the critic has its own encoder.
        memory: the size of an LSTM before each network, for `RolloutBuffer(length=)`; 0 is feed-forward.
        value_weight: c1, the weight of the value loss.
        entropy_weight: c2, the weight of the entropy bonus.
        normalize_advantage: standardise the advantages of each batch.
        log_std: the initial log standard deviation of Box actions, or with `smooth_steps` of the noise's weights.
        smooth_steps: explore with gSDE, and resample its noise after this many steps; 0 is plain Gaussian noise.
    """

    learns_from = ("rollout", "episode")
    stores_value = False  # Whether `choose` also returns V, so that the buffer stores it.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        actor_obs: Keys = None,
        critic_obs: Keys = None,
        memory: int = 0,
        value_weight: float = 0.5,
        entropy_weight: float = 0.0,
        normalize_advantage: bool = True,
        log_std: float = 0.0,
        smooth_steps: int = 0,
        lr: float = 3e-4,
        max_grad_norm: float | None = 0.5,
        adam_eps: float = 1e-5,
        **options: Any,
    ) -> None:
        super().__init__(
            observation_space, action_space, lr=lr, max_grad_norm=max_grad_norm, adam_eps=adam_eps, **options
        )
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.value_weight = within("value_weight", value_weight, 0, math.inf)
        self.entropy_weight = within("entropy_weight", entropy_weight, -math.inf, math.inf)
        self.normalize_advantage = normalize_advantage
        if log_std and not isinstance(action_space, Box):
            self.unused_options["log_std"] = "on discrete actions"

        actor_keys, critic_keys = observation_groups(actor_obs, critic_obs, observation_space)
        self.encoder = Encoder(observation_space, actor_keys)
        self.critic_encoder = None if critic_keys == actor_keys else Encoder(observation_space, critic_keys)
        orthogonal(self)
        self.policy = SmoothGaussian(action_space) if smooth_steps else policy_for(action_space, log_std)
        self.memories = Memories((self.encoder.size, (self.critic_encoder or self.encoder).size), memory)
        layers = self.memories.outputs[0], hidden, self.policy.size, activation
        actor = SmoothActor(*layers, smooth_steps, log_std, squashed=False) if smooth_steps else MLP(*layers)
        self.actor = actor.orthogonal(0.01)
        self.critic = MLP(self.memories.outputs[1], hidden, 1, activation).orthogonal(1.0)

    def initial_state(self, num_envs: int) -> Nest:
        """The LSTMs' state, each leaf `[num_envs, memory]`, or None without them."""
        return self.memories.initial_state(num_envs) if self.memories else None

    def features(self, obs: Nest) -> Pair:
        """The encodings of `obs` for the actor and for the critic, each `[..., size]`."""
        s = self.see(obs)
        x = self.encoder(s)
        return x, x if self.critic_encoder is None else self.critic_encoder(s)

    def choose(self, obs: Nest, state: Nest, explore: bool) -> dict[str, Nest]:
        """An `action` `[B, ...]` from pi, its `log_prob` `[B]`, and the next `state`."""
        gives_value = explore and self.stores_value  # Otherwise the estimator computes V in bulk, which is cheaper.
        if gives_value or self.memories:
            for_actor, for_critic, state = self.memories.step(self.features(obs), state)
        else:
            for_actor = self.encoder(self.see(self.encoder.select(obs)))
        if explore and isinstance(self.actor, SmoothActor):
            action = self.actor.explore(for_actor).view(-1, *self.policy.shape)
            log_prob, _ = self.policy.score(self.actor(for_actor), None, action)
        else:
            action, log_prob = self.policy.sample(self.actor(for_actor), legal_actions(obs), explore)
        value = self.critic(for_critic)[:, 0] if gives_value else None
        return {"action": action, "log_prob": log_prob, "value": value, "state": state}

    def value(self, obs: Nest, state: Nest = None) -> Tensor:
        """V `[B]` of `obs` `[B, ...]`."""
        encoder = self.critic_encoder or self.encoder
        value: Tensor = self.critic(self.memories.step_critic(encoder(self.see(encoder.select(obs))), state))
        return value[:, 0]

    def evaluate_actions(self, batch: Samples | Sequences, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """log pi(a | s), the entropy of pi(. | s), and V(s) or 0 without a critic. Each is `[B]`, or `[T, B]`."""
        for_actor, for_critic = self.memories(self.features(batch.obs), batch)
        log_pi, entropy = self.policy.score(self.actor(for_actor), legal_actions(batch.obs), batch.action)
        if mask is not None:
            log_pi = torch.where(mask, log_pi, 0.0)  # The ratio of a padding row could overflow.
        value = torch.zeros_like(log_pi) if self.critic is None else self.critic(for_critic).squeeze(-1)
        return log_pi, entropy, value

    def advantages(self, batch: Samples | Sequences, mask: Tensor | None) -> Tensor:
        """The batch's advantages, `[B]` or `[T, B]`. With `normalize_advantage`, standardised over the `mask`."""
        assert batch.advantage is not None
        return standardized(batch.advantage, mask) if self.normalize_advantage else batch.advantage

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        """`value`, `next_value` and `log_prob`, each `[T, B]`, under the current weights."""
        for_actor, x, next_x = self.memories.along(self.features(steps.obs), self.features(steps.next_obs), steps)
        log_prob, _ = self.policy.score(self.actor(for_actor), legal_actions(steps.obs), steps.action, False)
        return {"value": self.critic(x)[..., 0], "next_value": self.critic(next_x)[..., 0], "log_prob": log_prob}
