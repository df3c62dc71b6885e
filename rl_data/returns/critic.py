"""Asks the agent for the values behind some steps, as few as it can, and picks one stream's out of several."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.batch import Steps
from rl_data.boundary import cuts
from rl_data.nest import Nest
from rl_data.protocols import Evaluates, HasValue
from rl_data.settings import SettingError

# Bounds the activations of one forward pass, which matters for images.
ROWS_PER_CALL = 4096
_BYTES_PER_CALL = 1 << 26
MAIN = "reward"  # The stream whose targets are the batch's own.
_VALUES = ("value", "next_value", "q")


class ObservationSource(Protocol):
    """Reads the observations of steps `[T, B]` a few at a time, so that they need not all be copied."""

    obs_bytes: int  # The size of one observation.

    def observations(self, places: Tensor | slice, successors: bool) -> Nest:
        """Each leaf `[N, ...]`: the `obs`, or with `successors` the `next_obs`, at `places` of the flattened steps."""


class AgentProxy:
    """Stands in for an agent, and has just the methods that the agent has."""

    def __init__(self, agent: object) -> None:
        self._agent = agent

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._agent, name)
        return {"value": self._value, "evaluate": self._evaluate}.get(name, found) if callable(found) else found

    def _value(self, obs: Nest, state: Nest = None) -> Nest:
        return cast(HasValue, self._agent).value(obs, state)

    def _evaluate(self, steps: Steps) -> dict[str, Nest]:
        return cast(Evaluates, self._agent).evaluate(steps)


def uses_agent(agent: object) -> None:
    """Tell a graph under way that it runs the agent's methods, also where `agent` only stands in for it."""
    while isinstance(agent, AgentProxy):
        agent = agent._agent
    graphs.uses(agent)


class Critic:
    """The agent's values for `steps`, computed when first read.

    Every result is `[T, B]` in the rewards' dtype, and 0 on padding. `steps` must be closed.

    Args:
        source: has the observations for `agent.value`, if `steps` has none.

    Attributes:
        available: whether the agent can give values at all.
    """

    def __init__(self, steps: Steps, agent: object, source: ObservationSource | None = None) -> None:
        self.steps = steps
        self.agent = agent
        self.stored = None if steps.replayed else steps.value
        self._source = source
        # A protocol is slow to test, and from Python 3.12 sees neither a submodule nor through `torch.compile`.
        has_value = callable(getattr(agent, "value", None))
        evaluates = callable(getattr(agent, "evaluate", None))
        self.available = has_value or evaluates
        # Whether values come from `evaluate`. On-policy buffers keep each step's state, so `value` alone will do.
        recurrent = steps.state is not None
        self._unrolls = (recurrent or not has_value) if evaluates else (recurrent and "next_state" not in steps.extras)

    @cached_property
    def cut(self) -> Tensor:
        """The rows whose successor is not the next row."""
        return cuts(self.steps.terminated, self.steps.truncated)

    @cached_property
    def value(self) -> Tensor:
        """V of each step's observation: what `act` gave, while that is fresh."""
        if self.stored is not None:
            return self._clean("the stored value", self.stored)
        if self._unrolls:
            return self.evaluated("value")
        return self._values(self.steps.valid, False, self.steps.extras.get("state"))

    @cached_property
    def next_value(self) -> Tensor:
        """V of each step's true successor. At a terminal step it means nothing."""
        steps = self.steps
        if self._unrolls:
            return self.evaluated("next_value")
        if steps.replayed and not steps.on_policy:
            return self._values(steps.valid, True, None, picks=False)
        at_cuts = self._values(self.cut & steps.valid & ~steps.terminated, True, steps.extras.get("next_state"))
        return torch.where(self.cut, at_cuts, self.value.roll(-1, 0))

    @property
    def next_q(self) -> Tensor:
        """Q of the next action taken, and the policy's value where there is none."""
        return torch.where(self.cut, self.evaluated("next_value"), self.evaluated("q").roll(-1, 0))

    @property
    def log_ratio(self) -> Tensor:
        """log(present policy / acting policy) of each action."""
        if self.steps.log_prob is None:
            raise SettingError("V-trace and Retrace need the acting policy's log_prob: return it from act()")
        return self.evaluated("log_prob") - self._clean("the stored log_prob", self.steps.log_prob)

    def evaluated(self, key: str) -> Tensor:
        """One entry of what the agent's `evaluate` gives."""
        if key not in self._evaluation:
            raise SettingError(
                f"the estimator needs {key!r} from {type(self.agent).__name__}.evaluate(), "
                f"which gave only {', '.join(self._evaluation)}"
            )
        name = f"evaluate()[{key!r}]"
        return self._clean(name, _stream_value(name, self._evaluation[key], MAIN))

    @cached_property
    def _evaluation(self) -> dict[str, Tensor]:
        self._require("evaluate")
        return cast(Evaluates, self.agent).evaluate(self.steps)

    def _values(self, wanted: Tensor, successors: bool, state: Nest, picks: bool = True) -> Tensor:
        """`agent.value` where `wanted` is set, and 0 elsewhere. If it `picks`, a CPU computes no other rows."""
        reward = self.steps.reward
        places = wanted.flatten().nonzero()[:, 0] if picks and wanted.is_cpu else None  # A device would have to wait.
        total = wanted.numel() if places is None else len(places)
        if not total:
            return torch.zeros_like(reward)
        self._require("value")
        source = self._source
        own = self.steps.next_obs if successors else self.steps.obs
        size = ROWS_PER_CALL
        if not wanted.is_cpu:  # There, calls cost more than rows.
            obs_bytes = source.obs_bytes if source else sum(leaf.nbytes for leaf in nest.leaves(own)) // total
            size = min(max(_BYTES_PER_CALL // max(obs_bytes, 1), size), 8 * size)
        parts = []
        for start in range(0, total, size):
            rows = min(size, total - start)
            part = slice(start, start + rows) if places is None else places[start : start + rows]
            obs = source.observations(part, successors) if source else _rows(own, part)
            given = cast(HasValue, self.agent).value(obs, None if state is None else _rows(state, part))
            parts.append(_stream_value("agent.value", given, MAIN))
            if parts[-1].shape != (rows,):
                raise ValueError(f"agent.value must give shape [{rows}]; got {list(parts[-1].shape)}")
        values = torch.cat(parts).to(reward)
        if places is None:
            return torch.where(wanted, values.view_as(wanted), 0.0)
        return reward.new_zeros(reward.numel()).index_copy_(0, places, values).view_as(reward)

    def _require(self, method: str) -> None:
        if not callable(getattr(self.agent, method, None)):
            raise SettingError(f"the estimator needs an agent with {method}(); got {type(self.agent).__name__}")
        uses_agent(self.agent)

    def _clean(self, name: str, values: Tensor) -> Tensor:
        if values.shape != self.steps.reward.shape:
            raise ValueError(f"{name} has shape {list(values.shape)}, but reward has {list(self.steps.reward.shape)}")
        return torch.where(self.steps.valid, values.to(self.steps.reward), 0.0)


def _rows(fields: Nest, places: Tensor | slice) -> Nest:
    return nest.apply(lambda leaf: leaf.flatten(0, 1)[places], fields)


class _Remembering(AgentProxy):
    """Answers a question that was asked before without the agent, whose one answer holds all its values."""

    def __init__(self, agent: object) -> None:
        super().__init__(agent)
        self._values: list[tuple[list[Tensor], Nest]] = []
        self._evaluations: list[tuple[Steps, dict[str, Nest]]] = []

    def _value(self, obs: Nest, state: Nest = None) -> Nest:
        given = nest.leaves((obs, state))
        for asked, answer in self._values:
            if len(asked) == len(given) and all(map(_same, asked, given)):
                return answer
        self._values.append((given, super()._value(obs, state)))
        return self._values[-1][1]

    def _evaluate(self, steps: Steps) -> dict[str, Nest]:
        for asked, answer in self._evaluations:
            if asked is steps:
                return answer
        self._evaluations.append((steps, super()._evaluate(steps)))
        return self._evaluations[-1][1]


def _same(left: Tensor, right: Tensor) -> bool:
    if left.is_cpu:
        return torch.equal(left, right)
    # Comparing values would make a device wait. There, a critic asks with views of the steps.
    return (left.data_ptr(), left.shape, left.stride()) == (right.data_ptr(), right.shape, right.stride())


def remembering(agent: object) -> object:
    """`agent`, for several estimators of the same steps."""
    return None if agent is None else _Remembering(agent)


class Head(AgentProxy):
    """The agent with one of its values.

    Args:
        which: a stream's name, or `(k, K)` for a part of a vector reward.
        steps: what `evaluate` gets in place of the estimator's steps, whose rewards and flags are the stream's.
        resets: `[T, B]`, where `next_obs` begins a new episode, so that a recurrent agent values it from a fresh state.
    """

    def __init__(self, agent: object, which: str | tuple[int, int], steps: Steps, resets: Tensor | None = None) -> None:
        super().__init__(agent)
        self._which = which
        self._steps = steps
        self._resets = resets

    def _value(self, obs: Nest, state: Nest = None) -> Tensor:
        return self._picked("agent.value", super()._value(obs, state))

    def _evaluate(self, steps: Steps) -> dict[str, Nest]:
        given = super()._evaluate(self._steps if steps.obs is self._steps.obs else steps)
        own = given | {key: self._picked(f"evaluate()[{key!r}]", given[key]) for key in _VALUES if key in given}
        if self._resets is not None and "next_value" in own:
            if "value" not in own:
                raise SettingError("with episodic=False, a recurrent agent's evaluate() must also give 'value'")
            starts = replace(self._steps, obs=self._steps.next_obs, first=torch.ones_like(self._resets))
            fresh = self._picked("evaluate()['value']", super()._evaluate(starts)["value"])
            own["next_value"] = torch.where(self._resets, fresh, own["next_value"])
        return own

    def _picked(self, name: str, values: Nest) -> Tensor:
        if not isinstance(self._which, str):
            return part_of(name, values, *self._which)
        return _stream_value(name, values, self._which)


def _stream_value(name: str, values: Nest, stream: str) -> Tensor:
    """`of_stream`, or an error if the entry is missing. `name` says where `values` came from."""
    own = of_stream(values, stream)
    if own is None:
        gave = f"only {list(values)}" if isinstance(values, Mapping) else f"one tensor, which is for {MAIN!r}"
        raise SettingError(f"{name} must give a dict by stream, with {stream!r}; it gave {gave}")
    return own


def of_stream(values: Nest, name: str) -> Tensor | None:
    """A stream's entry of a dict of values. A lone tensor belongs to the stream "reward", and to no other."""
    own: Tensor | None = values.get(name) if isinstance(values, Mapping) else values if name == MAIN else None
    return own


def part_of(name: str, values: Nest, part: int, parts: int) -> Tensor:
    """`values[..., part]`, of values `[..., parts]` for a vector reward."""
    if not isinstance(values, Tensor) or values.ndim < 2 or values.shape[-1] != parts:
        gave = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise SettingError(f"the reward is a vector of {parts}, so {name} needs a last axis of {parts}; got {gave}")
    return values[..., part]
