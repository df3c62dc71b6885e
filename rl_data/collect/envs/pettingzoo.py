"""Adapts PettingZoo's parallel and turn-based environments to `Reports`, and finds each agent's episode ends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from functools import partial, reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_data import nest_core as nest
from rl_data.collect.envs import results
from rl_data.collect.envs.agent_groups import MASK, AgentGroups, Reports, Space, placeholder
from rl_data.collect.envs.info import SUCCESS_KEYS, Info
from rl_data.collect.spaces import ARRAY_SPACES, leaf_spaces, limits
from rl_data.collect.wrappers import flat_mask
from rl_data.conversion import BOOL, FLOAT, UNNUMBERED, DataError, as_numbers, convert
from rl_data.nest_core import Nest
from rl_data.settings import SettingError

Game = Any  # PettingZoo's own object. The package is optional, so its types cannot be imported.
_fit = partial(convert, lane=UNNUMBERED)
_MASKABLE = (spaces.Discrete, spaces.MultiDiscrete)


class _PettingZooAdapter(gym.Env[Nest, np.ndarray], ABC):
    """What both kinds share. An episode lasts until no agent is left.

    Each reset seeds the game from `np_random`, so a resume that restores that generator repeats the episode.
    """

    observation_space: Reports
    turn_based: bool

    def __init__(self, game: Game, agent_groups: AgentGroups) -> None:
        self.game = game
        self.unwrapped_game = game.unwrapped  # An attribute, so that a resume's fingerprints cover the game.
        self.metadata = dict(getattr(game, "metadata", {}))
        self.render_mode = getattr(game, "render_mode", None)
        self._defaults = agent_groups.info
        if not getattr(game, "possible_agents", None):
            raise SettingError("env has no possible_agents: each agent needs a lane, so all must be known at the start")
        # Only a reset shows whether masks come in `info`, and the shape of an undeclared state.
        masks_in_info = any(MASK in (info or {}) for info in self._restart(0).values())
        own = {agent: (game.observation_space(agent), game.action_space(agent)) for agent in game.possible_agents}
        self._masked = {agent for agent, pair in own.items() if masks_in_info and _lacks_mask(*pair)}
        self._parts = {agent: leaf_spaces(observation_space) for agent, (observation_space, _) in own.items()}
        given = {agent: (_with_mask(*pair), pair[1]) if agent in self._masked else pair for agent, pair in own.items()}
        self._limits = {agent: limits(*pair) for agent, pair in given.items()}
        state = self._state_space() if agent_groups.global_state else None
        self.observation_space = reports = Reports(given, agent_groups, state, self.turn_based)
        self.action_space = reports.actions
        self._rows = {
            agent: (name, row) for name, group in reports.groups.items() for row, agent in enumerate(group.agents)
        }
        self._empty_report = placeholder(reports)
        self._open: dict[Hashable, Nest] = {}  # For each agent with an open transition, the report that it acted on.
        self._begin_report()

    @property
    def unwrapped(self) -> Game:
        """The game without its wrappers. `VectorEnvPatch` uses it to notice one object that is used twice."""
        return self.unwrapped_game

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        """As `gymnasium.Env.reset`."""
        super().reset(seed=seed)
        self._open = {}
        self._begin_report()
        self._restart(int(self.np_random.integers(2**31)))
        self._read_state()
        self._find_turn()
        if not self._open:
            raise DataError("env has no agent that can act after its reset")
        return self._report, {}

    def step(self, action: np.ndarray) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        """Take the flat `action`. The reward is the sum over all agents. The end of the game is flagged `truncated`."""
        actions = {agent: self._action_of(agent, action) for agent in self._acting}
        self._begin_report()
        is_over = self._play(actions)
        reward = sum(float(group["reward"].sum()) for group in self._report["groups"].values())
        return self._report, reward, False, is_over, self._info

    def has_wrapper_attr(self, name: str) -> bool:
        """Whether the game has the attribute `name`."""
        return hasattr(self.game, name) or hasattr(self.unwrapped_game, name)

    def get_wrapper_attr(self, name: str) -> Any:
        """The game's attribute `name`. PettingZoo's wrappers do not all pass attributes on."""
        return getattr(self.game if hasattr(self.game, name) else self.unwrapped_game, name)

    def render(self) -> Any:
        """The game's own rendering."""
        return self.game.render()

    def close(self) -> None:
        """Close the game."""
        self.game.close()

    @abstractmethod
    def _restart(self, seed: int) -> Mapping[Hashable, Info]:
        """Reset the game, and return each agent's `info`."""

    @abstractmethod
    def _find_turn(self) -> None:
        """Report which agents act next."""

    @abstractmethod
    def _play(self, actions: dict[Hashable, Any]) -> bool:
        """Step the game and report the results. Returns True if no agent is left."""

    def _begin_report(self) -> None:
        self._report: Nest = nest.copy(self._empty_report)
        self._acting: list[Hashable] = []
        self._info: dict[str, Any] = {}

    def _report_obs(self, agent: Hashable, obs: Nest, info: Info) -> None:
        """Report the observation of `agent`. If `obs` is None, repeat the one that it last acted on."""
        name, row = self._row_of(agent)
        shown = self._report["groups"][name]["obs"]
        if obs is None:
            obs = nest.apply(lambda leaf: leaf[row], self._open[agent]["groups"][name]["obs"])
        else:
            obs = results.convert_observation(self._parts[agent], obs, (), UNNUMBERED, f"the observation of {agent}")
            if agent in self._masked:
                mask = shown[MASK][row] if info.get(MASK) is None else flat_mask(info[MASK])
                mask = _fit(f"the {MASK} of {agent}", mask, shown[MASK].shape[1:], shown[MASK].dtype)
                obs = {**(obs if type(obs) is dict else {"observation": obs}), MASK: mask}
        nest.apply(lambda leaf, value: leaf.__setitem__(row, value), shown, obs)

    def _open_transition(self, agent: Hashable) -> None:
        """Report that `agent` must act on its reported observation, which opens a transition."""
        name, row = self._row_of(agent)
        group = self._report["groups"][name]
        if type(group["obs"]) is dict and MASK in group["obs"]:
            choices = self._limits[agent].choices
            starts = [0] if choices is None or len(choices) == 1 else choices.cumsum() - choices
            if 0 in np.logical_or.reduceat(group["obs"][MASK][row].ravel(), starts).tobytes():
                raise DataError(f"the {MASK} of {agent} allows no action, though it must act")
        self._check_ranges(agent, group["obs"], row)
        group["acts"][row] = True
        self._acting.append(agent)
        self._open[agent] = self._report

    def _close_transition(self, agent: Hashable, reward: object, terminated: bool, truncated: bool, info: Info) -> None:
        """Report the end of the open transition of `agent`. Report its next observation first."""
        name, row = self._row_of(agent)
        group = self._report["groups"][name]
        del self._open[agent]
        group["closes"][row] = True
        self._report_reward(agent, reward)
        group["terminated"][row] = terminated
        group["truncated"][row] = truncated
        obs = group["obs"]
        if terminated:  # Nothing bootstraps from it, but 0 times NaN would still spoil a loss.
            for leaf in nest.leaves(obs):
                leaf[row] = np.where(np.isfinite(leaf[row]), leaf[row], 0)
        elif truncated:  # Any other observation is checked when the agent acts on it.
            self._check_ranges(agent, obs, row)
        if (terminated or truncated) and type(obs) is dict and MASK in obs and not obs[MASK][row].any():
            obs[MASK][row] = 1  # A value is a maximum or mean over the legal actions, so some must be legal.
        for key, default in self._defaults.items():
            given = info.get(key)
            group["info"][key][row] = default or 0 if given is None else _number(f"info[{key!r}] of {agent}", given)
        self._report_info_keys(info)

    def _check_ranges(self, agent: Hashable, obs: Nest, row: int) -> None:
        for keys, (low, high, space) in self._limits[agent].obs:
            value = reduce(getitem, keys, obs)[row]
            if 1 in ((value < low) | (value > high)).tobytes():
                raise DataError(f"the observation of {agent} is {value}; expected one in {space}")

    def _report_reward(self, agent: Hashable, reward: object) -> None:
        name, row = self._row_of(agent)
        self._report["groups"][name]["reward"][row] = _number(f"the reward of {agent}", reward)

    def _report_info_keys(self, info: Info) -> None:
        """Fill the game's own `info`: which keys the agents have, and whether any agent has succeeded."""
        for key, value in info.items():
            if key in SUCCESS_KEYS and np.size(value) == 1:
                self._info[key] = self._info.get(key, False) or bool(value)
            else:
                self._info[key] = True

    def _row_of(self, agent: Hashable) -> tuple[str, int]:
        """The group of `agent`, and its row in that group."""
        if agent not in self._rows:
            raise DataError(f"env has the agent {agent!r}, which is not among its possible_agents")
        return self._rows[agent]

    def _action_of(self, agent: Hashable, flat: np.ndarray) -> Any:
        name, row = self._rows[agent]
        group = self.observation_space.groups[name]
        space = group.action_space
        return flat[group.part].reshape(len(group.agents), *(space.shape or ())).astype(space.dtype)[row]

    def _read_state(self) -> None:
        if (space := self.observation_space.state) is not None:
            self._report["state"][...] = _fit("state()", self.game.state(), space.shape or (), np.dtype(space.dtype))

    def _state_space(self) -> Space:
        try:
            state = self.game.state()
        except NotImplementedError:
            raise SettingError("global_state needs env's state(), which it does not implement") from None
        declared = getattr(self.game, "state_space", None)
        if isinstance(declared, ARRAY_SPACES):
            return declared
        return spaces.Box(-np.inf, np.inf, as_numbers("state()", state).shape)


class ParallelAdapter(_PettingZooAdapter):
    """A `ParallelEnv`, in which all present agents act at every step."""

    turn_based = False

    def _restart(self, seed: int) -> Mapping[Hashable, Info]:
        self._first = results.unpack_reset(self.game.reset(seed=seed))
        return self._first[1] or {}

    def _find_turn(self) -> None:
        obs, infos = self._first
        for agent in self.game.agents:
            if obs.get(agent) is not None:
                self._report_obs(agent, obs[agent], (infos or {}).get(agent) or {})
                self._open_transition(agent)

    def _play(self, actions: dict[Hashable, Any]) -> bool:
        # The environment gets a copy of the dict, because it may remove entries.
        obs, rewards, terminations, truncations, infos = results.unpack_step(self.game.step(dict(actions)))
        self._read_state()
        for agent in (self._rows.keys() - actions.keys()) & rewards.keys():
            self._report_reward(agent, 0.0 if rewards[agent] is None else rewards[agent])
        listed = set(self.game.agents)
        for agent in dict.fromkeys([*actions, *self.game.agents]):
            seen = obs.get(agent)
            info = infos.get(agent) or {}
            terminated = _flag("terminated", agent, terminations.get(agent))
            truncated = _flag("truncated", agent, truncations.get(agent))
            continues = agent in listed and not (terminated or truncated)
            if agent in actions:
                if continues and seen is None:
                    raise DataError(f"step() gave no observation for {agent}, which is still among env.agents")
                self._report_obs(agent, seen, info)
                vanished = not (continues or terminated)
                self._close_transition(agent, rewards.get(agent, 0.0), terminated, truncated or vanished, info)
            elif continues and seen is not None:
                self._report_obs(agent, seen, info)
            else:
                continue
            if continues:
                self._open_transition(agent)
        return not self._open


class AECAdapter(_PettingZooAdapter):
    """A turn-based `AECEnv`. A step is one move, and a player's transition ends at its next turn."""

    turn_based = True

    def _restart(self, seed: int) -> Mapping[Hashable, Info]:
        self.game.reset(seed=seed)
        # The rewards since each player's turn. `last()` gives them too, but not for a player that vanishes.
        self._rewards_since_turn: dict[Hashable, float] = {}
        infos: Mapping[Hashable, Info] = self.game.infos
        return infos

    def _play(self, actions: dict[Hashable, Any]) -> bool:
        for agent, action in actions.items():  # One action, or none if a respawned player's first turn was put off.
            self._rewards_since_turn[agent] = 0.0
            self._move(action)
        self._read_state()
        self._find_turn()
        return not self.game.agents

    def _move(self, action: object) -> None:
        self.game.step(action)
        for earner, reward in self.game.rewards.items():
            if earner in self._open:
                self._rewards_since_turn[earner] += _number(f"the reward of {earner}", reward)

    def _find_turn(self) -> None:
        """Advance to the next living player. PettingZoo gives each finished player one more turn, which takes None."""
        game = self.game
        ended = self._close_vanished()
        removed: set[Hashable] = set()
        while game.agents:
            agent = game.agent_selection
            obs, reward, terminated, truncated, info = game.last()
            terminated = _flag("terminated", agent, terminated)
            truncated = _flag("truncated", agent, truncated)
            alive = not (terminated or truncated)
            if alive and agent in ended:
                return  # It respawned. Its row holds the end of its last episode, so it acts in the next report.
            if alive and obs is None:
                raise DataError(f"last() gave no observation for {agent}, whose turn it is")
            if alive or agent in self._open:
                self._report_obs(agent, obs, info or {})
            if agent in self._open:
                self._close_transition(agent, self._checked_reward(agent, reward), terminated, truncated, info or {})
                ended.add(agent)
            elif agent not in ended:
                self._report_reward(agent, reward)  # Paid before its first move, as when the others fold in poker.
            if alive:
                return self._open_transition(agent)
            if agent in removed:
                raise DataError(f"{agent} has ended, but step(None) does not take it out of env.agents")
            removed.add(agent)
            self._move(None)
            ended |= self._close_vanished()

    def _checked_reward(self, agent: Hashable, given: object) -> float:
        """The reward that `last()` gave, once it is known to equal the sum of `env.rewards` since the agent's turn."""
        reward = _number(f"the reward of {agent}", given)
        total = self._rewards_since_turn[agent]
        if not math.isclose(reward, total, rel_tol=1e-4, abs_tol=1e-4):
            raise DataError(
                f"last() gives {agent} the reward {reward:g}, but the sum of env.rewards since its turn is "
                f"{total:g}. In step(), set _cumulative_rewards[agent] = 0 for the agent that moves, set "
                "every agent's entry of rewards, and call _accumulate_rewards(). pettingzoo.test.api_test checks this"
            )
        return reward

    def _close_vanished(self) -> set[Hashable]:
        """End the open transitions of agents that left `env.agents` without a last turn, and return those agents."""
        game = self.game
        vanished = self._open.keys() - set(game.agents)
        for agent in vanished:
            terminated = _flag("terminated", agent, game.terminations.get(agent))
            self._report_obs(agent, None, {})
            self._close_transition(agent, self._rewards_since_turn[agent], terminated, not terminated, {})
        return vanished


def _number(name: str, value: object) -> float:
    if isinstance(value, (int, np.integer)) and float(value) != int(value):
        raise DataError(f"{name} is {value}, which is too large to be stored exactly as a float64")
    return float(value if isinstance(value, (float, int)) else _fit(name, value, (), FLOAT))


def _flag(name: str, agent: Hashable, value: object) -> bool:
    return bool(value if value is None or type(value) is bool else _fit(f"{name} of {agent}", value, (), BOOL))


def _lacks_mask(observation_space: Space, action_space: Space) -> bool:
    return isinstance(action_space, _MASKABLE) and not (
        isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces
    )


def _with_mask(observation_space: Space, action_space: Space) -> spaces.Dict:
    parts = (
        observation_space.spaces if isinstance(observation_space, spaces.Dict) else {"observation": observation_space}
    )
    return spaces.Dict([*parts.items(), (MASK, spaces.MultiBinary(spaces.flatdim(action_space)))])
