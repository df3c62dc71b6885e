"""REINFORCE (Williams 1992), and with exponentiated weights, reward- or advantage-weighted regression."""

from typing import Any

from gymnasium.spaces import Space
from torch import Tensor

from rl_data.agents.a2c import A2C
from rl_data.batch import Samples, Sequences
from rl_data.settings import SettingError, positive


class REINFORCE(A2C):
    """`A2C` on whole episodes, where V is only a baseline. See `ActorCritic` and `Agent` for the other options.

        loss = -log pi(a | s) * (G - V(s)) + c1 * (G - V(s)) ** 2 - c2 * H(pi(. | s))

    Args:
        baseline: learn V(s). The estimator subtracts it from the returns, and bootstraps truncated episodes from it.
        beta: if given, an action is weighted by `min(exp(advantage / beta), cap)` instead of by its advantage.
        cap: the largest such weight.
    """

    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        baseline: bool = True,
        beta: float | None = None,
        cap: float = 20.0,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.beta = None if beta is None else positive("beta", beta)
        self.cap = positive("cap", cap)
        if beta is None and cap != 20:
            self.unused_options["cap"] = "without beta"
        if not baseline:
            if "value_weight" in options:
                self.unused_options["value_weight"] = "with baseline=False"
            if self.memories:
                raise SettingError("baseline=False needs a feed-forward agent: set memory=0")
            if options.get("critic_obs") is not None:
                raise SettingError("critic_obs needs a critic: set baseline=True")
            self.critic_encoder = None
            # Estimators subtract a baseline whenever the agent has `value` or `evaluate`, so both are removed.
            self.critic = None  # type: ignore[assignment]
            self.value = None  # type: ignore[assignment]
            self.evaluate = None  # type: ignore[assignment]

    def policy_loss(self, batch: Samples | Sequences, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """-log pi(a | s) of each row times its weight, shaped like `advantage`."""
        weight = advantage if self.beta is None else (advantage / self.beta).exp().clamp(max=self.cap)
        return -log_prob * weight
