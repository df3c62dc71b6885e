"""Advantage actor-critic (Mnih et al. 2016, "Asynchronous Methods for Deep Reinforcement Learning"), synchronous."""

from typing import Any

from torch import Tensor

from rl_data.agents.actor_critic import ActorCritic


class A2C(ActorCritic):
    """One policy-gradient step a batch; meant for `passes=1`. See `ActorCritic` and `Agent` for the options."""

    def policy_loss(self, batch: Any, log_prob: Tensor, advantage: Tensor) -> Tensor:
        return -log_prob * advantage
