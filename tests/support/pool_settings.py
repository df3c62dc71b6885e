"""An environment that reads the variables of its module. No torch is imported, so that workers start quickly."""

import itertools
from os import environ  # noqa: F401
from random import choice, random

import gymnasium as gym
import numpy as np

PAY = 1.0
COLOURS = {"red", "green", "blue", "black"}  # Each process orders these in its own way.
TASKS = itertools.count()
SQUASH = np.tanh
NOISE = np.random.default_rng(0)


class Pays(gym.Env):
    """Episodes of two steps. Each pays `pay()`, or else `PAY` times `factor`."""

    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Discrete(2)
    factor = 1

    def __init__(self, pay=None, info=dict):
        self.pay, self.info = pay, info

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), self.pay() if self.pay else PAY * self.factor, self.t == 2, False, self.info()


def numbered():
    return Pays(next(TASKS).__float__)


def noisy():
    return Pays(NOISE.random)


def gambling():
    return Pays(lambda: choice([0.0, random()]))


def frozen(env):
    env = gym.wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env
