"""Asks the agent for the values behind some steps, as few as it can."""

from functools import cached_property
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.boundary import cuts
from rl_data.nest import Nest
from rl_data.protocols import Evaluates, HasValue
from rl_data.returns.heads import uses_agent
from rl_data.settings import SettingError

# Bounds the activations of one forward pass, which matters for images.
ROWS_PER_CALL = 4096
_BYTES_PER_CALL = 1 << 26


def rows_per_call(row_bytes: int, device: torch.device) -> int:
    """How many observations of this size `agent.value` gets at once. On an accelerator, calls cost more than rows."""
    if device.type == "cpu":
        return ROWS_PER_CALL
    return min(max(_BYTES_PER_CALL // max(row_bytes, 1), ROWS_PER_CALL), 8 * ROWS_PER_CALL)


def checked_values(agent: HasValue, obs: Nest, state: Nest) -> Tensor:
    """`[N]`: `agent.value` of `obs` and `state`, each leaf `[N, ...]`."""
    values = agent.value(obs, state)
    rows = len(nest.leaves(obs)[0])
    if values.shape != (rows,):
        raise ValueError(f"agent.value must give shape [{rows}]; got {list(values.shape)}")
    return values


def has_method(agent: object, method: str) -> bool:
    """Whether the agent has a method.

    Not `isinstance` with a protocol, which is slow, and from Python 3.12 sees neither a submodule nor through
    `torch.compile`.
    """
    return callable(getattr(agent, method, None))


class Critic:
    """The agent's values for `steps`, computed when first read.

    Every result is `[T, B]` in the rewards' dtype, and 0 on padding. `steps` must be closed.
    """

    def __init__(self, steps: Steps, agent: object) -> None:
        self.steps = steps
        self.agent = agent
        self.stored = None if steps.replayed else steps.value

    @property
    def available(self) -> bool:
        """Whether the agent can give values at all."""
        return has_method(self.agent, "value") or has_method(self.agent, "evaluate")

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
        return self._values_where(self.steps.valid, self.steps.obs, self.steps.extras.get("state"))

    @cached_property
    def next_value(self) -> Tensor:
        """V of each step's true successor. At a terminal step it means nothing."""
        steps = self.steps
        if self._unrolls:
            return self.evaluated("next_value")
        if steps.replayed and not steps.on_policy:
            # All rows: choosing some would make a GPU wait at every draw.
            rows = nest.apply(lambda leaf: leaf.flatten(0, 1), steps.next_obs)
            return self._clean("agent.value", self._values(rows, None).view_as(steps.reward))
        asked = self.cut & steps.valid & ~steps.terminated
        at_cuts = self._values_where(asked, steps.next_obs, steps.extras.get("next_state"))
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
        return self._clean(f"evaluate()[{key!r}]", self._evaluation[key])

    @cached_property
    def _unrolls(self) -> bool:
        """Whether values come from `evaluate`, and not from `value`."""
        recurrent = self.steps.state is not None
        if has_method(self.agent, "evaluate"):
            return recurrent or not has_method(self.agent, "value")
        # On-policy buffers keep each step's state, so `value` alone can serve a recurrent agent.
        return recurrent and "next_state" not in self.steps.extras

    @cached_property
    def _evaluation(self) -> dict[str, Tensor]:
        self._require("evaluate")
        return cast(Evaluates, self.agent).evaluate(self.steps)

    def _values_where(self, rows: Tensor, obs: Nest, state: Nest) -> Tensor:
        if not rows.is_cpu:  # Picking rows would make the device wait.
            flat = nest.apply(lambda leaf: leaf.flatten(0, 1), (obs, state))
            return torch.where(rows, self._values(*flat).view_as(rows), 0.0)
        values = torch.zeros_like(self.steps.reward)
        chosen = rows.nonzero(as_tuple=True)
        if len(chosen[0]):
            values[chosen] = self._values(*nest.apply(itemgetter(chosen), (obs, state)))
        return values

    def _values(self, obs: Nest, state: Nest) -> Tensor:
        self._require("value")
        leaves = nest.leaves(obs)
        size = rows_per_call(sum(leaf.nbytes for leaf in leaves) // len(leaves[0]), leaves[0].device)
        parts = []
        for start in range(0, len(leaves[0]), size):
            rows = nest.apply(itemgetter(slice(start, start + size)), (obs, state))
            parts.append(checked_values(cast(HasValue, self.agent), *rows))
        return torch.cat(parts).to(self.steps.reward)

    def _require(self, method: str) -> None:
        if not has_method(self.agent, method):
            raise SettingError(f"the estimator needs an agent with {method}(); got {type(self.agent).__name__}")
        uses_agent(self.agent)

    def _clean(self, name: str, values: Tensor) -> Tensor:
        if values.shape != self.steps.reward.shape:
            raise ValueError(f"{name} has shape {list(values.shape)}, but reward has {list(self.steps.reward.shape)}")
        return torch.where(self.steps.valid, values.to(self.steps.reward), 0.0)
