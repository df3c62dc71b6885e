"""What the Q-learning agents share: epsilon-greedy exploration and a target network. The losses are in their files."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor

from rl_data.agents.base import Agent
from rl_data.agents.distributions import discrete_actions, epsilon_greedy, greedy_evaluation, legal_actions, masked
from rl_data.agents.networks import Pair, Target
from rl_data.batch import Steps
from rl_data.nest import Nest
from rl_data.settings import count, within


class EpsilonGreedy(Agent):
    """Explores Discrete actions around the greedy one that `choose` gives. See `Agent` for the other options.

    Args:
        epsilon: the final probability of a random action. It starts at 1.
        exploration: the fraction of the run over which that probability falls.
        epsilon_spread: Ape-X's alpha. Environment i of N, counted over all actors and ranks, explores with
            `epsilon ** (1 + alpha * i / (N - 1))`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        epsilon: float = 0.05,
        exploration: float = 0.2,
        epsilon_spread: float = 0.0,
        lr: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **options)
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.actions, self.first_action = discrete_actions(action_space, type(self).__name__)
        self.final_epsilon = within("epsilon", epsilon)
        self.exploration = within("exploration", exploration)
        self.epsilon_spread = within("epsilon_spread", epsilon_spread, 0, np.inf)

    def epsilons(self, envs: int) -> float | np.ndarray:
        """The current probability of a random action: one number for all environments, or `[envs]`."""
        data = self.data
        if data and data.warming_up:
            return 1.0
        done = min(self.progress / self.exploration, 1.0) if self.exploration else 1.0
        epsilon = 1 + done * (self.final_epsilon - 1)
        if not self.epsilon_spread:
            return epsilon
        ranks = self.trainer.world_size if data else 1
        position = (np.arange(envs) + envs * self.global_rank) / max(envs * ranks - 1, 1)
        return np.power(epsilon, 1 + self.epsilon_spread * position)

    def act(self, obs: Nest, state: Nest = None, explore: bool = False) -> dict[str, Nest]:
        """The `action` `[B]`. With `explore` it is epsilon-greedy, and comes with its `log_prob` `[B]`."""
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
        """Each action's index from 0, `[...]`. It is clamped, because padding is 0, which may lie outside the space."""
        return (action.long() - self.first_action).clamp(0, self.actions - 1) if self.first_action else action.long()

    def before_update(self) -> None:
        """Log the exploration rate."""
        data = self.data
        epsilon = self.epsilons(data.num_envs)
        data.log_scalars(epsilon=epsilon if isinstance(epsilon, float) else float(np.mean(epsilon)))


class QLearner(EpsilonGreedy):
    """Has an `online` and a `target` network. See `EpsilonGreedy` and `Agent` for the other options.

    Args:
        target_every: the number of updates between two moves of the target network.
        tau: how far the target then moves towards the online network; 1 copies it.
    """

    target: Target

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        target_every: int = 100,
        tau: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.target_every = count("target_every", target_every)
        self.tau = within("tau", tau)

    def evaluation(self, steps: Steps, online: Pair, target: Pair) -> dict[str, Tensor]:
        """The result of `evaluate`, given each network's Q `[T, B, actions]` at `obs` and at `next_obs`."""
        greedy = self.greedy(online[0], steps.obs)
        return greedy_evaluation(*target, self.index(steps.action), greedy, self.greedy(online[1], steps.next_obs))

    def after_update(self, updates_done: int) -> None:
        """Move the target network every `target_every` updates."""
        if updates_done % self.target_every == 0:
            self.target.follow(self.tau)
