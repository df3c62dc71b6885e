"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and a dueling head (Wang et al. 2016)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_data.agents.base import Outputs, Target
from rl_data.agents.networks import Encoder, legal_actions
from rl_data.agents.policies import masked, pick
from rl_data.agents.q_learning import QAgent, QHead
from rl_data.batch import Steps, Transitions
from rl_data.nest import Nest


class DQN(QAgent):
    """See `QAgent` and `Agent` for the other options."""

    learns_from = ("nstep",)

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden: Sequence[int] = (128, 128),
        double: bool = True,
        dueling: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.double_q = double
        encoder = Encoder(observation_space)
        self.online = nn.Sequential(encoder, QHead(encoder.size, hidden, self.actions, dueling))
        self.target = Target(self.online)

    def choose(self, obs: Nest, state: None, explore: bool) -> dict[str, Any]:
        return {"action": self.greedy(self.online(self.see(obs)), obs)}

    @torch.no_grad()
    def value(self, obs: Nest, state: None = None) -> Tensor:
        seen = self.see(obs)
        q = self.target.network(seen)
        return pick(q, self.greedy(self.online(seen), obs)) if self.double_q else masked(q, legal_actions(obs)).amax(-1)

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        now, later = self.see(steps.obs), self.see(steps.next_obs)
        target = self.target.network(now), self.target.network(later)
        return self.evaluation(steps, (self.online(now), self.online(later)) if self.double_q else target, target)

    def loss(self, batch: Transitions) -> Outputs:
        q = pick(self.online(self.see(batch.obs)), self.index(batch.action))
        target = batch.returns + batch.discount * self.value(batch.next_obs)
        loss = (batch.weight * F.huber_loss(q, target, reduction="none")).mean()
        return {"loss": loss, "priority": q.detach() - target}
