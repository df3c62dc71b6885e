"""Splits D4RL's flat arrays into episodes. They come as a dict, an `.npz` file or an `.hdf5` file."""

import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rl_data import nest
from rl_data.conversion import BOOL, DataError, as_numbers, cast, check_shape, values_of
from rl_data.nest import Nest
from rl_data.settings import SettingError, require, suggestion
from rl_data.validator import Validator

FlatArrays = Mapping[str, Nest] | str | Path
_STEP_KEYS = ("observations", "actions", "rewards", "terminals", "timeouts")
_NEXT = "next_observations"
_BLOCK_BYTES = 1 << 23  # Files are read in blocks of about this size, or of one episode if that is larger.


def is_flat_file(path: str | Path) -> bool:
    """Whether `path` names a file of flat arrays, and not a Minari dataset."""
    return Path(path).suffix.lower() in (".npz", ".hdf5", ".h5")


def flat_episodes(source: FlatArrays, info_keys: Collection[str], folder: Path | None) -> Iterator[dict[str, Nest]]:
    """The episodes in `source`, under Minari's names. Every array has one row per step, `[N, ...]`.

    Without `next_observations`, a time-out's step has no successor: it is dropped, and the step before it is truncated.
    So is the last row, unless it terminates. A terminal step then gets its own observation as `next_obs`.
    With `next_observations`, an episode is also truncated where the next row's observation differs from that.

    Args:
        info_keys: the entries to read, where the source has them as `infos/<key>` or as `<key>`.
        folder: for the temporary files that an `.npz` file is unpacked into.
    """
    top_level = [key for key in info_keys if key not in (*_STEP_KEYS, _NEXT)]
    names = [*_STEP_KEYS, _NEXT, *top_level, *(f"infos/{key}" for key in info_keys)]
    with _opened(source, names, folder) as arrays:
        for key in arrays.keys() & top_level:
            arrays.setdefault(f"infos/{key}", arrays.pop(key))
        rows = _count_rows(arrays)
        terminated = _flags("terminals", arrays.pop("terminals"))
        truncated = _flags("timeouts", arrays.pop("timeouts", np.zeros(rows, bool)))
        row_bytes = sum(leaf.nbytes for leaf in nest.leaves(_read(arrays, 0, 1)))
        block_rows = max(_BLOCK_BYTES // max(row_bytes, 1), 1)
        ends = terminated | truncated
        ends[-1] = True
        if _NEXT in arrays:
            breaks = _discontinuities(arrays, rows, block_rows) & ~ends[:-1]
            ends[:-1] |= breaks
            if breaks.sum() > rows / 2:
                warnings.warn(
                    f"In {breaks.sum():,} of {rows:,} rows, {_NEXT} is not the next row's observation, so the returns "
                    "stop there. If the rows are consecutive steps, save both arrays from the same values.",
                    stacklevel=1,
                )
        start = block_start = block_stop = 0
        for stop in (np.flatnonzero(ends) + 1).tolist():
            if stop > block_stop:
                block_start, block_stop = start, max(stop, start + block_rows)
                block = _read(arrays, block_start, block_stop)
            own = _read(block, start - block_start, stop - block_start)
            yield _episode(own, terminated[start:stop], truncated[start:stop])
            start = stop


def _episode(rows: dict[str, Nest], terminated: np.ndarray, truncated: np.ndarray) -> dict[str, Nest]:
    """One episode from its `rows`. `EpisodeDataset` truncates it if its last step has no flag."""
    observations = rows.pop("observations")
    successors = rows.pop(_NEXT, observations if terminated[-1] else None)
    steps = len(terminated) - (successors is None)
    if successors is not None:
        observations = nest.apply(lambda obs, after: np.concatenate([obs, after[-1:]]), observations, successors)
    rows = _read(rows | {"terminations": terminated, "truncations": truncated}, 0, steps)
    infos = {name.removeprefix("infos/"): rows.pop(name) for name in list(rows) if name.startswith("infos/")}
    return {"observations": observations, **rows, "infos": infos}


def _discontinuities(arrays: dict[str, Nest], rows: int, block_rows: int) -> np.ndarray:
    """bool `[N - 1]`: where a row's next observation is not the following row's observation."""
    found = np.zeros(rows - 1, bool)

    def mark(start: int, obs: np.ndarray, after: np.ndarray) -> None:
        if obs.dtype.kind == after.dtype.kind == "f":  # The narrower one may have been rounded from the other.
            narrower = min(obs.dtype, after.dtype, key=lambda dtype: dtype.itemsize)
            obs, after = cast(obs, narrower)[0], cast(after, narrower)[0]
        differs = obs != after
        found[start : start + len(obs)] |= differs.any(tuple(range(1, differs.ndim)))

    for start in range(0, rows - 1, block_rows):
        stop = min(start + block_rows, rows - 1)
        pairs = _read(arrays["observations"], start + 1, stop + 1), _read(arrays[_NEXT], start, stop)
        nest.apply(lambda obs, after, start=start: mark(start, obs, after), *pairs)
    return found


def _read(arrays: Nest, start: int, stop: int) -> Nest:
    return nest.apply(lambda array: nest.to_numpy(array[start:stop]), arrays)


def _flags(name: str, array: Nest) -> np.ndarray:
    values = as_numbers(name, array)
    check_shape(name, values.shape, values.shape[:1])
    flags, lost = cast(values.reshape(-1), BOOL)
    Validator("row").refuse(lost, f"{name} of {{}} is not {values_of(BOOL)}")
    return flags


def _count_rows(arrays: dict[str, Nest]) -> int:
    """The number of steps. Refuses arrays that do not all have that many rows of numbers."""
    shapes = {name: list(leaf.shape) for name, leaf in nest.named_leaves(arrays)}
    first, shape = next(iter(shapes.items()))
    for name, leaf in nest.named_leaves(arrays):
        if not shapes[name] or shapes[name][0] != shape[0]:
            raise DataError(f"the dataset's {name} has shape {shapes[name]} and {first} has {shape}: each needs N rows")
        as_numbers(f"the dataset's {name}", leaf[:1])
    if _NEXT in arrays:
        obs, after = (nest.apply(lambda leaf: str(list(leaf.shape)), arrays[name]) for name in ("observations", _NEXT))
        if obs != after:
            raise DataError(f"the dataset's {_NEXT} has shape {after}, but observations has {obs}")
    if not shape[0]:
        raise DataError("the dataset holds no steps")
    return int(shape[0])


@contextmanager
def _opened(source: FlatArrays, names: list[str], folder: Path | None) -> Iterator[dict[str, Nest]]:
    """Those of the arrays `names` that `source` has. A file's arrays are not read until they are sliced."""
    if isinstance(source, Mapping):
        yield _select(dict(_by_path(source)), names)
        return
    path = Path(source).expanduser()
    if not path.is_file():
        raise SettingError(f"the dataset {source} does not exist")
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                members = _select({name.removesuffix(".npy"): name for name in archive.namelist()}, names)
                yield nest.apply(lambda member: _unpacked(archive, member, folder), members)
        else:
            with require("h5py", "hdf5").File(path, "r") as file:
                yield _select(dict(_by_path(file)), names)
    except SettingError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise SettingError(f"the dataset {source} cannot be read: {error}") from error


def _by_path(group: Mapping[str, Nest], prefix: str = "") -> Iterator[tuple[str, Nest]]:
    """The arrays of nested dicts or HDF5 groups, under paths such as `infos/cost`."""
    for key, value in group.items():
        if isinstance(value, Mapping):
            yield from _by_path(value, f"{prefix}{key}/")
        elif value is not None:
            yield f"{prefix}{key}", value


def _select(by_path: dict[str, Nest], names: list[str]) -> dict[str, Nest]:
    """The entries `names`. One with paths below it, such as `observations/image`, becomes a dict."""
    selected: dict[str, Nest] = {}
    for name in names:
        for path, value in by_path.items():
            if path == name or path.startswith(f"{name}/"):
                *parents, last = name, *path.removeprefix(name).split("/")[1:]
                branch = selected
                for key in parents:
                    branch = branch.setdefault(key, {})
                branch[last] = value if hasattr(value, "shape") or isinstance(value, str) else as_numbers(path, value)
    known = sorted({path.partition("/")[0] for path in by_path})
    for name in known if _NEXT not in selected else ():
        if name.startswith("next_obs"):  # Ignoring it would drop steps, and miss the breaks between episodes.
            raise DataError(f"the dataset has {name!r}: name it {_NEXT!r}")
    for name in _STEP_KEYS:
        if name not in selected and not (name == "timeouts" and _NEXT in selected):
            raise DataError(
                f"the dataset has no {name!r}, only {known[:12]}.{suggestion(name, set(known) - set(names))} Flat "
                f"arrays need {', '.join(_STEP_KEYS)}. Give episodes as a list"
            )
    return selected


def _unpacked(archive: zipfile.ZipFile, member: str, folder: Path | None) -> np.ndarray:
    """An array of an `.npz` file, mapped from an anonymous temporary file. `np.load` would read it all into memory."""
    header_readers = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0
    with archive.open(member) as packed, tempfile.TemporaryFile(dir=folder) as file:
        major, _ = np.lib.format.read_magic(packed)
        shape, is_fortran, dtype = header_readers[major > 1](packed)
        if dtype.hasobject:
            raise DataError(f"the dataset's {member} holds pickled objects, which are never loaded. Save plain arrays")
        shutil.copyfileobj(packed, file)
        file.flush()
        if not file.tell():  # An empty file cannot be mapped.
            return np.empty((0, *shape[1:]), dtype)
        return np.memmap(file, dtype, "r", shape=shape, order="F" if is_fortran else "C")
