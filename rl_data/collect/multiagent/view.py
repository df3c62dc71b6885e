"""Reshapes reports into the rows that a group's policy sees: one for each agent, or one for each team."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rl_data import nest
from rl_data.collect.envs.agent_groups import MASK, Group, Reports, Space, placeholder
from rl_data.collect.spaces import ArraySpace
from rl_data.nest import Nest
from rl_data.settings import SettingError


class GroupRows(NamedTuple):
    """One group's part of a batch of reports, each field `[lanes, ...]`. `Reports` describes the fields."""

    obs: Nest
    acts: np.ndarray
    closes: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    extras: dict[str, np.ndarray]


class AgentView:
    """One lane for each agent of a group: agent `a` of copy `c` is lane `c * width + a`.

    Attributes:
        width: the number of lanes in one copy.
        observation_space, action_space: of one lane.
    """

    _own_extra = "agent"

    def __init__(self, reports: Reports, name: str) -> None:
        if self._own_extra in reports.info_keys:
            raise SettingError(
                f"info_keys names {self._own_extra!r}, which would replace the batch's own extra of that name. Give "
                "that entry another name in the environment"
            )
        self.name = name
        self.group: Group = reports.groups[name]
        self.state_space = reports.state
        self.width = len(self.group.agents)
        self.action_space = self.group.action_space
        self.observation_space = self.group.observation_space
        if reports.state is not None:
            self.observation_space = _extended_space(self.observation_space, [("state", reports.state)], 1)

    def rows(self, reports: Nest) -> GroupRows:
        """The group's rows of `reports`, whose leaves are `[copies, ...]`."""
        own = nest.apply(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), reports["groups"][self.name])
        obs = own["obs"]
        if self.state_space is not None:
            obs = _extended_obs(obs, state=np.repeat(reports["state"], self.width, 0))
        extras = dict(own.get("info", {}))
        extras[self._own_extra] = np.arange(len(own["acts"])) % self.width
        return GroupRows(obs, own["acts"], own["closes"], own["reward"], own["terminated"], own["truncated"], extras)


class TeamView(AgentView):
    """One lane for a whole group: copy `c` is lane `c`. A team's episode lasts while any member is present."""

    _own_extra = "rewards"

    def __init__(self, reports: Reports, name: str) -> None:
        if reports.turn_based:
            raise SettingError("teams needs agents that act at once, and those of env take turns")
        super().__init__(reports, name)
        size = self.width
        self.width = 1
        self.action_space = _joint(self.group.action_space, size)
        added: list[tuple[str, Space]] = [("present", spaces.MultiBinary(size))]
        if reports.state is not None:
            added.append(("state", reports.state))
        self.observation_space = _extended_space(self.group.observation_space, added, size, stacked=True)
        self._absent = placeholder(self.group.observation_space)

    def rows(self, reports: Nest) -> GroupRows:
        """The team's rows. In its last observation, the truncated members stay `present`, since they have a value."""
        own = reports["groups"][self.name]
        acts = own["acts"].any(1)
        closes = own["closes"].any(1)
        only_truncated = own["truncated"] & ~own["terminated"]
        present = np.where(acts[:, None], own["acts"], only_truncated)

        def shown(leaf: np.ndarray, absent: np.ndarray) -> np.ndarray:
            return np.where(present.reshape(*present.shape, *[1] * absent.ndim), leaf, absent)

        state = {} if self.state_space is None else {"state": reports["state"]}
        obs = _extended_obs(nest.apply(shown, own["obs"], self._absent), present=present.astype(np.int8), **state)
        ended = closes & ~acts
        truncated = ended & only_truncated.any(1)
        extras = dict(own.get("info", {}))
        rewards = np.where(own["closes"], own["reward"], 0.0)
        extras[self._own_extra] = rewards.astype(np.float32)
        return GroupRows(obs, acts, closes, rewards.sum(1), ended & ~truncated, truncated, extras)


def views_of(reports: Reports, teams: bool) -> dict[str, AgentView]:
    """The view of each group, by the group's name."""
    return {name: (TeamView if teams else AgentView)(reports, name) for name in reports.groups}


def spaces_of(views: Mapping[str, AgentView]) -> tuple[Space, Space]:
    """The observation space and the action space of one lane. With several groups, each is a Dict by group."""
    observation_spaces: list[tuple[str, Space]] = [(name, view.observation_space) for name, view in views.items()]
    action_spaces: list[tuple[str, Space]] = [(name, view.action_space) for name, view in views.items()]
    return (
        (spaces.Dict(observation_spaces), spaces.Dict(action_spaces))
        if len(views) > 1
        else (observation_spaces[0][1], action_spaces[0][1])
    )


def _joint(own: ArraySpace, size: int) -> ArraySpace:
    """The joint action space of `size` members. `batch_space` would turn MultiDiscrete and MultiBinary into a Box."""
    if isinstance(own, spaces.MultiDiscrete):
        nvec, start = (np.stack([each] * size) for each in (own.nvec, own.start))
        return spaces.MultiDiscrete(nvec, np.dtype(own.dtype).type, start=start)
    if isinstance(own, spaces.MultiBinary):
        return spaces.MultiBinary((size, *own.shape))
    return cast(ArraySpace, batch_space(own, size))


def _extended_space(own: Space, added: list[tuple[str, Space]], size: int, stacked: bool = False) -> spaces.Dict:
    """A Dict of `own` under `obs`, and the `added` keys. An action mask stays at the top, where agents look for it."""
    if isinstance(own, spaces.Dict) and MASK in own.spaces and len(own.spaces) > 1:
        added = [*added, (MASK, spaces.Box(0, 1, (size * spaces.flatdim(own[MASK]),), np.int8))]
        own = spaces.Dict([(key, part) for key, part in own.spaces.items() if key != MASK])
    return spaces.Dict([("obs", batch_space(own, size) if stacked else own), *added])


def _extended_obs(obs: Nest, **added: np.ndarray) -> dict[str, Nest]:
    """An observation of the space that `_extended_space` returns."""
    if type(obs) is dict and MASK in obs and len(obs) > 1:
        added[MASK] = (obs[MASK] != 0).reshape(len(obs[MASK]), -1).astype(np.int8)
        obs = {key: part for key, part in obs.items() if key != MASK}
    return {"obs": obs, **added}
