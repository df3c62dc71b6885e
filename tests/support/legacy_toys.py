"""Environments that format 2 accepted with its defaults, and that a new run refuses. Its code can import them too."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

LENGTHS = np.array([5, 7])


class Undeclared(VectorEnv):
    """Resets at the step after an end, and does not say so. Every step pays `workers`."""

    num_envs = 2
    single_observation_space = Box(0, 9, (1,))
    single_action_space = Discrete(2)

    def __init__(self, workers):
        self.workers = workers

    def reset(self, *, seed=None, options=None):
        self.time = np.zeros(2, np.float32)
        return self.time[:, None], {}

    def step(self, actions):
        resets = self.time == LENGTHS
        self.time = (self.time + 1) * ~resets
        return self.time[:, None], self.workers * ~resets, np.zeros(2, bool), self.time == LENGTHS, {}


class Widened(gym.Wrapper):
    """Has other bounds than a dataset of the plain environment, and an entry of `info` that the dataset lacks."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = Box(-99, 99, env.observation_space.shape)

    def step(self, action):
        *results, _ = self.env.step(action)
        return *results, {"push": float(action)}


class Hiding:
    """A batched simulator that resets within the step, and gives no last observation."""

    num_envs = 2
    autoreset_mode = AutoresetMode.SAME_STEP
    single_observation_space = Box(0, 9, (1,))
    single_action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = torch.zeros(2)
        return self.time[:, None], {}

    def step(self, actions):
        truncated = self.time + 1 == torch.from_numpy(LENGTHS)
        self.time = (self.time + 1) * ~truncated
        return self.time[:, None], torch.ones(2), torch.zeros(2, dtype=torch.bool), truncated, {}

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        self.time = state["time"]
