"""Running means of what a run logs: the agent's scalars and the totals of episodes, on the CPU or on a device."""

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
from rl_data.protocols import Array, Experience, Outputs, State
from rl_data.settings import suggestion
from rl_data.transfer import PendingRead

Sums = dict[str, tuple[float, float]]  # Each name's total and count.
Number = float | Tensor
_Key = tuple[tuple[str, ...], int, torch.device]  # Names that are added in one call, and the length of their tensor.
_BLOCK_SIZE = 256
_FEEDBACK = ("priority", "write")
_EPISODE_TOTALS = ("return", "length", "discounted_return")
_RESERVED_NAMES = {*_EPISODE_TOTALS, "success_rate", "policy_lag"}  # The run logs these under `train/`.


class Averages:
    """Running sums and counts, by metric name.

    Sums on a device stay there, in preallocated blocks, so adding needs no GPU sync and a CUDA graph can capture it.
    They reach `sums` when the caller reads `pending_reads`.
    """

    def __init__(self) -> None:
        self.sums: Sums = {}
        self._blocks: list[Tensor] = []
        self._used = 0  # Entries of the last block.
        self._slices: dict[_Key, tuple[int, slice]] = {}
        self._additions: dict[_Key, int] = {}  # Calls since the device was last read.
        self._warned: set[str] = set()

    def add(self, name: str, total: float, count: float = 1) -> None:
        """Add `count` numbers, whose sum is `total`, to the metric `name`."""
        self.add_on_host([(name, total, count)])

    def add_on_host(self, sums: Iterable[tuple[str, float, float]]) -> None:
        """`add` for each `(name, total, count)`."""
        for name, total, count in sums:
            if count:
                total_before, count_before = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = total_before + total, count_before + count

    def add_all(self, numbers: Mapping[str, Number], prefix: str) -> None:
        """Add one number to each metric `prefix + name`. The numbers come from `scalar`."""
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
        """Add `totals`, `[len(names)]`, each as one number. An extra last entry is the count, in place of 1."""
        key = names, len(totals), totals.device
        block, part = self._slices.get(key) or self._allocate(key)
        self._blocks[block][part].add_(totals)
        graphs.on_host(self._count_addition, key)

    def observe(self, outputs: Outputs) -> None:
        """Add the scalars among the `outputs` of `training_step`, as `train/<key>`."""
        numbers = {}
        for key, value in outputs.items():
            if key in _FEEDBACK:
                continue
            number = value if type(value) is float else scalar(value)
            if number is None:
                self._warn_if_unused(key, value)
            elif key in _RESERVED_NAMES:
                self._warn(
                    key, f"train/{key} is the run's own metric, so the agent's {key!r} is logged as train/agent_{key}."
                )
                numbers[f"agent_{key}"] = number
            else:
                numbers[str(key)] = number
        self.add_all(numbers, "train/")

    def pending_reads(self) -> list[PendingRead]:
        """The sums that are still on a device. Reading them moves them to `sums`."""
        return [PendingRead(tuple(self._blocks), self._read_blocks)] if self._additions else []

    def take(self) -> Sums:
        """Return the sums so far, and reset them."""
        sums = self.sums
        self.sums = {}
        return sums

    def load(self, sums: Sums) -> None:
        """Replace all sums, including those on a device, by `sums`."""
        self.sums = dict(sums)
        self._clear_device()

    def _allocate(self, key: _Key) -> tuple[int, slice]:
        _, size, device = key
        if not self._blocks or self._blocks[-1].device != device or self._used + size > _BLOCK_SIZE:
            with torch.inference_mode(False):
                self._blocks.append(torch.zeros(max(_BLOCK_SIZE, size), dtype=widest_float(device), device=device))
            self._used = 0
        self._slices[key] = len(self._blocks) - 1, slice(self._used, self._used + size)
        self._used += size
        return self._slices[key]

    def _count_addition(self, key: _Key) -> None:
        self._additions[key] = self._additions.get(key, 0) + 1

    def _read_blocks(self, blocks: tuple[np.ndarray, ...]) -> None:
        for key, additions in self._additions.items():
            block, part = self._slices[key]
            totals = blocks[block][part].tolist()
            count = totals.pop() if len(totals) > len(key[0]) else additions
            self.add_on_host(zip(key[0], totals, repeat(count)))
        self._clear_device()

    def _clear_device(self) -> None:
        self._additions = {}
        for block in self._blocks:
            block.zero_()

    def _warn_if_unused(self, key: str, value: object) -> None:
        if key not in self._warned and isinstance(value, (Tensor, np.ndarray, Mapping)):
            form = "as a dict" if isinstance(value, Mapping) else f"with shape {list(value.shape)}"
            self._warn(
                key,
                f"training_step returned {key!r} {form}, which rl_data neither uses nor logs."
                f"{suggestion(key, [*_FEEDBACK, 'loss'])} It takes each row's error from 'priority', and logs scalars.",
            )

    def _warn(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, stacklevel=1)


class EpisodeStatistics:
    """Tracks the totals of episodes without a GPU sync, and adds them to `averages` when an episode ends.

    Args:
        gamma: the discount of `discounted_return`, or the name of the extra that holds each step's discount. A
            multi-agent step has no extras of its own, so such a run then logs no `discounted_return`.

    Attributes:
        open: `[len(names), num_envs]`, the totals of the unfinished episodes. On a device it is updated in place.
        weights: `[num_envs]`, the product of each such episode's discounts so far, which multiplies its next reward.
    """

    def __init__(self, num_envs: int, gamma: float | str, averages: Averages) -> None:
        self.discount_key, self.gamma = (gamma, 1.0) if isinstance(gamma, str) else ("", gamma)
        self.averages = averages
        self.names = list(_EPISODE_TOTALS)
        self.open: np.ndarray | Tensor = np.zeros((len(_EPISODE_TOTALS), num_envs))
        self.weights: np.ndarray | Tensor = np.ones(num_envs)
        self._gammas = np.full(num_envs, self.gamma)

    def add(self, experience: Experience) -> None:
        """Add one vector step to the totals. A CUDA graph may capture this."""
        reward = experience.reward
        paid = experience.paid or {}
        if paid or len(self.names) > len(_EPISODE_TOTALS):
            self._set_names([*_EPISODE_TOTALS, *(f"{name}_return" for name in paid)])
        discount = experience.extras.get(self.discount_key)
        if isinstance(reward, Tensor) and not reward.is_cpu:
            return self._add_on_device(experience, reward, discount)
        assert isinstance(self.open, np.ndarray) and isinstance(self.weights, np.ndarray)
        over = np.asarray(experience.game_over)
        if paid:
            active = True if experience.lanes is None else experience.lanes >= 0
            self.open[len(_EPISODE_TOTALS) :] += np.where(active, [nest.to_numpy(each) for each in paid.values()], 0)
        ended = np.empty((2, len(self.names)))
        discounts = self._gammas if discount is None else np.asarray(discount, np.float64).ravel()
        steps = np.asarray(reward, np.float64), discounts, experience.lanes, over
        if episodes := _accumulate(self.open, self.weights, *steps, experience.groups is not None, ended):
            if self.discount_key and discount is None:
                ended[:, _EPISODE_TOTALS.index("discounted_return")] = 0
            self.averages.add_on_host(zip(map("train/{}".format, self.names), *ended.tolist(), strict=True))
            if experience.success is not None:
                self.averages.add("train/success_rate", float(np.asarray(experience.success)[over].sum()), episodes)

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Discard the unfinished episodes' totals: all, or those where `lanes`, bool `[num_envs]`, is set."""
        self.open[:, slice(None) if lanes is None else lanes] = 0
        self.weights[slice(None) if lanes is None else lanes] = 1

    def state_dict(self) -> State:
        """The totals of the unfinished episodes."""
        totals, weights = (nest.to_numpy(each).astype(np.float64) for each in (self.open, self.weights))
        return {"open": totals, "weights": weights, "names": self.names}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.open = state["open"].copy()
        self.weights = state.get("weights", self.gamma ** self.open[1]).copy()
        self.names = list(state["names"])

    def _set_names(self, names: list[str]) -> None:
        if names != self.names:
            rows = dict(zip(self.names, nest.to_numpy(self.open).astype(np.float64), strict=True))
            self.open = np.stack([rows.get(name, 0 * rows["length"]) for name in names])
            self.names = names

    def _add_on_device(self, experience: Experience, reward: Tensor, discount: Array | None) -> None:
        device = reward.device
        if isinstance(self.open, np.ndarray) or isinstance(self.weights, np.ndarray):
            self.open = nest.to_device(torch.as_tensor(self.open).to(widest_float(device)), device)
            self.weights = nest.to_device(torch.as_tensor(self.weights).to(widest_float(device)), device)
            self._ones = torch.ones_like(self.weights)  # Kept, to save a kernel launch at each step.
        graphs.depends_on(lambda: (self.open, self.gamma))
        over = torch.as_tensor(experience.game_over)
        ones = self._ones
        paid = [nest.to_device(each, device) for each in (experience.paid or {}).values()]
        self.open.add_(torch.stack([reward, ones, self.weights * reward, *paid]))
        self.weights.mul_(self.gamma if discount is None else nest.to_device(discount, device).flatten())
        rows = {f"train/{name}": row for name, row in zip(self.names, self.open, strict=True)}
        if experience.success is not None:
            rows["train/success_rate"] = torch.as_tensor(experience.success)
        self.averages.add_on_device(tuple(rows), torch.stack([*rows.values(), ones]).where(over, 0).sum(1))
        self.open.masked_fill_(over, 0)
        self.weights.masked_fill_(over, 1)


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
    weights: np.ndarray,
    reward: np.ndarray,
    discounts: np.ndarray,
    lanes: np.ndarray | None,
    game_over: np.ndarray,
    has_groups: bool,
    ended: np.ndarray,
) -> int:
    """Add one step to `totals`, `[rows, num_envs]`, and return the number of episodes that ended.

    The totals and `weights` of those episodes are reset. Their sums and counts are written to `ended`, `[2, rows]`.
    """
    ended[:] = 0
    for env in range(len(reward)):
        if lanes is None or lanes[env] >= 0:
            totals[0, env] += reward[env]
            totals[2, env] += weights[env] * reward[env]
            totals[1, env] += 1
            weights[env] *= discounts[env]
        if game_over[env]:
            weights[env] = 1
        for row in range(len(totals) * game_over[env]):
            if not (has_groups and np.isnan(totals[row, env])):  # NaN marks a group that an opponent played.
                ended[0, row] += totals[row, env]
                ended[1, row] += 1
            totals[row, env] = 0
    return int(game_over.sum())
