"""What each reward stream pays at a step as it is taken, for the episode totals that are logged."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import VECTOR_REWARD, Steps
from rl_data.nest import Nest
from rl_data.protocols import Array, Policy, StepResult
from rl_data.returns import Estimator, Info
from rl_data.returns.critic import MAIN
from rl_data.returns.streams import Stream, streams_of


class RewardStreams:
    """The amounts of the streams of `estimators`, and of a vector reward, whose entries are numbered.

    A stream that pays the reward itself is left out: that is `return`. Of two with one name, the first counts.
    """

    def __init__(self, estimators: Iterable[Estimator]) -> None:
        streams = [stream for estimator in estimators for stream in streams_of(estimator)]
        self.streams = {each.name: each for each in reversed(streams) if each.log and each.source != MAIN}

    def __call__(self, actor: Policy, obs: Nest, action: Array, extras: Nest, outcome: StepResult) -> dict[str, Array]:
        """Each `[num_envs]`, under the same names at every step. `extras` are the other keys that `act` gave."""
        paid = _numbered(MAIN, outcome.info[VECTOR_REWARD]) if VECTOR_REWARD in outcome.info else {}
        steps = None
        for name, stream in self.streams.items():
            amounts = _stored(stream, outcome)
            if amounts is None:
                graphs.refuse(f"the stream {name!r} is computed for the log")
                steps = steps or _one_row(actor.device, obs, action, extras, outcome)
                amounts = stream.rewards(steps, actor.module)[0]
            paid |= _numbered(name, amounts)
        return paid


def _stored(stream: Stream, outcome: StepResult) -> Array | None:
    """An entry of `info` that is one number needs no tensors, which would cost more than a simple step."""
    entry = outcome.info.get(stream.source.key) if isinstance(stream.source, Info) else None
    return entry * 1.0 if entry is not None and not isinstance(entry, Mapping) and entry.ndim == 1 else None


def _numbered(name: str, amounts: Array) -> dict[str, Array]:
    return {name: amounts} if amounts.ndim == 1 else {f"{name}_{k}": amounts[:, k] for k in range(amounts.shape[1])}


def _one_row(device: torch.device, obs: Nest, action: Array, extras: Nest, outcome: StepResult) -> Steps:
    """The vector step as `Steps`, `[1, num_envs]`. It does not know which episodes start."""
    fields = obs, action, outcome.reward, outcome.next_obs, outcome.terminated, outcome.truncated
    given = {name: extra for name, extra in {**extras, **outcome.info}.items() if extra is not None}
    rows, given = nest.apply(lambda leaf: leaf[None], transfer.upload((fields, given), device))
    seen, taken, reward, next_obs, terminated, truncated = rows
    never: Tensor = torch.zeros_like(terminated)
    log_prob = given.pop("log_prob", None)
    value = given.pop("value", None)
    state = nest.apply(lambda leaf: leaf[0], given.get("state"))
    flags = terminated, truncated, never, ~never
    return Steps(seen, taken, reward.float(), next_obs, *flags, given, log_prob, value, state)
