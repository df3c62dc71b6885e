"""The agents of a multi-agent environment, their groups, and the report that describes each of its steps.

`VectorEnvAdapter` treats a multi-agent environment as a single one. The observation is a report: what each agent
sees, who must act, and whose transition has just ended. The action is all agents' actions in one flat array. So
workers, validation and the replay of a resume need no multi-agent code.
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
    """What a run wants reported by a multi-agent environment. `RLDataModule` describes `groups` and `global_state`."""

    groups: Names | None = None
    global_state: bool = False
    info: Defaults = field(default_factory=dict)  # The entries of each agent's `info` to report.
    legacy_defaults: bool = False  # See `EnvRecipe`. Such a run's agents may have shared a policy across bounds.


class Group(NamedTuple):
    """Agents that share a policy, the spaces of each of them, and the group's `part` of the flat action."""

    agents: tuple[Hashable, ...]
    observation_space: Space
    action_space: ArraySpace
    part: slice


class Reports(spaces.Dict):
    """The space of reports. Each has an optional `state`, and under `groups`, for each group, arrays `[agents, ...]`:

        obs          what the agent sees; a placeholder unless `acts` or `closes` is set
        acts         the agent must act on `obs`
        closes       the agent's open transition ends here: `obs` is its next observation
        reward       of that transition; without `closes` it belongs to no transition, and is only logged
        terminated, truncated, info      of that transition

    Args:
        agents: the observation space and the action space of each possible agent.
        state: the space of the global state, if `agent_groups` asks for it.
        turn_based: only one agent acts at each step.

    Attributes:
        actions: the space of the flat action.
        refuses_threads: the reason why the environment cannot be stepped in a background thread, or None.
    """

    refuses_threads: str | None = None

    def __init__(
        self,
        agents: Mapping[Hashable, tuple[Space, Space]],
        agent_groups: AgentGroups,
        state: Space | None,
        turn_based: bool,
    ) -> None:
        self.agents = tuple(agents)
        self.info_keys = tuple(agent_groups.info)
        self.state = state
        self.turn_based = turn_based
        self.groups: dict[str, Group] = {}
        width = 0
        named = (
            {"agents": self.agents}
            if agent_groups.groups is None
            else partition_agents("groups", agent_groups.groups, self.agents)
        )
        for name, members in named.items():
            if not agent_groups.legacy_defaults:
                _require_same_spaces(members, agents, None if agent_groups.groups is None else name)
            observation_space, action_space = agents[members[0]]
            check(observation_space, action_space)
            part = slice(width, width + len(members) * math.prod(action_space.shape or ()))
            self.groups[name] = Group(members, observation_space, cast(ArraySpace, action_space), part)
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


def placeholder(space: Space) -> Nest:
    """A value for an absent agent that any network accepts: the nearest to zero in `space`, with no action masked."""

    def filled(parts: Nest, key: object = None) -> Nest:
        if type(parts) is dict:
            return {name: filled(part, name) for name, part in parts.items()}
        return nest.apply(lambda leaf: np.array(np.clip(int(key == MASK), *bounds(leaf)), leaf.dtype), parts)

    return filled(leaf_spaces(space))


def partition_agents(setting: str, given: Names, agents: Sequence[Hashable]) -> dict[str, tuple[Hashable, ...]]:
    """Check that `given` names each of `agents` once, and return it with the agents' own ids in place of their text."""
    if not isinstance(given, Mapping) or not given:
        raise SettingError(
            f"{setting} must map names to lists of agents, like {{all: {_listed(agents)}}}; got {given!r}"
        )
    known = {str(agent): agent for agent in agents}
    unnamed = dict(known)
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
            if member not in unnamed:
                raise SettingError(f"{setting} names {member} twice")
            del unnamed[member]
        found[name] = tuple(known[member] for member in typed)
    if unnamed:
        raise SettingError(f"{setting} leaves out {_listed(list(unnamed))}: it must name every possible agent")
    return found


def _require_same_spaces(
    members: Sequence[Hashable], agents: Mapping[Hashable, tuple[Space, Space]], group: str | None
) -> None:
    alike: list[list[Hashable]] = []
    for member in members:
        for same_spaces in alike:
            if not difference(agents[same_spaces[0]], agents[member], ("", "")):
                same_spaces.append(member)
                break
        else:
            alike.append([member])
    if len(alike) == 1:
        return
    first, second = alike[0][0], alike[1][0]
    fault = difference(agents[first], agents[second], (str(first), str(second)))
    if group is not None:
        raise SettingError(f"the agents of groups.{group} must have the same spaces, but {fault}")
    example = ",".join(f"group_{number}:{_listed(members)}" for number, members in enumerate(alike))
    raise SettingError(f"env's agents cannot share a policy: {fault}. Set 'groups={{{example}}}'")


def _listed(agents: Sequence[Hashable]) -> str:
    return f"[{','.join(map(str, agents))}]"
