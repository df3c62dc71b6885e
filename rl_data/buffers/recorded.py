"""Recorded episodes on their way into a store: read once, checked, and never all in memory unless they came so."""

import copy
import hashlib
import pickle
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np

from rl_data import nest
from rl_data.batch import VECTOR_REWARD
from rl_data.buffers.extras import checked_extras, is_vector
from rl_data.buffers.partition import ItemSpec, Partition
from rl_data.nest import Nest
from rl_data.settings import SettingError, suggestion
from rl_data.storage.layout import Schema
from rl_data.storage.ops import new_store
from rl_data.storage.payload import Allocator
from rl_data.storage.store import Step
from rl_data.validator import Validator

_NAMES = ("observations", "actions", "rewards", "terminations", "truncations")
_RESERVED = ("action", "demo", "state")
_SPOOLED_IN_MEMORY = 1 << 24  # bytes


class EpisodeData(Protocol):
    """An episode as Minari gives it: `observations` is `[T + 1, ...]`, and the others are `[T, ...]`."""

    observations: Nest
    actions: Nest
    rewards: Nest
    terminations: Nest
    truncations: Nest


Episode = Mapping[str, Nest] | EpisodeData


class Checked(NamedTuple):
    """One episode's arrays: `observations` is `[T + 1, ...]`, and the others are `[T, ...]`."""

    observations: Nest
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    extras: dict[str, Nest]

    @property
    def step(self) -> Step:
        """The six arguments of `add`, with time in the place of environments."""
        obs = nest.apply(itemgetter(slice(None, -1)), self.observations)
        next_obs = nest.apply(itemgetter(slice(1, None)), self.observations)
        return obs, self.action, self.reward, next_obs, self.terminated, self.truncated


class _Spool:
    """Episodes in a file without a name, which goes with this object."""

    def __init__(self, folder: Path | None) -> None:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        place = None if folder is None else str(folder)
        self.file = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY, dir=place)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def put(self, episode: Checked) -> int:
        offset = self.file.tell()
        pickle.dump(episode, self.file, pickle.HIGHEST_PROTOCOL)
        return offset

    def get(self, offset: int) -> Checked:
        self.file.seek(offset)
        episode: Checked = pickle.load(self.file)
        return episode


class _Entry(NamedTuple):
    number: int  # among the episodes given, empty ones included
    steps: int
    checksum: int
    content: Checked | int  # or its place in the spool


class EpisodeDataset:
    """The `episodes` that have steps. Unless they are a list or a tuple, they wait in a temporary file in `folder`.

    A store must know its size before its first step, and a generator can be read only once. Of the episodes' `infos`,
    the `info_keys` become extras, and so do the `optional_keys` that they have.

    Attributes:
        example: zero rows of `obs`, `action` and the extras, in dtypes that hold those of every episode.
    """

    def __init__(
        self,
        episodes: Iterable[Episode],
        info_keys: Sequence[str] = (),
        folder: Path | None = None,
        optional_keys: Sequence[str] = (),
    ) -> None:
        if isinstance(episodes, (Mapping, str, Path)) or not isinstance(episodes, Iterable):
            raise SettingError(f"episodes must be a list or an iterable of episodes; got {type(episodes).__name__}")
        keys = [info_keys] if isinstance(info_keys, str) else list(info_keys)
        for key in set(keys).intersection(_RESERVED):
            raise SettingError(f"info_keys names {key!r}, which would replace the batch's own {key}. Rename it")
        self._spool = _Spool(folder)
        self._entries: list[_Entry] = []
        self.example: dict[str, Nest] = {}
        for number, episode in enumerate(episodes):
            if (checked := _checked(f"demonstration episode {number}", episode, keys, optional_keys)) is None:
                continue
            self._widen(number, {"obs": checked.observations, "action": checked.action, **checked.extras})
            content = checked if isinstance(episodes, (list, tuple)) else self._spool.put(checked)
            self._entries.append(_Entry(number, len(checked.reward), _checksum(checked), content))
        if not self._entries:
            raise SettingError("the demonstrations hold no steps")

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Checked]:
        for *_, content in self._entries:
            yield self._spool.get(content) if isinstance(content, int) else content

    @property
    def numbers(self) -> list[int]:
        """The place of each episode among those that were given."""
        return [entry.number for entry in self._entries]

    @property
    def steps(self) -> int:
        """Of all episodes."""
        return sum(entry.steps for entry in self._entries)

    @property
    def digest(self) -> str:
        """Differs if any value does, or the order of the episodes."""
        return hashlib.sha256(np.array([entry[1:3] for entry in self._entries], "<i8").data).hexdigest()

    def only(self, chosen: np.ndarray) -> Self:
        """The episodes for which `chosen`, bool `[episodes]`, is set."""
        some = copy.copy(self)
        some._entries = [entry for entry, kept in zip(self._entries, chosen, strict=True) if kept]
        return some

    def stored(self, place: Allocator, frames: int, items: ItemSpec, with_tree: bool) -> Partition:
        """A ring at `place` that the episodes fill exactly."""
        columns = dict(self.example)
        schema = Schema(columns.pop("obs"), columns, frames)
        staged = place if place.on_host else Allocator()  # In RAM: only the host's backend takes an episode at once.
        part = Partition.around(new_store(schema, 1, self.steps, staged), items, with_tree)
        written = 0
        for entry, episode in zip(self._entries, self, strict=True):
            try:
                part.store.write(episode.step, episode.extras, np.zeros(entry.steps, np.int64))
            except ValueError as error:
                raise SettingError(f"demonstration episode {entry.number}: {error}") from None
            part.renew(np.arange(written, written + entry.steps))
            written += entry.steps
        return part if staged is place else part.rebuilt(schema, place)

    def _widen(self, number: int, fields: dict[str, Nest]) -> None:
        shapes = {name: list(leaf.shape[1:]) for name, leaf in nest.named_leaves(fields)}
        before = {name: list(leaf.shape[1:]) for name, leaf in nest.named_leaves(self.example or fields)}
        for name in before | shapes:
            if shapes.get(name) != before.get(name):
                raise SettingError(
                    f"demonstration episode {number}: {name} has shape {shapes.get(name, 'missing')}, and in the "
                    f"episodes before it {before.get(name, 'missing')}"
                )
        self.example = nest.apply(_holding_both, self.example or fields, fields)


def _holding_both(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.empty((0, *first.shape[1:]), np.result_type(first.dtype, second.dtype))


def _checked(title: str, episode: Episode, info_keys: Sequence[str], optional_keys: Sequence[str]) -> Checked | None:
    """None for an episode without steps."""
    given = episode
    if not isinstance(given, Mapping):
        given = {name: getattr(episode, name, None) for name in (*_NAMES, "infos")}
    if missing := [name for name in _NAMES if given.get(name) is None]:
        raise SettingError(f"{title} has no {missing[0]}")
    parts = _arrays(title, {name: given[name] for name in _NAMES})
    for name in _NAMES[1:]:
        if not isinstance(parts[name], np.ndarray):
            raise SettingError(f"{title}: {name} must be one array; got {type(parts[name]).__name__}")
    steps = len(parts["actions"])
    for name, leaf in nest.named_leaves(parts):
        expected = steps + name.startswith("observations")
        if len(leaf) != expected:
            raise SettingError(f"{title} has {steps} actions and {len(leaf)} {name}; expected {expected}")
    if not steps:
        return None
    observations, action, reward, terminated, truncated = parts.values()
    if terminated.size != steps or truncated.size != steps:
        raise SettingError(f"{title}: terminations and truncations must hold one flag for each step")
    terminated, truncated = terminated.reshape(steps), truncated.reshape(steps)
    truncated = np.append(truncated[:-1], truncated[-1] or not terminated[-1])
    infos = given.get("infos") or given.get("extras") or {}
    extras = _extras(title, infos, [*info_keys, *(key for key in optional_keys if key in infos)], steps)
    if is_vector("rewards", reward):
        extras[VECTOR_REWARD] = reward.astype(np.float32)
        reward = extras[VECTOR_REWARD].sum(1)
    elif reward.size == steps:
        reward = reward.reshape(steps)
    return Checked(observations, action, reward, terminated, truncated, extras)


def _extras(title: str, infos: Mapping[str, Nest], info_keys: Sequence[str], steps: int) -> dict[str, Nest]:
    """Each step's own entry. Minari's collector puts that of the reset first, so there may be one row more."""
    for key in info_keys:
        if key not in infos:
            known = list(infos) if isinstance(infos, Mapping) else []
            raise SettingError(
                f"{title} has no {key!r} in its infos, which must hold an array for each key. It has {known}."
                f"{suggestion(key, known)}"
            )
    extras = _arrays(title, {key: infos[key] for key in info_keys})
    for name, leaf in nest.named_leaves(extras):
        if len(leaf) not in (steps, steps + 1):
            raise SettingError(f"{title} has {steps} actions and {len(leaf)} {name}; expected {steps} or {steps + 1}")
    try:
        return checked_extras(nest.apply(itemgetter(slice(-steps, None)), extras), steps, None, Validator("step"))
    except ValueError as error:
        raise SettingError(f"{title}: {error}") from None


def _arrays(title: str, parts: dict[str, Nest]) -> dict[str, Nest]:
    try:
        arrays: dict[str, Nest] = nest.apply(nest.to_numpy, parts)
    except ValueError as error:
        raise SettingError(f"{title} has rows of different shapes: {error}") from None
    for name, leaf in nest.named_leaves(arrays):
        if not leaf.ndim or leaf.dtype.kind not in "biuf":
            raise SettingError(f"{title}: {name} must hold numbers for each step; got {leaf.dtype} {list(leaf.shape)}")
    return arrays


def _checksum(episode: Checked) -> int:
    checksum = 0
    for _, leaf in sorted(nest.named_leaves(episode), key=itemgetter(0)):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum
