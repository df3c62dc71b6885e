"""Raw returns and lengths of the training episodes."""

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.averages import Averages
from rl_data.devices import widest_float
from rl_data.jit import kernel
from rl_data.protocols import Experience, State

_COLUMNS = ("return", "length", "discounted_return")


class EpisodeStatistics:
    """Adds each episode that ends to `averages`. Steps on a device are counted there, without a wait."""

    def __init__(self, num_envs: int, gamma: float, averages: Averages) -> None:
        self.gamma = gamma
        self.averages = averages
        self.open: np.ndarray | Tensor = np.zeros((len(_COLUMNS), num_envs))

    def add(self, experience: Experience) -> None:
        """Count one vector step, and the figures that the simulator logged with it."""
        reward = experience.reward
        if isinstance(reward, Tensor) and not reward.is_cpu:
            self._add_on_device(reward, torch.as_tensor(experience.game_over), experience.success)
        else:
            self._add_on_host(nest.to_numpy(reward), nest.to_numpy(experience.game_over), experience)
        for name, value in experience.log.items():
            self.averages.add(f"env/{name}", value)

    def cut(self) -> None:
        """Forget the open episodes."""
        self.open = np.zeros(tuple(self.open.shape))

    def state_dict(self) -> State:
        """The open episodes' totals."""
        return {"open": nest.to_numpy(self.open).astype(np.float64)}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.open = state["open"].copy()

    def _add_on_host(self, reward: np.ndarray, over: np.ndarray, experience: Experience) -> None:
        ended = _accumulate(self.open, reward.astype(np.float64, copy=False), experience.lanes, self.gamma, over)
        if not ended:
            return
        for name, total in zip(_COLUMNS, self.open[:, over].sum(1).tolist(), strict=True):
            self.averages.add(f"train/{name}", total, ended)
        self.open[:, over] = 0
        if experience.success is not None:
            self.averages.add("train/success_rate", float(nest.to_numpy(experience.success)[over].sum()), ended)

    def _add_on_device(self, reward: Tensor, over: Tensor, success: np.ndarray | Tensor | None) -> None:
        if isinstance(self.open, np.ndarray):
            self.open = nest.to_device(torch.from_numpy(self.open).to(widest_float(reward.device)), reward.device)
        reward = reward.to(self.open.dtype)
        totals = self.open + torch.stack([reward, torch.ones_like(reward), self.gamma ** self.open[1] * reward])
        ended = over.sum()
        for name, total in zip(_COLUMNS, torch.where(over, totals, 0).sum(1), strict=True):
            self.averages.add(f"train/{name}", total, ended)
        self.open = torch.where(over, 0, totals)
        if success is not None:
            self.averages.add("train/success_rate", (over & torch.as_tensor(success)).sum(), ended)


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
