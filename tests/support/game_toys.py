"""PettingZoo environments that keep a diary for each agent, as the reference for what is stored. They share no code
with the package."""

from dataclasses import dataclass

import lightning as L
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from rl_data import nest

FATES = "terminated", "truncated", "both", "vanishes", "vanishes unseen"


@dataclass
class Step:
    obs: tuple
    state: tuple
    action: int
    reward: float = 0.0
    cost: float = 0.0
    next_obs: tuple | None = None
    next_state: tuple | None = None
    terminated: bool = False
    truncated: bool = False

    @property
    def ends(self):
        return self.terminated or self.truncated


class DiaryGame:
    """The base of the games. Agent i observes (episode, i, t), and the global state is (episode, t).

    `lives` collects one list of steps for each agent's episode.
    """

    metadata = {"name": "cast"}  # noqa: RUF012
    state_space = spaces.Box(0, np.inf, (2,))

    def __init__(self, agents=3, death=0.15, birth=0.2, limit=9, lives=None):
        self.possible_agents = [f"agent_{i}" for i in range(agents)]
        self.death, self.birth, self.limit = death, birth, limit
        self.keep = (lambda life: None) if lives is None else (lambda life: lives.append(life))

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (3,))

    def action_space(self, agent):
        return spaces.Discrete(4)

    def begin(self, seed):
        self.rng, self.t, self.life, self.agents = np.random.default_rng(seed), 0, {}, []
        self.episode = seed % 2**23
        for agent in self.possible_agents:
            if self.rng.random() < 0.7:
                self.admit(agent)
        if not self.agents:
            self.admit(self.possible_agents[-1])

    def admit(self, agent):
        self.agents.append(agent)
        self.life[agent] = []
        self.keep(self.life[agent])

    def newborn(self):
        absent = [agent for agent in self.possible_agents if agent not in self.agents]
        return [agent for agent in absent if self.t < self.limit and self.rng.random() < self.birth]

    def fate(self):
        if self.rng.random() < self.death:
            return FATES[self.rng.integers(len(FATES))]
        return "truncated" if self.t >= self.limit else None

    def observe(self, agent):
        return np.array([self.episode, self.possible_agents.index(agent), self.t], np.float32)

    def state(self):
        return np.array([self.episode, self.t], np.float32)

    def acted(self, agent, action):
        self.life[agent].append(Step(tuple(self.observe(agent)), tuple(self.state()), int(action)))

    def saw(self, agent, fate=None):
        """The outcome of the agent's latest step."""
        if self.life[agent] and (step := self.life[agent][-1]).next_obs is None:
            step.next_obs = step.obs if fate == "vanishes unseen" else tuple(self.observe(agent))
            step.next_state = tuple(self.state())
            step.terminated = fate in ("terminated", "both")
            step.truncated = fate not in (None, "terminated")


class Crowd(DiaryGame, ParallelEnv):
    """A parallel game in which agents terminate, vanish and join at random."""

    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        for agent, action in actions.items():
            self.acted(agent, action)
        self.t += 1
        born = self.newborn()
        obs, rewards, terminations, truncations, infos = {}, {}, {}, {}, {}
        for agent, action in actions.items():
            fate, step = self.fate(), self.life[agent][-1]
            step.reward = rewards[agent] = float(action + self.rng.integers(-4, 5))
            step.cost = float(self.rng.integers(2) * self.t)
            infos[agent] = {"cost": step.cost} if step.cost else {}
            self.saw(agent, fate)
            if fate != "vanishes unseen":
                obs[agent] = self.observe(agent)
                terminations[agent] = fate in ("terminated", "both")
                truncations[agent] = fate in ("truncated", "both")
            if fate:
                self.agents.remove(agent)
        for agent in born:
            self.admit(agent)
            obs[agent], rewards[agent], terminations[agent], truncations[agent] = self.observe(agent), 9.0, False, False
        return obs, rewards, terminations, truncations, infos


class Table(DiaryGame, AECEnv):
    """A turn-based game in which agents, dead ones included, move in random order. Every move rewards everyone."""

    def reset(self, seed=None, options=None):
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = {}, {}, {}, {}, {}
        self.fates = {}
        self.begin(seed)
        self.select()

    def admit(self, agent):
        super().admit(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0.0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent], self.fates[agent] = {}, None

    def dismiss(self, agent):
        self.agents.remove(agent)
        for entries in (self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos):
            del entries[agent]

    def select(self):
        if self.agents:
            self.agent_selection = agent = self.agents[self.rng.integers(len(self.agents))]
            self.saw(agent, self.fates[agent])

    def step(self, action):
        mover = self.agent_selection
        assert (action is None) == (self.fates[mover] is not None)
        self._clear_rewards()
        if action is None:
            self.dismiss(mover)
            return self.select()
        self.acted(mover, action)
        self._cumulative_rewards[mover] = 0.0
        self.t += 1
        born = self.newborn()
        for agent in list(self.agents):
            fate = self.fates[agent] = self.fates[agent] or self.fate()
            if fate and fate.startswith("vanishes"):
                self.saw(agent, "vanishes unseen")
                self.dismiss(agent)
                continue
            self.terminations[agent] = fate in ("terminated", "both")
            self.truncations[agent] = fate in ("truncated", "both")
            self.rewards[agent] = float(action + self.rng.integers(-4, 5))
            if self.life[agent]:
                self.life[agent][-1].reward += self.rewards[agent]
        self._accumulate_rewards()
        for agent in born:
            self.admit(agent)
        self.select()


class Scripted(ParallelEnv):
    """`script[t]` has the reward and fate of each agent in the result of step t + 1. An agent sees (its number, t)."""

    possible_agents = ("a", "b")

    def __init__(self, script, first=("a", "b")):
        self.script, self.first = script, first

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def seen(self, agents):
        return {agent: np.array([self.possible_agents.index(agent), self.t], np.float32) for agent in agents}

    def state(self):
        return np.array([100 + self.t], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.first)
        return self.seen(self.agents), {}

    def step(self, actions):
        line = self.script[self.t]
        self.t += 1
        self.agents = [agent for agent, (_, fate) in line.items() if fate is None]
        flags = [{agent: fate == name for agent, (_, fate) in line.items()} for name in ("terminated", "truncated")]
        return self.seen(line), {agent: reward for agent, (reward, _) in line.items()}, *flags, {}


class Duel(AECEnv):
    """Two players move in turn, `moves` times in all. A move pays its player `own(action)` and the other one `other`.
    The legal actions, which only `info` shows, are those of the parity of t."""

    metadata = DiaryGame.metadata
    possible_agents = ("first", "second")

    def __init__(self, moves=4, own=1.0, other=2.0, moved=None):
        self.moves, self.own, self.other, self.moved = moves, own, other, moved

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(4)

    def observe(self, agent):
        return np.array([self.possible_agents.index(agent), self.t], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.turn()

    def turn(self):
        self.agent_selection = self.agents[self.t % 2]
        self.infos = {agent: {"action_mask": np.arange(4) % 2 == self.t % 2} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action % 2 == self.t % 2, "an illegal move"
        self._cumulative_rewards[mover] = 0.0
        own = self.own(action) if callable(self.own) else self.own
        self.rewards = {agent: own if agent == mover else self.other for agent in self.agents}
        self._accumulate_rewards()
        self.t += 1
        self.terminations = dict.fromkeys(self.agents, self.t == self.moves)
        self.turn()


def own_obs(obs):
    return obs["obs"] if isinstance(obs, dict) else obs


def value_of(obs):
    return 0.25 * obs[..., -1] - obs[..., -2]


class Watcher(L.LightningModule):
    """Acts at random and keeps its batches. With `counts`, its state is the number of its steps in this episode."""

    def __init__(self, counts=False, choose=None):
        super().__init__()
        self.weight, self.batches, self.counts = torch.nn.Parameter(torch.zeros(())), [], counts
        self.choose = choose or (lambda obs: torch.randint(4, nest.leaves(obs)[0].shape[:1]))

    def initial_state(self, lanes):
        return torch.zeros(lanes) if self.counts else None

    def act(self, obs, state, explore):
        action = self.choose(obs)
        given = {"action": action, "version": self.weight.expand(len(action))}
        return given | ({"state": state + 1} if self.counts else {})

    def value(self, obs, state):
        return value_of(own_obs(obs))

    def training_step(self, batch, batch_idx):
        self.batches.append(nest.apply(torch.clone, batch))
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class Watchers(Watcher):
    """A `Watcher` for several groups."""

    def __init__(self, counts=False):
        super().__init__()
        self.member = Watcher(counts)

    def group(self, name):
        return self.member

    def act(self, obs, state, explore):
        return {name: self.member.act(obs[name], state and state[name], explore) for name in obs}


class Weights(L.Callback):
    """Leaves each rank's final weights in the working folder."""

    def on_train_end(self, trainer, agent):
        torch.save(dict(agent.state_dict()), f"rank{trainer.global_rank}.pt")
