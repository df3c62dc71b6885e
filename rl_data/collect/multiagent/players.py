"""Players choose the actions in a multi-agent game: a policy with its recurrent states, or a random player."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rl_data import nest, transfer
from rl_data.collect.envs.agent_groups import MASK
from rl_data.collect.multiagent.view import AgentView, GroupRows
from rl_data.collect.spaces import sample
from rl_data.nest import Nest
from rl_data.protocols import Policy, State
from rl_data.settings import RunError

Views = Mapping[str, AgentView]
LaneMasks = Mapping[str, np.ndarray]  # By group: bool `[lanes]`.


class PlayerDecision(NamedTuple):
    """The actions and extras for a group's lanes, as NumPy arrays `[lanes, ...]`."""

    action: np.ndarray
    extras: dict[str, Nest]


class Player:
    """A policy that plays in `copies` copies of a game. A lane's recurrent state advances only when that lane acts."""

    def __init__(self, policy: Policy, views: Views, copies: int) -> None:
        self.policy = policy
        self.several = len(views) > 1
        self.states = {name: self.member(name).initial_state(copies * view.width) for name, view in views.items()}

    def member(self, name: str) -> Policy:
        """The part of the policy that controls the group `name`."""
        return self.policy.group(name) if self.several else self.policy

    def choose(self, rows: Mapping[str, GroupRows], acting: LaneMasks, explore: bool) -> dict[str, PlayerDecision]:
        """Actions for every lane. Only those of the `acting` lanes are used."""
        obs = {name: each.obs for name, each in rows.items()}
        if self.several:
            recurrent = any(state is not None for state in self.states.values())
            decisions = self.policy.act_in_groups(obs, self.states if recurrent else None, explore)
        else:
            decisions = {name: self.policy.act(obs[name], self.states[name], explore) for name in obs}
        choices = {}
        for name, (action, extras, next_state) in decisions.items():
            state = self.states[name]
            if state is not None:
                if self.member(name).stores_state:
                    extras |= {"state": state, "next_state": next_state}
                self.states[name] = nest.where(acting[name], next_state, state)
            choices[name] = PlayerDecision(*transfer.download((action, extras)))
            for path, leaf in nest.named_leaves({"action": choices[name].action, **choices[name].extras}):
                if leaf.shape[:1] != acting[name].shape:
                    rows_wanted = f"a row for each of the {len(acting[name])} observations that it got"
                    raise RunError(f"act() gave {path} of shape {list(leaf.shape)}; expected {rows_wanted}")
        return choices

    def restart(self, ended: LaneMasks) -> None:
        """Reset the recurrent states of the lanes whose episodes have `ended`."""
        for name, state in self.states.items():
            if state is not None:
                self.states[name] = self.member(name).restart(state, ended[name])

    def load_states(self, saved: State) -> None:
        """Load saved recurrent `states` onto the policy's device."""
        self.states = nest.apply(lambda like, leaf: leaf.to(like, copy=True), self.states, saved)


class RandomPlayer:
    """Chooses uniformly among the legal actions. Its seed comes from NumPy's global generator."""

    def __init__(self, views: Views) -> None:
        self.spaces = {name: copy.deepcopy(view.action_space) for name, view in views.items()}
        for space in self.spaces.values():
            space.seed(int(np.random.randint(2**31)))

    def choose(self, rows: Mapping[str, GroupRows], acting: LaneMasks, explore: bool) -> dict[str, PlayerDecision]:
        """Actions for the `acting` lanes, and zeros for the others."""
        choices = {}
        for name, space in self.spaces.items():
            obs = rows[name].obs
            masks = obs.get(MASK) if type(obs) is dict else None
            action = np.zeros((len(acting[name]), *(space.shape or ())), space.dtype)
            for lane in np.flatnonzero(acting[name]):
                action[lane] = sample(space, None if masks is None else masks[lane])
            choices[name] = PlayerDecision(action, {})
        return choices

    def restart(self, ended: LaneMasks) -> None:
        """Nothing to do: it has no state."""
