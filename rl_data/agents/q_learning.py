"""What DQN and R2D2 share: a Q head, epsilon-greedy acting and a target network."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_data import nest
from rl_data.agents.base import Agent, Target
from rl_data.agents.mlp import MLP
from rl_data.agents.networks import legal_actions
from rl_data.agents.policies import masked, pick
from rl_data.nest import Nest
from rl_data.settings import SettingError, count, within


class QHead(MLP):
    def __init__(self, inputs: int, hidden: Sequence[int], actions: int, dueling: bool) -> None:
        super().__init__(inputs, hidden, actions + dueling)
        self.dueling = dueling

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        q = super().forward(x, frozen)
        return q[..., :1] + q[..., 1:] - q[..., 1:].mean(-1, keepdim=True) if self.dueling else q


class QAgent(Agent):
    """`choose` gives the greedy output's index, and `act` explores around it.

    Args:
        target_every, tau: after every `target_every` updates, the target moves `tau` of the way to the online network.
        epsilon, exploration: epsilon falls from 1 to `epsilon` over the first `exploration` share of the run.
    """

    target: Target

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        lr: float = 1e-3,
        target_every: int = 100,
        tau: float = 1.0,
        epsilon: float = 0.05,
        exploration: float = 0.2,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr=lr, **options)
        if not isinstance(action_space, spaces.Discrete):
            other = "agent=sac or buffer=rollout" if isinstance(action_space, spaces.Box) else "buffer=rollout"
            raise SettingError(f"{type(self).__name__} needs Discrete actions, but env has {action_space}: use {other}")
        self.actions, self.first_action = int(action_space.n), int(action_space.start)
        self.target_every, self.tau = count("target_every", target_every), within("tau", tau)
        self.final_epsilon, self.exploration = within("epsilon", epsilon), within("exploration", exploration)

    def epsilons(self, envs: int) -> Any:
        done = min(self.progress / self.exploration, 1.0) if self.exploration else 1.0
        return 1.0 if self.data and self.data.warming_up else 1 + done * (self.final_epsilon - 1)

    def act(self, obs: Nest, state: Nest = None, explore: bool = False) -> dict[str, Any]:
        result = super().act(obs, state, False)
        if explore:  # In NumPy, whose calls cost a quarter of torch's.
            greedy, legal = nest.to_numpy(result["action"]), legal_actions(obs)
            epsilon, noise = self.epsilons(len(greedy)), np.random.random((len(greedy), 1 + self.actions))
            options = self.actions if legal is None else np.maximum(nest.to_numpy(legal).sum(1), 1)
            scores = noise[:, 1:] if legal is None else noise[:, 1:] + nest.to_numpy(legal)
            index = np.where(noise[:, 0] < epsilon, scores.argmax(1), greedy)
            log_prob = np.log((index == greedy) * (1 - epsilon) + epsilon / options, dtype=np.float32)
            result["action"], result["log_prob"] = torch.from_numpy(index), torch.from_numpy(log_prob)
        if self.first_action:
            result["action"] = result["action"] + self.first_action
        return result

    def greedy(self, q: Tensor, obs: Nest) -> Tensor:
        return masked(q, legal_actions(obs)).argmax(-1)

    def index(self, action: Tensor) -> Tensor:
        """Clamped, because padding is 0, which may lie outside the space."""
        return (action.long() - self.first_action).clamp(0, self.actions - 1) if self.first_action else action.long()

    def evaluation(self, steps: Any, online: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """The greedy policy under the target's values, from each network's Q at `obs` and at `next_obs`."""
        greedy, taken = self.greedy(online[0], steps.obs), self.index(steps.action)
        return {
            "q": pick(target[0], taken),
            "value": pick(target[0], greedy),
            "next_value": pick(target[1], self.greedy(online[1], steps.next_obs)),
            "log_prob": (taken == greedy).float().log(),
        }

    def after_update(self, updates_done: int) -> None:
        if updates_done % self.target_every == 0:
            self.target.follow(self.tau)
