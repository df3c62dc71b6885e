"""Raw returns and lengths of the training episodes."""

import numpy as np

from rl_data.averages import Averages
from rl_data.jit import kernel
from rl_data.protocols import Experience, State

_COLUMNS = ("return", "length", "discounted_return")


class EpisodeStatistics:
    """Adds each episode that ends to `averages`."""

    def __init__(self, num_envs: int, gamma: float, averages: Averages) -> None:
        self.gamma = gamma
        self.averages = averages
        self.open = np.zeros((len(_COLUMNS), num_envs))

    def add(self, experience: Experience) -> None:
        """Count one vector step."""
        over = experience.game_over
        reward = experience.reward.astype(np.float64, copy=False)
        ended = _accumulate(self.open, reward, experience.lanes, self.gamma, over)
        if ended:
            for name, total in zip(_COLUMNS, self.open[:, over].sum(1).tolist(), strict=True):
                self.averages.add(f"train/{name}", total, ended)
            self.open[:, over] = 0
            if experience.success is not None:
                self.averages.add("train/success_rate", float(experience.success[over].sum()), ended)

    def cut(self) -> None:
        """Forget the open episodes."""
        self.open[:] = 0

    def state_dict(self) -> State:
        """The open episodes' totals."""
        return {"open": self.open.copy()}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.open = state["open"].copy()


@kernel
def _accumulate(
    totals: np.ndarray, reward: np.ndarray, lanes: np.ndarray | None, gamma: float, game_over: np.ndarray
) -> int:
    for env in range(len(reward)):
        if lanes is None or lanes[env] >= 0:
            totals[0, env] += reward[env]
            totals[2, env] += gamma ** totals[1, env] * reward[env]
            totals[1, env] += 1
    return int(game_over.sum())
