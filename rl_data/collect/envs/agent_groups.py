"""Who is in an environment of several agents, and the report in which it tells what each of them met.

To the stepper, such an environment is a single one. Its observation is the report, and its action is all the agents'
actions in one flat array. So workers, checks and the replay of a resume serve it like any other.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rl_data import nest_core as nest
from rl_data.collect.envs.info import Defaults
from rl_data.collect.spaces import ArraySpace, bounds, check, difference, leaf_spaces
from rl_data.nest_core import Nest
from rl_data.settings import SettingError, suggestion

Space = spaces.Space[Any]
Names = Mapping[str, Sequence[Hashable]]  # Agents, by the name of their group or side.
MASK = "action_mask"
_FLAGS = ("acts", "closes", "terminated", "truncated")


@dataclass(frozen=True)
class AgentGroups:
    """What a run asks of an environment of several agents. `RLDataModule` describes `groups` and `global_state`."""

    groups: Names | None = None
    global_state: bool = False
    info: Defaults = field(default_factory=dict)  # The entries of each agent's `info` to report.


class Group(NamedTuple):
    """Agents that share a policy, the spaces of one of them, and their `part` of the flat action."""

    agents: tuple[Hashable, ...]
    observation_space: Space
    action_space: ArraySpace
    part: slice


class Reports(spaces.Dict):
    """The space of reports. Each has `state`, if that was asked for, and under `groups`, by name, arrays `[agents]`:

        obs          what the agent sees; blank unless it acts or closes
        acts         it must act on `obs`
        closes       its latest action has had its outcome: `obs` is the successor, and the rest belongs to that step
        reward       without `closes`, it belongs to no step, and only counts in what is logged
        terminated, truncated, info

    Args:
        agents: the observation space and the action space of each possible agent.
        state: the space of the global state, if `lineup` asks for it.
        in_turns: one agent acts at a step.

    Attributes:
        actions: the space of the flat action.
        refuses_threads: why it cannot be stepped in a thread, if it cannot.
    """

    refuses_threads: str | None = None

    def __init__(
        self, agents: Mapping[Hashable, tuple[Space, Space]], lineup: AgentGroups, state: Space | None, in_turns: bool
    ) -> None:
        self.agents = tuple(agents)
        self.info_keys = tuple(lineup.info)
        self.state = state
        self.in_turns = in_turns
        self.groups: dict[str, Group] = {}
        width = 0
        named = {"agents": self.agents} if lineup.groups is None else shared_out("groups", lineup.groups, self.agents)
        for name, members in named.items():
            _require_same_spaces(members, agents, None if lineup.groups is None else name)
            sees, does = agents[members[0]]
            check(sees, does)
            part = slice(width, width + len(members) * math.prod(does.shape or ()))
            self.groups[name] = Group(members, sees, cast(ArraySpace, does), part)
            width = part.stop
        self.actions = spaces.Box(-np.inf, np.inf, (width,), np.float64)
        groups = spaces.Dict([(name, self._space_of(group)) for name, group in self.groups.items()])
        super().__init__([("groups", groups), *([] if state is None else [("state", state)])])

    def _space_of(self, group: Group) -> spaces.Dict:
        size = len(group.agents)
        number = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        parts: list[tuple[str, Space]] = [("obs", batch_space(group.observation_space, size)), ("reward", number)]
        parts += [(flag, spaces.Box(0, 1, (size,), cast(Any, np.bool_))) for flag in _FLAGS]
        if self.info_keys:
            parts.append(("info", spaces.Dict([(key, number) for key in self.info_keys])))
        return spaces.Dict(parts)


def blank(space: Space) -> Nest:
    """The values of `space` that are nearest to zero, with every action allowed, so that any network can take them."""

    def filled(parts: Nest, key: object = None) -> Nest:
        if type(parts) is dict:
            return {name: filled(part, name) for name, part in parts.items()}
        return nest.apply(lambda leaf: np.array(np.clip(int(key == MASK), *bounds(leaf)), leaf.dtype), parts)

    return filled(leaf_spaces(space))


def shared_out(setting: str, given: Names, agents: Sequence[Hashable]) -> dict[str, tuple[Hashable, ...]]:
    """`given`, which must name each of `agents` once. A config has only text, so an agent is known by its `str`."""
    if not isinstance(given, Mapping) or not given:
        raise SettingError(
            f"{setting} must map names to lists of agents, like {{all: {_listed(agents)}}}; got {given!r}"
        )
    known = {str(agent): agent for agent in agents}
    left = dict(known)
    found = {}
    for name, members in given.items():
        if not isinstance(name, str) or not name or "." in name or name == "action":
            raise SettingError(f"{setting} has the name {name!r}: use text without a dot, other than 'action'")
        typed = [str(member) for member in ([members] if isinstance(members, (str, int)) else members or ())]
        if not typed:
            raise SettingError(f"{setting}.{name} has no agent")
        for member in typed:
            if member not in known:
                hint = suggestion(member, known)
                raise SettingError(f"{setting}.{name} names {member}, no agent of env.{hint} It has {_listed(agents)}")
            if member not in left:
                raise SettingError(f"{setting} names {member} twice")
            del left[member]
        found[name] = tuple(known[member] for member in typed)
    if left:
        raise SettingError(f"{setting} leaves out {_listed(list(left))}: it must name every possible agent")
    return found


def _require_same_spaces(
    members: Sequence[Hashable], agents: Mapping[Hashable, tuple[Space, Space]], group: str | None
) -> None:
    kinds: list[list[Hashable]] = []
    for member in members:
        for kind in kinds:
            if not difference(agents[kind[0]], agents[member], ("", "")):
                kind.append(member)
                break
        else:
            kinds.append([member])
    if len(kinds) == 1:
        return
    first, second = kinds[0][0], kinds[1][0]
    fault = difference(agents[first], agents[second], (str(first), str(second)))
    if group is not None:
        raise SettingError(f"the agents of groups.{group} must have the same spaces, but {fault}")
    example = ",".join(f"group_{number}:{_listed(kind)}" for number, kind in enumerate(kinds))
    raise SettingError(f"env's agents cannot share a policy: {fault}. Set 'groups={{{example}}}'")


def _listed(agents: Sequence[Hashable]) -> str:
    return f"[{','.join(map(str, agents))}]"
