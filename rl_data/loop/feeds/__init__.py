"""Feeds turn collected steps into the batches of each update: by replay, or in on-policy rounds."""

from collections.abc import Callable, Mapping

from rl_data.averages import Averages
from rl_data.buffers.base import Buffer
from rl_data.buffers.draw import Draw
from rl_data.buffers.on_policy import OnPolicyBuffer
from rl_data.buffers.replay import Replay
from rl_data.loop import pairing
from rl_data.loop.feeds.base import MAX_COUNT, UNNAMED_DRAW, Draws
from rl_data.loop.feeds.on_policy import OnPolicyFeed
from rl_data.loop.feeds.replay import ReplayFeed, by_name
from rl_data.loop.ranks import Ranks
from rl_data.nest import Nest
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError, count

__all__ = ["MAX_COUNT", "UNNAMED_DRAW", "Draws", "Member", "OnPolicyFeed", "ReplayFeed", "by_name", "make_feed"]

Member = ReplayFeed | OnPolicyFeed  # The feed of one buffer.


def make_feed(
    buffer: Buffer,
    estimator: Estimator | None,
    ranks: Ranks,
    *,
    batch_size: int,
    num_envs: int,
    collect_steps: int,
    updates: int | None,
    passes: int | None,
    draws: Draws | None,
    averages: Averages,
    upcoming_obs: Callable[[], Nest],
) -> Member:
    """The feed for `buffer`. It serves `draws`, or else one draw made of `estimator` and `batch_size`."""
    has_draws = draws is not None
    if draws is None:
        pairing.check_estimator(buffer, estimator)
        draws = Draw(count("batch_size", batch_size, 1, MAX_COUNT), estimator)
    elif estimator is not None:
        raise SettingError("estimator and draws exclude each other: give each Draw its estimator")
    elif not (isinstance(draws, (Draw, Mapping)) and draws):
        raise SettingError(f"draws must be a Draw, or map names to one or more; got {draws!r}")
    elif isinstance(draws, Draw) and draws.every > 1:
        raise SettingError("every needs several draws, by name: an update with no batch has nothing to learn from")
    if isinstance(buffer, OnPolicyBuffer):
        if updates is not None:
            raise SettingError(f"updates does not apply to buffer={buffer.kind}: set passes")
        draw = _checked_on_policy_draw(buffer, draws)
        return OnPolicyFeed(buffer, draw, ranks, num_envs, collect_steps, 1 if passes is None else passes, upcoming_obs)
    if not isinstance(buffer, Replay):
        raise SettingError(f"buffer must be one of rl_data's four buffers, or a subclass; got {buffer!r}")
    if passes is not None:
        raise SettingError(f"passes does not apply to buffer={buffer.kind}: set updates")
    if type(buffer).sample is not Replay.sample and type(buffer).draw is Replay.draw:
        raise SettingError(f"{type(buffer).__name__}.sample would not be called: override draw(draw, agent) instead")
    if has_draws:  # Otherwise keep any that the user has registered with the buffer.
        buffer.set_draws(draws if isinstance(draws, Mapping) else {UNNAMED_DRAW: draws})
    return ReplayFeed(buffer, draws, ranks, num_envs, 1 if updates is None else updates, averages)


def _checked_on_policy_draw(buffer: OnPolicyBuffer, draws: Draws) -> Draw:
    """A pass serves each step of the round exactly once. So there is one draw, and it has no say in which steps."""
    if not isinstance(draws, Draw):
        raise SettingError(f"named draws need a replay buffer. buffer={buffer.kind} takes one Draw(size, estimator)")
    for name in ("sampler", "share", "repeat", "cross_episodes", "full", "future"):
        if vars(draws)[name] or (name == "future" and draws.future is not None):
            raise SettingError(f"draws.{name} needs a replay buffer: buffer={buffer.kind} serves each step once a pass")
    if draws.length not in (None, buffer.length):
        raise SettingError(f"buffer={buffer.kind} cuts its own sequences: set buffer.length={draws.length}")
    if draws.estimator is None:
        raise SettingError(f"a draw from buffer={buffer.kind} needs an estimator")
    pairing.check_estimator(buffer, draws.estimator)
    return draws
