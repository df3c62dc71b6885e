"""Ape-X DQN (Horgan et al. 2018, "Distributed Prioritized Experience Replay")."""

from typing import Any

import numpy as np
from gymnasium.spaces import Space

from rl_data.agents.dqn import DQN
from rl_data.settings import within


class ApeX(DQN):
    """`DQN` whose environments each explore at a rate of their own. See `DQN` and `Agent` for the other options.

    Use it with `actors`, `Prioritized` and `NStep`. New steps get the highest priority so far, where the paper has the
    actors compute one.

    Args:
        epsilon: where the highest chance of a random action ends.
        epsilon_spread: alpha. Environment i of N, over all actors and ranks, explores with
            `epsilon ** (1 + alpha * i / (N - 1))`.
    """

    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        epsilon: float = 0.4,
        epsilon_spread: float = 7.0,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, epsilon=epsilon, **options)
        self.epsilon_spread = within("epsilon_spread", epsilon_spread, 0, np.inf)

    def epsilons(self, envs: int) -> np.ndarray:
        """Each environment's chance of a random action, `[envs]`."""
        ranks = self.trainer.world_size if self.data else 1
        place = (np.arange(envs) + envs * self.global_rank) / max(envs * ranks - 1, 1)
        return np.power(super().epsilons(envs), 1 + self.epsilon_spread * place)
