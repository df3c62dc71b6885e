"""Ape-X DQN (Horgan et al. 2018, "Distributed Prioritized Experience Replay")."""

from typing import Any

from gymnasium.spaces import Space

from rl_data.agents.dqn import DQN


class ApeX(DQN):
    """`DQN` whose environments each explore at a rate of their own. See `DQN` and `QLearner` for the other options.

    Use it with `actors`, `Prioritized` and `NStep`. New steps get the highest priority so far, where the paper has the
    actors compute one.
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
