"""Action distributions, written out because `torch.distributions` costs more than a small network does."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# Finite, so that a row with no legal action (padding, a terminal observation) gives no NaN.
ILLEGAL = -1e9


def masked(scores: Tensor, legal: Tensor | None) -> Tensor:
    return scores if legal is None else scores.masked_fill(~legal, ILLEGAL)


def pick(scores: Tensor, index: Tensor) -> Tensor:
    return scores.gather(-1, index.unsqueeze(-1)).squeeze(-1)


class Categorical(nn.Module):
    """Independent choices: one for Discrete, several for MultiDiscrete and MultiBinary."""

    start: Tensor
    places: Tensor
    exists: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.shape = space.shape
        binary = isinstance(space, spaces.MultiBinary)
        sizes = np.ravel(np.full(space.shape, 2) if binary else space.nvec if space.shape else space.n)
        self.size, options = int(sizes.sum()), np.arange(sizes.max())
        exists = options < sizes[:, None]
        constants = {
            "start": np.zeros(space.shape) if binary else space.start,
            "places": ((np.cumsum(sizes) - sizes)[:, None] + options) * exists,
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(np.array(value, np.int64)), persistent=False)
        self.shifted = bool(self.start.any())
        self.register_buffer("exists", torch.tensor(exists), persistent=False)

    def sample(self, logits: Tensor, legal: Tensor | None, explore: bool) -> tuple[Tensor, Tensor]:
        log_probs = self._log_probs(logits, legal)
        # The Gumbel trick. Illegal actions stay out of reach, because the noise is bounded.
        noise = torch.empty_like(log_probs).exponential_().clamp_(min=1e-20).log_() if explore else 0.0
        index = (log_probs - noise).argmax(-1)
        action = index.view(len(index), *self.shape) if self.shape else index
        return action + self.start if self.shifted else action, self._total(pick(log_probs, index))

    def score(self, logits: Tensor, legal: Tensor | None, action: Tensor, entropy: bool) -> tuple[Tensor, Any]:
        log_probs = self._log_probs(logits, legal)
        index = action.long()
        if self.shifted:  # Clamped, because padding is 0, which may lie outside the space.
            index = (index - self.start).clamp(0, self.places.shape[1] - 1)
        index = index.view(log_probs.shape[:-1]) if self.shape else index
        spread = -self._total((log_probs.exp() * log_probs).sum(-1)) if entropy else None
        return self._total(pick(log_probs, index)), spread

    def _log_probs(self, logits: Tensor, legal: Tensor | None) -> Tensor:
        logits = masked(logits, legal)
        if self.shape:
            logits = logits[..., self.places].masked_fill(~self.exists, 2 * ILLEGAL)
        return logits.log_softmax(-1)

    def _total(self, parts: Tensor) -> Tensor:
        return parts.sum(-1) if self.shape else parts


class Gaussian(nn.Module):
    """Unbounded, with a learned deviation that does not depend on the state. The collector clips."""

    def __init__(self, space: Any, log_std: float) -> None:
        super().__init__()
        self.shape, self.size = space.shape, math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full((self.size,), float(log_std)))

    def sample(self, mean: Tensor, legal: None, explore: bool) -> tuple[Tensor, Tensor]:
        noise = torch.randn_like(mean) if explore else torch.zeros_like(mean)
        action = mean + self.log_std.exp() * noise
        return action.view(len(mean), *self.shape), gaussian_log_prob(noise, self.log_std)

    def score(self, mean: Tensor, legal: None, action: Tensor, entropy: bool) -> tuple[Tensor, Any]:
        noise = (action.reshape(mean.shape).float() - mean) * (-self.log_std).exp()
        spread = (self.log_std + 0.5 + LOG_SQRT_2PI).sum().expand(mean.shape[:-1]) if entropy else None
        return gaussian_log_prob(noise, self.log_std), spread


def gaussian_log_prob(noise: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * noise.square() - log_std).sum(-1) - LOG_SQRT_2PI * noise.shape[-1]
