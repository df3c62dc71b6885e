"""Advantage actor-critic (Mnih et al. 2016, "Asynchronous Methods for Deep Reinforcement Learning"), synchronous."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_data.agents.base import Agent, Outputs
from rl_data.agents.distributions import explained_variance, legal_actions, masked_mean, policy_for, standardized
from rl_data.agents.networks import MLP, Encoder, Keys, Memories, Pair, observation_groups, orthogonal
from rl_data.batch import Samples, Sequences, Steps
from rl_data.nest import Nest


class A2C(Agent):
    """One policy-gradient step a batch, meant for `passes=1`. See `Agent` for the optimizer's options.

        loss = -log pi(a | s) * A + c1 * (R - V(s)) ** 2 - c2 * H(pi(. | s))

    Args:
        hidden: the layers of the actor, and of the critic. The two share only the convolutions of images.
        activation: `tanh`, `relu` or `elu`.
        actor_obs: the keys of a Dict observation that the actor reads; None is all but a critic's global state.
        critic_obs: the same for the critic, which has convolutions of its own if the keys differ.
        memory: the size of an LSTM before each network, for `RolloutBuffer(length=)`; 0 is feed-forward.
        value_weight: c1, the weight of the value's loss.
        entropy_weight: c2, the weight of the entropy bonus.
        normalize_advantage: standardise the advantages of each batch.
        log_std: where the deviation of continuous actions starts.
        rmsprop: the paper's optimizer, with a decay of 0.99 and `adam_eps`, in place of Adam.
    """

    learns_from = ("rollout", "episode")
    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.
    stores_value = False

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
        rmsprop: bool = False,
        lr: float = 3e-4,
        final_lr: float | None = None,
        max_grad_norm: float | None = 0.5,
        adam_eps: float = 1e-5,
        normalize_obs: bool = False,
        compile: bool | str = "auto",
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
        self.value_weight = value_weight
        self.entropy_weight = entropy_weight
        self.normalize_advantage = normalize_advantage
        self.rmsprop = rmsprop

        actor_keys, critic_keys = observation_groups(actor_obs, critic_obs, observation_space)
        self.encoder = Encoder(observation_space, actor_keys)
        self.critic_encoder = None if critic_keys == actor_keys else Encoder(observation_space, critic_keys)
        orthogonal(self)
        self.policy = policy_for(action_space, log_std)
        self.memories = Memories((self.encoder.size, (self.critic_encoder or self.encoder).size), memory)
        self.actor = MLP(self.memories.outputs[0], hidden, self.policy.size, activation).orthogonal(0.01)
        self.critic = MLP(self.memories.outputs[1], hidden, 1, activation).orthogonal(1.0)

    def optimizer_for(self, weights: list[nn.Parameter]) -> Optimizer:
        """RMSprop or Adam."""
        if self.rmsprop:
            return torch.optim.RMSprop(weights, self.lr, alpha=0.99, eps=self.adam_eps, foreach=True)
        return super().optimizer_for(weights)

    def initial_state(self, num_envs: int) -> Nest:
        """The LSTMs' state, each leaf `[num_envs, memory]`, or None without them."""
        return self.memories.initial_state(num_envs) if self.memories else None

    def features(self, obs: Nest) -> Pair:
        """What the actor and the critic read of `obs`, each `[..., size]`."""
        s = self.see(obs)
        x = self.encoder(s)
        return x, x if self.critic_encoder is None else self.critic_encoder(s)

    def choose(self, obs: Nest, state: Nest, explore: bool) -> dict[str, Nest]:
        """An `action` `[B, ...]` from pi, its `log_prob` `[B]`, and the next `state`."""
        gives_value = explore and self.stores_value  # Values are usually cheaper afterwards, for the whole round.
        if gives_value or self.memories:
            for_actor, for_critic, state = self.memories.step(self.features(obs), state)
        else:
            for_actor = self.encoder(self.see(self.encoder.select(obs)))
        action, log_prob = self.policy.sample(self.actor(for_actor), legal_actions(obs), explore)
        value = self.critic(for_critic)[:, 0] if gives_value else None
        return {"action": action, "log_prob": log_prob, "value": value, "state": state}

    def value(self, obs: Nest, state: Nest = None) -> Tensor:
        """V `[B]` of `obs` `[B, ...]`."""
        encoder = self.critic_encoder or self.encoder
        value: Tensor = self.critic(self.memories.step_critic(encoder(self.see(encoder.select(obs))), state))
        return value[:, 0]

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        """`value`, `next_value` and `log_prob`, each `[T, B]`, under the present weights."""
        for_actor, now, later = self.memories.along(self.features(steps.obs), self.features(steps.next_obs), steps)
        log_prob, _ = self.policy.score(self.actor(for_actor), legal_actions(steps.obs), steps.action, False)
        return {"value": self.critic(now)[..., 0], "next_value": self.critic(later)[..., 0], "log_prob": log_prob}

    def loss(self, batch: Samples | Sequences) -> Outputs:
        """The loss and its diagnostics, as means over the rows that are not padding."""
        self.require_one_reward(batch)
        mask = batch.mask if isinstance(batch, Sequences) else None
        for_actor, for_critic = self.memories(self.features(batch.obs), batch)
        log_pi, entropies = self.policy.score(self.actor(for_actor), legal_actions(batch.obs), batch.action)
        if mask is not None:
            log_pi = torch.where(mask, log_pi, 0.0)  # Padding must not overflow.
        assert batch.advantage is not None
        A = standardized(batch.advantage, mask) if self.normalize_advantage else batch.advantage

        policy_loss = masked_mean(self.policy_loss(batch, log_pi, A), mask)
        entropy = masked_mean(entropies, mask)
        loss = policy_loss - self.entropy_weight * entropy if self.entropy_weight else policy_loss
        outputs = {"loss": loss, "policy_loss": policy_loss, "entropy": entropy}
        if self.critic is not None:  # REINFORCE can do without.
            V = self.critic(for_critic).squeeze(-1)
            outputs["value_loss"] = masked_mean(self.value_loss(batch, V), mask)
            outputs["explained_variance"] = explained_variance(V, batch.returns, mask)
            outputs["loss"] = loss + self.value_weight * outputs["value_loss"]
        return outputs

    def policy_loss(self, batch: Samples | Sequences, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """-log pi(a | s) * A of each row, shaped like `advantage`."""
        return -log_prob * advantage

    def value_loss(self, batch: Samples | Sequences, value: Tensor) -> Tensor:
        """(R - V(s)) ** 2 of each row, shaped like `value`."""
        return F.mse_loss(value, batch.returns, reduction="none")
