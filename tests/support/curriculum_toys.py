"""Environments with a level that a curriculum raises. They import no torch, so pool workers start quickly."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Corridor(gym.Env):
    """Observes its step count and the level at its reset. Each step pays the present level, plus a little noise."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)
    level = 0

    def raise_level(self, by):
        self.level += by.pop()
        return self.level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.first_level, self.length = 0, self.level, int(self.np_random.integers(2, 6))
        return np.float32([0, self.first_level]), {"t": 0, "only_at_reset": True}

    def step(self, action):
        self.t += 1
        info = {"t": self.t, "name": "corridor", "nested": {"level": self.first_level}, "handle": object()}
        reward = self.level + self.np_random.random()
        return np.float32([self.t, self.first_level]), reward, self.t == self.length, False, info


def corridor_game():
    """A `Corridor` as a PettingZoo environment of one agent."""
    from pettingzoo import ParallelEnv

    class Game(ParallelEnv):
        possible_agents = ("walker",)

        def __init__(self):
            self.corridor = Corridor()
            self.raise_level = self.corridor.raise_level

        def observation_space(self, agent):
            return Corridor.observation_space

        def action_space(self, agent):
            return Corridor.action_space

        def reset(self, seed=None, options=None):
            self.agents = ["walker"]
            return tuple({"walker": part} for part in self.corridor.reset(seed=seed))

        def step(self, actions):
            step = self.corridor.step(actions["walker"])
            self.agents = [] if step[2] else self.agents
            return tuple({"walker": part} for part in step)

    return Game()
