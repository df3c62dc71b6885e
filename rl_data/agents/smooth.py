"""State-dependent exploration, gSDE (Raffin et al. 2021, "Smooth Exploration for Robotic Reinforcement Learning")."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_data.agents.distributions import Gaussian
from rl_data.agents.networks import MLP
from rl_data.settings import SettingError, count, within

MEAN_LIMIT = 2.0  # For a larger mean, tanh saturates and the noise has no effect.


class SmoothActor(MLP):
    """A Gaussian policy whose noise is a random linear function of the last hidden layer h.

        u = mu(h) + h @ (sigma * epsilon), where epsilon, `[h, actions]`, is sampled from N(0, 1)

    Epsilon is kept for several steps, so the noise pushes one way for a while. Independent noise would average out.

    Args:
        steps: resample epsilon after this many steps.
        log_std: the initial log(sigma).
        squashed: the action is tanh(u), as in SAC. Then mu is clamped, and the gradient of the variance also trains h.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        actions: int,
        activation: str,
        steps: int,
        log_std: float,
        squashed: bool,
    ) -> None:
        super().__init__(inputs, hidden, actions, activation)
        self.steps = count("smooth_steps", steps)
        self.squashed = squashed
        features = int([inputs, *hidden][-1])
        self.log_std = nn.Parameter(torch.full((features, actions), within("log_std", log_std, -20, 2)))
        self._epsilon = torch.empty(0)
        self._steps_left = 0

    def forward(self, x: Tensor) -> Tensor:
        """`[..., 2 * actions]`: the mean of u, then its log standard deviation, marginalised over epsilon."""
        h, mu = self._hidden_and_mean(x)
        variance = (h if self.squashed else h.detach()).square() @ (2 * self.log_std).exp()
        return torch.cat([mu, 0.5 * (variance.float() + 1e-6).log()], -1)

    def explore(self, x: Tensor) -> Tensor:
        """u `[B, actions]` for one step of `B` environments, from `x` `[B, inputs]`. Each has its own epsilon."""
        if not self._steps_left or len(self._epsilon) != len(x):
            self._epsilon = torch.randn(len(x), *self.log_std.shape, device=x.device)
            self._steps_left = self.steps
        self._epsilon = self._epsilon.to(x.device)  # After a resume it is on the CPU.
        self._steps_left -= 1
        h, mu = self._hidden_and_mean(x)
        return mu + (h[..., None] * self.log_std.exp() * self._epsilon).sum(1)

    def noise(self) -> tuple[Tensor, int]:
        """The current epsilon, and the steps left until it is resampled. It differs by rank, so it is no buffer."""
        return self._epsilon.cpu() if self._steps_left else torch.empty(0), self._steps_left

    def load_noise(self, epsilon: Tensor, steps_left: int) -> None:
        """Restore what `noise` returned."""
        self._epsilon = epsilon.clone()
        self._steps_left = min(steps_left, self.steps)

    def _hidden_and_mean(self, x: Tensor) -> tuple[Tensor, Tensor]:
        *hidden, last = self.layers
        for layer in hidden:
            x = self.activation(layer(x))
        mu = last(x).float()
        return x, mu.clamp(-MEAN_LIMIT, MEAN_LIMIT) if self.squashed else mu


class SmoothGaussian(Gaussian):
    """The distribution of a `SmoothActor`'s outputs, `[..., 2 * size]`."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        if not isinstance(space, spaces.Box):
            raise SettingError(f"smooth_steps needs Box actions, but env has {space}: set it to 0")
        super().__init__(space, None)
