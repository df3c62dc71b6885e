"""Raw returns and lengths of the training episodes."""

from collections import deque

import numpy as np

from rl_data.jit import kernel
from rl_data.protocols import Experience, State

RECENT_EPISODES = 20
COLUMNS = ("return", "length", "discounted_return")


class EpisodeStatistics:
    """`recent` has a row of `COLUMNS` for each of the latest episodes."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self.gamma = gamma
        self.open = np.zeros((len(COLUMNS), num_envs))
        self.recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)

    def add(self, experience: Experience) -> None:
        """Count one vector step."""
        reward = experience.reward.astype(np.float64, copy=False)
        if _accumulate(self.open, reward, experience.lanes, self.gamma, experience.game_over):
            self.recent.extend(self.open[:, experience.game_over].T.tolist())
            self.open[:, experience.game_over] = 0

    def cut(self) -> None:
        """Forget the open episodes."""
        self.open[:] = 0

    def state_dict(self) -> State:
        """The open episodes' totals, and the recent ones."""
        return {"open": self.open.copy(), "recent": list(self.recent)}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.open[:] = state["open"]
        self.recent = deque(state["recent"], maxlen=RECENT_EPISODES)


@kernel
def _accumulate(
    totals: np.ndarray, reward: np.ndarray, lanes: np.ndarray | None, gamma: float, game_over: np.ndarray
) -> bool:
    for env in range(len(reward)):
        if lanes is None or lanes[env] >= 0:
            totals[0, env] += reward[env]
            totals[2, env] += gamma ** totals[1, env] * reward[env]
            totals[1, env] += 1
    return bool(game_over.any())
