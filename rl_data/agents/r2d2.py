"""R2D2 (Kapturowski et al. 2019, "Recurrent Experience Replay in Distributed Reinforcement Learning")."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_data import nest
from rl_data.agents.base import Outputs, Target
from rl_data.agents.mlp import MLP
from rl_data.agents.networks import Encoder, Memory, State
from rl_data.agents.policies import pick
from rl_data.agents.q_learning import QAgent, QHead
from rl_data.batch import Sequences, Steps
from rl_data.nest import Nest

RESCALE_EPS = 1e-3


def rescale(x: Tensor) -> Tensor:
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + RESCALE_EPS * x


def unscale(x: Tensor) -> Tensor:
    """The inverse of `rescale`, in a form that does not cancel in float32."""
    shifted = x.abs() + 1 + RESCALE_EPS
    root = 2 * shifted / ((1 + 4 * RESCALE_EPS * shifted).sqrt() + 1)
    return x.sign() * (root.square() - 1)


class RecurrentQ(nn.Module):
    def __init__(self, space: Any, actions: int, memory: int, hidden: Sequence[int], dueling: bool) -> None:
        super().__init__()
        encoder = Encoder(space)
        self.torso = nn.Sequential(encoder, MLP(encoder.size, (), memory), nn.ReLU())
        self.memory = Memory(memory, memory)
        self.head = QHead(memory, hidden, actions, dueling)

    def forward(self, obs: Nest, state: State | None, valid: Tensor, burn_in: int) -> Tensor:
        """Q for the rows from `burn_in` on. The earlier ones only warm the state, without gradients."""
        if burn_in:
            with torch.no_grad():
                _, state = self.memory(self.torso(nest.apply(lambda x: x[:burn_in], obs)), state, valid[:burn_in])
        return self.head(self.memory(self.torso(nest.apply(lambda x: x[burn_in:], obs)), state, valid[burn_in:])[0])

    def along(self, steps: Steps, now: Nest, later: Nest) -> tuple[Tensor, Tensor]:
        outputs = self.memory.along(self.torso(now), self.torso(later), steps.state, steps.first)
        return unscale(self.head(outputs[0])), unscale(self.head(outputs[1]))


class R2D2(QAgent):
    """Environment `i` of `N`, over all ranks, explores with `epsilon ** (1 + epsilon_spread * i / (N - 1))`.

    The network predicts rescaled values. See `QAgent` and `Agent` for the other options.
    """

    learns_from = ("sequence",)

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        memory: int = 64,
        hidden: Sequence[int] = (64,),
        dueling: bool = True,
        epsilon: float = 0.4,
        epsilon_spread: float = 7.0,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, epsilon=epsilon, **options)
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.epsilon_spread = epsilon_spread
        self.online = RecurrentQ(observation_space, self.actions, memory, hidden, dueling)
        self.target = Target(self.online)

    def initial_state(self, num_envs: int) -> State:
        return self.online.memory.initial_state(num_envs)

    def choose(self, obs: Nest, state: State, explore: bool) -> dict[str, Any]:
        output, state = self.online.memory.step(self.online.torso(self.see(obs)), state)
        return {"action": self.greedy(self.online.head(output), obs), "state": state}

    def epsilons(self, envs: int) -> Any:
        ranks = self._trainer.world_size if self._trainer else 1
        place = (np.arange(envs) + envs * self.global_rank) / max(envs * ranks - 1, 1)
        return super().epsilons(envs) ** (1 + self.epsilon_spread * place)

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        seen = self.see(steps.obs), self.see(steps.next_obs)
        return self.evaluation(steps, self.online.along(steps, *seen), self.target.network.along(steps, *seen))

    def loss(self, batch: Sequences) -> Outputs:
        burn_in, obs = self.data.buffer.burn_in, self.see(batch.obs)
        all_q = self.online(obs, batch.state, batch.valid, burn_in)
        with torch.no_grad():
            greedy = self.greedy(all_q, nest.apply(lambda x: x[burn_in:], batch.obs))
            value = unscale(pick(self.target.network(obs, batch.state, batch.valid, burn_in), greedy))
            assert batch.next_index is not None
            ahead = value.gather(0, batch.next_index[burn_in:] - burn_in)
            returns = batch.extras.get("q_returns", batch.returns)
            target = rescale(returns[burn_in:] + batch.discount[burn_in:] * ahead)
        q, mask = pick(all_q, self.index(batch.action[burn_in:])), batch.mask[burn_in:]
        weight = batch.weight * mask * (batch.extras["weight"][burn_in:] if "weight" in batch.extras else 1)
        loss = (weight * F.huber_loss(q, target, reduction="none")).sum() / mask.sum()
        return {"loss": loss, "priority": F.pad(q.detach() - target, (0, 0, burn_in, 0))}
