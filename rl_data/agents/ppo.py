"""Proximal Policy Optimization (Schulman et al. 2017, "Proximal Policy Optimization Algorithms")."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor

from rl_data.agents.base import Agent, Outputs
from rl_data.agents.distributions import explained_variance, legal_actions, masked_mean, policy_for, standardized
from rl_data.agents.networks import MLP, Encoder, Memories, orthogonal
from rl_data.batch import Samples, Sequences, Steps
from rl_data.nest import Nest
from rl_data.settings import SettingError, positive, within


class PPO(Agent):
    """Minimises `-L_CLIP + c1 * L_VF - c2 * S`. See `Agent` for the optimizer's options.

        r = pi(a | s) / pi_old(a | s)
        L_CLIP = min(r * A, clip(r, 1 - epsilon, 1 + epsilon) * A)
        L_VF = (V(s) - returns) ** 2
        S = the entropy of pi(. | s)

    Args:
        clip: epsilon, how far r may leave 1.
        final_clip: epsilon moves linearly to this over the run; None keeps it constant.
        clip_value: also keep values within epsilon of those from acting.
        target_kl: once a batch's `approx_kl`, averaged over the ranks, exceeds 1.5 times this, that batch and the
            rest of its round change no weights. None never stops.
        hidden: the layers of the actor, and of the critic. The two share only the convolutions of images.
        activation: `tanh` or `relu`.
        memory: the size of an LSTM before each network, for `RolloutBuffer(length=)`; 0 is feed-forward.
        value_weight: c1, the weight of the value's loss.
        entropy_weight: c2, the weight of the entropy bonus.
        normalize_advantage: standardise the advantages of each batch.
        log_std: where the deviation of continuous actions starts.
    """

    learns_from = ("rollout", "episode")
    corrects_lag = True  # The ratio is to the stored log-probability, whichever weights gave it.
    clip: Tensor

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        clip: float = 0.2,
        final_clip: float | None = None,
        clip_value: bool = False,
        target_kl: float | None = None,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        memory: int = 0,
        value_weight: float = 0.5,
        entropy_weight: float = 0.0,
        normalize_advantage: bool = True,
        log_std: float = 0.0,
        lr: float = 3e-4,
        final_lr: float | None = None,
        max_grad_norm: float | None = 0.5,
        adam_eps: float = 1e-5,
        normalize_obs: bool = False,
        compile: bool | str = False,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            lr=lr,
            final_lr=final_lr,
            max_grad_norm=max_grad_norm,
            adam_eps=adam_eps,
            normalize_obs=normalize_obs,
            compile=compile,
        )
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.first_clip = positive("clip", clip)
        self.final_clip = self.first_clip if final_clip is None else within("final_clip", final_clip)
        # A tensor, so that a compiled loss sees it change.
        self.register_buffer("clip", torch.tensor(self.first_clip), persistent=False)
        self.stores_value = clip_value
        self._kl_limit = None if target_kl is None else 1.5 * positive("target_kl", target_kl)
        self._stopped_round: int | None = None  # A round is known by its `env_steps`.
        self.value_weight = value_weight
        self.entropy_weight = entropy_weight
        self.normalize_advantage = normalize_advantage

        self.encoder = Encoder(observation_space)
        orthogonal(self.encoder)
        self.policy = policy_for(action_space, log_std)
        self.memories = Memories(self.encoder.size, memory)
        self.actor = MLP(self.memories.outputs, hidden, self.policy.size, activation).orthogonal(0.01)
        self.critic = MLP(self.memories.outputs, hidden, 1, activation).orthogonal(1.0)

    def initial_state(self, num_envs: int) -> Nest:
        """The LSTMs' state, each leaf `[num_envs, memory]`, or None without them."""
        return self.memories.initial_state(num_envs) if self.memories else None

    def choose(self, obs: Nest, state: Nest, explore: bool) -> dict[str, Nest]:
        """An `action` `[B, ...]` from pi, its `log_prob` `[B]`, and the next `state`."""
        for_actor, for_critic, state = self.memories.step(self.encoder(self.see(obs)), state)
        action, log_prob = self.policy.sample(self.actor(for_actor), legal_actions(obs), explore)
        # Values are usually cheaper afterwards, for the whole round at once.
        value = self.critic(for_critic)[:, 0] if explore and self.stores_value else None
        return {"action": action, "log_prob": log_prob, "value": value, "state": state}

    def value(self, obs: Nest, state: Nest = None) -> Tensor:
        """V `[B]` of `obs` `[B, ...]`."""
        _, for_critic, _ = self.memories.step(self.encoder(self.see(obs)), state)
        value: Tensor = self.critic(for_critic)
        return value[:, 0]

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        """`value`, `next_value` and `log_prob`, each `[T, B]`, under the present weights."""
        now = self.encoder(self.see(steps.obs))
        later = self.encoder(self.see(steps.next_obs))
        for_actor, now, later = self.memories.along(now, later, steps)
        log_prob, _ = self.policy.score(self.actor(for_actor), legal_actions(steps.obs), steps.action, False)
        return {"value": self.critic(now)[..., 0], "next_value": self.critic(later)[..., 0], "log_prob": log_prob}

    def before_update(self) -> None:
        """Move epsilon along its schedule."""
        self.clip.fill_(self.first_clip + self.progress * (self.final_clip - self.first_clip))

    def loss(self, batch: Samples | Sequences) -> Outputs:
        """The loss and its diagnostics, as means over the rows that are not padding."""
        mask = batch.mask if isinstance(batch, Sequences) else None
        for_actor, for_critic = self.memories(self.encoder(self.see(batch.obs)), batch)
        log_pi, entropies = self.policy.score(self.actor(for_actor), legal_actions(batch.obs), batch.action)
        if mask is not None:
            log_pi = torch.where(mask, log_pi, 0.0)  # Padding must not overflow.
        assert batch.advantage is not None
        A = standardized(batch.advantage, mask) if self.normalize_advantage else batch.advantage
        V = self.critic(for_critic).squeeze(-1)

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
            "approx_kl": masked_mean(r_minus_1 - log_r, mask),  # Of KL(pi_old, pi), and never negative.
            "clip_fraction": masked_mean((r_minus_1.abs() > self.clip).float(), mask),
            "explained_variance": explained_variance(V, batch.returns, mask),
        }

    def policy_loss(self, batch: Samples | Sequences, log_prob: Tensor, advantage: Tensor) -> Tensor:
        """-L_CLIP of each row, shaped like `advantage`."""
        assert batch.log_prob is not None
        r = (log_prob - batch.log_prob).exp()
        # The same as min(r * A, clip(r) * A), as the clip binds only on the side that A favours.
        return -(r * advantage).clamp(max=advantage + self.clip * advantage.abs())

    def value_loss(self, batch: Samples | Sequences, value: Tensor) -> Tensor:
        """L_VF of each row, shaped like `value`. With `clip_value`, the larger of that and the clipped value's."""
        loss = F.mse_loss(value, batch.returns, reduction="none")
        if not self.stores_value:
            return loss
        assert batch.value is not None
        clipped = batch.value + (value - batch.value).clamp(-self.clip, self.clip)
        return torch.maximum(loss, F.mse_loss(clipped, batch.returns, reduction="none"))

    def accepts_update(self, outputs: Outputs) -> bool:
        """False from the first batch that is past `target_kl` to the end of its round."""
        if self._kl_limit is None:
            return True
        if "approx_kl" not in outputs:
            raise SettingError(f"target_kl needs {type(self).__name__}.loss to return approx_kl")
        this_round = self.data.env_steps
        if self._stopped_round != this_round or not self.data.updates_done:  # A new run counts its steps anew.
            kl = self.trainer.strategy.reduce(outputs["approx_kl"].clone(), reduce_op="mean")
            self._stopped_round = this_round if kl > self._kl_limit else None
        self.data.log_scalars(skipped=float(self._stopped_round is not None))
        return self._stopped_round is None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add whether `target_kl` has stopped the round."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["ppo_stopped_round"] = self._stopped_round

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A round that was stopped stays so."""
        self._stopped_round = checkpoint.get("ppo_stopped_round")
