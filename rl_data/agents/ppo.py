"""Proximal Policy Optimization (Schulman et al. 2017, "Proximal Policy Optimization Algorithms")."""

from typing import Any

import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor
from torch.optim import Optimizer

from rl_data.agents.actor_critic import ActorCritic
from rl_data.agents.base import Outputs
from rl_data.agents.distributions import explained_variance, masked_mean
from rl_data.batch import Samples, Sequences
from rl_data.settings import SettingError, positive, within

# A round's first batch is evaluated under the weights that collected it, so its KL is only rounding error.
KL_OF_ROUNDING = 1e-10


class PPO(ActorCritic):
    """Minimises `-L_CLIP + c1 * L_VF - c2 * S`. See `ActorCritic` and `Agent` for the other options.

        r = pi(a | s) / pi_old(a | s)
        L_CLIP = min(r * A, clip(r, 1 - epsilon, 1 + epsilon) * A)
        L_VF = (V(s) - returns) ** 2
        S = the entropy of pi(. | s)

    Args:
        clip: epsilon, the clip range of r.
        final_clip: epsilon moves linearly to this over the run; None keeps it constant.
        clip_value: also clip V to within epsilon of the value that was stored when acting.
        target_kl: early stopping. Once a batch's `approx_kl`, averaged over the ranks, exceeds 1.5 times this, the
            updates of that batch and of the rest of its round are skipped. None never stops.
        desired_kl: adapt the learning rate to the KL, starting at `lr`. Above twice this KL the rate is divided by 1.5,
            down to 1e-5. Below half this KL it is multiplied by 1.5, up to 1e-2. It excludes `final_lr`.
    """

    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.
    corrects_lag = True  # The ratio uses the stored log-probability, so the acting weights may be older.
    clip: Tensor
    adapted_lr: Tensor

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        clip: float = 0.2,
        final_clip: float | None = None,
        clip_value: bool = False,
        target_kl: float | None = None,
        desired_kl: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.first_clip = positive("clip", clip)
        self.final_clip = self.first_clip if final_clip is None else within("final_clip", final_clip)
        # A tensor, so that a compiled or captured loss sees the schedule change it.
        self.register_buffer("clip", torch.tensor(self.first_clip), persistent=False)
        self.stores_value = clip_value
        self._kl_limit = None if target_kl is None else 1.5 * positive("target_kl", target_kl)
        self._stopped_round: int | None = None  # The `env_steps` of the round that `target_kl` stopped.
        self.desired_kl = None if desired_kl is None else positive("desired_kl", desired_kl)
        self.register_buffer("adapted_lr", torch.tensor(self.lr), persistent=False)
        self._adapted_from = self.lr
        if desired_kl is not None and self.final_lr != self.lr:
            self.unused_options["final_lr"] = "beside desired_kl, which sets the learning rate"

    def before_update(self) -> None:
        """Move epsilon along its schedule."""
        self.clip.fill_(self.first_clip + self.progress * (self.final_clip - self.first_clip))

    def loss(self, batch: Samples | Sequences) -> Outputs:
        """The loss and its diagnostics, as means over the rows that are not padding."""
        self.require_one_reward(batch)
        mask = batch.mask if isinstance(batch, Sequences) else None
        log_pi, entropies, V = self.evaluate_actions(batch, mask)
        A = self.advantages(batch, mask)

        policy_loss = masked_mean(self.policy_loss(batch, log_pi, A), mask)
        value_loss = masked_mean(self.value_loss(batch, V), mask)
        entropy = masked_mean(entropies, mask)
        loss = policy_loss + self.value_weight * value_loss
        if self.entropy_weight:
            loss = loss - self.entropy_weight * entropy

        assert batch.log_prob is not None
        log_r = log_pi.detach() - batch.log_prob
        r_minus_1 = log_r.expm1()
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": masked_mean(r_minus_1 - log_r, mask),  # Estimates KL(pi_old, pi), and is never negative.
            "clip_fraction": masked_mean((r_minus_1.abs() > self.clip).float(), mask),
            "explained_variance": explained_variance(V, batch.returns, mask),
        }

    def policy_loss(self, batch: Samples | Sequences, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """-L_CLIP of each row, shaped like `advantage`."""
        assert batch.log_prob is not None
        r = (log_prob - batch.log_prob).exp()
        # Equals min(r * A, clip(r) * A) in fewer kernels: the clip only ever caps r * A, at A + epsilon * |A|.
        return -(r * advantage).clamp(max=advantage + self.clip * advantage.abs())

    def value_loss(self, batch: Samples | Sequences, value: Tensor) -> Tensor:
        """L_VF of each row, shaped like `value`. With `clip_value`, the larger of the plain and the clipped loss."""
        loss = F.mse_loss(value, batch.returns, reduction="none")
        if not self.stores_value:
            return loss
        assert batch.value is not None
        clipped = batch.value + (value - batch.value).clamp(-self.clip, self.clip)
        return torch.maximum(loss, F.mse_loss(clipped, batch.returns, reduction="none"))

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """With `desired_kl`, set this step's learning rate. The rate stays on the device, to avoid a GPU sync."""
        if self.desired_kl is not None and not self.trainer.lr_scheduler_configs:
            rate = self.adapted_lr
            if self._adapted_from != self.lr:  # A resume or a tuner has changed `lr`: start again from there.
                self._adapted_from = self.lr
                rate.fill_(self.lr)
            if self._stopped_round is None or self._stopped_round != self.data.env_steps:
                kl = self._mean_kl(self._latest_outputs, "desired_kl")
                too_high = kl > 2 * self.desired_kl
                too_low = (kl < self.desired_kl / 2) & (kl > KL_OF_ROUNDING)
                raised = torch.where(too_low, (rate * 1.5).clamp(max=1e-2), rate)
                rate.copy_(torch.where(too_high, (rate / 1.5).clamp(min=1e-5), raised))
            group = optimizer.param_groups[0]
            group["lr"] = rate.clone() if group.get("fused") else rate.item()  # Only fused kernels read a tensor.
        super().on_before_optimizer_step(optimizer)

    def accepts_update(self, outputs: Outputs) -> bool:
        """False from the first batch that exceeds `target_kl` until the end of its round."""
        if self._kl_limit is None:
            return True
        this_round = self.data.env_steps
        if self._stopped_round != this_round or not self.data.updates_done:  # A new run's `env_steps` repeat.
            self._stopped_round = this_round if self._mean_kl(outputs, "target_kl") > self._kl_limit else None
        self.data.log_scalars(skipped=float(self._stopped_round is not None))
        return self._stopped_round is None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the round that `target_kl` has stopped, and the learning rate that `desired_kl` has reached."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["ppo_stopped_round"] = self._stopped_round
        if self.desired_kl is not None:
            checkpoint["ppo_adapted_lr"] = self._adapted_from, self.adapted_lr.item()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the stopped round and the adapted learning rate."""
        super().on_load_checkpoint(checkpoint)
        self._stopped_round = checkpoint.get("ppo_stopped_round")
        self._adapted_from, rate = checkpoint.get("ppo_adapted_lr", (self.lr, self.lr))
        self.adapted_lr.fill_(rate)

    def _mean_kl(self, outputs: Outputs, setting: str) -> Tensor:
        if "approx_kl" not in outputs:
            raise SettingError(f"{setting} needs {type(self).__name__}.loss to return approx_kl")
        kl = outputs["approx_kl"] / self.trainer.world_size
        if self.trainer.world_size > 1:
            torch.distributed.all_reduce(kl)  # Lightning's `reduce` adds a barrier, which is a GPU sync.
        return kl
