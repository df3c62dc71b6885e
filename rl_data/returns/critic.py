"""Asks the agent for the values behind some steps, as few as it can."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.boundary import cuts
from rl_data.nest import Nest
from rl_data.settings import SettingError

# Bounds the activations of one forward pass, which matters for images.
ROWS_PER_CALL = 4096


def has(agent: Any, method: str) -> bool:
    return callable(getattr(agent, method, None))


class Critic:
    """Every result is `[T, B]` in the rewards' dtype, and 0 on padding. `steps` must be closed."""

    def __init__(self, steps: Steps, agent: Any) -> None:
        self.steps, self.agent = steps, agent
        self.cut = cuts(steps.terminated, steps.truncated)
        self.stored = None if steps.replayed else steps.value
        # On-policy buffers keep each step's state, so `value` alone can serve a recurrent agent.
        self.stepwise = steps.state is None or ("next_state" in steps.extras and not has(agent, "evaluate"))
        self.stepwise &= has(agent, "value") or not has(agent, "evaluate")

    @property
    def available(self) -> bool:
        return has(self.agent, "value") or has(self.agent, "evaluate")

    @cached_property
    def value(self) -> Tensor:
        if self.stored is not None:
            return self._clean("the stored value", self.stored)
        return self._ask(self.steps.valid, "obs", "state") if self.stepwise else self.evaluated("value")

    @cached_property
    def next_value(self) -> Tensor:
        steps = self.steps
        if not self.stepwise:
            return self.evaluated("next_value")
        if steps.replayed and not steps.on_policy:
            # All rows: choosing some would make a GPU wait at every draw.
            rows = nest.apply(lambda leaf: leaf.flatten(0, 1), steps.next_obs)
            return self._clean("agent.value", self._values(rows, None).view_as(steps.reward))
        at_cuts = self._ask(self.cut & steps.valid & ~steps.terminated, "next_obs", "next_state")
        return torch.where(self.cut, at_cuts, self.value.roll(-1, 0))

    @property
    def next_q(self) -> Tensor:
        """Q of the next action taken, and the policy's value where there is none."""
        return torch.where(self.cut, self.evaluated("next_value"), self.evaluated("q").roll(-1, 0))

    @property
    def log_ratio(self) -> Tensor:
        if self.steps.log_prob is None:
            raise SettingError("V-trace and Retrace need the acting policy's log_prob: return it from act()")
        return self.evaluated("log_prob") - self._clean("the stored log_prob", self.steps.log_prob)

    def evaluated(self, key: str) -> Tensor:
        if key not in self._evaluation:
            raise SettingError(
                f"the estimator needs {key!r} from {type(self.agent).__name__}.evaluate(), "
                f"which gave only {', '.join(self._evaluation)}"
            )
        return self._clean(f"evaluate()[{key!r}]", self._evaluation[key])

    @cached_property
    def _evaluation(self) -> dict[str, Tensor]:
        return self._method("evaluate")(self.steps)

    def _ask(self, rows: Tensor, obs_name: str, state_name: str) -> Tensor:
        values = torch.zeros_like(self.steps.reward)
        chosen = rows.nonzero(as_tuple=True)
        if len(chosen[0]):
            inputs = getattr(self.steps, obs_name), self.steps.extras.get(state_name)
            values[chosen] = self._values(*nest.apply(lambda leaf: leaf[chosen], inputs))
        return values

    def _values(self, obs: Nest, state: Nest) -> Tensor:
        parts, total = [], len(nest.leaves(obs)[0])
        for start in range(0, total, ROWS_PER_CALL):
            stop = min(start + ROWS_PER_CALL, total)
            part = self._method("value")(*nest.apply(lambda leaf, rows=slice(start, stop): leaf[rows], (obs, state)))
            if part.shape != (stop - start,):
                raise ValueError(f"agent.value must give shape [{stop - start}]; got {list(part.shape)}")
            parts.append(part)
        return torch.cat(parts).to(self.steps.reward)

    def _method(self, name: str) -> Any:
        if not has(self.agent, name):
            raise SettingError(f"the estimator needs an agent with {name}(); got {type(self.agent).__name__}")
        return getattr(self.agent, name)

    def _clean(self, name: str, values: Tensor) -> Tensor:
        if values.shape != self.steps.reward.shape:
            raise ValueError(f"{name} has shape {list(values.shape)}, but reward has {list(self.steps.reward.shape)}")
        return torch.where(self.steps.valid, values.to(self.steps.reward), 0.0)
