"""Extracts the requested entries from the environments' `info`, as arrays whose shapes are the same at every step."""

import copy
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from rl_data import nest_core as nest
from rl_data.collect.envs.calls import is_plain
from rl_data.conversion import BOOL, DataError, as_numbers
from rl_data.nest_core import Nest
from rl_data.settings import suggestion

Info = Mapping[str, Any]
State = dict[str, Any]  # As in `protocols`, which imports torch.
Path = tuple[Any, ...]  # The keys that lead to one array of a nest.
Defaults = Mapping[str, float | None]  # For each key, the value to store for steps that lack it.
Leaf = tuple[Path, np.ndarray, np.ndarray]  # A path, its values `[num_envs, ...]`, and which rows have one.

FINAL_OBS = ("final_obs", "final_observation")
FINAL_INFO = "final_info"
# The `info` key that carries a vector reward, because Gymnasium's vector classes stack only scalar rewards.
CARRIED = "rl_data/reward"
SUCCESS_KEYS = ("is_success", "success")

# A key may appear only at the end of some episodes, so it is refused as unknown only at the first of these limits.
PATIENCE_EPISODES = 100
PATIENCE_STEPS = 10_000


class InfoMerger:
    """Merges single environments' `info` into Gymnasium's vector layout: an array per key, and a mask under `_key`.

    Gymnasium's own merge takes each dtype from the first environment, which can turn 0.5 into 0. This one widens it.

    Args:
        keys: the entries to keep; None keeps all.
    """

    def __init__(self, num_envs: int, keys: Collection[str] | None) -> None:
        self.num_envs = num_envs
        self.keys = None if keys is None else [*keys, CARRIED]
        self.names: set[str] = set()  # Every key that any environment has given, kept or not.

    def add(self, merged: dict[str, Any], info: Info, lane: int) -> dict[str, Any]:
        """Put one environment's `info` into `merged`."""
        if not info:
            return merged
        self.names.update(info)
        for key, value in info.items():
            if key == FINAL_INFO and isinstance(value, Mapping) and isinstance(merged.get(key, {}), dict):
                self._mark(merged, key, lane)
                merged[key] = self.add(merged.get(key, {}), value, lane)
            elif self.keys is None or key in self.keys or key == "final_obs":
                self._put(merged, key, value, lane)
        return merged

    def joined(self, info: object) -> Info:
        """A vector environment's `info` in the vector layout, also if it came as a list of dicts."""
        if type(info) is dict or isinstance(info, Mapping):
            return info
        merged: dict[str, Any] = {}
        for lane, own in enumerate(info if isinstance(info, (list, tuple, np.ndarray)) else ()):
            if isinstance(own, Mapping):
                self.add(merged, own, lane)
        return merged

    def _mark(self, merged: dict[str, Any], key: str, lane: int) -> None:
        if key not in merged or f"_{key}" not in merged:
            merged[f"_{key}"] = np.zeros(self.num_envs, bool)
        merged[f"_{key}"][lane] = True

    def _put(self, merged: dict[str, Any], key: str, value: object, lane: int) -> None:
        if str(key).startswith("_") and key[1:] in merged:
            return  # It would overwrite the mask of the entry without the underscore.
        self._mark(merged, key, lane)
        column = merged.get(key)
        if key != "final_obs":
            if isinstance(value, dict) and (column is None or isinstance(column, dict)):
                merged[key] = column or {}
                for part_key, part in value.items():
                    self._put(merged[key], part_key, part, lane)
                return
            if isinstance(value, (int, float, np.generic, np.ndarray)):
                array = np.asarray(value)
                if column is None:
                    column = np.zeros((self.num_envs, *array.shape), array.dtype)
                if _is_numeric(array) and _is_numeric(column) and column.shape[1:] == array.shape:
                    merged[key] = column.astype(np.promote_types(column.dtype, array.dtype), copy=False)
                    merged[key][lane] = array
                    return
        merged[key] = self._as_objects(merged.get(key))
        merged[key][lane] = value

    def _as_objects(self, column: object) -> np.ndarray:
        if isinstance(column, np.ndarray) and column.dtype == object:
            return column
        objects = np.full(self.num_envs, None, object)
        for lane in range(self.num_envs):
            objects[lane] = column[lane] if isinstance(column, np.ndarray) else column
        return objects


class InfoColumns:
    """The entries `keys` of each step's `info`. Shapes are fixed, dtypes only widen, and an absent entry is zero.

    Args:
        optional: for evaluation. A key is never refused, and is left out until it appears as a single number.
        life_key: one of `keys` that every step must give, because a zero would pass for a lost life.
        defaults: the keys of reward streams, which are never left out. A key that has a default is never refused.
    """

    def __init__(
        self, keys: Sequence[str], merger: InfoMerger, optional: bool, life_key: str | None, defaults: Defaults
    ) -> None:
        self.defaults = defaults
        self.life_key = life_key
        self.keys = keys
        self.merger = merger
        self.optional = optional
        self.reward_parts = 0  # The length of a vector reward, once one has come.
        self.missing = set() if optional else set(keys)  # No step has given these yet.
        self._layout: dict[Path, np.ndarray] = {}  # Each array's shape and dtype, as an array with no rows.
        self._at_reset: dict[str, dict[Path, np.ndarray]] = {}
        self._names: set[str] = set()
        self._episodes = 0
        self._steps = 0

    def start(self, info: Info) -> None:
        """Learn from a reset's `info` the shapes of entries that first appear at a later step. No value is kept."""
        self._at_reset = {key: self._shapes(info, key) for key in info}

    def take(self, info: Info, active: np.ndarray | None, ended: np.ndarray | None, last: Info) -> dict[str, Nest]:
        """The requested entries of one step, each `[num_envs, ...]`.

        Args:
            active: False in the rows where this was an autoreset step. None if there is no such row.
            ended: the rows where `info` comes from a same-step reset. None if there is no such row.
            last: for those rows, the `info` of the episode's last step.
        """
        rows = np.ones(self.merger.num_envs, bool) if active is None else active
        if self.missing:
            self._names.update(info, last)
        asked: dict[str, Nest] = {}
        for key in self.keys:
            # A vector wrapper adds its entries after the autoreset, but they describe the last step.
            from_reset = key in last or key in self._at_reset or key in self.merger.names
            leaves = self._read(info, key, rows & ~ended if ended is not None and from_reset else rows)
            if ended is not None:
                leaves += self._read(last, key, ended)
            if key == self.life_key:
                self._require(key, leaves, rows)
            if leaves or not self.optional or key in self.defaults or (key,) in self._layout:
                asked[key] = self._assemble(key, leaves)
        return asked

    def rewards(self, reward: np.ndarray, info: object, resetting: np.ndarray | None) -> np.ndarray | None:
        """The step's vector reward, float64 `[num_envs, K]`, with 0 in the `resetting` rows. None if it is a scalar."""
        if reward.ndim == 2:
            given = [(reward, np.ones(len(reward), bool))]
        else:
            infos = (info, info.get(FINAL_INFO)) if type(info) is dict else ()
            given = [_carried(each) for each in infos if type(each) is dict and CARRIED in each]
        if not (given or self.reward_parts):
            return None
        parts = self.reward_parts = self.reward_parts or given[0][0].shape[1]
        vector = np.zeros((len(reward), parts))
        lacking = np.ones(len(reward), bool)
        for rewards, rows in given:
            if rewards.shape == vector.shape:
                vector[rows] = rewards[rows]
                lacking &= ~rows
        if resetting is not None:
            lacking &= ~resetting
        if lacking.any():
            raise DataError(
                f"the reward of environment {lacking.argmax()} is not a vector of {parts}, as the first one was"
            )
        return vector

    def look_for_missing(self, episodes: int) -> None:
        """Count a step at which `episodes` ended. Refuse a key that looks misspelt, or is absent for too long."""
        self._steps += 1
        self._episodes += episodes
        is_late = self._steps == PATIENCE_STEPS
        if is_late or (self._steps < PATIENCE_STEPS and episodes and self._episodes >= self.merger.num_envs):
            patient = not is_late and self._episodes < max(PATIENCE_EPISODES, 2 * self.merger.num_envs)
            for key in self._unknown():
                unasked = [name.lower() for name in self._known() if name not in self.keys]
                if not patient or get_close_matches(key.lower(), unasked, cutoff=0.8):  # It is misspelt.
                    raise DataError(self._absence(key))

    def absences(self) -> list[str]:
        """An error message for each key that no reset or step has given. Empty until an episode has ended."""
        return [self._absence(key) for key in self._unknown() if self._episodes]

    def warn_of_missing(self) -> None:
        """Warn of each key that no step has given, once there has been a step."""
        for key in sorted(self.missing) if self._steps else ():
            default = self.defaults.get(key) or 0
            message = f"No step's info has given {key!r} yet, so it is stored as {default:g}."
            warnings.warn(f"{message} The keys are {self._known()}.", stacklevel=1)

    def state_dict(self) -> State:
        """The shapes and dtypes seen so far, so that a resumed run stores the same dtypes."""
        counts = {"episodes": self._episodes, "steps": self._steps}
        return {"layout": list(self._layout.items()), "missing": sorted(self.missing), **counts}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self._layout = {tuple(path): empty for path, empty in state["layout"]}
        self.missing -= {path[0] for path in self._layout} - set(state["missing"])
        self._episodes = state["episodes"]
        self._steps = state["steps"]

    def _read(self, info: Info, key: str, rows: np.ndarray) -> list[Leaf]:
        if not self.optional or key in self.defaults:
            return list(_entry(info, key, rows))
        try:
            return [leaf for leaf in _entry(info, key, rows) if leaf[0] == (key,) and leaf[1].ndim == 1]
        except DataError:
            return []

    def _require(self, key: str, leaves: list[Leaf], rows: np.ndarray) -> None:
        lacking = rows.copy()
        for _, _, given in leaves:
            lacking &= ~given
        if lacking.any():
            raise DataError(
                f"life_key={key} must be in every step's info, but that of environment {lacking.argmax()} has no "
                f"{key!r} at this step; the keys are {self._known()}"
            )

    def _shapes(self, info: Info, key: str) -> dict[Path, np.ndarray]:
        if key not in self.keys:
            return {}
        try:
            leaves = list(_entry(info, key, np.ones(self.merger.num_envs, bool)))
        except DataError:
            return {}  # A reset's values are never stored, so they may be anything.
        return {path: values[:0].copy() for path, values, _ in leaves}

    def _assemble(self, key: str, leaves: list[Leaf]) -> Nest:
        if leaves:
            self.missing.discard(key)
        if not any(path[0] == key for path in self._layout):
            given = {path: values[:0].copy() for path, values, _ in leaves}
            self._layout |= given or self._at_reset.get(key) or {(key,): np.zeros(0, bool)}
        for path, values, _ in leaves:
            self._widen(path, values)
        arrays = {
            path: np.zeros((self.merger.num_envs, *empty.shape[1:]), empty.dtype)
            for path, empty in self._layout.items()
            if path[0] == key
        }
        if default := self.defaults.get(key):
            arrays = {path: zeros + np.float32(default) for path, zeros in arrays.items()}
        for path, values, rows in leaves:
            arrays[path][rows] = values[rows]
        return _as_nest(arrays)[key]

    def _widen(self, path: Path, values: np.ndarray) -> None:
        empty = self._layout.get(path)
        if empty is None or empty.shape[1:] != values.shape[1:]:
            held = {_name(other): list(rows.shape[1:]) for other, rows in self._layout.items() if other[0] == path[0]}
            raise DataError(
                f"{_name(path)} has shape {list(values.shape[1:])}, but the first step fixed the shapes {held}. If "
                "an array first appears at a later step, also give it in the info of reset()"
            )
        if empty.dtype != values.dtype:
            self._layout[path] = empty.astype(np.promote_types(empty.dtype, values.dtype))

    def _known(self) -> list[str]:
        names = {str(name) for name in (*self._names, *self.merger.names, *self._at_reset)}
        return sorted(name for name in names - {*FINAL_OBS, FINAL_INFO} if not name.startswith("_"))

    def _unknown(self) -> list[str]:
        """The missing keys without a default that never appeared at all: not as None, and not at a reset."""
        unnamed = self.missing - self._names - self.merger.names - self._at_reset.keys()
        return sorted(key for key in unnamed if self.defaults.get(key) is None)

    def _absence(self, key: str) -> str:
        known = self._known()
        return (
            f"the environments' info has no {key!r} at any step of {self._episodes:,} episodes; it has {known}."
            f"{suggestion(key, known)} If the entry is just rare, also give it in the info of reset()"
        )


def info_row(info: Info, lane: int, num_envs: int) -> dict[str, Any]:
    """One environment's entries of a vector's `info`. Objects that a checkpoint could not hold are left out."""
    row = {}
    for key, column in info.items():
        is_mask = str(key).startswith("_") and key[1:] in info
        if (
            is_mask
            or key in (*FINAL_OBS, FINAL_INFO, CARRIED)
            or not np.all(_row(info.get(f"_{key}", True), lane, num_envs))
        ):
            continue
        value = info_row(column, lane, num_envs) if isinstance(column, Mapping) else _row(column, lane, num_envs)
        if is_plain(value):
            row[key] = copy.deepcopy(value)
    return row


def _row(column: object, lane: int, num_envs: int) -> Any:
    """The entry of `lane`, as a Python number if it is one. A value without rows holds for all environments."""
    if (isinstance(column, np.ndarray) or nest.is_tensor(column)) and column.shape[:1] == (num_envs,):
        column = nest.to_numpy(column)[lane]
    return column.item() if isinstance(column, np.generic) else column


def _carried(info: Info) -> tuple[np.ndarray, np.ndarray]:
    if info[CARRIED].dtype == object:
        raise DataError("the reward is a vector whose length differs between the environments")
    return info[CARRIED], info[f"_{CARRIED}"]


def _entry(info: Info, key: str, rows: np.ndarray) -> Iterator[Leaf]:
    if key not in info:
        return iter(())
    mask = info.get(f"_{key}")
    if mask is not None and tuple(np.shape(mask)) == rows.shape:
        rows = rows & as_numbers(f"info[_{key}]", mask).astype(bool)
    return _leaves((key,), info[key], rows)


def _leaves(path: Path, value: object, rows: np.ndarray) -> Iterator[Leaf]:
    """The arrays of one entry. Nothing if none of `rows` has it."""
    if value is None or not np.count_nonzero(rows):
        return
    if isinstance(value, (Mapping, tuple)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves((*path, key), part, rows)
    elif isinstance(value, np.ndarray) and value.dtype == object and value.shape == rows.shape:
        yield from _stacked(path, value, rows)
    else:
        values = as_numbers(_name(path), value)
        if values.ndim == 0:
            values = np.full(len(rows), values)
        if len(values) != len(rows):
            raise DataError(
                f"{_name(path)} has shape {list(values.shape)}; expected a row for each of {len(rows)} environments"
            )
        yield path, values, rows


def _stacked(path: Path, objects: np.ndarray, rows: np.ndarray) -> Iterator[Leaf]:
    """Stack an entry that has one object per environment, such as a list or a tensor. None means absent."""
    rows = rows & np.array([value is not None for value in objects], BOOL)
    given = [as_numbers(_name(path), objects[lane], lane) for lane in np.flatnonzero(rows).tolist()]
    if given:
        stack = as_numbers(_name(path), given)
        values = np.zeros((len(rows), *stack.shape[1:]), stack.dtype)
        values[rows] = stack
        yield path, values, rows


def _as_nest(arrays: dict[Path, np.ndarray]) -> dict[str, Nest]:
    root: dict[str, Nest] = {}
    for path, array in arrays.items():
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = array
    return root


def _name(path: Path) -> str:
    return "info" + "".join(f"[{key!r}]" for key in path)


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
