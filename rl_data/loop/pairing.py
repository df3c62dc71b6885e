"""Refuses a buffer, estimator and agent that do not belong together, before the first step."""

from collections.abc import Iterable, Mapping
from typing import Protocol, runtime_checkable

from rl_data.buffers.base import Buffer
from rl_data.buffers.draw import Draw
from rl_data.buffers.sequence import SequenceBuffer
from rl_data.graphs import declares_capture
from rl_data.protocols import Policy
from rl_data.returns import Estimator
from rl_data.settings import SettingError

PAIRINGS = """These work together:
  buffer=nstep     estimator=nstep|td_lambda|retrace                 agent=dqn|dqfd|sac|td3|iql (retrace: dqn|dqfd)
  buffer=sequence  estimator=nstep|td_lambda|retrace|vtrace          agent=r2d2
  buffer=rollout   estimator=gae|monte_carlo|nstep|td_lambda|vtrace  agent=ppo|a2c|reinforce|pqn (pqn: not vtrace)
  buffer=episode   estimator=monte_carlo|nstep|td_lambda|gae|vtrace  agent=reinforce|ppo|a2c|pqn (pqn: not vtrace)"""
_FAMILIES = ({"nstep", "sequence"}, {"rollout", "episode"})


@runtime_checkable
class _Specialised(Protocol):
    learns_from: tuple[str, ...] | None  # the kinds of buffer; None: any


@runtime_checkable
class _NamesItsDraws(Protocol):
    takes_any_draw: bool


@runtime_checkable
class _MayCorrectLag(Protocol):
    corrects_lag: bool


def refuse(reason: str | None) -> None:
    """Raise a `SettingError` that lists what does work, if there is a `reason`."""
    if reason:
        raise SettingError(f"{reason}. {PAIRINGS}")


def check_estimator(buffer: object, estimator: object) -> None:
    """Refuse what is no buffer or no estimator, and a buffer that cannot serve the estimator."""
    if not isinstance(buffer, Buffer):
        raise SettingError(f"buffer must be one of rl_data's four buffers, or a subclass; got {buffer!r}")
    if not isinstance(estimator, Estimator):
        raise SettingError(f"estimator must be callable, with `horizon` and `needs`; got {estimator!r}")
    refuse(buffer.refusal(estimator))


def check_kind(buffer: Buffer, agent_class: type) -> None:
    """Refuse what shows before the agent is built: replay against on-policy."""
    kinds = _learns_from(agent_class)
    if kinds and not any(buffer.kind in family and family & {*kinds} for family in _FAMILIES):
        refuse(_wrong_buffer(agent_class, kinds, buffer))


def agent_refusal(
    actor: Policy, buffer: Buffer, acts: bool = True, draws: Draw | Mapping[str, Draw] | None = None
) -> str | None:
    """Why the agent cannot act, if it `acts`, or cannot learn from the batches of the buffer or of `draws`, if so."""
    name = type(actor.module).__name__
    if acts and not actor.has("act"):
        return f"{name} has no act(obs, state, explore), which the collector needs"
    if isinstance(draws, Mapping) or (draws is not None and (draws.repeat or draws.length or not draws.estimator)):
        if _takes_any_draw(actor.module):
            return None
        plain = "one batch, with an estimator and no repeat or length"
        return f"{name} learns from {plain}: other draws are for your own agent, with takes_any_draw = True"
    recurrent = actor.initial_state(1) is not None
    if recurrent and not buffer.sequential:
        return f"{name} is recurrent, so it needs buffer=sequence, or an on-policy buffer with buffer.length"
    kinds = _learns_from(actor.module)
    if not kinds:
        return None
    if buffer.sequential and not recurrent:
        return f"{name} is feed-forward, but the buffer serves sequences: use agent=r2d2, or ppo with agent.memory"
    if buffer.kind not in kinds:
        return _wrong_buffer(type(actor.module), kinds, buffer)
    if isinstance(buffer, SequenceBuffer) and buffer.cross_episodes:
        return f"{name} cannot unroll across episodes: buffer.cross_episodes is for your own world model"
    return None


def missing_method(actor: Policy, needs: Iterable[str], estimator: Estimator, buffer: Buffer) -> str | None:
    """Which of the methods that `estimator` `needs` the agent lacks, as a sentence."""
    for method in needs:
        if not actor.has(method):
            name = type(actor.module).__name__
            return f"{name} has no {method}(), which {type(estimator).__name__} needs on buffer={buffer.kind}"
    return None


def corrects_lag(part: object) -> bool:
    """Whether an estimator or an agent allows for steps that older weights took."""
    return isinstance(part, _MayCorrectLag) and part.corrects_lag


def _takes_any_draw(agent: object) -> bool:
    """Only a class that vouches for all its code is taken at its word: a plain subclass may have a loss of its own."""
    return not (isinstance(agent, _NamesItsDraws) and declares_capture(type(agent))) or agent.takes_any_draw


def _learns_from(agent: object) -> tuple[str, ...] | None:
    return agent.learns_from if isinstance(agent, _Specialised) else None


def _wrong_buffer(agent_class: type, kinds: tuple[str, ...], buffer: Buffer) -> str:
    return f"{agent_class.__name__} learns from buffer={' or buffer='.join(kinds)}, not from buffer={buffer.kind}"
