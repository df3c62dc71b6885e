"""`Critic`, which computes the agent's values for some steps, and the wrappers that select one stream's values."""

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

# These limit the memory of one forward pass, which matters for images.
ROWS_PER_CALL = 4096
_BYTES_PER_CALL = 1 << 26
MAIN = "reward"  # The stream whose targets are the batch's own.
_VALUE_KEYS = ("value", "next_value", "q")


class ObservationSource(Protocol):
    """Reads the observations of steps `[T, B]` a few at a time, so that they need not all be copied."""

    obs_bytes: int  # The size of one observation.

    def observations(self, places: Tensor | slice, successors: bool) -> Nest:
        """Each leaf `[N, ...]`: the `obs`, or with `successors` the `next_obs`, at `places` of the flattened steps."""


class AgentProxy:
    """Wraps an agent, and has exactly the agent's methods. A subclass overrides `_value` and `_evaluate`."""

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
    """Tell the graph that is being captured that it calls the agent, also through an `AgentProxy`."""
    while isinstance(agent, AgentProxy):
        agent = agent._agent
    graphs.uses(agent)


class Critic:
    """The agent's values for `steps`. Each is computed when it is first read, for as few rows as possible.

    Every result is `[T, B]` in the rewards' dtype, and 0 on padding. `steps` must come from `truncate_at_padding`.

    Args:
        source: provides the observations for `agent.value`, if `steps` has none.

    Attributes:
        available: whether the agent can give values at all.
    """

    def __init__(self, steps: Steps, agent: object, source: ObservationSource | None = None) -> None:
        self.steps = steps
        self.agent = agent
        self.stored = None if steps.replayed else steps.value
        self._source = source
        # `isinstance` with a protocol is slow, and since Python 3.12 misses submodules and compiled modules.
        has_value = callable(getattr(agent, "value", None))
        evaluates = callable(getattr(agent, "evaluate", None))
        self.available = has_value or evaluates
        # Whether values come from `evaluate`. On-policy buffers store each step's state, so `value` is enough.
        recurrent = steps.state is not None
        self._unrolls = (recurrent or not has_value) if evaluates else (recurrent and "next_state" not in steps.extras)

    @cached_property
    def cut(self) -> Tensor:
        """The rows whose successor is not the next row."""
        return cuts(self.steps.terminated, self.steps.truncated)

    @cached_property
    def value(self) -> Tensor:
        """V of each step's observation. The value that `act` stored is used, unless the steps are replayed."""
        if self.stored is not None:
            return self._clean("the stored value", self.stored)
        if self._unrolls:
            return self.evaluated("value")
        return self._values(self.steps.valid, False, self.steps.extras.get("state"))

    @cached_property
    def next_value(self) -> Tensor:
        """V of each step's true successor. It is arbitrary at a terminal step."""
        steps = self.steps
        if self._unrolls:
            return self.evaluated("next_value")
        if steps.replayed and not steps.on_policy:
            return self._values(steps.valid, True, None, sparse=False)
        at_cuts = self._values(self.cut & steps.valid & ~steps.terminated, True, steps.extras.get("next_state"))
        return torch.where(self.cut, at_cuts, self.value.roll(-1, 0))

    @property
    def next_q(self) -> Tensor:
        """Q of the next action taken. At a cut, where no next action is known, the policy's `next_value`."""
        return torch.where(self.cut, self.evaluated("next_value"), self.evaluated("q").roll(-1, 0))

    @property
    def log_ratio(self) -> Tensor:
        """log(current policy / acting policy) of each action."""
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
        return self._clean(name, _required_entry(name, self._evaluation[key], MAIN))

    @cached_property
    def _evaluation(self) -> dict[str, Tensor]:
        self._require("evaluate")
        return cast(Evaluates, self.agent).evaluate(self.steps)

    def _values(self, wanted: Tensor, successors: bool, state: Nest, sparse: bool = True) -> Tensor:
        """`agent.value` where `wanted` is set, and 0 elsewhere. With `sparse`, a CPU computes only those rows."""
        reward = self.steps.reward
        places = wanted.flatten().nonzero()[:, 0] if sparse and wanted.is_cpu else None  # `nonzero` is a GPU sync.
        total = wanted.numel() if places is None else len(places)
        if not total:
            return torch.zeros_like(reward)
        self._require("value")
        source = self._source
        all_obs = self.steps.next_obs if successors else self.steps.obs
        size = ROWS_PER_CALL
        if not wanted.is_cpu:  # On a GPU, fewer and larger calls are faster.
            obs_bytes = source.obs_bytes if source else sum(leaf.nbytes for leaf in nest.leaves(all_obs)) // total
            size = min(max(_BYTES_PER_CALL // max(obs_bytes, 1), size), 8 * size)
        parts = []
        for start in range(0, total, size):
            rows = min(size, total - start)
            part = slice(start, start + rows) if places is None else places[start : start + rows]
            obs = source.observations(part, successors) if source else _flat_rows(all_obs, part)
            given = cast(HasValue, self.agent).value(obs, None if state is None else _flat_rows(state, part))
            parts.append(_required_entry("agent.value", given, MAIN))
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


def _flat_rows(fields: Nest, places: Tensor | slice) -> Nest:
    return nest.apply(lambda leaf: leaf.flatten(0, 1)[places], fields)


class _ValueCache(AgentProxy):
    """Caches `value` and `evaluate` by their inputs. One call returns the values of all streams, so it is made once."""

    def __init__(self, agent: object) -> None:
        super().__init__(agent)
        self._values: list[tuple[list[Tensor], Nest]] = []
        self._evaluations: list[tuple[Steps, dict[str, Nest]]] = []

    def _value(self, obs: Nest, state: Nest = None) -> Nest:
        given = nest.leaves((obs, state))
        for cached_input, cached_result in self._values:
            if len(cached_input) == len(given) and all(map(_same, cached_input, given)):
                return cached_result
        self._values.append((given, super()._value(obs, state)))
        return self._values[-1][1]

    def _evaluate(self, steps: Steps) -> dict[str, Nest]:
        for cached_input, cached_result in self._evaluations:
            if cached_input is steps:
                return cached_result
        self._evaluations.append((steps, super()._evaluate(steps)))
        return self._evaluations[-1][1]


def _same(left: Tensor, right: Tensor) -> bool:
    if left.is_cpu:
        return torch.equal(left, right)
    # Comparing values would be a GPU sync. On a GPU, `Critic` passes views of the steps, so addresses identify them.
    return (left.data_ptr(), left.shape, left.stride()) == (right.data_ptr(), right.shape, right.stride())


def with_value_cache(agent: object) -> object:
    """Wrap `agent` so that several estimators of the same steps share its forward passes."""
    return None if agent is None else _ValueCache(agent)


class ValueHead(AgentProxy):
    """The agent, with its values reduced to those of one stream, or of one entry of a vector reward.

    Args:
        which: a stream's name, or `(k, K)` for entry k of a vector reward.
        steps: the original steps. `evaluate` gets these, and not the estimator's copy with the stream's rewards.
        resets: `[T, B]`, where `next_obs` begins a new episode, so that a recurrent agent values it from a fresh state.
    """

    def __init__(self, agent: object, which: str | tuple[int, int], steps: Steps, resets: Tensor | None = None) -> None:
        super().__init__(agent)
        self._which = which
        self._steps = steps
        self._resets = resets

    def _value(self, obs: Nest, state: Nest = None) -> Tensor:
        return self._select("agent.value", super()._value(obs, state))

    def _evaluate(self, steps: Steps) -> dict[str, Nest]:
        given = super()._evaluate(self._steps if steps.obs is self._steps.obs else steps)
        own = given | {key: self._select(f"evaluate()[{key!r}]", given[key]) for key in _VALUE_KEYS if key in given}
        if self._resets is not None and "next_value" in own:
            if "value" not in own:
                raise SettingError("with episodic=False, a recurrent agent's evaluate() must also give 'value'")
            starts = replace(self._steps, obs=self._steps.next_obs, first=torch.ones_like(self._resets))
            fresh = self._select("evaluate()['value']", super()._evaluate(starts)["value"])
            own["next_value"] = torch.where(self._resets, fresh, own["next_value"])
        return own

    def _select(self, name: str, values: Nest) -> Tensor:
        if not isinstance(self._which, str):
            return vector_entry(name, values, *self._which)
        return _required_entry(name, values, self._which)


def _required_entry(name: str, values: Nest, stream: str) -> Tensor:
    """`stream_entry`, or an error if the entry is missing. `name` says where `values` came from."""
    own = stream_entry(values, stream)
    if own is None:
        gave = f"only {list(values)}" if isinstance(values, Mapping) else f"one tensor, which is for {MAIN!r}"
        raise SettingError(f"{name} must give a dict by stream, with {stream!r}; it gave {gave}")
    return own


def stream_entry(values: Nest, name: str) -> Tensor | None:
    """A stream's entry of a dict of values. A lone tensor belongs to the stream "reward", and to no other."""
    own: Tensor | None = values.get(name) if isinstance(values, Mapping) else values if name == MAIN else None
    return own


def vector_entry(name: str, values: Nest, part: int, parts: int) -> Tensor:
    """`values[..., part]`, of values `[..., parts]` for a vector reward."""
    if not isinstance(values, Tensor) or values.ndim < 2 or values.shape[-1] != parts:
        gave = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise SettingError(f"the reward is a vector of {parts}, so {name} needs a last axis of {parts}; got {gave}")
    return values[..., part]
