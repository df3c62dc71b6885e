"""What all four buffers share: adding steps, seeds and checkpoints."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_data import nest
from rl_data.formats import FORMAT_VERSION, check_same, check_version
from rl_data.nest import Nest
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError, choice, count
from rl_data.storage.device import DeviceStore
from rl_data.storage.kernels import OLDEST
from rl_data.storage.layout import Field, as_array
from rl_data.storage.memmap import MemmapStore
from rl_data.storage.store import Store

_SCALARS = {name: Field(name, (), np.float32) for name in ("log_prob", "value", "weight")}


class Buffer:
    kind: str
    sequential = False
    on_policy = False

    def __init__(
        self,
        *,
        frame_stack: int | None = 1,
        seed: int | None = None,
        steps: bool = False,
        storage: str = "ram",
        directory: str | Path | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        """
        Args:
            frame_stack: observations are stacks of this many frames along their first axis; each is held once.
            steps: also serve the raw `Steps` behind each batch, as `batch.steps`.
            storage: `ram`, `memmap` (a file in `directory`) or `device` (on `device`; default: the agent's).
        """
        self.frame_stack = 1 if frame_stack is None else count("frame_stack", frame_stack)
        self.seed = None if seed is None else count("seed", seed, 0)
        self.rng = np.random.default_rng(self.seed)
        self.serve_steps = steps
        self.storage = choice("storage", storage, ("ram", "memmap", "device"))
        self.directory = None if directory is None else Path(directory).expanduser()
        self.device = None if device is None else torch.device(device)
        self.resumed_from: Path | None = None  # The checkpoint being loaded, beside which a memmap file may lie.
        self.store: Any = None
        self.bare = False  # Whether a step concerns the store alone.

    def __len__(self) -> int:
        return sum(map(len, self._stores()))

    def add(
        self, obs: Nest, action: Any, reward: Any, next_obs: Nest, terminated: Any, truncated: Any, **extras: Any
    ) -> None:
        """Copy in one step of every environment: arrays with a leading `num_envs`.

        `next_obs` is the true successor, never a reset observation. An `obs` that differs from the previous
        `next_obs` marks a cut, which counts as a truncation. Bad input raises `ValueError` and changes nothing.
        """
        if self.bare and not extras:
            return self.store.write(obs, action, reward, next_obs, terminated, truncated, extras)
        self.add_to(None, obs, action, reward, next_obs, terminated, truncated, extras)

    def add_to(
        self,
        targets: np.ndarray | None,
        obs: Nest,
        action: Any,
        reward: Any,
        next_obs: Nest,
        terminated: Any,
        truncated: Any,
        extras: dict[str, Any],
    ) -> None:
        """`add`, with a lane for each row; -1 skips the row."""
        if self.store is not None and not extras:
            return self._write(targets, (obs, action, reward, next_obs, terminated, truncated), extras)
        lanes = _count_rows(reward) if self.store is None else self.store.lanes
        extras = _checked_extras(extras, lanes, targets)
        first = self.store is None
        if first:
            self._open(obs, {"action": action, **extras}, lanes)
        try:
            self._write(targets, (obs, action, reward, next_obs, terminated, truncated), extras)
        except ValueError:
            if first:
                self.store = None
            raise

    def cut(self) -> None:
        """Truncate every open episode at its newest step."""
        if self.store is not None:
            self.store.cut()

    def episodes(self) -> Iterator[dict[str, Any]]:
        """The held steps as arrays under Minari's names. An open episode comes truncated at its newest step."""
        for store, lane in [(held, lane) for held in self._stores() for lane in range(held.lanes)]:
            start = torch.tensor([store.cursor[OLDEST, lane] * store.lanes + lane], device=store.device)
            held = int(store.held[lane])
            firsts = store.window(start, 0, held, held + 1, across=True).first[1:held, 0].nonzero()[:, 0] + 1
            edges = [0, *firsts.tolist(), held] if held else []
            for low, high in pairwise(edges):
                window = store.window(start + low * store.lanes, 0, high - low, high - low + 1)
                steps = nest.apply(_first_column, store.steps(window, next_obs=False))
                steps.truncated[-2] |= not steps.terminated[-2]
                known = {"log_prob": steps.log_prob, "value": steps.value, **steps.extras}
                yield {
                    "observations": steps.obs,
                    "actions": steps.action[:-1],
                    "rewards": steps.reward[:-1],
                    "terminations": steps.terminated[:-1],
                    "truncations": steps.truncated[:-1],
                    "extras": {k: nest.apply(lambda leaf: leaf[:-1], v) for k, v in known.items() if v is not None},
                }

    def attach(self, seed: int | None, directory: Path, device: torch.device) -> None:
        """Take from a run what the constructor left open."""
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.directory = self.directory or directory
        if self.storage == "device" and self.device is None:
            self.device = device
            if len(self):
                self.load_state_dict(self.state_dict())

    def refusal(self, estimator: Estimator) -> str | None:
        """Why this buffer cannot serve `estimator`, if it cannot."""
        for part in (estimator, *getattr(estimator, "transforms", ())):
            serves = getattr(part, "serves", None)
            if serves and self.kind not in serves:
                return f"{type(part).__name__} works only with buffer={' or buffer='.join(serves)}"
        return None

    def settings(self) -> dict[str, Any]:
        """What must match for saved steps to mean the same."""
        return {"buffer": self.kind, "buffer.frame_stack": self.frame_stack}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values. Like a module's, it shares memory with the buffer: save it before adding."""
        return nest.pack({"version": FORMAT_VERSION, "settings": self.settings(), **self._state()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state["version"])
        check_same(state["settings"], self.settings())
        self._load(nest.unpack(state))

    def _stores(self) -> list[Store]:
        return [] if self.store is None else [self.store]

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _load_store(self, saved: dict[str, Any]) -> Store:
        store = self._make_store(saved["obs"], saved["columns"], len(saved["marks"]), saved["keep"], saved.get("file"))
        store.load_state_dict(saved)
        return store

    def _open(self, obs: Nest, columns: dict[str, Any], lanes: int) -> None:
        raise NotImplementedError

    def _write(self, targets: np.ndarray | None, step: tuple[Any, ...], extras: dict[str, Any]) -> None:
        raise NotImplementedError

    def _make_store(self, obs: Nest, columns: dict[str, Any], lanes: int, keep: int, file: str | None = None) -> Store:
        arguments = obs, columns, lanes, keep, self.frame_stack
        if self.storage == "memmap":
            return MemmapStore(*arguments, directory=self.directory, saved_file=file)
        if self.storage == "device":
            default = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else Store.device
            return DeviceStore(*arguments, device=self.device or default)
        return Store(*arguments)

    def _require(self, estimator: Estimator) -> None:
        if reason := self.refusal(estimator):
            raise SettingError(reason)


def _first_column(leaf: Any) -> Any:
    return nest.to_numpy(leaf[:, 0]) if isinstance(leaf, torch.Tensor) else leaf


def _count_rows(reward: Any) -> int:
    shape = as_array("reward", reward).shape
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"reward has shape {list(shape)}; expected [num_envs], one number for each environment")
    return shape[0]


def _checked_extras(extras: dict[str, Any], lanes: int, targets: np.ndarray | None) -> dict[str, Any]:
    extras = {name: value for name, value in extras.items() if value is not None}
    rows, active = (lanes, True) if targets is None else (len(targets), targets >= 0)
    for name in extras.keys() & _SCALARS.keys():
        extras[name] = _SCALARS[name].conform(extras[name], rows)
    if "weight" in extras and (bad := ~(np.isfinite(extras["weight"]) & (extras["weight"] >= 0)) & active).any():
        raise ValueError(f"weight of environment {bad.argmax()} must be finite and not negative")
    if "action_mask" in extras:
        legal = as_array("action_mask", extras["action_mask"])
        if legal.shape[:1] == (rows,) and (bad := ~legal.reshape(rows, -1).any(1) & active).any():
            raise ValueError(f"action_mask of environment {bad.argmax()} allows no action")
    return extras
