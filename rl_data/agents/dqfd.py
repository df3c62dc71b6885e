"""Deep Q-learning from Demonstrations (Hester et al. 2018)."""

from typing import Any

import torch
import torch.nn.functional as F

from rl_data.agents.base import Outputs
from rl_data.agents.dqn import DQN
from rl_data.agents.networks import legal_actions
from rl_data.agents.policies import masked, pick
from rl_data.batch import Transitions
from rl_data.settings import SettingError


class DQfD(DQN):
    """DQN on 1-step and n-step targets, which also keeps a demonstrated action `margin` above all others."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        margin: float = 0.8,
        margin_weight: float = 1.0,
        l2: float = 1e-5,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.margin, self.margin_weight, self.l2 = margin, margin_weight, l2

    def setup(self, stage: str) -> None:
        if not self.data.buffer.demos:
            raise SettingError("DQfD needs demonstrations: set demos.dataset, or call buffer.add_demonstrations")

    def loss(self, batch: Transitions) -> Outputs:
        extras, index = batch.extras, self.index(batch.action)
        all_q = self.online(self.see(batch.obs))
        q = pick(all_q, index)
        targets = [batch.returns + batch.discount * self.value(batch.next_obs)]
        if "one_step_returns" in extras:
            ahead = self.value(extras["one_step_next_obs"])
            targets.append(extras["one_step_returns"] + extras["one_step_discount"] * ahead)
        td_loss = sum(F.huber_loss(q, target, reduction="none") for target in targets)
        margins = torch.full_like(all_q, self.margin).scatter_(1, index[:, None], 0.0)
        margin_loss = (masked(all_q + margins, legal_actions(batch.obs)).amax(1) - q) * extras["demo"]
        l2_loss = sum(parameter.square().sum() for parameter in self.online.parameters())
        loss = (batch.weight * (td_loss + self.margin_weight * margin_loss)).mean() + self.l2 * l2_loss
        return {"loss": loss, "priority": q.detach() - targets[-1], "margin_loss": margin_loss.mean()}
