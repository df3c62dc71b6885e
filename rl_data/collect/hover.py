"""A small batched simulator in torch, used by the experiments `ppo_batched` and `sac_batched`."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector.utils import batch_space
from torch import Tensor

from rl_data import graphs, nest
from rl_data.collect.placement import device_for
from rl_data.protocols import State
from rl_data.settings import count

Groups = dict[str, Tensor]

_SECONDS = 0.1  # The duration of a step.
_SPARE_STARTS = 1 << 16  # Start states are drawn once. An autoreset reads them from a random offset.
_START_RANGES = torch.tensor([0.8, 0.8, 0.3, 0.3, 0.6, 0.6, 0.3, 0.3])  # Position, velocity, goal and wind.


class Hover(gym.Env[Any, Any]):
    """Steer a puck to a goal and hold it there, against a wind that only the critic observes.

    It has Isaac Lab's interface: one object steps all environments, and resets those that end within the step. An
    action is a thrust `[2]` in -1 to 1. A step pays up to 1, for being near the goal. Leaving the square terminates.
    An episode succeeds if it ends within 0.1 of the goal. A step needs no GPU sync.

    Args:
        device: `auto` is the accelerator of `rank`, or the CPU if there is none.
        policy_size: floats in the group `policy`: position, velocity and the offset to the goal, then mixtures of them.
        critic_size: floats in the group `critic`, which also has the wind. 48 and 235 are a legged robot's sizes.
        max_steps: an episode is truncated after this many.
        final_obs: False hides the last observation, as many simulators do.
    """

    capturable = True  # `step` changes only tensors, in place, and gets its random number through `graphs.from_host`.

    def __init__(
        self,
        num_envs: int = 1024,
        device: str | torch.device = "cpu",
        policy_size: int = 6,
        critic_size: int = 8,
        max_steps: int = 50,
        final_obs: bool = True,
        rank: int = 0,
    ) -> None:
        self.num_envs = count("num_envs", num_envs)
        self.device = device_for(device, rank)
        self.max_steps = count("max_steps", max_steps)
        self.final_obs = final_obs
        sizes = {"policy": count("policy_size", policy_size, 6), "critic": count("critic_size", critic_size, 8)}
        self.single_observation_space = Dict({name: Box(-np.inf, np.inf, (size,)) for name, size in sizes.items()})
        self.single_action_space = Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        # On the CPU, so that a seed gives the same episodes on every device.
        self.generator = torch.Generator().manual_seed(0)
        self.sensors = {"policy": self._sensors(6, policy_size), "critic": self._sensors(8, critic_size)}
        with torch.inference_mode(False):
            self.starts = torch.zeros(num_envs + _SPARE_STARTS, 8, device=self.device)
            self.pucks = torch.zeros(num_envs, 8, device=self.device)
            self.steps = torch.zeros(num_envs, dtype=torch.int64, device=self.device)
            self.lanes = torch.arange(num_envs, device=self.device)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Groups, dict[str, Any]]:
        """Start a new episode in every environment. Each observation group is `[num_envs, size]`."""
        if seed is not None:
            self.generator.manual_seed(seed)
        uniform = torch.rand(self.num_envs + _SPARE_STARTS, 8, generator=self.generator)
        self.starts.copy_(nest.to_device((2 * uniform - 1) * _START_RANGES, self.device))
        self.pucks.copy_(self._new_pucks())
        self.steps.zero_()
        return self._observe(self.pucks), {}

    def step(self, action: Tensor) -> tuple[Groups, Tensor, Tensor, Tensor, dict[str, Any]]:  # type: ignore[override]
        """Take thrusts `[num_envs, 2]`. The reward and both flags are `[num_envs]`."""
        position, velocity, goal, wind = self.pucks.chunk(4, 1)
        velocity = velocity + _SECONDS * (2 * action.clamp(-1, 1) + wind - 0.5 * velocity)
        position = position + _SECONDS * velocity
        moved = torch.cat([position, velocity, goal, wind], 1)
        distance = (goal - position).norm(dim=1)
        terminated = position.abs().amax(1) > 1
        truncated = self.steps.add_(1) >= self.max_steps
        ended = terminated | truncated
        info: dict[str, Any] = {"success": distance < 0.1, "log": {"distance": distance.mean()}}
        if self.final_obs:
            info["final_obs"] = self._observe(moved)
        self.pucks.copy_(torch.where(ended[:, None], self._new_pucks(), moved))
        self.steps.masked_fill_(ended, 0)
        return self._observe(self.pucks), (-3 * distance).exp(), terminated, truncated, info

    def state_dict(self) -> State:
        """Everything that the next steps depend on, which makes a resume exact."""
        return {"generator": self.generator.get_state(), "tensors": (self.starts, self.pucks, self.steps)}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.generator.set_state(state["generator"].cpu())
        for own, saved in zip((self.starts, self.pucks, self.steps), state["tensors"], strict=True):
            own.copy_(saved)

    def _sensors(self, known: int, size: int) -> Tensor:
        """A matrix `[known, size]`: the first readings are the `known` quantities, and the others are mixtures."""
        mixtures = torch.randn(known, size - known, generator=self.generator) / known**0.5
        return nest.to_device(torch.cat([torch.eye(known), mixtures], 1), self.device)

    def _new_pucks(self) -> Tensor:
        first = graphs.from_host(lambda: torch.randint(_SPARE_STARTS, (1,), generator=self.generator), self.device)
        return self.starts.index_select(0, first + self.lanes)

    def _observe(self, pucks: Tensor) -> Groups:
        position, velocity, goal, wind = pucks.chunk(4, 1)
        known = torch.cat([position, velocity, goal - position, wind], 1)
        return {name: known[:, : len(sensors)] @ sensors for name, sensors in self.sensors.items()}
