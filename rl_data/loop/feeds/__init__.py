"""The two ways from steps to batches: replay, and on-policy rounds."""

from collections.abc import Mapping

from rl_data.averages import Averages
from rl_data.buffers.base import Buffer
from rl_data.buffers.draw import Draw
from rl_data.buffers.on_policy import OnPolicy
from rl_data.buffers.replay import Replay
from rl_data.loop import pairing
from rl_data.loop.feeds.on_policy import OnPolicyFeed
from rl_data.loop.feeds.replay import Draws, ReplayFeed
from rl_data.loop.ranks import Ranks
from rl_data.returns import Estimator
from rl_data.settings import SettingError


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
) -> ReplayFeed | OnPolicyFeed:
    """The feed that suits `buffer`. It serves by `estimator` and `batch_size`, or `draws`, and logs to `averages`."""
    if draws is None:
        pairing.check_estimator(buffer, estimator)
    elif estimator is not None:
        raise SettingError("estimator and draws exclude each other: give each Draw its estimator")
    elif not (isinstance(draws, (Draw, Mapping)) and draws):
        raise SettingError(f"draws must be a Draw, or map names to one or more; got {draws!r}")
    elif isinstance(draws, Draw) and draws.every > 1:
        raise SettingError("every needs several draws, by name: an update with no batch has nothing to learn from")
    if isinstance(buffer, OnPolicy):
        if estimator is None:
            raise SettingError("draws need a replay buffer: buffer=nstep or buffer=sequence")
        if updates is not None:
            raise SettingError(f"updates does not apply to buffer={buffer.kind}: set passes")
        passes = 1 if passes is None else passes
        return OnPolicyFeed(buffer, estimator, ranks, batch_size, num_envs, collect_steps, passes)
    if not isinstance(buffer, Replay):
        raise SettingError(f"buffer must be one of rl_data's four buffers, or a subclass; got {buffer!r}")
    if passes is not None:
        raise SettingError(f"passes does not apply to buffer={buffer.kind}: set updates")
    updates = 1 if updates is None else updates
    return ReplayFeed(buffer, estimator, ranks, batch_size, num_envs, updates, draws, averages)
