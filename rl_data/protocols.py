"""The seams between the parts, and the methods that an agent may have."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from rl_data.batch import Steps
from rl_data.nest import Nest

State = dict[str, Any]  # What a part saves: tensors, arrays and plain values.


@runtime_checkable
class Acts(Protocol):
    """What every agent has."""

    def act(self, obs: Nest, state: Nest, explore: bool, /) -> Tensor | Mapping[str, Nest]:
        """Actions `[B, ...]` for `obs` `[B, ...]`, or a dict of `action`, `log_prob`, `value`, `state` and extras."""
        ...


@runtime_checkable
class HasValue(Protocol):
    """An agent that estimators can bootstrap from."""

    def value(self, obs: Nest, state: Nest, /) -> Tensor:
        """V `[B]` of `obs` `[B, ...]`."""
        ...


@runtime_checkable
class Evaluates(Protocol):
    """An agent that can score stored steps under its present weights."""

    def evaluate(self, steps: Steps, /) -> dict[str, Tensor]:
        """`value`, `next_value`, and `log_prob` or `q`, each `[T, B]` like `steps`."""
        ...


@runtime_checkable
class Recurrent(Protocol):
    """An agent that carries a state from step to step."""

    def initial_state(self, num_envs: int, /) -> Nest:
        """The state at an episode's start, `[num_envs, ...]`. None makes the agent feed-forward."""
        ...


class Progress(Protocol):
    """How far a run has come. `RLDataModule` is one."""

    @property
    def env_steps(self) -> int:
        """Environment steps so far, over all environments and ranks."""
        ...

    @property
    def updates_done(self) -> int:
        """Batches learned from, on this rank."""
        ...

    @property
    def progress(self) -> float:
        """From 0 at the run's start to 1 at its end."""
        ...

    @property
    def warming_up(self) -> bool:
        """Whether replay still waits for its first steps."""
        ...


class Outcome(NamedTuple):
    """What one vector step of `Envs` gave, each `[num_envs, ...]` and the receiver's own."""

    next_obs: Nest  # the true successor
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    active: np.ndarray | None  # False where this was a reset step and no transition; None: all were transitions
    info: dict[str, Nest]  # the entries that were asked for, and no others


class Envs(Protocol):
    """A vector of environments. It hides their autoreset mode and array type, and checks what they return."""

    num_envs: int
    obs: Nest  # What to act on next, `[num_envs, ...]`. Never changed in place.

    def reset(self, seeds: Sequence[int]) -> Nest:
        """Start an episode in every environment, and give `obs`."""
        ...

    def step(self, action: np.ndarray) -> Outcome:
        """Take `action`, `[num_envs, ...]`. Environments that end start their next episode."""
        ...

    def state_dict(self) -> State:
        """What `restore` needs."""
        ...

    def restore(self, state: State) -> bool:
        """Go back to a saved state. False if that failed, and the environments need a `reset`."""
        ...

    def close(self) -> None:
        """Release the environments and their workers."""
        ...
