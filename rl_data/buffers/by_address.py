"""Estimates a round whose observations stay in the store: they are read a few at a time, to ask for their values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from rl_data.batch import Steps
from rl_data.protocols import HasValue
from rl_data.returns.critic import checked_values, has_method, rows_per_call
from rl_data.returns.estimators import GAE, MonteCarlo, NStep, TDLambda
from rl_data.returns.protocol import Estimator
from rl_data.returns.transforms import Transform
from rl_data.storage.store import Store


def by_address(
    store: Store, addresses: Mapping[str, Tensor], outline: Steps, estimator: Estimator, agent: object
) -> tuple[Steps, object] | None:
    """Steps whose `obs` and `next_obs` are `addresses`, `[T, B]`, and an agent that takes those in their place.

    None unless it is sure that the observations go to `agent.value` and nowhere else.
    """
    if outline.state is not None or not _asks_only_for_values(estimator):
        return None
    steps = replace(outline, obs=addresses["obs"], next_obs=addresses["next_obs"])
    if has_method(agent, "value"):
        return steps, _Reader(store, cast(HasValue, agent))
    return None if has_method(agent, "evaluate") else (steps, agent)


def _asks_only_for_values(estimator: Estimator) -> bool:
    if not isinstance(estimator, (GAE, MonteCarlo, NStep, TDLambda)):
        return False
    ours = type(estimator).__module__ == GAE.__module__
    ours &= all(type(transform).__module__ == Transform.__module__ for transform in estimator.transforms)
    return ours and "evaluate" not in estimator.needs and not (isinstance(estimator, NStep) and estimator.one_step)


class _Reader:
    def __init__(self, store: Store, agent: HasValue) -> None:
        self.store = store
        self.agent = agent

    def value(self, addresses: Tensor, state: None) -> Tensor:
        schema = self.store.schema
        parts = addresses.split(rows_per_call(schema.frames * schema.obs.stop, addresses.device))
        return torch.cat([checked_values(self.agent, self.store.gather(obs_at=part)[1], state) for part in parts])
