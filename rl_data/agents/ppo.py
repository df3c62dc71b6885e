"""Proximal Policy Optimization (Schulman et al. 2017)."""

from typing import Any

import torch
from torch import Tensor

from rl_data.agents.actor_critic import ActorCritic
from rl_data.agents.base import Outputs
from rl_data.settings import positive, within


class PPO(ActorCritic):
    """See `ActorCritic` and `Agent` for the other options.

    Args:
        clip, final_clip: how far the probability ratio may leave 1; moves linearly over the run unless None.
        clip_value: also keep values within `clip` of those from acting.
    """

    corrects_lag = True  # The ratio is to the stored log-probability, whichever weights gave it.
    clip: Tensor

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        clip: float = 0.2,
        final_clip: float | None = None,
        clip_value: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.first_clip = positive("clip", clip)
        self.final_clip = self.first_clip if final_clip is None else within("final_clip", final_clip)
        self.stores_value = clip_value
        # A tensor, so that a CUDA graph sees it change.
        self.register_buffer("clip", torch.tensor(self.first_clip), persistent=False)

    def training_step(self, batch: Any, batch_idx: int) -> Outputs:
        self.clip.fill_(self.first_clip + self.progress * (self.final_clip - self.first_clip))
        return super().training_step(batch, batch_idx)

    def policy_loss(self, batch: Any, log_prob: Tensor, advantage: Tensor) -> Tensor:
        ratio = (log_prob - batch.log_prob).exp()
        # min(ratio * A, clip(ratio) * A), written as a cap that needs no gradient of its own.
        return -(ratio * advantage).clamp(max=advantage + self.clip * advantage.abs())

    def value_loss(self, batch: Any, value: Tensor) -> Tensor:
        loss = super().value_loss(batch, value)
        if not self.stores_value:
            return loss
        clipped = batch.value + (value - batch.value).clamp(-self.clip, self.clip)
        return torch.maximum(loss, super().value_loss(batch, clipped))
