"""What PPO, A2C and REINFORCE share: a policy and a value network, optionally recurrent."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_data.agents.base import Agent, Outputs
from rl_data.agents.mlp import MLP
from rl_data.agents.networks import Encoder, Memory, legal_actions
from rl_data.agents.policies import Categorical, Gaussian
from rl_data.batch import Steps
from rl_data.nest import Nest


class ActorCritic(Agent):
    """The two networks are separate, but share the convolutions of images. See `Agent` for the other options.

    Args:
        memory: the size of an LSTM before each network, for `RolloutBuffer(length=)`; 0 is feed-forward.
        normalize_advantage: standardise the advantages of each batch.
        log_std: where the deviation of continuous actions starts.
    """

    learns_from = ("rollout", "episode")
    stores_value = False

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        memory: int = 0,
        lr: float = 3e-4,
        max_grad_norm: float | None = 0.5,
        adam_eps: float = 1e-5,
        value_weight: float = 0.5,
        entropy_weight: float = 0.0,
        normalize_advantage: bool = True,
        log_std: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            observation_space, action_space, lr=lr, max_grad_norm=max_grad_norm, adam_eps=adam_eps, **options
        )
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.value_weight, self.entropy_weight = value_weight, entropy_weight
        self.normalize_advantage = normalize_advantage
        self.encoder = Encoder(observation_space)
        for layer in self.encoder.modules():
            if isinstance(layer, (nn.Conv2d, nn.Linear)) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, 2**0.5)
                nn.init.zeros_(layer.bias)
        continuous = isinstance(action_space, spaces.Box)
        self.policy: Any = Gaussian(action_space, log_std) if continuous else Categorical(action_space)
        self.memories: Any = nn.ModuleList(Memory(self.encoder.size, memory) for _ in range(2)) if memory else None
        self.actor = MLP(memory or self.encoder.size, hidden, self.policy.size, activation).orthogonal(0.01)
        self.critic: Any = MLP(memory or self.encoder.size, hidden, 1, activation).orthogonal(1.0)

    def policy_loss(self, batch: Any, log_prob: Tensor, advantage: Tensor) -> Tensor:
        raise NotImplementedError

    def value_loss(self, batch: Any, value: Tensor) -> Tensor:
        return F.mse_loss(value, batch.returns, reduction="none")

    def initial_state(self, num_envs: int) -> Nest:
        return self.memories and tuple(memory.initial_state(num_envs) for memory in self.memories)

    def choose(self, obs: Nest, state: Nest, explore: bool) -> dict[str, Any]:
        (for_actor, for_critic), state = self._step(obs, state)
        action, log_prob = self.policy.sample(self.actor(for_actor), legal_actions(obs), explore)
        # Values are usually cheaper afterwards, for the whole round at once.
        value = self.critic(for_critic)[:, 0] if explore and self.stores_value else None
        return {"action": action, "log_prob": log_prob, "value": value, "state": state}

    def value(self, obs: Nest, state: Nest = None) -> Tensor:
        return self.critic(self._step(obs, state)[0][1])[:, 0]

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        for_actor = for_critic = self.encoder(self.see(steps.obs))
        later = self.encoder(self.see(steps.next_obs))
        if self.memories:
            (for_actor, _), (for_critic, later) = (
                memory.along(for_actor, later, state, steps.first)
                for memory, state in zip(self.memories, steps.state, strict=True)
            )
        log_prob, _ = self.policy.score(self.actor(for_actor), legal_actions(steps.obs), steps.action, False)
        return {
            "value": self.critic(for_critic)[..., 0],
            "next_value": self.critic(later)[..., 0],
            "log_prob": log_prob,
        }

    def loss(self, batch: Any) -> Outputs:
        for_actor = for_critic = self.encoder(self.see(batch.obs))
        mask = getattr(batch, "mask", None)
        if self.memories:
            for_actor, for_critic = (
                memory(for_actor, state, batch.valid)[0]
                for memory, state in zip(self.memories, batch.state, strict=True)
            )
        legal, advantage = legal_actions(batch.obs), batch.advantage
        log_prob, entropy = self.policy.score(self.actor(for_actor), legal, batch.action, bool(self.entropy_weight))
        if mask is not None:
            log_prob = torch.where(mask, log_prob, 0.0)
        if self.normalize_advantage and mask is None:
            advantage = F.layer_norm(advantage, advantage.shape, eps=1e-12)
        elif self.normalize_advantage:
            advantage = advantage - masked_mean(advantage, mask)
            advantage = advantage / (masked_mean(advantage.square(), mask) + 1e-12).sqrt()
        losses = self.policy_loss(batch, log_prob, advantage)
        if self.critic is not None:
            losses = losses.add(self.value_loss(batch, self.critic(for_critic).squeeze(-1)), alpha=self.value_weight)
        if self.entropy_weight:
            losses = losses.sub(entropy, alpha=self.entropy_weight)
        return {"loss": masked_mean(losses, mask)}

    def _step(self, obs: Nest, state: Nest) -> tuple[Any, Nest]:
        features = self.encoder(self.see(obs))
        if not self.memories:
            return (features, features), None
        outputs, states = zip(
            *(memory.step(features, own) for memory, own in zip(self.memories, state, strict=True)), strict=True
        )
        return outputs, states


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    return values.mean() if mask is None else torch.where(mask, values, 0.0).sum() / mask.sum()
