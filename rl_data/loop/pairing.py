"""Checks that the buffer, the estimator and the agent work together, before the first step."""

from collections.abc import Iterable, Mapping
from typing import Protocol, runtime_checkable

from rl_data.buffers.base import Buffer
from rl_data.buffers.draw import Draw
from rl_data.buffers.on_policy import EpisodeBuffer
from rl_data.buffers.sequence import SequenceBuffer
from rl_data.graphs import declares_capture
from rl_data.protocols import Policy
from rl_data.returns import Estimator
from rl_data.settings import SettingError

PAIRINGS = """These work together:
  buffer=nstep     estimator=nstep|td_lambda|retrace                 agent=dqn|dqfd|sac|td3|iql (retrace: dqn|dqfd)
  buffer=sequence  estimator=nstep|td_lambda|retrace|vtrace          agent=r2d2
  buffer=rollout   estimator=gae|monte_carlo|nstep|td_lambda|vtrace  agent=ppo|a2c|reinforce|pqn (pqn: not vtrace)
  buffer=episode   estimator=monte_carlo|nstep|td_lambda|gae|vtrace  agent=reinforce|ppo|a2c|pqn (pqn: not vtrace)
  buffer=episode   estimator=group_relative, with buffer.group_size  agent=reinforce|ppo|a2c"""
_FAMILIES = ({"nstep", "sequence"}, {"rollout", "episode"})


@runtime_checkable
class _NamesItsBuffers(Protocol):
    learns_from: tuple[str, ...] | None  # The kinds of buffer. None means any.


@runtime_checkable
class _NamesItsDraws(Protocol):
    takes_any_draw: bool


@runtime_checkable
class _MayCorrectLag(Protocol):
    corrects_lag: bool


def refuse(reason: str | None) -> None:
    """If there is a `reason`, raise it as a `SettingError` that also lists the combinations that work."""
    if reason:
        raise SettingError(f"{reason}. {PAIRINGS}")


def check_estimator(buffer: object, estimator: object) -> None:
    """Check the types of `buffer` and `estimator`, and that the buffer can serve the estimator."""
    if not isinstance(buffer, Buffer):
        raise SettingError(f"buffer must be one of rl_data's four buffers, or a subclass; got {buffer!r}")
    if not isinstance(estimator, Estimator):
        raise SettingError(f"estimator must be callable, with `horizon` and `needs`; got {estimator!r}")
    refuse(buffer.refusal(estimator))


def check_groups(
    buffer: Buffer, num_envs: int, collect_steps: int, background: bool, actors: int, life_key: str | None
) -> None:
    """Refuse the settings of a run that cannot work with the buffer's `group_size`, if it has one."""
    if not (isinstance(buffer, EpisodeBuffer) and buffer.group_size):
        return
    rule = "a round is one whole episode in each environment, by the newest weights"
    for name, value in {"background": background, "actors": actors, "life_key": life_key}.items():
        if value:
            raise SettingError(f"buffer.group_size and {name} exclude each other: {rule}. Leave {name} out")
    if collect_steps != 1:
        raise SettingError(f"collect_steps has no effect with buffer.group_size: {rule}. Set num_envs instead")
    buffer.check_groups(num_envs)


def check_kind(buffer: Buffer, agent_class: type) -> None:
    """Refuse an off-policy agent on an on-policy buffer, or the reverse. The agent need not be built yet."""
    kinds = _learns_from(agent_class)
    if kinds and not any(buffer.kind in family and family & {*kinds} for family in _FAMILIES):
        refuse(_wrong_buffer(agent_class, kinds, buffer))


def agent_refusal(
    policy: Policy, buffer: Buffer, acts: bool = True, draws: Draw | Mapping[str, Draw] | None = None
) -> str | None:
    """Why the agent cannot learn from `buffer` and `draws`, or cannot act if it `acts`. None if it can."""
    name = type(policy.module).__name__
    if acts and not policy.has("act"):
        return f"{name} has no act(obs, state, explore), which the collector needs"
    if isinstance(draws, Mapping) or (draws is not None and not _is_plain(draws)):
        if _takes_any_draw(policy.module):
            return None
        plain = "one batch, with an estimator and no repeat, length or future"
        return f"{name} learns from {plain}: other draws are for your own agent, with takes_any_draw = True"
    recurrent = policy.stored_state() is not None
    if recurrent and not buffer.sequential:
        return (
            f"{name} is recurrent, so it needs buffer=sequence, or an on-policy buffer with buffer.length. If its "
            "state is only for acting, give its class stores_state = False"
        )
    kinds = _learns_from(policy.module)
    if not kinds:
        return None
    if buffer.sequential and not recurrent:
        return f"{name} is feed-forward, but the buffer serves sequences: use agent=r2d2, or ppo with agent.memory"
    if buffer.kind not in kinds:
        return _wrong_buffer(type(policy.module), kinds, buffer)
    if isinstance(buffer, SequenceBuffer) and buffer.cross_episodes:
        return f"{name} cannot unroll across episodes: buffer.cross_episodes is for your own world model"
    return None


def missing_method(policy: Policy, needs: Iterable[str], estimator: Estimator, buffer: Buffer) -> str | None:
    """The message for the first of the methods in `needs` that the agent lacks. None if it has them all."""
    for method in needs:
        if not policy.has(method):
            name = type(policy.module).__name__
            return f"{name} has no {method}(), which {type(estimator).__name__} needs on buffer={buffer.kind}"
    return None


def corrects_lag(part: object) -> bool:
    """Whether an estimator or an agent corrects for steps that were collected with stale weights."""
    return isinstance(part, _MayCorrectLag) and part.corrects_lag


def _is_plain(draw: Draw) -> bool:
    return draw.estimator is not None and draw.repeat is None and draw.length is None and draw.future is None


def _takes_any_draw(agent: object) -> bool:
    """An inherited `takes_any_draw = False` counts only in a class that declares `capturable` itself.

    Any other subclass may have its own loss, which can handle other draws.
    """
    return not (isinstance(agent, _NamesItsDraws) and declares_capture(type(agent))) or agent.takes_any_draw


def _learns_from(agent: object) -> tuple[str, ...] | None:
    return agent.learns_from if isinstance(agent, _NamesItsBuffers) else None


def _wrong_buffer(agent_class: type, kinds: tuple[str, ...], buffer: Buffer) -> str:
    return f"{agent_class.__name__} learns from buffer={' or buffer='.join(kinds)}, not from buffer={buffer.kind}"
