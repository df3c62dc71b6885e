"""Distributions over actions, and statistics of batches with padding.

The distributions are written out because building one from `torch.distributions` costs more than a small network does.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_data import graphs, nest
from rl_data.nest import Nest
from rl_data.settings import SettingError

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# Finite, so that a row with no legal action (padding, a terminal observation) gives no NaN.
ILLEGAL = -1e9

Chance = float | np.ndarray


def legal_actions(obs: Nest) -> Tensor | None:
    """The observation's `action_mask` as bool `[..., actions]`, if it has one."""
    return obs["action_mask"].bool() if isinstance(obs, Mapping) and "action_mask" in obs else None


def masked(scores: Tensor, legal: Tensor | None) -> Tensor:
    """`scores` `[..., actions]`, with those of illegal actions far below all others."""
    return scores if legal is None else scores.masked_fill(~legal, ILLEGAL)


def pick(scores: Tensor, index: Tensor) -> Tensor:
    """From `scores` `[..., actions]`, the one `[...]` that each `index` `[...]` names."""
    return scores.gather(-1, index.unsqueeze(-1)).squeeze(-1)


class Categorical(nn.Module):
    """Independent choices from logits `[..., size]`: one for Discrete, several for MultiDiscrete and MultiBinary."""

    capturable = True
    start: Tensor
    places: Tensor  # [choices, options]: where each option's logit is
    exists: Tensor  # [choices, options]: False past a choice's last option

    def __init__(self, space: spaces.Space[Any]) -> None:
        super().__init__()
        self.shape = space.shape or ()
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            start = np.array(space.start, np.int64)
        elif isinstance(space, spaces.MultiBinary):
            sizes = np.full(math.prod(self.shape), 2)
            start = np.zeros(self.shape, np.int64)
        else:
            raise SettingError(f"actions must be Box, Discrete, MultiDiscrete or MultiBinary; got {space}")
        self.size = int(sizes.sum())
        self.shifted = bool(start.any())
        options = np.arange(sizes.max())
        exists = options < sizes[:, None]
        places = ((np.cumsum(sizes) - sizes)[:, None] + options) * exists
        self.register_buffer("start", torch.tensor(start), persistent=False)
        self.register_buffer("places", torch.tensor(places.astype(np.int64)), persistent=False)
        self.register_buffer("exists", torch.tensor(exists), persistent=False)

    def sample(self, logits: Tensor, legal: Tensor | None, explore: bool) -> tuple[Tensor, Tensor]:
        """Actions `[B, ...]`, the likeliest ones unless `explore`, and their log-probabilities `[B]`."""
        log_probs = self._log_probs(logits, legal)
        # The Gumbel trick. Illegal actions stay out of reach, because the noise is bounded.
        noise = torch.empty_like(log_probs).exponential_().clamp_(min=1e-20).log_() if explore else 0.0
        index = (log_probs - noise).argmax(-1)
        action = index.view(-1, *self.shape) if self.shape else index
        if self.shifted:
            action = action + self.start
        log_prob = pick(log_probs, index)
        return action, log_prob.sum(-1) if self.shape else log_prob

    def score(
        self, logits: Tensor, legal: Tensor | None, action: Tensor, entropy: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The log-probability `[...]` of `action`, and the entropy `[...]`, which is 0 unless asked for."""
        log_probs = self._log_probs(logits, legal)
        index = action.long()
        if self.shifted:  # Clamped, because padding is 0, which may lie outside the space.
            index = (index - self.start).clamp(0, self.places.shape[1] - 1)
        if self.shape:
            index = index.view(log_probs.shape[:-1])
        log_prob = pick(log_probs, index)
        entropies = -(log_probs.exp() * log_probs).sum(-1) if entropy else torch.zeros_like(log_prob)
        return (log_prob.sum(-1), entropies.sum(-1)) if self.shape else (log_prob, entropies)

    def _log_probs(self, logits: Tensor, legal: Tensor | None) -> Tensor:
        if legal is not None:
            logits = masked(logits, legal)
        if self.shape:
            logits = logits[..., self.places].masked_fill(~self.exists, 2 * ILLEGAL)
        return logits.log_softmax(-1)


class Gaussian(nn.Module):
    """Around the mean `[..., size]` that an actor outputs. The collector clips.

    Args:
        log_std: where the learned deviation starts. With None, the outputs hold that too, and are `[..., 2 * size]`.
    """

    capturable = True

    def __init__(self, space: spaces.Box, log_std: float | None) -> None:
        super().__init__()
        self.shape = space.shape
        self.size = math.prod(space.shape)
        self.log_std = None if log_std is None else nn.Parameter(torch.full((self.size,), float(log_std)))

    def sample(self, outputs: Tensor, legal: Tensor | None, explore: bool) -> tuple[Tensor, Tensor]:
        """Actions `[B, ...]`, the mean unless `explore`, and their log-densities `[B]`."""
        mean, log_std = outputs.chunk(2, -1) if self.log_std is None else (outputs, self.log_std)
        noise = torch.randn_like(mean) if explore else torch.zeros_like(mean)
        action = mean + log_std.exp() * noise
        return action.view(-1, *self.shape), gaussian_log_prob(noise, log_std)

    def score(
        self, outputs: Tensor, legal: Tensor | None, action: Tensor, entropy: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The log-density `[...]` of `action`, and the entropy `[...]`, which is 0 unless asked for."""
        mean, log_std = outputs.chunk(2, -1) if self.log_std is None else (outputs, self.log_std)
        noise = (action.reshape(mean.shape).float() - mean) * (-log_std).exp()
        log_prob = gaussian_log_prob(noise, log_std)
        if not entropy:
            return log_prob, torch.zeros_like(log_prob)
        return log_prob, (log_std + 0.5 + LOG_SQRT_2PI).sum(-1).expand(mean.shape[:-1])


class Bounds(nn.Module):
    """Between the actions `[B, ...]` of a Box and those that the networks work on, `[B, size]` in [-1, 1]."""

    capturable = True
    centre: Tensor
    reach: Tensor

    def __init__(self, space: spaces.Space[Any], agent: str) -> None:
        super().__init__()
        if not isinstance(space, spaces.Box):
            raise SettingError(f"{agent} needs Box actions, but env has {space}: use agent=dqn or buffer=rollout")
        if not space.is_bounded():
            raise SettingError(f"{agent} needs finite action bounds, but env has {space}: use buffer=rollout")
        low = np.ravel(space.low).astype(np.float64)
        high = np.ravel(space.high).astype(np.float64)
        self.shape = space.shape
        self.size = len(low)
        self.register_buffer("centre", torch.tensor((high + low) / 2, dtype=torch.float32), persistent=False)
        reach = torch.tensor((high - low) / 2, dtype=torch.float32).clamp(min=1e-30)
        self.register_buffer("reach", reach, persistent=False)

    def to_space(self, a: Tensor) -> Tensor:
        """From [-1, 1]."""
        return (self.centre + self.reach * a).view(-1, *self.shape)

    def to_unit(self, action: Tensor) -> Tensor:
        """To [-1, 1]."""
        return (action.reshape(-1, self.size).float() - self.centre) / self.reach

    def uniform_like(self, action: Tensor) -> Tensor:
        """Actions drawn evenly from the Box, as many as `action` has."""
        return self.to_space(2 * torch.rand_like(action).reshape(-1, self.size) - 1)


def policy_for(space: spaces.Space[Any], log_std: float) -> Categorical | Gaussian:
    """The distribution that suits an action space. Its `size` is the number of outputs that an actor needs."""
    return Gaussian(space, log_std) if isinstance(space, spaces.Box) else Categorical(space)


def gaussian_log_prob(noise: Tensor, log_std: Tensor) -> Tensor:
    """The log-density `[...]` of `mean + exp(log_std) * noise`, for `noise` `[..., size]`."""
    return (-0.5 * noise.square() - log_std).sum(-1) - LOG_SQRT_2PI * noise.shape[-1]


def discrete_actions(space: spaces.Space[Any], agent: str) -> tuple[int, int]:
    """The number of actions, and the first one. Any space but Discrete is refused, in the name of `agent`."""
    if not isinstance(space, spaces.Discrete):
        other = "agent=sac or buffer=rollout" if isinstance(space, spaces.Box) else "buffer=rollout"
        raise SettingError(f"{agent} needs Discrete actions, but env has {space}: use {other}")
    return int(space.n), int(space.start)


def epsilon_greedy(
    greedy: Tensor, epsilon: Chance | Callable[[], Chance], actions: int, legal: Tensor | None
) -> tuple[Tensor, Tensor]:
    """With probability `epsilon` any legal index, and otherwise `greedy`.

    Args:
        greedy: `[B]`, the index of the best action.
        epsilon: one for all rows, or `[B]`; or a function that gives it, which a graph asks again at each replay.
        actions: how many there are.
        legal: `[B, actions]`, or None if all are.

    Returns:
        The index `[B]`, and its log-probability `[B]`.
    """
    rows = len(greedy)

    def noise() -> np.ndarray:
        table = np.empty((rows, 2 + actions), np.float32)
        table[:, 0] = epsilon() if callable(epsilon) else epsilon
        table[:, 1:] = np.random.random((rows, 1 + actions))
        return table

    # The noise goes up with epsilon in one copy, and nothing comes back, so a GPU is not waited for.
    uploaded = nest.cheapest(graphs.from_host(noise, greedy.device))
    best = nest.cheapest(greedy)
    chance = uploaded[:, 0]
    scores = uploaded[:, 2:]
    each = chance / actions
    if legal is not None:
        allowed = nest.cheapest(legal.float())
        scores = scores + allowed
        each = chance / allowed.sum(1).clip(min=1)
    index = best + (uploaded[:, 1] < chance) * (scores.argmax(1) - best)
    return nest.as_tensor(index), nest.as_tensor((index == best) * (1 - chance) + each).log()


def greedy_evaluation(
    q: Tensor, next_q: Tensor, taken: Tensor, greedy: Tensor, next_greedy: Tensor
) -> dict[str, Tensor]:
    """What an estimator asks of a greedy policy, each `[T, B]`, from Q `[T, B, actions]` and indices `[T, B]`."""
    return {
        "q": pick(q, taken),
        "value": pick(q, greedy),
        "next_value": pick(next_q, next_greedy),
        "log_prob": (taken == greedy).float().log(),
    }


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of `values` where `mask`, of the same shape, is set; of all without one."""
    return values.mean() if mask is None else torch.where(mask, values, 0.0).sum() / mask.sum()


def masked_variance(values: Tensor, mask: Tensor | None) -> Tensor:
    """The population variance, as `masked_mean`."""
    return values.var(correction=0) if mask is None else masked_mean((values - masked_mean(values, mask)) ** 2, mask)


def standardized(values: Tensor, mask: Tensor | None) -> Tensor:
    """`values`, shifted and scaled to a mean of 0 and a variance of 1 where `mask` is set."""
    if mask is None:
        return F.layer_norm(values, values.shape, eps=1e-12)
    return (values - masked_mean(values, mask)) / (masked_variance(values, mask) + 1e-12).sqrt()


def explained_variance(value: Tensor, returns: Tensor, mask: Tensor | None) -> Tensor:
    """1 if `value` predicts `returns` exactly, and 0 if no better than a constant or if they do not vary."""
    total = masked_variance(returns, mask)
    return torch.where(total > 0, 1 - masked_variance(returns - value.detach(), mask) / total, 0.0)
