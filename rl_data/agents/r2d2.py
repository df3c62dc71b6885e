"""R2D2 (Kapturowski et al. 2019, "Recurrent Experience Replay in Distributed Reinforcement Learning")."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Space
from torch import Tensor, nn

from rl_data import nest
from rl_data.agents.base import Agent, Outputs
from rl_data.agents.distributions import (
    discrete_actions,
    epsilon_greedy,
    greedy_evaluation,
    legal_actions,
    masked,
    masked_mean,
    pick,
)
from rl_data.agents.networks import MLP, Encoder, Keys, Memory, Pair, QHead, State, Target, observation_group
from rl_data.batch import Sequences, Steps
from rl_data.buffers.sequence import SequenceBuffer
from rl_data.nest import Nest
from rl_data.settings import count, within

RESCALE_EPS = 1e-3


def rescale(x: Tensor) -> Tensor:
    """h(x), which squashes large values."""
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + RESCALE_EPS * x


def unscale(x: Tensor) -> Tensor:
    """The inverse of h, in a form that does not cancel in float32."""
    shifted = x.abs() + 1 + RESCALE_EPS
    root = 2 * shifted / ((1 + 4 * RESCALE_EPS * shifted).sqrt() + 1)
    return x.sign() * (root.square() - 1)


class RecurrentQ(nn.Module):
    """An encoder, an LSTM and a head that gives h(Q)."""

    def __init__(self, encoder: Encoder, actions: int, memory: int, hidden: Sequence[int], dueling: bool) -> None:
        super().__init__()
        self.torso = nn.Sequential(encoder, MLP(encoder.size, (), memory), nn.ReLU())
        self.memory = Memory(memory, memory)
        self.head = QHead(memory, hidden, actions, dueling)

    def forward(self, obs: Nest, state: State | None, valid: Tensor, burn_in: int) -> Tensor:
        """h(Q) `[T - burn_in, B, actions]`. The first `burn_in` rows only warm the state, without gradients."""
        if burn_in:
            with torch.no_grad():
                _, state = self.memory(self.torso(nest.apply(lambda x: x[:burn_in], obs)), state, valid[:burn_in])
        outputs, _ = self.memory(self.torso(nest.apply(lambda x: x[burn_in:], obs)), state, valid[burn_in:])
        q: Tensor = self.head(outputs)
        return q

    def along(self, steps: Steps, now: Nest, later: Nest) -> Pair:
        """Q `[T, B, actions]` at each step's observation `now`, and at its successor `later`."""
        outputs = self.memory.along(self.torso(now), self.torso(later), steps.state, steps.first)
        return unscale(self.head(outputs[0])), unscale(self.head(outputs[1]))


class R2D2(Agent):
    """Double Q-learning on sequences, with rescaled values. See `Agent` for the optimizer's options.

        y = h(returns + discount * h^-1(Q_target(s', a'))), where a' = argmax Q(s', .)

    Args:
        memory: the size of the LSTM.
        hidden: the layers after it.
        actor_obs: the keys of a Dict observation that Q reads; None is all.
        dueling: Q = V + A - mean(A).
        epsilon_spread: alpha. Environment i of N, over all ranks, explores with `epsilon ** (1 + alpha * i / (N - 1))`.
        target_every: updates between moves of the target network.
        tau: how far it then moves towards the online network; 1 copies.
        epsilon: where the chance of a random action ends. It starts at 1.
        exploration: the share of the run over which it falls.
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
        target_every: int = 100,
        tau: float = 1.0,
        epsilon: float = 0.4,
        exploration: float = 0.2,
        lr: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **options)
        self.save_hyperparameters(ignore=["observation_space", "action_space"], logger=False)
        self.actions, self.first_action = discrete_actions(action_space, type(self).__name__)
        self.target_every = count("target_every", target_every)
        self.tau = within("tau", tau)
        self.final_epsilon = within("epsilon", epsilon)
        self.exploration = within("exploration", exploration)
        self.epsilon_spread = epsilon_spread

        encoder = Encoder(observation_space, observation_group("actor_obs", actor_obs, observation_space))
        self.online = RecurrentQ(encoder, self.actions, memory, hidden, dueling)
        self.target = Target(self.online)

    def initial_state(self, num_envs: int) -> State:
        """The LSTM's `(h, c)`, each `[num_envs, memory]`."""
        return self.online.memory.initial_state(num_envs)

    def choose(self, obs: Nest, state: State, explore: bool) -> dict[str, Nest]:
        """As `action`, the greedy index `[B]`, counted from 0, and the next `state`. `act` explores around it."""
        output, state = self.online.memory.step(self.online.torso(self.see(obs)), state)
        return {"action": self.greedy(self.online.head(output), obs), "state": state}

    def epsilons(self, envs: int) -> np.ndarray:
        """Each environment's chance of a random action, `[envs]`."""
        if self.data and self.data.warming_up:
            return np.ones(envs)
        done = min(self.progress / self.exploration, 1.0) if self.exploration else 1.0
        ranks = self.trainer.world_size if self.data else 1
        place = (np.arange(envs) + envs * self.global_rank) / max(envs * ranks - 1, 1)
        return np.power(1 + done * (self.final_epsilon - 1), 1 + self.epsilon_spread * place)

    def act(self, obs: Nest, state: Nest = None, explore: bool = False) -> dict[str, Nest]:
        """The `action` `[B]`: epsilon-greedy around what `choose` gives, with its `log_prob` `[B]`, if `explore`."""
        result = super().act(obs, state, False)
        if explore:
            greedy = torch.as_tensor(result["action"], device=self.device)
            epsilon = partial(self.epsilons, len(greedy))
            result["action"], result["log_prob"] = epsilon_greedy(greedy, epsilon, self.actions, legal_actions(obs))
        if self.first_action:
            result["action"] = result["action"] + self.first_action
        return result

    def greedy(self, q: Tensor, obs: Nest) -> Tensor:
        """The index `[...]` of the best legal action, from `q` `[..., actions]`."""
        return masked(q, legal_actions(obs)).argmax(-1)

    def index(self, action: Tensor) -> Tensor:
        """The index `[...]` of each action. Clamped, because padding is 0, which may lie outside the space."""
        return (action.long() - self.first_action).clamp(0, self.actions - 1) if self.first_action else action.long()

    def evaluate(self, steps: Steps) -> dict[str, Tensor]:
        """`q`, `value`, `next_value` and `log_prob`, each `[T, B]`: the greedy policy under the target's values."""
        seen = self.see(steps.obs), self.see(steps.next_obs)
        return self.evaluation(steps, self.online.along(steps, *seen), self.target.network.along(steps, *seen))

    def evaluation(self, steps: Steps, online: Pair, target: Pair) -> dict[str, Tensor]:
        """`evaluate`'s result, from each network's Q `[T, B, actions]` at `obs` and at `next_obs`."""
        greedy = self.greedy(online[0], steps.obs)
        return greedy_evaluation(*target, self.index(steps.action), greedy, self.greedy(online[1], steps.next_obs))

    def before_update(self) -> None:
        """Log the exploration rate."""
        self.data.log_scalars(epsilon=float(np.mean(self.epsilons(self.data.num_envs))))

    def loss(self, batch: Sequences) -> Outputs:
        """The loss, each step's TD error `[T, B]` as its `priority`, and the means of Q and of that error's size."""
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

    def after_update(self, updates_done: int) -> None:
        """Move the target network, when that is due."""
        if updates_done % self.target_every == 0:
            self.target.follow(self.tau, self.online)
