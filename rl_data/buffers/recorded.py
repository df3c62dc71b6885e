"""Loads recorded episodes into a store. Each is read once and validated, and a large dataset waits on disk."""

import copy
import hashlib
import pickle
import tempfile
import warnings
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from rl_data import nest
from rl_data.batch import VECTOR_REWARD
from rl_data.buffers.extras import checked_extras, is_vector
from rl_data.buffers.flat_arrays import FlatArrays, flat_episodes, is_flat_file
from rl_data.buffers.partition import ItemSpec, Partition
from rl_data.conversion import BOOL, DataError, Limits, as_numbers, cast, check_shape, values_of
from rl_data.nest import Nest
from rl_data.settings import SettingError, suggestion
from rl_data.storage.layout import Schema
from rl_data.storage.ops import new_store
from rl_data.storage.payload import Allocator
from rl_data.storage.store import Step
from rl_data.validator import ValidatedStep, Validator

_NAMES = ("observations", "actions", "rewards", "terminations", "truncations")
_RESERVED = ("action", "demo", "state")
_SPOOL_BYTES_IN_MEMORY = 1 << 24


class EpisodeData(Protocol):
    """An episode as Minari gives it: `observations` is `[T + 1, ...]`, and the others are `[T, ...]`."""

    observations: Nest
    actions: Nest
    rewards: Nest
    terminations: Nest
    truncations: Nest


@runtime_checkable
class _HasSpaces(Protocol):
    observation_space: object
    action_space: object


Episode = Mapping[str, Nest] | EpisodeData
Episodes = Iterable[Episode] | FlatArrays


class EpisodeArrays(NamedTuple):
    """One episode as NumPy arrays: `observations` is `[T + 1, ...]`, and the others are `[T, ...]`."""

    observations: Nest
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    extras: dict[str, Nest]

    @property
    def step(self) -> Step:
        """The six arguments of `Buffer.add`, with time as the first axis."""
        obs = nest.apply(itemgetter(slice(None, -1)), self.observations)
        next_obs = nest.apply(itemgetter(slice(1, None)), self.observations)
        return obs, self.action, self.reward, next_obs, self.terminated, self.truncated


class _Spool:
    """Keeps episodes in an anonymous temporary file, which is deleted with this object."""

    def __init__(self, folder: Path | None) -> None:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        directory = None if folder is None else str(folder)
        self.file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES_IN_MEMORY, dir=directory)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def put(self, episode: EpisodeArrays) -> int:
        offset = self.file.tell()
        pickle.dump(episode, self.file, pickle.HIGHEST_PROTOCOL)
        return offset

    def get(self, offset: int) -> EpisodeArrays:
        self.file.seek(offset)
        episode: EpisodeArrays = pickle.load(self.file)
        return episode


class _Entry(NamedTuple):
    number: int  # The episode's position in the input, counting empty episodes.
    steps: int
    checksum: int
    content: EpisodeArrays | int  # The episode, or its offset in the spool.


class EpisodeDataset:
    """The validated, non-empty `episodes`.

    A store must know its size before its first step, and a generator can be read only once. So unless `episodes` is
    a list or a tuple, they are copied to a temporary file in `folder`.

    Args:
        episodes: any iterable of episodes; or flat arrays, as a dict or as the path of a file.
        info_keys: the entries of each episode's `infos` that become extras.
        stream_keys: further entries, which are the rewards of streams, each with its default if it has one.

    Attributes:
        example: `obs`, `action` and the extras with zero rows, in dtypes that fit every episode.
        spaces: each pair of an observation space and an action space that `episodes`, or one of them, declares.
    """

    def __init__(
        self,
        episodes: Episodes,
        info_keys: Sequence[str] = (),
        folder: Path | None = None,
        stream_keys: Mapping[str, float | None] | None = None,
    ) -> None:
        stream_keys = stream_keys or {}
        keys = {**dict.fromkeys([info_keys] if isinstance(info_keys, str) else info_keys), **stream_keys}
        for key in keys.keys() & _RESERVED:
            raise SettingError(f"info_keys names {key!r}, which would replace the batch's own {key}. Rename it")
        self._spool = _Spool(folder)
        if isinstance(episodes, Mapping) or (isinstance(episodes, (str, Path)) and is_flat_file(episodes)):
            episodes = flat_episodes(episodes, keys, folder)
        elif isinstance(episodes, (str, Path)) or not isinstance(episodes, Iterable):
            raise SettingError(
                "episodes must be a list or an iterable of episodes, a dict of flat arrays, or an .npz or .hdf5 file; "
                f"got {episodes!r:.60}. For a Minari dataset, pass load_minari(...)"
            )
        self._entries: list[_Entry] = []
        self.example: dict[str, Nest] = {}
        self.spaces = _declared(episodes, [])
        validator = Validator("step", Limits(rewards=tuple(stream_keys)))
        absent = set(stream_keys)
        for number, given in enumerate(episodes):
            self.spaces += _declared(given, self.spaces)
            try:
                if (raw := _read(given, keys, validator)) is None:
                    continue
                absent -= raw.extras.keys()
                episode = _validated(raw, stream_keys, validator)
                self._widen_example({"obs": episode.observations, "action": episode.action, **episode.extras})
            except ValueError as error:
                raise _in_episode(number, error) from None
            content = episode if isinstance(episodes, (list, tuple)) else self._spool.put(episode)
            self._entries.append(_Entry(number, len(episode.reward), _checksum(raw), content))
        if not self._entries:
            raise SettingError("the demonstrations hold no steps")
        for key in sorted(absent):
            warnings.warn(f"The dataset has no {key!r}, so it is stored as {stream_keys[key]:g}.", stacklevel=1)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[EpisodeArrays]:
        for *_, content in self._entries:
            yield self._spool.get(content) if isinstance(content, int) else content

    @property
    def numbers(self) -> list[int]:
        """Each episode's position in the input."""
        return [entry.number for entry in self._entries]

    @property
    def steps(self) -> int:
        """The total number of steps."""
        return sum(entry.steps for entry in self._entries)

    @property
    def digest(self) -> str:
        """A hash of the episodes' values and order. Checkpoints store it, so it must never change for the same data."""
        return hashlib.sha256(np.array([entry[1:3] for entry in self._entries], "<i8").data).hexdigest()

    def only(self, chosen: np.ndarray) -> Self:
        """The subset for which `chosen`, bool `[episodes]`, is set."""
        subset = copy.copy(self)
        subset._entries = [entry for entry, kept in zip(self._entries, chosen, strict=True) if kept]
        return subset

    def stored(self, place: Allocator, frames: int, items: ItemSpec, with_tree: bool) -> Partition:
        """Write all episodes to a new one-lane store of exactly their size, allocated by `place`."""
        columns = dict(self.example)
        schema = Schema(columns.pop("obs"), columns, frames)
        staged = place if place.on_host else Allocator()  # Only the host's backend writes a whole episode at once.
        part = Partition.around(new_store(schema, 1, self.steps, staged), items, with_tree)
        written = 0
        for entry, episode in zip(self._entries, self, strict=True):
            try:
                part.store.write(ValidatedStep(episode.step), episode.extras, np.zeros(entry.steps, np.int64))
            except ValueError as error:
                raise _in_episode(entry.number, error) from None
            part.renew(np.arange(written, written + entry.steps))
            written += entry.steps
        return part if staged is place else part.rebuilt(schema, place)

    def _widen_example(self, fields: dict[str, Nest]) -> None:
        shapes = {name: list(leaf.shape[1:]) for name, leaf in nest.named_leaves(fields)}
        before = {name: list(leaf.shape[1:]) for name, leaf in nest.named_leaves(self.example or fields)}
        for name in before | shapes:
            if shapes.get(name) != before.get(name):
                raise DataError(
                    f"{name} has shape {shapes.get(name, 'missing')}, and in the episodes before it "
                    f"{before.get(name, 'missing')}"
                )
        self.example = nest.apply(_in_common_dtype, self.example or fields, fields)


def _declared(data: object, known: list[tuple[object, object]]) -> list[tuple[object, object]]:
    """The pair of spaces of a dataset or an episode, if it has one that is not yet `known`."""
    if isinstance(data, dict) or not isinstance(data, _HasSpaces):
        return []
    pair = data.observation_space, data.action_space
    return [] if pair in known else [pair]


def _in_episode(number: int, error: ValueError) -> DataError:
    return DataError(f"demonstration episode {number}: {error}")


def _in_common_dtype(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.empty((0, *first.shape[1:]), np.result_type(first.dtype, second.dtype))


def _read(episode: Episode, keys: Mapping[str, float | None], validator: Validator) -> EpisodeArrays | None:
    """The episode's arrays, with their lengths checked. None if it has no steps."""
    given = episode
    if not isinstance(given, Mapping):
        given = {name: getattr(episode, name, None) for name in (*_NAMES, "infos")}
    if missing := [name for name in _NAMES if given.get(name) is None]:
        raise DataError(f"it has no {missing[0]}")
    arrays = {name: _as_arrays(name, given[name]) for name in _NAMES}
    for name in _NAMES[1:]:
        if not isinstance(arrays[name], np.ndarray):
            raise DataError(f"{name} must be one array; got {type(arrays[name]).__name__}")
    steps = len(arrays["actions"])
    for name, leaf in nest.named_leaves(arrays):
        _check_length(name, leaf, steps, [steps + name.startswith("observations")])
    if not steps:
        return None
    observations, action, reward, terminated, truncated = arrays.values()
    terminated = _flags("terminations", terminated, validator)
    truncated = _flags("truncations", truncated, validator)
    truncated = np.append(truncated[:-1], truncated[-1] or not terminated[-1])
    extras = _extras(given.get("infos") or given.get("extras") or {}, keys, steps, validator)
    if is_vector("rewards", reward):
        extras[VECTOR_REWARD] = cast(reward, np.dtype(np.float32))[0]  # An overflow shows in the sum.
        reward = extras[VECTOR_REWARD].sum(1)
    check_shape("rewards", reward.shape, (steps,))
    return EpisodeArrays(observations, action, reward.reshape(steps), terminated, truncated, extras)


def _validated(episode: EpisodeArrays, stream_keys: Mapping[str, float | None], validator: Validator) -> EpisodeArrays:
    """The episode as it is stored, after the checks that live steps get."""
    obs, action, reward, next_obs, *flags = episode.step
    terminated, truncated = (flag != 0 for flag in flags)
    validator.refuse(
        (truncated & ~terminated)[:-1],
        "{} is truncated but is not the last, so its last observation is missing. Split the episode there",
    )
    checked = validator.step((obs, action, reward, next_obs, terminated, truncated), episode.extras)
    observations = nest.apply(_with_last_row, episode.observations, checked)
    extras = dict(episode.extras)
    for key, default in stream_keys.items():
        if default and key not in extras:  # A batch has zeros for an extra that the demonstrations lack.
            extras[key] = np.full(len(reward), default, np.float32)
    return EpisodeArrays(observations, action, reward, terminated, truncated, extras)


def _with_last_row(observations: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """`observations`, or a copy if the validator has changed the last one."""
    unchanged = np.array_equal(observations[-1], next_obs[-1])
    return observations if unchanged else np.concatenate([observations[:-1], next_obs[-1:]])


def _flags(name: str, flags: np.ndarray, validator: Validator) -> np.ndarray:
    """`[T]`, in the given dtype, on which the digest depends."""
    if flags.size != len(flags):
        raise DataError(f"{name} must hold one flag for each step; got shape {list(flags.shape)}")
    validator.refuse(cast(flags, BOOL)[1], f"{name} of {{}} is not {values_of(BOOL)}")
    return flags.reshape(-1)


def _extras(
    infos: Mapping[str, Nest], keys: Mapping[str, float | None], steps: int, validator: Validator
) -> dict[str, Nest]:
    """The `keys` of `infos`, each `[T, ...]`. Minari adds a first row for the reset, which is dropped."""
    known = list(infos) if isinstance(infos, Mapping) else []
    for key, default in keys.items():
        if key not in known and default is None:
            raise DataError(
                f"it has no {key!r} in its infos, only {known}.{suggestion(key, known)} Add that array to the "
                "dataset, take the key out of info_keys, or give a stream's Info a default"
            )
    extras = {key: _as_arrays(key, infos[key]) for key in keys if key in known}
    for name, leaf in nest.named_leaves(extras):
        _check_length(name, leaf, steps, [steps, steps + 1])
    return checked_extras(nest.apply(itemgetter(slice(-steps, None)), extras), steps, None, validator)


def _as_arrays(name: str, value: Nest) -> Nest:
    return nest.apply(lambda leaf: np.atleast_1d(as_numbers(name, leaf)), value)


def _check_length(name: str, array: np.ndarray, steps: int, allowed: list[int]) -> None:
    if len(array) not in allowed:
        raise DataError(f"it has {steps} actions and {len(array)} {name}; expected {' or '.join(map(str, allowed))}")


def _checksum(episode: EpisodeArrays) -> int:
    checksum = 0
    for _, leaf in sorted(nest.named_leaves(episode), key=itemgetter(0)):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum
