"""Advantage actor-critic (Mnih et al. 2016, "Asynchronous Methods for Deep Reinforcement Learning"), synchronous."""

from typing import Any

import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_data.agents.actor_critic import ActorCritic
from rl_data.agents.base import Outputs
from rl_data.agents.distributions import explained_variance, masked_mean
from rl_data.batch import Samples, Sequences


class A2C(ActorCritic):
    """One policy-gradient step per batch, meant for `passes=1`. See `ActorCritic` and `Agent` for the other options.

        loss = -log pi(a | s) * A + c1 * (R - V(s)) ** 2 - c2 * H(pi(. | s))

    Args:
        rmsprop: use the paper's optimizer, RMSprop with a decay of 0.99 and `adam_eps`, instead of Adam.
    """

    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], *, rmsprop: bool = False, **options: Any
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.rmsprop = rmsprop

    def optimizer_for(self, weights: list[nn.Parameter]) -> Optimizer:
        """RMSprop or Adam."""
        if self.rmsprop:
            return torch.optim.RMSprop(weights, self.lr, alpha=0.99, eps=self.adam_eps, foreach=True)
        return super().optimizer_for(weights)

    def loss(self, batch: Samples | Sequences) -> Outputs:
        """The loss and its diagnostics, as means over the rows that are not padding."""
        self.require_one_reward(batch)
        mask = batch.mask if isinstance(batch, Sequences) else None
        log_pi, entropies, V = self.evaluate_actions(batch, mask)
        A = self.advantages(batch, mask)

        policy_loss = masked_mean(self.policy_loss(batch, log_pi, A), mask)
        entropy = masked_mean(entropies, mask)
        loss = policy_loss - self.entropy_weight * entropy if self.entropy_weight else policy_loss
        outputs = {"loss": loss, "policy_loss": policy_loss, "entropy": entropy}
        if self.critic is not None:  # REINFORCE without a baseline has none.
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
