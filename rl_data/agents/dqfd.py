"""Deep Q-learning from Demonstrations (Hester et al. 2018)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium.spaces import Space

from rl_data.agents.base import Outputs
from rl_data.agents.distributions import legal_actions, masked, pick
from rl_data.agents.dqn import DQN
from rl_data.batch import Transitions
from rl_data.buffers.replay import Replay
from rl_data.settings import SettingError, within


class DQfD(DQN):
    """`DQN` that keeps the Q of a demonstrated action a_E a margin above all others. See `DQN` for the other options.

        J = J_DQ + J_n + lambda_2 * J_E + lambda_3 * J_L2
        J_E = max(Q(s, a) + l(a_E, a)) - Q(s, a_E), on demonstrations

    J_DQ and J_n are DQN's loss on the 1-step and the n-step target. J_DQ needs `NStep(one_step=True)`.

    Args:
        margin: l(a_E, a) for every other action a. l(a_E, a_E) is 0.
        margin_weight: lambda_2.
        l2: lambda_3, the weight of the sum of squared weights.
    """

    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        margin: float = 0.8,
        margin_weight: float = 1.0,
        l2: float = 1e-5,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.margin = within("margin", margin, 0, math.inf)
        self.margin_weight = within("margin_weight", margin_weight, 0, math.inf)
        self.l2 = within("l2", l2, 0, math.inf)

    def setup(self, stage: str) -> None:
        """Refuse to train without demonstrations."""
        super().setup(stage)
        if stage == "fit" and not (isinstance(self.data.buffer, Replay) and self.data.buffer.demos):
            raise SettingError("DQfD needs demonstrations: set demos.dataset, or call buffer.add_demonstrations")

    def loss(self, batch: Transitions) -> Outputs:
        """As `DQN.loss`, with the mean of J_E as `margin_loss`. The TD error is that of the shortest target."""
        self.require_one_reward(batch)
        extras = batch.extras
        a = self.index(batch.action)
        all_q = self.online(self.see(batch.obs))
        q = pick(all_q, a)

        y = batch.returns + batch.discount * self.value(batch.next_obs)
        J_TD = F.huber_loss(q, y, reduction="none")
        if "one_step_returns" in extras:
            y = extras["one_step_returns"] + extras["one_step_discount"] * self.value(extras["one_step_next_obs"])
            J_TD = J_TD + F.huber_loss(q, y, reduction="none")
        margins = torch.full_like(all_q, self.margin).scatter_(1, a[:, None], 0.0)
        J_E = (masked(all_q + margins, legal_actions(batch.obs)).amax(1) - q) * extras["demo"]
        J_L2 = sum(parameter.square().sum() for parameter in self.online.parameters())

        delta = q.detach() - y
        return {
            "loss": (batch.weight * (J_TD + self.margin_weight * J_E)).mean() + self.l2 * J_L2,
            "priority": delta,
            "q": q.mean(),
            "td_error": delta.abs().mean(),
            "margin_loss": J_E.mean(),
        }
