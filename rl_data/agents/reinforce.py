"""REINFORCE (Williams 1992), and with exponentiated weights, reward- or advantage-weighted regression."""

from typing import Any

from torch import Tensor

from rl_data.agents.actor_critic import ActorCritic
from rl_data.settings import SettingError, positive


class REINFORCE(ActorCritic):
    """See `ActorCritic` and `Agent` for the other options.

    Args:
        baseline: learn V(s), which the estimator subtracts and bootstraps truncated episodes from.
        beta, cap: with a `beta`, actions are weighted by `min(exp(advantage / beta), cap)`.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        baseline: bool = True,
        beta: float | None = None,
        cap: float = 20.0,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.beta, self.cap = None if beta is None else positive("beta", beta), positive("cap", cap)
        if not baseline:
            if self.memories:
                raise SettingError("baseline=False needs a feed-forward agent: set memory=0")
            self.critic = self.value = self.evaluate = None  # type: ignore[assignment]

    def policy_loss(self, batch: Any, log_prob: Tensor, advantage: Tensor) -> Tensor:
        return -log_prob * (advantage if self.beta is None else (advantage / self.beta).exp().clamp(max=self.cap))
