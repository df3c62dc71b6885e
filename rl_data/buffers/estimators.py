"""What buffers ask of an estimator beyond its protocol. Each test names our classes first, which is much quicker."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from rl_data.returns.estimators import BuiltIn, ReturnToGo, VTrace
from rl_data.returns.protocol import Composite, Estimator, parts_of
from rl_data.returns.streams import streams_of
from rl_data.returns.transforms import Transform


@runtime_checkable
class _NamesBuffers(Protocol):
    serves: Sequence[str]


@runtime_checkable
class _HasTransforms(Protocol):
    transforms: Sequence[object]


def reads_obs(estimator: Estimator) -> bool:
    """Whether it may look at a window's observations."""
    if isinstance(estimator, Composite):
        looks = any(stream.computed or not stream.episodic for stream in streams_of(estimator))
        return looks or any(map(reads_obs, estimator.parts))
    return not isinstance(estimator, BuiltIn) or estimator.reads_obs


def to_the_end(estimator: Estimator) -> bool:
    """Whether it must see each step's time, and the rest of its episode."""
    return any(isinstance(part, ReturnToGo) for part in parts_of(estimator))


def crosses(estimator: Estimator) -> bool:
    """Whether a stream of it ignores episode ends."""
    return not all(stream.episodic for stream in streams_of(estimator))


def sequence_misfit(estimator: Estimator, unbroken: bool) -> str | None:
    """Why replayed sequences cannot serve it. They are `unbroken` if one episode's steps directly follow another's."""
    if crosses(estimator) and not unbroken:
        return "a stream with episodic=False needs sequences with cross_episodes, and without last_obs"
    return None


def misfit(estimator: Estimator, kind: str) -> str | None:
    """Why it, or one of its transforms, does not work with buffers of this `kind`."""
    for part in (each for own in parts_of(estimator) for each in (own, *_transforms(own))):
        if isinstance(part, (BuiltIn, Transform, _NamesBuffers)) and part.serves and kind not in part.serves:
            return f"{type(part).__name__} works only with buffer={' or buffer='.join(part.serves)}"
    return None


def settings_of(part: object) -> tuple[object, ...]:
    """Equal for two estimators that are set up alike, so that one made anew for each call keeps a round's targets."""
    if streams := streams_of(part):
        return tuple((each.name, each.episodic, settings_of(each.estimator)) for each in streams)
    state = object.__getstate__(part)  # Unlike `vars`, it takes any object.
    attributes = state if isinstance(state, dict) else {}
    plain = {name: value for name, value in attributes.items() if isinstance(value, (int, float, str))}
    clips = dict(part.clips) if isinstance(part, VTrace) else None
    transforms = () if isinstance(part, Transform) else _transforms(part)
    return type(part), plain, clips, [settings_of(transform) for transform in transforms]


def _transforms(estimator: object) -> Sequence[object]:
    return estimator.transforms if isinstance(estimator, (BuiltIn, _HasTransforms)) else ()
