"""An agent with several values, as the estimator of one stream or of one part of a vector reward sees it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.nest import Nest
from rl_data.returns.critic import AgentProxy
from rl_data.settings import SettingError

MAIN = "reward"  # The stream whose targets are the batch's own.
_VALUES = ("value", "next_value", "q")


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
        joins: `[T, B]`, episode ends whose next value is the next row's, which a recurrent agent starts afresh for.
    """

    def __init__(self, agent: object, which: str | tuple[int, int], steps: Steps, joins: Tensor | None = None) -> None:
        super().__init__(agent)
        self._which = which
        self._steps = steps
        self._joins = joins

    def _value(self, obs: Nest, state: Nest = None) -> Tensor:
        return self._picked("agent.value", super()._value(obs, state))

    def _evaluate(self, steps: Steps) -> dict[str, Nest]:
        given = super()._evaluate(self._steps if steps.obs is self._steps.obs else steps)
        own = given | {key: self._picked(f"evaluate()[{key!r}]", given[key]) for key in _VALUES if key in given}
        if self._joins is not None and "next_value" in own:
            if "value" not in own:
                raise SettingError("with episodic=False, a recurrent agent's evaluate() must also give 'value'")
            own["next_value"] = torch.where(self._joins, own["value"].roll(-1, 0), own["next_value"])
        return own

    def _picked(self, name: str, values: Nest) -> Tensor:
        if not isinstance(self._which, str):
            return part_of(name, values, *self._which)
        own = of_stream(values, self._which)
        if own is None:
            gave = f"only {list(values)}" if isinstance(values, Mapping) else f"one tensor, which is for {MAIN!r}"
            raise SettingError(f"{name} must give a dict by stream, with {self._which!r}; it gave {gave}")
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
