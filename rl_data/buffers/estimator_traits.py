"""What a buffer needs to know about an estimator beyond its protocol.

Each `isinstance` names the built-in classes before a protocol, because testing a protocol is slow.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from rl_data.returns.estimators import BuiltIn, ReturnToGo, TDLambda, VTrace
from rl_data.returns.info import Info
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
    """Whether the estimator may read observations. If not, a buffer need not gather them for its windows."""
    if isinstance(estimator, Composite):
        streams_read = any(stream.computed or not stream.episodic for stream in streams_of(estimator))
        return streams_read or any(map(reads_obs, estimator.parts))
    return not isinstance(estimator, BuiltIn) or estimator.reads_obs


def reads_to_episode_end(estimator: Estimator) -> bool:
    """Whether the estimator needs each step's time and the rest of its episode, as `ReturnToGo` does."""
    return any(isinstance(part, ReturnToGo) for part in parts_of(estimator))


def ignores_episode_ends(estimator: Estimator | None) -> bool:
    """Whether the estimator has a stream with `episodic=False`."""
    return not all(stream.episodic for stream in streams_of(estimator))


def buffer_refusal(estimator: Estimator, kind: str) -> str | None:
    """Why the estimator, or one of its transforms, does not work with this `kind` of buffer. None if it does."""
    for part in (each for own in parts_of(estimator) for each in (own, *_transforms(own))):
        if isinstance(part, (BuiltIn, Transform, _NamesBuffers)) and part.serves and kind not in part.serves:
            return f"{type(part).__name__} works only with buffer={' or buffer='.join(part.serves)}"
    if any(isinstance(part, TDLambda) and not part.works_with(kind) for part in parts_of(estimator)):
        return "estimator.horizon has no effect on-policy, where the whole round is read: leave it out"
    return None


def sequence_refusal(estimator: Estimator, contiguous: bool) -> str | None:
    """Why the estimator does not work on replayed sequences. None if it does.

    Args:
        contiguous: whether the row after an episode's last step is the next episode's first step.
    """
    if ignores_episode_ends(estimator) and not contiguous:
        return "a stream with episodic=False needs sequences with cross_episodes, and without last_obs"
    return None


def settings_of(part: object) -> tuple[object, ...]:
    """A comparable summary of an estimator or a transform.

    A caller that builds an equal estimator for each `sample` therefore does not make a round be estimated again.
    """
    if streams := streams_of(part):
        return tuple((each.name, each.episodic, settings_of(each.estimator)) for each in streams)
    state = object.__getstate__(part)  # Unlike `vars`, this accepts objects without a `__dict__`.
    attributes = state if isinstance(state, dict) else {}
    plain = {name: value for name, value in attributes.items() if isinstance(value, (int, float, str, Info))}
    clips = dict(part.clips) if isinstance(part, VTrace) else None
    transforms = () if isinstance(part, Transform) else _transforms(part)
    return type(part), plain, clips, [settings_of(transform) for transform in transforms]


def _transforms(estimator: object) -> Sequence[object]:
    return estimator.transforms if isinstance(estimator, (BuiltIn, _HasTransforms)) else ()
