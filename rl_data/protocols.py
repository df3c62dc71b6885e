"""The interfaces between the package's parts, and the methods that an agent may have."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from rl_data.batch import Served, Steps
from rl_data.moments import ObservationNormalizer
from rl_data.nest import Nest
from rl_data.transfer import PendingRead

Array = np.ndarray | Tensor
State = dict[str, Any]  # What a part saves: tensors, arrays and plain values.
Outputs = Mapping[str, object]  # What `training_step` returned.
Log = Mapping[str, float | Tensor]  # Metrics that a simulator reports. A tensor is a scalar, and a copy.
Seconds = dict[str, float]  # Host wall time for each part of a run, such as "acting".
Seeds = Callable[[int], list[int]]  # From a number of environments to a seed for each.
_NO_LOG: Log = MappingProxyType({})


@runtime_checkable
class Acts(Protocol):
    """What every agent has."""

    def act(self, obs: Nest, state: Nest, explore: bool, /) -> Tensor | Mapping[str, Nest]:
        """Actions `[B, ...]` for `obs` `[B, ...]`, or a dict of `action`, `log_prob`, `value`, `state` and extras."""


@runtime_checkable
class HasValue(Protocol):
    """An agent that estimators can bootstrap from."""

    def value(self, obs: Nest, state: Nest, /) -> Tensor:
        """V `[B]` of `obs` `[B, ...]`."""


@runtime_checkable
class Evaluates(Protocol):
    """An agent that can score stored steps under its present weights."""

    def evaluate(self, steps: Steps, /) -> dict[str, Tensor]:
        """`value`, `next_value`, and `log_prob` or `q`, each `[T, B]` like `steps`."""


@runtime_checkable
class Recurrent(Protocol):
    """An agent that carries a state from step to step."""

    def initial_state(self, num_envs: int, /) -> Nest:
        """The state at an episode's start, `[num_envs, ...]`. None makes the agent feed-forward."""


class Progress(Protocol):
    """How far a run has come. `RLDataModule` is one."""

    @property
    def env_steps(self) -> int:
        """Environment steps so far, over all environments and ranks."""

    @property
    def updates_done(self) -> int:
        """Updates so far, on this rank."""

    @property
    def progress(self) -> float:
        """From 0 at the run's start to 1 at its end."""

    @property
    def warming_up(self) -> bool:
        """Whether the run is still collecting its `warmup_steps`."""


class StepResult(NamedTuple):
    """The result of one vector step. Each field is `[num_envs, ...]`, and shares no memory with the environments."""

    next_obs: Nest  # at an episode's end, the final observation and not the reset's
    reward: Array
    terminated: Array
    truncated: Array
    active: np.ndarray | None  # False where this was a reset step and no transition; None: all were transitions
    info: dict[str, Nest]  # the entries that were asked for, and no others
    success: Array | None = None  # bool; None where the environments report none
    log: Log = _NO_LOG
    last_info: dict[int, dict[str, Any]] | None = None  # if asked for: the whole `info` of each row that ended


class PolicyOutput(NamedTuple):
    """The agent's output for one vector step, each `[num_envs, ...]`. The agent may still hold these tensors."""

    action: Array
    extras: dict[str, Nest]  # the other keys that `act` gave
    state: Nest  # for the next step


class Policy(Protocol):
    """Wraps the user's module, so that the loop need not know its methods, device or train/eval mode."""

    @property
    def module(self) -> nn.Module:
        """The agent itself, for estimators."""

    @property
    def device(self) -> torch.device:
        """Where its weights are."""

    @property
    def normalizers(self) -> Sequence[ObservationNormalizer]:
        """The agent's `ObservationNormalizer` submodules."""

    @property
    def stores_state(self) -> bool:
        """False if the agent's state is only for acting, and is left out of the stored steps."""

    def has(self, method: str) -> bool:
        """Whether the agent has a method, such as one that an estimator `needs`."""

    def inference(self) -> AbstractContextManager[None]:
        """A context without gradients and in eval mode. On exit each submodule's mode is restored."""

    def initial_state(self, num_envs: int) -> Nest:
        """`[num_envs, ...]`, or None for a feed-forward agent."""

    def stored_state(self) -> Nest:
        """An example of the state that is stored with the steps, `[1, ...]`. None if the agent learns without one."""

    def act(self, obs: Nest, state: Nest, explore: bool) -> PolicyOutput:
        """Choose actions for `obs`, `[num_envs, ...]`, changing neither argument."""

    def act_in_groups(self, obs: Mapping[str, Nest], state: Nest, explore: bool) -> dict[str, PolicyOutput]:
        """`act` for several groups of agents, whose `obs` and `state` are dicts by group."""

    def group(self, name: str) -> "Policy":
        """The part of the agent that serves one of several groups."""

    def restart(self, state: Nest, starting: Array) -> Nest:
        """`state`, with the initial state in the rows where `starting`, `[num_envs]`, is set."""

    def copy(self) -> "PolicyCopy":
        """A policy with its own copy of the agent."""


class PolicyCopy(Policy, Protocol):
    """A copy of a `Policy`, which can act while the original learns."""

    def refresh(self) -> None:
        """Take over the original's weights, and the numbers and strings that it has changed."""

    def original_acting(self) -> AbstractContextManager[None]:
        """A context in which the original acts. `refresh` ignores the attributes that it changes there."""


class Experience(NamedTuple):
    """One vector step, each field `[num_envs, ...]`: arrays on the host, or tensors on a simulator's device."""

    lanes: np.ndarray | None  # each row's lane, or -1 if it took no part; None: row i is lane i
    obs: Nest
    action: Array
    reward: Array
    next_obs: Nest
    terminated: Array
    truncated: Array
    extras: dict[str, Nest]  # from `act` and `info`; a recurrent agent's `state` and `next_state`
    game_over: Array  # The episode that is logged has ended; a lost life sets only `terminated`.
    success: Array | None = None
    log: Log = _NO_LOG
    paid: dict[str, Array] | None = None  # the reward of each stream or group; NaN where an opponent plays it
    restarted: bool = False  # Cut every lane's open episode before this step: evaluation reset the environments.
    groups: dict[str, "Experience"] | None = None  # Multi-agent: each group's steps. The other fields are per copy.
    cut: np.ndarray | None = None  # bool. Cut only these lanes' open episodes before this step.
    more: bool = False  # The next `Experience` belongs to the same vector step, as when actors run ahead.
    last_info: dict[int, dict[str, Any]] | None = None  # as in `StepResult`


class Episodes(NamedTuple):
    """Finished evaluation episodes, with one entry each."""

    returns: list[float]
    lengths: list[int]
    successes: list[bool]  # empty if the environment reports none
    paid: dict[str, list[float]]  # the total reward of each stream or group
    verdicts: list[tuple[str, int]]  # Against an opponent: the side played, and 1 (win), 0 (draw) or -1.


class Sink(Protocol):
    """Receives a source's steps. Both methods may be called inside a graph."""

    def add(self, experience: Experience) -> None:
        """Store one vector step and update the episode statistics. Any `cut` must already have been made."""

    def log(self, figures: Log) -> None:
        """Add the metrics that a simulator logged at one step."""


class Feedback(Protocol):
    """Priorities or written values that are still to be applied. It is a nest, so it can be a graph's input."""

    on_device: bool  # Whether a graph may apply it.

    def __call__(self) -> None:
        """Apply it to the buffer."""


class Feed(Protocol):
    """Turns steps into batches. Replay and on-policy learning differ here, and nowhere else in the loop."""

    @property
    def batches_per_round(self) -> int:
        """The number of batches in the round that was just collected."""

    def before_collecting(self, policy: Policy) -> None:
        """Called at the start of a round."""

    def add(self, experience: Experience) -> None:
        """Store one vector step."""

    def wants_more(self) -> bool:
        """Whether the round must go on for another step. All ranks call, and get one answer."""

    def after_collecting(self, policy: Policy, progress: Progress) -> None:
        """Called once all the round's steps have been added."""

    def ready(self) -> bool:
        """Whether batches can be served. All ranks call, and get one answer."""

    def next_batch(self, policy: Policy, progress: Progress) -> Served:
        """The next update's batch. If `feedback` is not called for it, the same batch is served again."""

    def feedback(self, outputs: Outputs) -> Sequence[Feedback]:
        """Queue the priorities and writes in `outputs`, and return them. The caller must call each one."""

    def pending_reads(self, round_over: bool) -> list[PendingRead]:
        """The pending device reads. Those that change later draws are included only if `round_over`."""

    def start(self, policy: Policy) -> None:
        """Called at the start of a fit."""

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate unfinished episodes: in all lanes, or where `lanes`, `[num_envs]`, is set."""

    def state_dict(self, with_buffer: bool) -> State:
        """Tensors and plain values."""

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
