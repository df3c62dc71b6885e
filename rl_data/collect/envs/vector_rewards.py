"""Rewards that are vectors, as in MO-Gymnasium. Their sum goes on as the reward, and the vector beside it."""

import numpy as np

from rl_data.collect.envs import intake
from rl_data.collect.envs.info import CARRIED, FINAL_INFO, Info


class VectorRewards:
    """Finds each step's rewards `[num_envs, K]`, and refuses a step that has another `K` than the first.

    Attributes:
        parts: `K`, or 0 while no vector has come.
    """

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.parts = 0

    def take(self, reward: np.ndarray, info: object, resetting: np.ndarray | None) -> np.ndarray | None:
        """float64 `[num_envs, K]`, 0 in the `resetting` rows, which are no steps. None if rewards are numbers."""
        if reward.ndim == 2:
            given = [(reward, np.ones(self.num_envs, bool))]
        else:
            infos = (info, info.get(FINAL_INFO)) if type(info) is dict else ()
            given = [_carried(each) for each in infos if type(each) is dict and CARRIED in each]
        if not (given or self.parts):
            return None
        self.parts = self.parts or given[0][0].shape[1]
        vector = np.zeros((self.num_envs, self.parts))
        lacking = np.ones(self.num_envs, bool)
        for rewards, rows in given:
            if rewards.shape == vector.shape:
                vector[rows] = rewards[rows]
                lacking &= ~rows
        if resetting is not None:
            lacking &= ~resetting
        if lacking.any():
            raise intake.EnvError(
                f"the reward of environment {lacking.argmax()} is not a vector of {self.parts}, as the first one was"
            )
        return vector


def _carried(info: Info) -> tuple[np.ndarray, np.ndarray]:
    if info[CARRIED].dtype == object:
        raise intake.EnvError("the reward is a vector whose length differs between the environments")
    return info[CARRIED], info[f"_{CARRIED}"]
