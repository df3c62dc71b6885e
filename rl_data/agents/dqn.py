"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and a dueling head (Wang et al. 2016)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor, nn

from rl_data.agents.base import Agent, Outputs
from rl_data.agents.distributions import (
    discrete_actions,
    epsilon_greedy,
    greedy_evaluation,
    legal_actions,
    masked,
    pick,
)
from rl_data.agents.networks import Encoder, Keys, Pair, QHead, Target, observation_group
from rl_data.batch import Steps, Transitions
from rl_data.nest import Nest
from rl_data.settings import count, within


class DQN(Agent):
    """Moves Q(s, a) towards y under the Huber loss. See `Agent` for the optimizer's options.

        y = returns + discount * Q_target(s', a'), where a' = argmax Q(s', .)

    Args:
        hidden: the layers after the encoder.
        actor_obs: the keys of a Dict observation that Q reads; None is all.
        double: the online network chooses a'. Otherwise the target network does.
        dueling: Q = V + A - mean(A).
        target_every: updates between moves of the target network.
        tau: how far it then moves towards the online network; 1 copies.
        epsilon: where the chance of a random action ends. It starts at 1.
        exploration: the share of the run over which it falls.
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
        target_every: int = 100,
        tau: float = 1.0,
        epsilon: float = 0.05,
        exploration: float = 0.2,
        lr: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **options)
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.actions, self.first_action = discrete_actions(action_space, type(self).__name__)
        self.target_every = count("target_every", target_every)
        self.tau = within("tau", tau)
        self.final_epsilon = within("epsilon", epsilon)
        self.exploration = within("exploration", exploration)
        self.double_q = double

        encoder = Encoder(observation_space, observation_group("actor_obs", actor_obs, observation_space))
        self.online = nn.Sequential(encoder, QHead(encoder.size, hidden, self.actions, dueling))
        self.target = Target(self.online)

    def choose(self, obs: Nest, state: None, explore: bool) -> dict[str, Nest]:
        """As `action`, the greedy index `[B]`, counted from 0. `act` explores around it."""
        return {"action": self.greedy(self.online(self.see(obs)), obs)}

    def epsilons(self, envs: int) -> float | np.ndarray:
        """The chance of a random action: one for all environments, or `[envs]`."""
        if self.data and self.data.warming_up:
            return 1.0
        done = min(self.progress / self.exploration, 1.0) if self.exploration else 1.0
        return 1 + done * (self.final_epsilon - 1)

    def act(self, obs: Nest, state: Nest = None, explore: bool = False) -> dict[str, Nest]:
        """The `action` `[B]`: epsilon-greedy around what `choose` gives, with its `log_prob` `[B]`, if `explore`."""
        result = super().act(obs, state, False)
        if explore:
            greedy = torch.as_tensor(result["action"], device=self.device)
            epsilon = partial(self.epsilons, len(greedy))
            result["action"], result["log_prob"] = epsilon_greedy(greedy, epsilon, self.actions, legal_actions(obs))
        if self.first_action:
            result["action"] = result["action"] + self.first_action
        return result

    def greedy(self, q: Tensor, obs: Nest) -> Tensor:
        """The index `[...]` of the best legal action, from `q` `[..., actions]`."""
        return masked(q, legal_actions(obs)).argmax(-1)

    def index(self, action: Tensor) -> Tensor:
        """The index `[...]` of each action. Clamped, because padding is 0, which may lie outside the space."""
        return (action.long() - self.first_action).clamp(0, self.actions - 1) if self.first_action else action.long()

    @torch.no_grad()
    def value(self, obs: Nest, state: None = None) -> Tensor:
        """Q_target(s, a') `[B]` of `obs` `[B, ...]`."""
        s = self.see(obs)
        q = self.target.network(s)
        return pick(q, self.greedy(self.online(s), obs)) if self.double_q else masked(q, legal_actions(obs)).amax(-1)

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        """`q`, `value`, `next_value` and `log_prob`, each `[T, B]`: the greedy policy under the target's values."""
        now = self.see(steps.obs)
        later = self.see(steps.next_obs)
        target = self.target.network(now), self.target.network(later)
        online = (self.online(now), self.online(later)) if self.double_q else target
        return self.evaluation(steps, online, target)

    def evaluation(self, steps: Steps, online: Pair, target: Pair) -> dict[str, Tensor]:
        """`evaluate`'s result, from each network's Q `[T, B, actions]` at `obs` and at `next_obs`."""
        greedy = self.greedy(online[0], steps.obs)
        return greedy_evaluation(*target, self.index(steps.action), greedy, self.greedy(online[1], steps.next_obs))

    def before_update(self) -> None:
        """Log the exploration rate."""
        epsilon = self.epsilons(self.data.num_envs)
        self.data.log_scalars(epsilon=epsilon if isinstance(epsilon, float) else float(np.mean(epsilon)))

    def loss(self, batch: Transitions) -> Outputs:
        """The loss, each row's TD error `[B]` as its `priority`, and the means of Q and of that error's size."""
        self.require_one_reward(batch)
        q = pick(self.online(self.see(batch.obs)), self.index(batch.action))
        y = batch.returns + batch.discount * self.value(batch.next_obs)
        loss = (batch.weight * F.huber_loss(q, y, reduction="none")).mean()
        q = q.detach()
        delta = q - y
        return {"loss": loss, "priority": delta, "q": q.mean(), "td_error": delta.abs().mean()}

    def after_update(self, updates_done: int) -> None:
        """Move the target network, when that is due."""
        if updates_done % self.target_every == 0:
            self.target.follow(self.tau, self.online)
