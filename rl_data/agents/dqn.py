"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and a dueling head (Wang et al. 2016)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor, nn

from rl_data.agents.base import Outputs
from rl_data.agents.distributions import legal_actions, masked, pick
from rl_data.agents.networks import Encoder, Keys, QHead, Target, observation_group
from rl_data.agents.q_learner import QLearner
from rl_data.batch import Steps, Transitions
from rl_data.nest import Nest


class DQN(QLearner):
    """Moves Q(s, a) towards y under the Huber loss. See `QLearner` for the other options.

        y = returns + discount * Q_target(s', a'), where a' = argmax Q(s', .)

    Args:
        hidden: the sizes of the layers after the encoder.
        actor_obs: the keys of a Dict observation that Q reads; None is all.
        double: the online network chooses a'. Otherwise the target network does.
        dueling: Q = V + A - mean(A).
    """

    learns_from = ("nstep",)
    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden: Sequence[int] = (128, 128),
        actor_obs: Keys = None,
        double: bool = True,
        dueling: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.double_q = double

        encoder = Encoder(observation_space, observation_group("actor_obs", actor_obs, observation_space))
        self.online = nn.Sequential(encoder, QHead(encoder.size, hidden, self.actions, dueling))
        self.target = Target(self.online)

    def choose(self, obs: Nest, state: None, explore: bool) -> dict[str, Nest]:
        """The greedy `action` `[B]`, as an index from 0. `act` adds the exploration."""
        return {"action": self.greedy(self.online(self.see(obs)), obs)}

    @torch.no_grad()
    def value(self, obs: Nest, state: None = None) -> Tensor:
        """Q_target(s, a') `[B]` of `obs` `[B, ...]`."""
        s = self.see(obs)
        q = self.target.network(s)
        return pick(q, self.greedy(self.online(s), obs)) if self.double_q else masked(q, legal_actions(obs)).amax(-1)

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        """`q`, `value`, `next_value` and `log_prob`, each `[T, B]`: the greedy policy, valued by the target."""
        s = self.see(steps.obs)
        next_s = self.see(steps.next_obs)
        target = self.target.network(s), self.target.network(next_s)
        online = (self.online(s), self.online(next_s)) if self.double_q else target
        return self.evaluation(steps, online, target)

    def loss(self, batch: Transitions) -> Outputs:
        """The loss, each row's TD error `[B]` as its `priority`, the mean Q, and the mean absolute TD error."""
        self.require_one_reward(batch)
        q = pick(self.online(self.see(batch.obs)), self.index(batch.action))
        y = batch.returns + batch.discount * self.value(batch.next_obs)
        loss = (batch.weight * F.huber_loss(q, y, reduction="none")).mean()
        q = q.detach()
        delta = q - y
        return {"loss": loss, "priority": delta, "q": q.mean(), "td_error": delta.abs().mean()}
