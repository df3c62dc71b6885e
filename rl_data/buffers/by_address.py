"""A round's observations, which are read by address: a few at a time, and only those that someone asks for."""

from dataclasses import replace
from functools import partial
from typing import Protocol, cast

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import VECTOR_REWARD, Steps
from rl_data.boundary import ends
from rl_data.nest import Nest
from rl_data.protocols import HasValue
from rl_data.returns.base import leaves_obs_to_critic
from rl_data.returns.critic import checked_values, has_method, rows_per_call
from rl_data.returns.estimators import GAE, MonteCarlo, NStep, TDLambda
from rl_data.returns.protocol import Estimator
from rl_data.storage.index import Window
from rl_data.storage.room import require_draw_room
from rl_data.storage.store import Store


class Observations(Protocol):
    """The observations of a window's steps.

    Attributes:
        obs_at: int64 `[T, B]`, the address of each step's `obs`.
        next_obs_at: likewise, of its `next_obs`.
    """

    obs_at: Tensor
    next_obs_at: Tensor

    def read(self, addresses: Tensor) -> Nest:
        """Each leaf `[N, ...]`, for `addresses` `[N]`."""
        ...

    def whole(self) -> tuple[Nest, Nest]:
        """All `obs` and all `next_obs`, each leaf `[T, B, ...]`."""
        ...


class InStore:
    """`Observations` that stay in the store, and so last only until it changes."""

    def __init__(self, store: Store, window: Window) -> None:
        self.store = store
        self.obs_at = window.addresses
        self.next_obs_at = 2 * window.slots + 1

    def read(self, addresses: Tensor) -> Nest:
        """See `Observations.read`."""
        return self.store.gather(obs_at=addresses)[1]

    def whole(self) -> tuple[Nest, Nest]:
        """See `Observations.whole`."""
        self.require_room()
        return self.store.gather(None, self.obs_at, self.next_obs_at)[1:]

    def require_room(self) -> None:
        """Refuse to copy a round that does not fit."""
        store = self.store
        require_draw_room(store.lanes, len(self.obs_at), store.schema.read_width, store.device, "num_envs")


class Copied:
    """`Observations` in a table on `device`: every `obs`, then each `next_obs` that is not the next step's `obs`."""

    def __init__(self, store: Store, window: Window, device: torch.device) -> None:
        held = InStore(store, window)
        held.require_room()
        steps = window.valid.numel()
        obs_at = torch.arange(steps, device=store.device).view_as(window.valid)
        if obs_at.is_cpu:
            goes_on = window.valid.roll(-1, 0) & ~ends(window.terminated, window.truncated)
            goes_on[-1] = False
            last = window.valid & ~goes_on
            successors = held.next_obs_at[last]
            next_obs_at = obs_at + store.lanes * goes_on
            next_obs_at[last] = steps + torch.arange(len(successors))
        else:  # Picking rows would make the device wait.
            successors = held.next_obs_at.flatten()
            next_obs_at = obs_at + steps
        table = held.read(torch.cat([held.obs_at.flatten(), successors]))
        self.table = nest.apply(partial(nest.to_device, device=device), table)
        self.obs_at = nest.to_device(obs_at, device)
        self.next_obs_at = nest.to_device(next_obs_at, device)

    def read(self, addresses: Tensor) -> Nest:
        """See `Observations.read`."""
        return nest.apply(lambda leaf: leaf.index_select(0, addresses), self.table)

    def whole(self) -> tuple[Nest, Nest]:
        """See `Observations.whole`."""
        shape = self.obs_at.shape
        both = self.table, self.read(self.next_obs_at.flatten())
        obs, next_obs = nest.apply(lambda leaf: leaf[: shape.numel()].unflatten(0, shape), both)
        return obs, next_obs


def by_address(
    observations: Observations, row_bytes: int, outline: Steps, estimator: Estimator, agent: object
) -> tuple[Steps, object] | None:
    """`outline` with addresses in the place of observations of `row_bytes`, and an agent that takes those.

    None unless it is sure that the observations go to `agent.value` and nowhere else.
    """
    if outline.state is not None or VECTOR_REWARD in outline.extras or not _asks_only_for_values(estimator):
        return None
    steps = replace(outline, obs=observations.obs_at, next_obs=observations.next_obs_at)
    if has_method(agent, "value"):
        return steps, _Reader(observations, row_bytes, cast(HasValue, agent))
    return None if has_method(agent, "evaluate") else (steps, agent)


def _asks_only_for_values(estimator: Estimator) -> bool:
    if not isinstance(estimator, (GAE, MonteCarlo, NStep, TDLambda)):
        return False
    ours = leaves_obs_to_critic(estimator)
    return ours and "evaluate" not in estimator.needs and not (isinstance(estimator, NStep) and estimator.one_step)


class _Reader:
    def __init__(self, observations: Observations, row_bytes: int, agent: HasValue) -> None:
        self.observations = observations
        self.row_bytes = row_bytes
        self.agent = agent

    def value(self, addresses: Tensor, state: None) -> Tensor:
        parts = torch.split(addresses, rows_per_call(self.row_bytes, addresses.device))
        return torch.cat([checked_values(self.agent, self.observations.read(part), state) for part in parts])
