"""R2D2 (Kapturowski et al. 2019, "Recurrent Experience Replay in Distributed Reinforcement Learning")."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor, nn

from rl_data import nest
from rl_data.agents.base import Outputs
from rl_data.agents.distributions import masked_mean, pick
from rl_data.agents.networks import MAX_WIDTH, MLP, Encoder, Keys, Memory, Pair, QHead, State, Target, observation_group
from rl_data.agents.q_learner import QLearner
from rl_data.batch import Sequences, Steps
from rl_data.buffers.sequence import SequenceBuffer
from rl_data.nest import Nest
from rl_data.settings import count

RESCALE_EPS = 1e-3


def rescale(x: Tensor) -> Tensor:
    """The paper's invertible value rescaling h(x), which squashes large values."""
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + RESCALE_EPS * x


def unscale(x: Tensor) -> Tensor:
    """The inverse of h, in a form that avoids cancellation in float32."""
    shifted = x.abs() + 1 + RESCALE_EPS
    root = 2 * shifted / ((1 + 4 * RESCALE_EPS * shifted).sqrt() + 1)
    return x.sign() * (root.square() - 1)


class RecurrentQ(nn.Module):
    """An encoder, an LSTM and a head that gives h(Q)."""

    capturable = True

    def __init__(self, encoder: Encoder, actions: int, memory: int, hidden: Sequence[int], dueling: bool) -> None:
        super().__init__()
        self.torso = nn.Sequential(encoder, MLP(encoder.size, (), memory), nn.ReLU())
        self.memory = Memory(memory, memory)
        self.head = QHead(memory, hidden, actions, dueling)

    def forward(self, obs: Nest, state: State | None, valid: Tensor, burn_in: int) -> Tensor:
        """h(Q) `[T - burn_in, B, actions]`. The first `burn_in` rows only update the state, without gradients."""
        if burn_in:
            with torch.no_grad():
                _, state = self.memory(self.torso(nest.apply(lambda x: x[:burn_in], obs)), state, valid[:burn_in])
        outputs, _ = self.memory(self.torso(nest.apply(lambda x: x[burn_in:], obs)), state, valid[burn_in:])
        q: Tensor = self.head(outputs)
        return q

    def along(self, steps: Steps, obs: Nest, next_obs: Nest) -> Pair:
        """Q `[T, B, actions]` at each step's `obs` and at its `next_obs`, unrolled along `steps`."""
        outputs = self.memory.along(self.torso(obs), self.torso(next_obs), steps.state, steps.first)
        return unscale(self.head(outputs[0])), unscale(self.head(outputs[1]))


class R2D2(QLearner):
    """Double Q-learning on sequences, with rescaled values. See `QLearner` for the other options.

        y = h(returns + discount * h^-1(Q_target(s', a'))), where a' = argmax Q(s', .)

    Args:
        memory: the size of the LSTM.
        hidden: the sizes of the layers after the LSTM.
        actor_obs: the keys of a Dict observation that Q reads; None is all.
        dueling: Q = V + A - mean(A).
    """

    learns_from = ("sequence",)
    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        memory: int = 64,
        hidden: Sequence[int] = (64,),
        actor_obs: Keys = None,
        dueling: bool = True,
        epsilon_spread: float = 7.0,
        epsilon: float = 0.4,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, epsilon=epsilon, epsilon_spread=epsilon_spread, **options)
        encoder = Encoder(observation_space, observation_group("actor_obs", actor_obs, observation_space))
        self.online = RecurrentQ(encoder, self.actions, count("memory", memory, 1, MAX_WIDTH), hidden, dueling)
        self.target = Target(self.online)

    def initial_state(self, num_envs: int) -> State:
        """The LSTM's `(h, c)`, each `[num_envs, memory]`."""
        return self.online.memory.initial_state(num_envs)

    def choose(self, obs: Nest, state: State, explore: bool) -> dict[str, Nest]:
        """The greedy `action` `[B]`, as an index from 0, and the next `state`. `act` adds the exploration."""
        output, state = self.online.memory.step(self.online.torso(self.see(obs)), state)
        return {"action": self.greedy(self.online.head(output), obs), "state": state}

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        """`q`, `value`, `next_value` and `log_prob`, each `[T, B]`: the greedy policy, valued by the target."""
        inputs = self.see(steps.obs), self.see(steps.next_obs)
        return self.evaluation(steps, self.online.along(steps, *inputs), self.target.network.along(steps, *inputs))

    def loss(self, batch: Sequences) -> Outputs:
        """The loss, each step's TD error `[T, B]` as its `priority`, the mean Q, and the mean absolute TD error."""
        self.require_one_reward(batch)
        burn_in = cast(SequenceBuffer, self.data.buffer).burn_in
        s = self.see(batch.obs)
        all_q = self.online(s, batch.state, batch.valid, burn_in)
        q = pick(all_q, self.index(batch.action[burn_in:]))
        with torch.no_grad():
            greedy = self.greedy(all_q, nest.apply(lambda x: x[burn_in:], batch.obs))
            value = unscale(pick(self.target.network(s, batch.state, batch.valid, burn_in), greedy))
            assert batch.next_index is not None
            next_value = value.gather(0, batch.next_index[burn_in:] - burn_in)
            returns = batch.extras.get("q_returns", batch.returns)
            y = rescale(returns[burn_in:] + batch.discount[burn_in:] * next_value)

        mask = batch.mask[burn_in:]
        weight = batch.weight * mask
        if "weight" in batch.extras:
            weight = weight * batch.extras["weight"][burn_in:]
        delta = q.detach() - y
        return {
            "loss": (weight * F.huber_loss(q, y, reduction="none")).sum() / mask.sum(),
            "priority": F.pad(delta, (0, 0, burn_in, 0)),
            "q": masked_mean(unscale(q.detach()), mask),
            "td_error": masked_mean(delta.abs(), mask),
        }
