"""Parallelised Q-Network (Gallici et al. 2024, "Simplifying Deep Temporal Difference Learning")."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_data.agents.base import Outputs
from rl_data.agents.distributions import legal_actions, masked, pick
from rl_data.agents.networks import MLP, Encoder, Keys, observation_group, orthogonal
from rl_data.agents.q_learner import EpsilonGreedy
from rl_data.batch import Samples
from rl_data.nest import Nest


class PQN(EpsilonGreedy):
    """Q-learning on rollouts. Layer normalisation and many environments replace the target network and the replay.

        loss = (Q(s, a) - G) ** 2
        G[t] = reward[t] + gamma * ((1 - lam) * max Q(s[t+1], .) + lam * G[t+1])

    G is Peng's Q(lambda) return. `TDLambda` computes it once a round, because `value` is the largest Q.
    See `EpsilonGreedy` and `Agent` for the other options.

    Args:
        hidden: the sizes of the layers after the encoder. Each has a LayerNorm.
        actor_obs: the keys of a Dict observation that Q reads; None is all.
        radam: use the paper's optimizer, RAdam. False uses Adam, whose step can be captured in a CUDA graph.
    """

    learns_from = ("rollout", "episode")
    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden: Sequence[int] = (120, 84),
        actor_obs: Keys = None,
        radam: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        self.radam = radam
        encoder = Encoder(observation_space, observation_group("actor_obs", actor_obs, observation_space))
        self.online = nn.Sequential(encoder, LayerNormMLP(encoder.size, hidden, self.actions))
        orthogonal(self.online)

    def optimizer_for(self, weights: list[nn.Parameter]) -> Optimizer:
        """RAdam or Adam."""
        if self.radam:
            return torch.optim.RAdam(weights, self.lr, eps=self.adam_eps, foreach=True)
        return super().optimizer_for(weights)

    def choose(self, obs: Nest, state: None, explore: bool) -> dict[str, Nest]:
        """The greedy `action` `[B]`, as an index from 0. `act` adds the exploration."""
        return {"action": self.greedy(self.online(self.see(obs)), obs)}

    def value(self, obs: Nest, state: None = None) -> Tensor:
        """The largest Q `[B]` of a legal action, for `obs` `[B, ...]`."""
        return masked(self.online(self.see(obs)), legal_actions(obs)).amax(-1)

    def loss(self, batch: Samples) -> Outputs:
        """The loss, the mean Q, and the mean absolute error."""
        self.require_one_reward(batch)
        q = pick(self.online(self.see(batch.obs)), self.index(batch.action))
        loss = F.mse_loss(q, batch.returns)
        q = q.detach()
        return {"loss": loss, "q": q.mean(), "td_error": (q - batch.returns).abs().mean()}


class LayerNormMLP(MLP):
    """`[..., inputs]` to `[..., outputs]`, with a LayerNorm before each ReLU."""

    capturable = True

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__(inputs, hidden, outputs)
        self.norms = nn.ModuleList(nn.LayerNorm(int(size)) for size in hidden)

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer, norm in zip(hidden, self.norms, strict=True):
            x = self.activation(norm(layer(x)))
        output: Tensor = last(x)
        return output.float()
