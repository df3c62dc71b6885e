"""The reward of each stream at a live step: validated, and returned for the episode totals that are logged."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import VECTOR_REWARD, Steps
from rl_data.nest import Nest
from rl_data.protocols import Array, Policy, StepResult
from rl_data.returns import Estimator, Info
from rl_data.returns.critic import MAIN
from rl_data.returns.streams import Stream, info_defaults, streams_of
from rl_data.validator import REWARD, Validator


class RewardStreams:
    """Computes the rewards of the streams in `estimators`, and splits a vector reward into numbered entries.

    A stream whose source is the environment's reward is left out, since that is logged as `return`. If two streams
    have the same name, the first is used.
    """

    def __init__(self, estimators: Iterable[Estimator]) -> None:
        streams = [stream for estimator in estimators for stream in streams_of(estimator)]
        self.streams = {each.name: each for each in reversed(streams) if each.log and each.source != MAIN}
        self._info_keys = list(info_defaults(streams))

    def __call__(
        self, policy: Policy, obs: Nest, action: Array, extras: Nest, outcome: StepResult, validator: Validator
    ) -> dict[str, Array]:
        """The rewards, each `[num_envs]`, under the same names at every step. `extras` are `act`'s other keys."""
        for key in self._info_keys:
            for name, entry in nest.named_leaves(outcome.info.get(key), f"info[{key!r}]"):
                validator.check(name, entry, REWARD)
        rewards = _numbered(MAIN, outcome.info[VECTOR_REWARD]) if VECTOR_REWARD in outcome.info else {}
        steps = None
        for name, stream in self.streams.items():
            reward = _from_info(stream, outcome)
            if reward is None:
                graphs.refuse(f"the stream {name!r} is computed for the log")
                steps = steps or _as_steps(policy.device, obs, action, extras, outcome)
                reward = stream.rewards(steps, policy.module)[0]
                validator.check(f"the stream {name!r}", reward, REWARD)
            rewards |= _numbered(name, reward)
        return rewards


def _from_info(stream: Stream, outcome: StepResult) -> Array | None:
    """A shortcut for a scalar entry of `info`: building `Steps` would take longer than a simple environment's step."""
    entry = outcome.info.get(stream.source.key) if isinstance(stream.source, Info) else None
    return entry * 1.0 if entry is not None and not isinstance(entry, Mapping) and entry.ndim == 1 else None


def _numbered(name: str, reward: Array) -> dict[str, Array]:
    return {name: reward} if reward.ndim == 1 else {f"{name}_{k}": reward[:, k] for k in range(reward.shape[1])}


def _as_steps(device: torch.device, obs: Nest, action: Array, extras: Nest, outcome: StepResult) -> Steps:
    """One vector step as `Steps`, `[1, num_envs]`. `first` is always False, because episode starts are unknown here."""
    fields = obs, action, outcome.reward, outcome.next_obs, outcome.terminated, outcome.truncated, outcome.active
    given = {name: extra for name, extra in {**extras, **outcome.info}.items() if extra is not None}
    rows, given = nest.apply(lambda leaf: leaf[None], transfer.upload((fields, given), device))
    obs, action, reward, next_obs, terminated, truncated, active = rows
    first: Tensor = torch.zeros_like(terminated)
    log_prob = given.pop("log_prob", None)
    value = given.pop("value", None)
    state = nest.apply(lambda leaf: leaf[0], given.get("state"))
    flags = terminated, truncated, first, ~first if active is None else active
    return Steps(obs, action, reward.float(), next_obs, *flags, given, log_prob, value, state)
