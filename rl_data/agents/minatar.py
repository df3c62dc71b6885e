"""The DQN of Young and Tian 2019, "MinAtar: An Atari-Inspired Testbed for Thorough and Reproducible RL Experiments"."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_data.agents.dqn import DQN
from rl_data.agents.networks import QHead, Target
from rl_data.collect.spaces import describe
from rl_data.settings import SettingError

FILTERS = 16
KERNEL = 3


class MinAtarDQN(DQN):
    """`DQN` with one convolution as its encoder, and centred RMSprop, whose epsilon is `adam_eps`."""

    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden: Sequence[int] = (128,),
        dueling: bool = False,
        **options: Any,
    ) -> None:
        shape = observation_space.shape or ()
        if len(shape) != 3 or min(shape[:2]) < KERNEL:
            raise SettingError(f"MinAtarDQN reads grids [height, width, channels]; got {describe(observation_space)}")
        super().__init__(observation_space, action_space, hidden=hidden, dueling=dueling, **options)
        encoder = _GridEncoder(*shape)
        self.online = nn.Sequential(encoder, QHead(encoder.size, hidden, self.actions, dueling))
        self.target = Target(self.online)

    def optimizer_for(self, weights: list[nn.Parameter]) -> Optimizer:
        """Centred RMSprop with a decay of 0.95."""
        return torch.optim.RMSprop(weights, self.lr, alpha=0.95, eps=self.adam_eps, centered=True, foreach=True)


class _GridEncoder(nn.Module):
    """One convolution with a ReLU, from `[..., height, width, channels]` to `[..., size]`."""

    capturable = True

    def __init__(self, height: int, width: int, channels: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(channels, FILTERS, KERNEL)
        self.size = FILTERS * (height - KERNEL + 1) * (width - KERNEL + 1)

    def forward(self, grid: Tensor) -> Tensor:
        planes = grid.reshape(-1, *grid.shape[-3:]).movedim(-1, 1).float()
        return torch.relu(self.convolution(planes)).reshape(*grid.shape[:-3], self.size)
