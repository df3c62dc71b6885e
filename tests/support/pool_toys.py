"""Environments for the tests of the pool. This module imports no torch, so that workers start quickly."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PIXELS = spaces.Box(0, 255, (3, 16, 16), np.uint8)
NESTED = spaces.Dict(
    [
        ("screen", PIXELS),
        ("parts", spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (), np.float64), spaces.MultiBinary(3)])),
        ("dials", spaces.MultiDiscrete([3, 4])),
    ]
)


class Random(gym.Env):
    """Seeded random observations, rewards, masks and ends of both kinds. It reuses its `info` and keeps its action."""

    action_space = spaces.Discrete(3)
    level = 1

    def __init__(self, observation_space=NESTED, vector_reward=False):
        self.observation_space, self.vector_reward = observation_space, vector_reward
        self.info = {"lock": threading.Lock(), "position": np.zeros(2)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.info.pop("rare", None)
        return self._observe(), self.info

    def step(self, action):
        obs, (chance, noise) = self._observe(), self.np_random.random(2)
        self.info.pop("rare", None)
        if noise < 0.3:
            self.info["rare"] = noise
        reward = self.level * (action + noise)
        return obs, np.array([reward, noise]) if self.vector_reward else reward, chance < 0.1, chance > 0.9, self.info

    def _observe(self):
        self.info["position"][:] = self.np_random.random(2)
        self.info["action_mask"] = np.array([1, *self.np_random.integers(2, size=2)])
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def scaled(self, factor, offset=0):
        return self.level * factor + offset

    def process(self):
        return os.getpid()


class Picky(Exception):
    """Cannot be unpickled, because its constructor does not take its `args`."""

    def __init__(self, what, where):
        super().__init__(f"{what} in {where}")


class Faulty(gym.Env):
    """Does `fault` at its next step once that attribute is set, or once the file `trigger` exists."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, fault=None, trigger=None, helper=False):
        self.fault, self.trigger = fault, trigger
        self.helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(300)"]) if helper else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.fault and (self.trigger is None or Path(self.trigger).exists()):
            getattr(self, self.fault)()
        return np.zeros(1, np.float32), 1.0, False, False, {}

    def close(self):
        Path(f"closed-{os.getpid()}").touch()
        if self.helper:
            self.helper.kill()
            self.helper.wait()

    def divide(self):
        raise ZeroDivisionError("the simulator broke")

    def raise_picky(self):
        raise Picky("a crack", "the hull")

    def crash(self):
        os.kill(os.getpid(), 9)

    def exit(self):
        os._exit(3)

    def hang(self):
        Path("hanging").touch()
        ctypes.PyDLL(None).sleep(300)  # Native code that holds the interpreter lock.

    def dawdle(self):
        time.sleep(0.1)


class GlobalNoise(Faulty):
    """Draws from NumPy's global generator."""

    def step(self, action):
        return np.random.rand(1).astype(np.float32), 1.0, False, False, {}


class Census(Faulty):
    """Writes the number of its process to the file `rank<N>-<process>` at a seeded reset."""

    def reset(self, *, seed=None, options=None):
        Path(f"rank{os.environ.get('RANK', 0)}-{os.getpid()}").touch()
        return super().reset(seed=seed)
