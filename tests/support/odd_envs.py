"""Counters that show 0, 1, 2 and end, each with one oddity."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

BOX = spaces.Box(0, 9, (1,))


class Counter(gym.Env):
    """Each keyword replaces that part of a step, by a value or by a function of this environment."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=BOX, length=2, at_reset=None, **parts):
        self.observation_space = space
        self.length = length
        self.at_reset = at_reset or {}
        self.parts = parts
        self.episode = -1

    def part(self, name, usual):
        value = self.parts.get(name, usual)
        return value(self) if callable(value) else value

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.episode += 1
        return self.part(
            "first", np.zeros(self.observation_space.shape or (), self.observation_space.dtype)
        ), self.at_reset

    def step(self, action):
        self.t += 1
        self.action = action
        usual = {
            "obs": np.full(self.observation_space.shape or (), self.t, self.observation_space.dtype),
            "reward": 1.0,
            "terminated": self.t == self.length,
            "truncated": False,
            "info": {},
        }
        return tuple(self.part(name, value) for name, value in usual.items())


class Counters(gym.vector.VectorEnv):
    """Two counters in one reused array. They reset as `mode` says, and declare only what `metadata` says."""

    num_envs = 2
    single_observation_space = BOX
    single_action_space = spaces.Discrete(2)

    def __init__(self, mode, metadata=None, final_key="final_obs", lengths=(2, 2), obeys_mask=True):
        self.mode = mode
        self.final_key = final_key
        self.lengths = np.array(lengths)
        self.obeys_mask = obeys_mask
        self.obs = np.zeros((2, 1), np.float32)
        self.ended = np.zeros(2, bool)
        if metadata:
            self.metadata = {"autoreset_mode": metadata}

    def reset(self, *, seed=None, options=None):
        rows = options["reset_mask"] if options and self.obeys_mask else slice(None)
        self.obs[rows] = 0
        self.ended[rows] = False
        return self.obs, {}

    def step(self, action):
        resetting = self.ended & (self.mode == "next_step")
        self.obs += 1
        self.obs[resetting] = 0
        self.ended = self.obs[:, 0] >= self.lengths
        info = {"t": self.obs[:, 0].astype(int)}
        if self.mode == "same_step":
            info |= {self.final_key: self.obs.copy()} if self.final_key else {}
            self.obs[self.ended] = 0
        return self.obs, 1.0 - resetting, self.ended.copy(), np.zeros(2, bool), info


def sync(*envs, mode="NextStep"):
    return gym.vector.SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=mode)


def forked(*envs, mode="NextStep", **options):
    makers = [lambda env=env: env for env in envs]
    return gym.vector.AsyncVectorEnv(makers, autoreset_mode=mode, context="fork", **options)
