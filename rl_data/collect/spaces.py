"""Gymnasium spaces: which ones can be stored, how they are saved, and the one way in which they are compared."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from rl_data.conversion import Limits, Range
from rl_data.nest_core import Nest
from rl_data.settings import SettingError

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
ArraySpace: TypeAlias = "spaces.Box | spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary"
Spaces: TypeAlias = tuple[Space[Any], Space[Any]]  # The observation space and the action space.


def leaf_spaces(space: Space[Any], path: str = "obs") -> Nest:
    """The array spaces in `space`, nested in dicts and tuples as its samples are."""
    if isinstance(space, spaces.Dict) and space.spaces:
        return {key: leaf_spaces(part, f"{path}.{key}") for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple) and space.spaces:
        return tuple(leaf_spaces(part, f"{path}.{number}") for number, part in enumerate(space.spaces))
    if not isinstance(space, ARRAY_SPACES):
        raise SettingError(
            f"{path} has the unsupported space {space}. Use Box, Discrete, MultiDiscrete or MultiBinary, in any Dict "
            "or Tuple; a wrapper can drop or encode it"
        )
    return space


def bounds(space: ArraySpace) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each entry, both allowed, in the space's shape."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.ones(space.shape, np.int64)
    size = space.n if isinstance(space, spaces.Discrete) else space.nvec
    low = np.asarray(space.start, np.int64)
    return low, low + np.asarray(size, np.int64) - 1


def limits(observation_space: Space[Any], action_space: Space[Any], rewards: Iterable[str] = ()) -> Limits:
    """What a `Validator` must know of these spaces. `rewards` names the extras that pay streams."""
    is_discrete = isinstance(action_space, ARRAY_SPACES) and not isinstance(action_space, spaces.Box)
    mask = observation_space.spaces.get("action_mask") if isinstance(observation_space, spaces.Dict) else None
    choices = None
    if mask is not None and isinstance(action_space, (spaces.Discrete, spaces.MultiDiscrete)):
        low, high = bounds(action_space)
        choices = np.ravel(high - low + 1) if np.prod(mask.shape or 0) == np.sum(high - low + 1) else None
    action = _range(action_space) if is_discrete else None
    return Limits(tuple(_ranges(leaf_spaces(observation_space), ())), action, choices, tuple(rewards))


def _ranges(parts: Nest, keys: tuple[Hashable, ...]) -> Iterator[tuple[tuple[Hashable, ...], Range]]:
    if isinstance(parts, (spaces.Discrete, spaces.MultiDiscrete)):
        yield keys, _range(parts)
    elif isinstance(parts, (dict, tuple)):
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            yield from _ranges(part, (*keys, key))


def _range(space: Any) -> Range:
    low, high = (int(bound.flat[0]) if np.ptp(bound) == 0 else bound for bound in bounds(space))
    return Range(low, high, space)


def includes(outer: Space[Any], inner: Space[Any]) -> bool:
    """Whether two array spaces have the same kind and shape, and the bounds of `inner` lie within those of `outer`."""
    if not (isinstance(outer, ARRAY_SPACES) and isinstance(inner, type(outer)) and inner.shape == outer.shape):
        return False
    (low, high), (inner_low, inner_high) = bounds(outer), bounds(inner)
    return bool(np.all((low <= inner_low) & (inner_high <= high)))


def converted(space: Any) -> Space[Any]:
    """Convert a space of the old Gym API, or of mjlab, to Gymnasium's."""
    kind = type(space).__name__
    if isinstance(space, Space):
        return space
    if kind == "Dict":
        return spaces.Dict([(key, converted(part)) for key, part in space.spaces.items()])
    if kind in ("Discrete", "MultiDiscrete"):
        return spaces.Discrete(space.n) if kind == "Discrete" else spaces.MultiDiscrete(space.nvec)
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return spaces.Box(low, high, dtype=low.dtype.type)


def sample(space: Space[Any], allowed: np.ndarray | None) -> np.ndarray:
    """A random action, among those that one environment's action mask allows."""
    mask = None if allowed is None else (allowed != 0).astype(np.int8).ravel()
    if mask is not None and isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        return space.sample(tuple(np.split(mask, np.cumsum(space.nvec)[:-1])))
    return np.asarray(space.sample(mask if isinstance(space, spaces.Discrete) else None))


def check(observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Refuse spaces whose samples are not arrays, or nests of arrays for observations."""
    leaf_spaces(observation_space)
    if not isinstance(action_space, ARRAY_SPACES):
        raise SettingError(
            f"action has the unsupported space {action_space}. Use Box, Discrete, MultiDiscrete or MultiBinary"
        )


def to_plain(space: Space[Any]) -> dict[str, Any]:
    """`space` as strings, numbers and arrays, which a checkpoint can hold without pickled classes."""
    if isinstance(space, spaces.Dict):
        return {"class": "Dict", "spaces": [(key, to_plain(part)) for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"class": "Tuple", "spaces": [to_plain(part) for part in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"class": "MultiBinary", "n": space.n}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Discrete):
        return {"class": "Discrete", "n": space.n, "start": space.start, "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"class": "MultiDiscrete", "nvec": space.nvec, "start": space.start, "dtype": dtype}
    assert isinstance(space, spaces.Box), space
    return {"class": "Box", "low": space.low, "high": space.high, "dtype": dtype}


def from_plain(plain: dict[str, Any]) -> Space[Any]:
    """The inverse of `to_plain`."""
    if plain["class"] == "Dict":
        return spaces.Dict([(key, from_plain(part)) for key, part in plain["spaces"]])
    if plain["class"] == "Tuple":
        return spaces.Tuple(map(from_plain, plain["spaces"]))
    if plain["class"] == "MultiBinary":
        return spaces.MultiBinary(plain["n"])
    dtype = np.dtype(plain["dtype"]).type
    if plain["class"] == "Box":
        return spaces.Box(plain["low"], plain["high"], dtype=dtype)
    if plain["class"] == "MultiDiscrete":
        return spaces.MultiDiscrete(plain["nvec"], dtype, start=plain["start"])
    if dtype is np.int64:  # Before Gymnasium 1.2.2, Discrete takes no dtype.
        return spaces.Discrete(plain["n"], start=plain["start"])
    return spaces.Discrete(plain["n"], start=plain["start"], dtype=dtype)


def describe(space: Space[Any]) -> str:
    """A short text for messages, without the bounds. Checkpoints hold it, so its form must not change."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return "{" + ", ".join(f"{key}: {describe(part)}" for key, part in parts) + "}"
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n}, start={space.start})"
    return f"{type(space).__name__}({np.dtype(space.dtype).name} {list(space.shape or ())})"


def difference(expected: Spaces, found: Spaces, names: tuple[str, str], cast: bool = False) -> str | None:
    """The first difference in kind, key order, shape, dtype, sizes or bounds, as a sentence. None if there is none.

    An observation that is unbounded in `expected` may have any bounds in `found`: nothing can have been scaled by
    infinite bounds, and they are the guess for a dataset that declares no spaces.

    Args:
        expected, found: each an observation space and an action space.
        names: what to call their owners, such as `("the checkpoint", "env")`.
        cast: for data that is looked up by key and cast, so that key order and dtypes do not matter.
    """
    for path, first, second in zip(("obs", "action"), expected, found, strict=True):
        for place, aspect, one, other in _aspects(path, first, second):
            if cast and aspect in ("key order", "dtype"):
                continue
            if not _equal(one, other):
                return f"{place} has the {aspect} {_text(one)} in {names[0]}, but {_text(other)} in {names[1]}"
    return None


def require_same(expected: Spaces, found: Spaces, names: tuple[str, str], advice: str, cast: bool = False) -> None:
    """Refuse spaces that have a `difference`. `advice` names the way out."""
    if fault := difference(expected, found, names, cast):
        raise SettingError(f"the spaces differ: {fault}. {advice}")


def _aspects(path: str, first: Any, second: Any) -> Iterator[tuple[str, str, Any, Any]]:
    """The path, the name and both values of each thing to compare. Each assumes that the earlier ones were equal."""
    yield path, "kind", _kind(first), _kind(second)
    if isinstance(first, spaces.Dict):
        yield path, "keys", sorted(first.spaces, key=str), sorted(second.spaces, key=str)
        yield path, "key order", list(first.spaces), list(second.spaces)
        for key, part in first.spaces.items():
            yield from _aspects(f"{path}.{key}", part, second[key])
    elif isinstance(first, spaces.Tuple):
        yield path, "length", len(first), len(second)
        for number, part in enumerate(first):
            yield from _aspects(f"{path}.{number}", part, second[number])
    elif isinstance(first, ARRAY_SPACES):
        yield path, "shape", list(first.shape or ()), list(second.shape or ())
        yield path, "dtype", str(first.dtype), str(second.dtype)
        (low, high), (other_low, other_high) = bounds(first), bounds(second)
        if not isinstance(first, spaces.Box):
            yield path, "size", high - low + 1, other_high - other_low + 1
            yield path, "start", low, other_low
        elif path.startswith("action") or np.isfinite([low, high]).any():
            yield path, "lower bound", low, other_low
            yield path, "upper bound", high, other_high


def _kind(space: Space[Any]) -> str:
    known = (kind for kind in (spaces.Dict, spaces.Tuple, *ARRAY_SPACES) if isinstance(space, kind))
    return next(known, type(space)).__name__


def _equal(one: Any, other: Any) -> bool:
    """Float bounds are compared to the precision of float32, since a dataset may hold them in another dtype."""
    if isinstance(one, np.ndarray) and "f" in (one.dtype.kind, other.dtype.kind):
        return np.allclose(one, other, rtol=1e-6, atol=0)
    return bool(np.all(one == other))


def _text(value: object) -> str:
    if not isinstance(value, np.ndarray):
        return str(value)
    if len(np.unique(value)) == 1:
        return str(value.flat[0])
    return " ".join(np.array2string(value.ravel(), threshold=8).split())
