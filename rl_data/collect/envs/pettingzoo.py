"""PettingZoo's two kinds of environment, each as one that gives `Reports`. Here each agent's boundaries are found."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_data import nest_core as nest
from rl_data.collect.envs import intake
from rl_data.collect.envs.agent_groups import MASK, AgentGroups, Reports, Space, blank
from rl_data.collect.envs.info import SUCCESS_KEYS, Info
from rl_data.collect.envs.intake import BOOL, FLOAT, EnvError
from rl_data.collect.spaces import ARRAY_SPACES, leaf_spaces
from rl_data.collect.wrappers import flat_mask
from rl_data.nest_core import Nest
from rl_data.settings import SettingError

Game = Any  # PettingZoo's own object. It is an extra, so its types are not at hand.
_fit = partial(intake.fit, lane=intake.UNNUMBERED)
_MASKABLE = (spaces.Discrete, spaces.MultiDiscrete)


class _Reporter(gym.Env[Nest, np.ndarray], ABC):
    """An episode lasts until no agent is left. Its seed is from `np_random`, which a resume restores."""

    observation_space: Reports
    in_turns: bool

    def __init__(self, game: Game, lineup: AgentGroups) -> None:
        self.game = game
        self.bare = game.unwrapped  # An attribute, so that a resume's check looks into it.
        self.metadata = dict(getattr(game, "metadata", {}))
        self.render_mode = getattr(game, "render_mode", None)
        self._defaults = lineup.info
        if not getattr(game, "possible_agents", None):
            raise SettingError("env has no possible_agents: each agent needs a lane, so all must be known at the start")
        # Only a reset shows where masks are given, and the shape of a state that is not declared.
        masks_in_info = any(MASK in (info or {}) for info in self._restart(0).values())
        own = {agent: (game.observation_space(agent), game.action_space(agent)) for agent in game.possible_agents}
        self._masked = {agent for agent, pair in own.items() if masks_in_info and _lacks_mask(*pair)}
        self._parts = {agent: leaf_spaces(sees) for agent, (sees, _) in own.items()}
        given = {agent: (_with_mask(*pair), pair[1]) if agent in self._masked else pair for agent, pair in own.items()}
        state = self._state_space() if lineup.global_state else None
        self.observation_space = reports = Reports(given, lineup, state, self.in_turns)
        self.action_space = reports.actions
        self._places = {
            agent: (name, row) for name, group in reports.groups.items() for row, agent in enumerate(group.agents)
        }
        self._blank = blank(reports)
        self._open: dict[Hashable, Nest] = {}  # Who waits for an outcome, and the report that it acted on.
        self._begin_report()

    @property
    def unwrapped(self) -> Game:
        """The game without its wrappers, by which one that is used twice is known."""
        return self.bare

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        """As `gymnasium.Env.reset`."""
        super().reset(seed=seed)
        self._open = {}
        self._begin_report()
        self._restart(int(self.np_random.integers(2**31)))
        self._read_state()
        self._find_turn()
        if not self._open:
            raise EnvError("env has no agent that can act after its reset")
        return self._report, {}

    def step(self, action: np.ndarray) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        """Take the flat `action`. The reward is that of all agents, and the end of the game comes as `truncated`."""
        actions = {agent: self._action_of(agent, action) for agent in self._acting}
        self._begin_report()
        is_over = self._play(actions)
        reward = sum(float(group["reward"].sum()) for group in self._report["groups"].values())
        return self._report, reward, False, is_over, self._info

    def render(self) -> Any:
        """The game's own picture."""
        return self.game.render()

    def close(self) -> None:
        """Close the game."""
        self.game.close()

    @abstractmethod
    def _restart(self, seed: int) -> Mapping[Hashable, Info]:
        """Reset the game, and give each agent's `info`."""

    @abstractmethod
    def _find_turn(self) -> None:
        """Report who acts first."""

    @abstractmethod
    def _play(self, actions: dict[Hashable, Any]) -> bool:
        """Take the actions, and report what came of them. True if no agent is left."""

    def _begin_report(self) -> None:
        self._report: Nest = nest.copy(self._blank)
        self._acting: list[Hashable] = []
        self._info: dict[str, Any] = {}

    def _show(self, agent: Hashable, obs: Nest, info: Info) -> None:
        """Report what `agent` sees. With None, that is what it last acted on."""
        name, row = self._place(agent)
        shown = self._report["groups"][name]["obs"]
        if obs is None:
            obs = nest.apply(lambda leaf: leaf[row], self._open[agent]["groups"][name]["obs"])
        else:
            obs = intake.fit_observation(self._parts[agent], obs, (), intake.UNNUMBERED, f"the observation of {agent}")
            if agent in self._masked:
                mask = shown[MASK][row] if info.get(MASK) is None else flat_mask(info[MASK])
                mask = _fit(f"the {MASK} of {agent}", mask, shown[MASK].shape[1:], shown[MASK].dtype)
                obs = {**(obs if type(obs) is dict else {"observation": obs}), MASK: mask}
        nest.apply(lambda leaf, value: leaf.__setitem__(row, value), shown, obs)

    def _invite(self, agent: Hashable) -> None:
        """Report that `agent` must act on what it is shown."""
        name, row = self._place(agent)
        group = self._report["groups"][name]
        if type(group["obs"]) is dict and MASK in group["obs"] and not group["obs"][MASK][row].any():
            raise EnvError(f"the {MASK} of {agent} allows no action, though it must act")
        group["acts"][row] = True
        self._acting.append(agent)
        self._open[agent] = self._report

    def _close(self, agent: Hashable, reward: object, terminated: bool, truncated: bool, info: Info) -> None:
        """Report the outcome of the latest action of `agent`, after which it has been shown what it sees."""
        name, row = self._place(agent)
        group = self._report["groups"][name]
        del self._open[agent]
        group["closes"][row] = True
        self._pay(agent, reward)
        group["terminated"][row] = terminated
        group["truncated"][row] = truncated
        obs = group["obs"]
        if terminated:  # Nothing bootstraps from it, but 0 times NaN would still spoil a loss.
            for leaf in nest.leaves(obs):
                leaf[row] = np.where(np.isfinite(leaf[row]), leaf[row], 0)
        if (terminated or truncated) and type(obs) is dict and MASK in obs and not obs[MASK][row].any():
            obs[MASK][row] = 1  # A value is a maximum or a mean over the legal actions, and there must be some.
        for key, default in self._defaults.items():
            given = info.get(key)
            group["info"][key][row] = default or 0 if given is None else _number(f"info[{key!r}] of {agent}", given)
        self._note(info)

    def _pay(self, agent: Hashable, reward: object) -> None:
        name, row = self._place(agent)
        self._report["groups"][name]["reward"][row] = _number(f"the reward of {agent}", reward)

    def _note(self, info: Info) -> None:
        """The copy's own `info` shows which entries exist, and whether any agent has succeeded."""
        for key, value in info.items():
            if key in SUCCESS_KEYS and np.size(value) == 1:
                self._info[key] = self._info.get(key, False) or bool(value)
            else:
                self._info[key] = True

    def _place(self, agent: Hashable) -> tuple[str, int]:
        if agent not in self._places:
            raise EnvError(f"env has the agent {agent!r}, which is not among its possible_agents")
        return self._places[agent]

    def _action_of(self, agent: Hashable, flat: np.ndarray) -> Any:
        name, row = self._places[agent]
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
        return spaces.Box(-np.inf, np.inf, intake.as_numbers("state()", state).shape)


class ParallelAdapter(_Reporter):
    """A `ParallelEnv`."""

    in_turns = False

    def _restart(self, seed: int) -> Mapping[Hashable, Info]:
        self._first = intake.unpack_reset(self.game.reset(seed=seed))
        return self._first[1] or {}

    def _find_turn(self) -> None:
        obs, infos = self._first
        for agent in self.game.agents:
            if obs.get(agent) is not None:
                self._show(agent, obs[agent], (infos or {}).get(agent) or {})
                self._invite(agent)

    def _play(self, actions: dict[Hashable, Any]) -> bool:
        # The environment gets a copy of the dict, because it may remove entries.
        obs, rewards, terminations, truncations, infos = intake.unpack_step(self.game.step(dict(actions)))
        self._read_state()
        for agent in (self._places.keys() - actions.keys()) & rewards.keys():
            self._pay(agent, 0.0 if rewards[agent] is None else rewards[agent])
        listed = set(self.game.agents)
        for agent in dict.fromkeys([*actions, *self.game.agents]):
            seen = obs.get(agent)
            info = infos.get(agent) or {}
            terminated = _flag("terminated", agent, terminations.get(agent))
            truncated = _flag("truncated", agent, truncations.get(agent))
            goes_on = agent in listed and not (terminated or truncated)
            if agent in actions:
                if goes_on and seen is None:
                    raise EnvError(f"step() gave no observation for {agent}, which is still among env.agents")
                self._show(agent, seen, info)
                vanished = not (goes_on or terminated)
                self._close(agent, rewards.get(agent, 0.0), terminated, truncated or vanished, info)
            elif goes_on and seen is not None:
                self._show(agent, seen, info)
            else:
                continue
            if goes_on:
                self._invite(agent)
        return not self._open


class AECAdapter(_Reporter):
    """An `AECEnv`. A step is one move, and a player's transition closes when its next turn comes."""

    in_turns = True

    def _restart(self, seed: int) -> Mapping[Hashable, Info]:
        self.game.reset(seed=seed)
        # The rewards since each player's turn. `last` should give the same, but gives none to one that vanishes.
        self._earned: dict[Hashable, float] = {}
        infos: Mapping[Hashable, Info] = self.game.infos
        return infos

    def _play(self, actions: dict[Hashable, Any]) -> bool:
        for agent, action in actions.items():  # One, or none after a player was born again.
            self._earned[agent] = 0.0
            self._move(action)
        self._read_state()
        self._find_turn()
        return not self.game.agents

    def _move(self, action: object) -> None:
        self.game.step(action)
        for earner, reward in self.game.rewards.items():
            if earner in self._open:
                self._earned[earner] += _number(f"the reward of {earner}", reward)

    def _find_turn(self) -> None:
        """Go past the turns of the dead, which take None and make no step, to that of a living player."""
        game = self.game
        ended = self._close_vanished()
        buried: set[Hashable] = set()
        while game.agents:
            agent = game.agent_selection
            obs, reward, terminated, truncated, info = game.last()
            terminated = _flag("terminated", agent, terminated)
            truncated = _flag("truncated", agent, truncated)
            alive = not (terminated or truncated)
            if alive and agent in ended:
                return  # Its row holds the last episode's end, so its first turn waits for the next report.
            if alive and obs is None:
                raise EnvError(f"last() gave no observation for {agent}, whose turn it is")
            if alive or agent in self._open:
                self._show(agent, obs, info or {})
            if agent in self._open:
                self._close(agent, self._checked(agent, reward), terminated, truncated, info or {})
                ended.add(agent)
            elif agent not in ended:
                self._pay(agent, reward)  # It has not moved yet, like a poker player to whom the others fold.
            if alive:
                return self._invite(agent)
            if agent in buried:
                raise EnvError(f"{agent} has ended, but step(None) does not take it out of env.agents")
            buried.add(agent)
            self._move(None)
            ended |= self._close_vanished()

    def _checked(self, agent: Hashable, given: object) -> float:
        reward = _number(f"the reward of {agent}", given)
        if not math.isclose(reward, self._earned[agent], rel_tol=1e-4, abs_tol=1e-4):
            raise EnvError(
                f"last() gives {agent} the reward {reward:g}, but the sum of env.rewards since its turn is "
                f"{self._earned[agent]:g}. In step(), set _cumulative_rewards[agent] = 0 for the agent that moves, set "
                "every agent's entry of rewards, and call _accumulate_rewards(). pettingzoo.test.api_test checks this"
            )
        return reward

    def _close_vanished(self) -> set[Hashable]:
        game = self.game
        vanished = self._open.keys() - set(game.agents)
        for agent in vanished:
            terminated = _flag("terminated", agent, game.terminations.get(agent))
            self._show(agent, None, {})
            self._close(agent, self._earned[agent], terminated, not terminated, {})
        return vanished


def _number(name: str, value: object) -> float:
    return float(value if isinstance(value, (float, int)) else _fit(name, value, (), FLOAT))


def _flag(name: str, agent: Hashable, value: object) -> bool:
    return bool(value if value is None or type(value) is bool else _fit(f"{name} of {agent}", value, (), BOOL))


def _lacks_mask(sees: Space, does: Space) -> bool:
    return isinstance(does, _MASKABLE) and not (isinstance(sees, spaces.Dict) and MASK in sees.spaces)


def _with_mask(sees: Space, does: Space) -> spaces.Dict:
    parts = sees.spaces if isinstance(sees, spaces.Dict) else {"observation": sees}
    return spaces.Dict([*parts.items(), (MASK, spaces.MultiBinary(spaces.flatdim(does)))])
