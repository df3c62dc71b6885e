"""Refuses a buffer, estimator and agent that do not belong together, before the first step."""

from typing import Any

from rl_data.buffers.base import Buffer
from rl_data.returns import MonteCarlo, NStep
from rl_data.returns.critic import has
from rl_data.returns.transforms import ON_POLICY
from rl_data.settings import SettingError

PAIRINGS = """These work together:
  buffer=nstep     estimator=nstep|td_lambda|retrace                 agent=dqn|dqfd|sac (sac: no retrace)
  buffer=sequence  estimator=nstep|td_lambda|retrace|vtrace          agent=r2d2
  buffer=rollout   estimator=gae|monte_carlo|nstep|td_lambda|vtrace  agent=ppo|a2c|reinforce
  buffer=episode   estimator=monte_carlo|nstep|td_lambda|gae|vtrace  agent=reinforce|ppo|a2c"""


def check_estimator(buffer: Any, estimator: Any) -> None:
    if not isinstance(buffer, Buffer):
        raise SettingError(f"buffer must be one of rl_data's four buffers, or a subclass; got {buffer!r}")
    if not (callable(estimator) and hasattr(estimator, "horizon") and hasattr(estimator, "needs")):
        raise SettingError(f"estimator must be callable, with `horizon` and `needs`; got {estimator!r}")
    if reason := buffer.refusal(estimator):
        raise SettingError(f"{reason}. {PAIRINGS}")


def check_kind(buffer: Any, agent_class: Any) -> None:
    """What shows before the agent is built: replay against on-policy."""
    learns_from = getattr(agent_class, "learns_from", None)
    if learns_from and buffer.on_policy != any(kind in ON_POLICY for kind in learns_from):
        raise SettingError(f"{_wrong_buffer(agent_class, buffer)}. {PAIRINGS}")


def check_agent(buffer: Any, estimator: Any, agent: Any, background: bool) -> None:
    if reason := _refusal(buffer, estimator, agent, background):
        raise SettingError(f"{reason}. {PAIRINGS}")


def _wrong_buffer(kind: Any, buffer: Any) -> str:
    return f"{kind.__name__} learns from buffer={' or buffer='.join(kind.learns_from)}, not from buffer={buffer.kind}"


def _refusal(buffer: Any, estimator: Any, agent: Any, background: bool) -> str | None:
    name, estimator_name = type(agent).__name__, type(estimator).__name__
    if not has(agent, "act"):
        return f"{name} has no act(obs, state, explore), which the collector needs"
    recurrent = has(agent, "initial_state") and agent.initial_state(1) is not None
    learns_from = getattr(agent, "learns_from", None)
    if recurrent and not buffer.sequential:
        return f"{name} is recurrent, so it needs buffer=sequence, or an on-policy buffer with buffer.length"
    if learns_from and buffer.sequential and not recurrent:
        return f"{name} is feed-forward, but the buffer serves sequences: use agent=r2d2, or ppo with agent.memory"
    if learns_from and buffer.kind not in learns_from:
        return _wrong_buffer(type(agent), buffer)
    if learns_from and getattr(buffer, "cross_episodes", False):
        return f"{name} cannot unroll across episodes: buffer.cross_episodes is for your own world model"
    needs = list(estimator.needs)
    bootstraps = isinstance(estimator, NStep) or (isinstance(estimator, MonteCarlo) and buffer.kind == "rollout")
    if buffer.on_policy and bootstraps and "evaluate" not in needs:
        needs.append("value")
    for method in needs:
        if method == "value" and recurrent and (has(agent, "evaluate") or not buffer.on_policy):
            method = "evaluate"
        if not has(agent, method):
            return f"{name} has no {method}(), which {estimator_name} needs on buffer={buffer.kind}"
    corrected = any(getattr(part, "corrects_lag", False) for part in (estimator, agent))
    if background and buffer.on_policy and not corrected:
        return f"background collection acts with older weights, and {name} needs estimator=vtrace for that"
    return None
