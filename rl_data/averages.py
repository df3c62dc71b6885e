"""Means of what a run logs, from numbers on the host or on a device: the agent's scalars, and episodes' totals."""

import warnings
from collections.abc import Iterable, Mapping
from itertools import repeat
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.devices import widest_float
from rl_data.jit import kernel
from rl_data.protocols import Experience, Outputs, State
from rl_data.settings import suggestion
from rl_data.transfer import PendingRead

Sums = dict[str, tuple[float, float]]  # Each name's total and count.
Number = float | Tensor
_Key = tuple[tuple[str, ...], int, torch.device]  # Names that are added together, and how many numbers they take.
_BLOCK_SIZE = 256
_FED_BACK = ("priority", "write")
_COLUMNS = ("return", "length", "discounted_return")
_OWN_NAMES = {*_COLUMNS, "success_rate", "policy_lag"}  # Under `train/`.


class Averages:
    """Running sums. Those of a device count once they are settled, so neither adding nor reading waits.

    A device's totals lie in blocks that never move, so a graph's work may add to them.
    """

    def __init__(self) -> None:
        self.sums: Sums = {}
        self._blocks: list[Tensor] = []
        self._used = 0  # Of the last block.
        self._places: dict[_Key, tuple[int, slice]] = {}
        self._additions: dict[_Key, int] = {}  # Since they were last settled.
        self._warned: set[str] = set()

    def add(self, name: str, total: float, count: float = 1) -> None:
        """Count `count` numbers on the host that sum to `total`."""
        self.add_on_host([(name, total, count)])

    def add_on_host(self, sums: Iterable[tuple[str, float, float]]) -> None:
        """Count each name's total of so many numbers."""
        for name, total, count in sums:
            if count:
                total_before, count_before = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = total_before + total, count_before + count

    def add_all(self, numbers: Mapping[str, Number], prefix: str) -> None:
        """Count one number under each name, as `scalar` gives them."""
        on_device = {}
        on_host = []
        for name, number in numbers.items():
            if isinstance(number, Tensor):
                on_device[prefix + name] = number
            else:
                on_host.append((prefix + name, number, 1))
        if on_device:
            self.add_on_device(tuple(on_device), torch.stack(list(on_device.values())))
        if on_host:
            graphs.on_host(self.add_on_host, on_host)

    def add_on_device(self, names: tuple[str, ...], totals: Tensor) -> None:
        """Count `totals`, `[len(names)]`, once each. With one more entry, that says how often."""
        key = names, len(totals), totals.device
        block, place = self._places.get(key) or self._new_place(key)
        self._blocks[block][place].add_(totals)
        graphs.on_host(self._note_addition, key)

    def observe(self, outputs: Outputs) -> None:
        """Count the scalars among what the agent gave, as `train/<key>`."""
        numbers = {}
        for key, value in outputs.items():
            if key in _FED_BACK:
                continue
            number = value if type(value) is float else scalar(value)
            if number is None:
                self._note_unused(key, value)
            elif key in _OWN_NAMES:
                self._warn(
                    key, f"train/{key} is the run's own metric, so the agent's {key!r} is logged as train/agent_{key}."
                )
                numbers[f"agent_{key}"] = number
            else:
                numbers[str(key)] = number
        self.add_all(numbers, "train/")

    def deferred(self) -> list[PendingRead]:
        """The numbers that are still on a device."""
        return [PendingRead(tuple(self._blocks), self._settle)] if self._additions else []

    def take(self) -> Sums:
        """The sums so far, after which they start again."""
        sums = self.sums
        self.sums = {}
        return sums

    def load(self, sums: Sums) -> None:
        """Go on from `sums`, and forget all else."""
        self.sums = dict(sums)
        self._clear_device()

    def _new_place(self, key: _Key) -> tuple[int, slice]:
        _, size, device = key
        if not self._blocks or self._blocks[-1].device != device or self._used + size > _BLOCK_SIZE:
            with torch.inference_mode(False):
                self._blocks.append(torch.zeros(max(_BLOCK_SIZE, size), dtype=widest_float(device), device=device))
            self._used = 0
        self._places[key] = len(self._blocks) - 1, slice(self._used, self._used + size)
        self._used += size
        return self._places[key]

    def _note_addition(self, key: _Key) -> None:
        self._additions[key] = self._additions.get(key, 0) + 1

    def _settle(self, blocks: tuple[np.ndarray, ...]) -> None:
        for key, additions in self._additions.items():
            block, place = self._places[key]
            totals = blocks[block][place].tolist()
            count = totals.pop() if len(totals) > len(key[0]) else additions
            self.add_on_host(zip(key[0], totals, repeat(count)))
        self._clear_device()

    def _clear_device(self) -> None:
        self._additions = {}
        for block in self._blocks:
            block.zero_()

    def _note_unused(self, key: str, value: object) -> None:
        if key not in self._warned and isinstance(value, (Tensor, np.ndarray, Mapping)):
            form = "as a dict" if isinstance(value, Mapping) else f"with shape {list(value.shape)}"
            self._warn(
                key,
                f"training_step returned {key!r} {form}, which rl_data neither uses nor logs."
                f"{suggestion(key, [*_FED_BACK, 'loss'])} It takes each row's error from 'priority', and logs scalars.",
            )

    def _warn(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, stacklevel=1)


class EpisodeStatistics:
    """Adds each training episode that ends to `averages`. Steps on a device are counted there, without a wait.

    Attributes:
        open: `[len(names), num_envs]`, the raw totals of the open episodes. On a device it changes in place.
    """

    def __init__(self, num_envs: int, gamma: float, averages: Averages) -> None:
        self.gamma = gamma
        self.averages = averages
        self.names = list(_COLUMNS)
        self.open: np.ndarray | Tensor = np.zeros((len(_COLUMNS), num_envs))

    def add(self, experience: Experience) -> None:
        """Count one vector step. A graph's work may call this."""
        reward = experience.reward
        paid = experience.paid or {}
        if paid or len(self.names) > len(_COLUMNS):
            self._name_rows([*_COLUMNS, *(f"{name}_return" for name in paid)])
        if isinstance(reward, Tensor) and not reward.is_cpu:
            return self._add_on_device(experience, reward)
        assert isinstance(self.open, np.ndarray)
        over = np.asarray(experience.game_over)
        if paid:
            active = True if experience.lanes is None else experience.lanes >= 0
            self.open[len(_COLUMNS) :] += np.where(active, [nest.to_numpy(each) for each in paid.values()], 0)
        ended = np.empty((2, len(self.names)))
        steps = np.asarray(reward, np.float64), experience.lanes, over
        if episodes := _accumulate(self.open, *steps, self.gamma, experience.groups is not None, ended):
            self.averages.add_on_host(zip(map("train/{}".format, self.names), *ended.tolist(), strict=True))
            if experience.success is not None:
                self.averages.add("train/success_rate", float(np.asarray(experience.success)[over].sum()), episodes)

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Forget the open episodes: all, or where `lanes`, `[num_envs]`, is set."""
        self.open[:, slice(None) if lanes is None else lanes] = 0

    def state_dict(self) -> State:
        """The open episodes' totals."""
        return {"open": nest.to_numpy(self.open).astype(np.float64), "names": self.names}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.open = state["open"].copy()
        self.names = list(state["names"])

    def _name_rows(self, names: list[str]) -> None:
        if names != self.names:
            rows = dict(zip(self.names, nest.to_numpy(self.open).astype(np.float64), strict=True))
            self.open = np.stack([rows.get(name, 0 * rows["length"]) for name in names])
            self.names = names

    def _add_on_device(self, experience: Experience, reward: Tensor) -> None:
        device = reward.device
        if isinstance(self.open, np.ndarray):
            self.open = nest.to_device(torch.from_numpy(self.open).to(widest_float(device)), device)
        graphs.depends_on(lambda: (self.open, self.gamma))
        over = torch.as_tensor(experience.game_over)
        ones = torch.ones_like(reward)
        paid = [nest.to_device(each, device) for each in (experience.paid or {}).values()]
        self.open.add_(torch.stack([reward, ones, self.gamma ** self.open[1] * reward, *paid]))
        rows = {f"train/{name}": row for name, row in zip(self.names, self.open, strict=True)}
        if experience.success is not None:
            rows["train/success_rate"] = torch.as_tensor(experience.success)
        self.averages.add_on_device(tuple(rows), torch.stack([*rows.values(), ones]).where(over, 0).sum(1))
        self.open.masked_fill_(over, 0)


def scalar(value: object) -> Number | None:
    """`value` as a float, or as a float32 tensor `[]` if it is on a device. None if it is not one number."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            return None
        return float(value.item()) if value.is_cpu else value.detach().reshape(()).float()
    if isinstance(value, (float, int, Real)):
        return float(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    return None


def means(parts: list[Sums]) -> dict[str, float]:
    """Each name's mean over all `parts`."""
    joined = Averages()
    joined.add_on_host([(name, *sums) for part in parts for name, sums in part.items()])
    return {name: float(total / count) for name, (total, count) in joined.sums.items()}


@kernel
def _accumulate(
    totals: np.ndarray,
    reward: np.ndarray,
    lanes: np.ndarray | None,
    game_over: np.ndarray,
    gamma: float,
    has_groups: bool,
    ended: np.ndarray,
) -> int:
    """Gives how many episodes have ended. `ended`, `[2, rows]`, gets the sum and the count of their `totals`."""
    ended[:] = 0
    for env in range(len(reward)):
        if lanes is None or lanes[env] >= 0:
            totals[0, env] += reward[env]
            totals[2, env] += gamma ** totals[1, env] * reward[env]
            totals[1, env] += 1
        for row in range(len(totals) * game_over[env]):
            if not (has_groups and np.isnan(totals[row, env])):  # NaN marks a group that an opponent played.
                ended[0, row] += totals[row, env]
                ended[1, row] += 1
            totals[row, env] = 0
    return int(game_over.sum())
