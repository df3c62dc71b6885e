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
from rl_data.settings import SettingError

# Bounds the activations of one forward pass, which matters for images.
ROWS_PER_CALL = 4096


def _has(agent: object, method: str) -> bool:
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
        return _has(self.agent, "value") or _has(self.agent, "evaluate")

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
        if _has(self.agent, "evaluate"):
            return recurrent or not _has(self.agent, "value")
        # On-policy buffers keep each step's state, so `value` alone can serve a recurrent agent.
        return recurrent and "next_state" not in self.steps.extras

    @cached_property
    def _evaluation(self) -> dict[str, Tensor]:
        self._require("evaluate")
        return cast(Evaluates, self.agent).evaluate(self.steps)

    def _values_where(self, rows: Tensor, obs: Nest, state: Nest) -> Tensor:
        values = torch.zeros_like(self.steps.reward)
        chosen = rows.nonzero(as_tuple=True)
        if len(chosen[0]):
            values[chosen] = self._values(*nest.apply(itemgetter(chosen), (obs, state)))
        return values

    def _values(self, obs: Nest, state: Nest) -> Tensor:
        self._require("value")
        total = len(nest.leaves(obs)[0])
        parts = []
        for start in range(0, total, ROWS_PER_CALL):
            stop = min(start + ROWS_PER_CALL, total)
            part = cast(HasValue, self.agent).value(*nest.apply(itemgetter(slice(start, stop)), (obs, state)))
            if part.shape != (stop - start,):
                raise ValueError(f"agent.value must give shape [{stop - start}]; got {list(part.shape)}")
            parts.append(part)
        return torch.cat(parts).to(self.steps.reward)

    def _require(self, method: str) -> None:
        if not _has(self.agent, method):
            raise SettingError(f"the estimator needs an agent with {method}(); got {type(self.agent).__name__}")

    def _clean(self, name: str, values: Tensor) -> Tensor:
        if values.shape != self.steps.reward.shape:
            raise ValueError(f"{name} has shape {list(values.shape)}, but reward has {list(self.steps.reward.shape)}")
        return torch.where(self.steps.valid, values.to(self.steps.reward), 0.0)
