"""Ape-X DQN (Horgan et al. 2018, "Distributed Prioritized Experience Replay")."""

from typing import Any

from gymnasium.spaces import Space

from rl_data.agents.dqn import DQN


class ApeX(DQN):
    """`DQN` with a different epsilon in each environment. See `DQN` and `EpsilonGreedy` for the options.

    Use it with `actors`, `Prioritized` and `NStep`. New steps get the highest priority so far, whereas in the paper the
    actors compute their priorities.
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
        super().__init__(observation_space, action_space, epsilon=epsilon, epsilon_spread=epsilon_spread, **options)
