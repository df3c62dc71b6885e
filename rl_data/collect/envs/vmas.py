"""Adapts VMAS, a batched multi-agent simulator, to a vector environment whose observations are `Reports`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl_data import nest, transfer
from rl_data.collect.envs.agent_groups import AgentGroups, Reports, placeholder
from rl_data.collect.spaces import converted
from rl_data.conversion import FLOAT, convert
from rl_data.nest import Nest

_SWAPS_GENERATORS = "VMAS swaps the global random generators in each call, which is unsafe in a background thread"


class Vmas(VectorEnv[Nest, np.ndarray, np.ndarray]):
    """All agents act at every step, and end together. The global state is their observations, concatenated."""

    single_observation_space: Reports

    def __init__(self, simulator: Any, agent_groups: AgentGroups) -> None:
        self.simulator = simulator
        simulator.terminated_truncated = True  # Otherwise a time limit is reported as a termination.
        self.num_envs = simulator.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self._defaults = agent_groups.info
        self._names = [agent.name for agent in simulator.agents]
        self._random_state = list(simulator.vmas_random_state)
        observation_spaces = self._by_agent(simulator.observation_space.spaces)
        action_spaces = self._by_agent(simulator.action_space.spaces)
        agents = {name: (converted(observation_spaces[name]), converted(action_spaces[name])) for name in self._names}
        size = sum(spaces.flatdim(space) for space, _ in agents.values())
        state = spaces.Box(-np.inf, np.inf, (size,)) if agent_groups.global_state else None
        self.single_observation_space = reports = Reports(agents, agent_groups, state, turn_based=False)
        reports.refuses_threads = _SWAPS_GENERATORS
        self.single_action_space = reports.actions
        self.observation_space = batch_space(reports, self.num_envs)
        self.action_space = batch_space(reports.actions, self.num_envs)
        self._empty_report = nest.apply(lambda leaf: np.repeat(leaf[None], self.num_envs, 0), placeholder(reports))
        self._latest_report = self._empty_report  # A partial reset repeats it for the other worlds.

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        """Start a new episode in every world, or only in those of `options["reset_mask"]`."""
        ended = np.ones(self.num_envs, bool) if options is None else options["reset_mask"]
        with self._own_randomness():
            if ended.all():
                obs = self.simulator.reset(seed=seed)
            else:
                *others, last = np.flatnonzero(ended).tolist()
                for world in others:
                    self.simulator.reset_at(world, return_observations=False)
                obs = self.simulator.reset_at(last)
        report = self._report(transfer.download(obs))
        for group in report["groups"].values():
            group["acts"][:] = True
        return nest.where(ended, report, self._latest_report), {}

    def step(self, actions: np.ndarray) -> tuple[Nest, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Take the flat `actions`, `[num_envs, width]`."""
        groups = self.single_observation_space.groups
        given: dict[object, torch.Tensor] = {}
        for group in groups.values():
            own = actions[:, group.part].reshape(self.num_envs, len(group.agents), -1).astype(group.action_space.dtype)
            given |= dict(zip(group.agents, nest.to_device(own, self.simulator.device).unbind(1), strict=True))
        with self._own_randomness(), torch.no_grad():
            *results, infos = self.simulator.step([given[name] for name in self._names])
        infos = self._by_agent(infos)
        asked = {name: {key: info[key] for key in self._defaults if key in info} for name, info in infos.items()}
        obs, rewards, terminated, truncated, asked = transfer.download((*results, asked))
        rewards = self._by_agent(rewards)
        ended = terminated | truncated
        self._latest_report = report = self._report(obs)
        for name, group in groups.items():
            rows = report["groups"][name]
            rows["acts"][:] = ~ended[:, None]
            rows["closes"][:] = True
            rows["terminated"][:] = terminated[:, None]
            rows["truncated"][:] = truncated[:, None]
            for row, agent in enumerate(group.agents):
                rows["reward"][:, row] = self._numbers(f"the reward of {agent}", rewards[agent])
                for key, default in self._defaults.items():
                    entry = asked[agent].get(key, np.full(self.num_envs, default or 0))
                    rows["info"][key][:, row] = self._numbers(f"info[{key!r}] of {agent}", entry)
        reward = np.sum([rows["reward"].sum(1) for rows in report["groups"].values()], axis=0)
        exists = np.ones(self.num_envs, bool)
        return report, reward, terminated, truncated, {key: exists for info in asked.values() for key in info}

    def render(self) -> tuple[Any, ...]:
        """A picture of the first world."""
        with self._own_randomness():
            return (self.simulator.render("rgb_array"),)

    def _report(self, obs: Nest) -> Nest:
        obs = self._by_agent(obs)
        reports = self.single_observation_space
        report = nest.copy(self._empty_report)
        for name, group in reports.groups.items():
            members = [obs[agent] for agent in group.agents]
            report["groups"][name]["obs"] = nest.apply(lambda *leaves: np.stack(leaves, 1), *members)
        if reports.state is not None:
            report["state"] = np.concatenate([leaf.reshape(self.num_envs, -1) for leaf in nest.leaves(obs)], 1)
        return report

    def _by_agent(self, values: Any) -> dict[Any, Any]:
        """VMAS's results as a dict by agent. By default they are a list."""
        return dict(values) if self.simulator.dict_spaces else dict(zip(self._names, values, strict=True))

    def _numbers(self, name: str, values: object) -> np.ndarray:
        return convert(name, values, (self.num_envs,), FLOAT)

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Give this instance its own random state. VMAS shares one among all, so evaluation would affect training."""
        shared = self.simulator.vmas_random_state
        shared[:] = self._random_state
        yield
        self._random_state = list(shared)
