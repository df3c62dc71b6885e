"""Chooses the learner's side and its opponent, for each copy of a game."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rl_data.collect.envs.agent_groups import Names, Reports, partition_agents
from rl_data.collect.multiagent.players import Player, RandomPlayer, Views
from rl_data.collect.seeds import generators_kept
from rl_data.protocols import Policy, State
from rl_data.settings import SettingError, count, within

MAX_POOL = 1_000
AnyPlayer = Player | RandomPlayer
ALL = -1  # As a side: the learner controls every agent, and there is no opponent.


@dataclass(frozen=True)
class SelfPlay:
    """Train against snapshots of earlier weights, as well as against the current ones.

    Args:
        pool: how many of the newest snapshots to keep. With 0, the current weights control every agent.
        every: environment steps of one rank between snapshots.
        latest: the share of episodes in which the current weights control every agent. In the others they play one
            random side against a snapshot, and only that side's steps are stored.
    """

    pool: int = 10
    every: int = 10_000
    latest: float = 0.5

    def __post_init__(self) -> None:
        count("pool", self.pool, 0, MAX_POOL)
        count("every", self.every)
        within("latest", self.latest)


class Sides:
    """Sets of agents that win or lose together. By default each group is a side; with one group, each agent is.

    Attributes:
        side_of: by group, the number of each agent's side, `[agents]`.
    """

    def __init__(self, reports: Reports, given: Names | None) -> None:
        groups = {name: group.agents for name, group in reports.groups.items()}
        default = groups if len(groups) > 1 else {str(agent): (agent,) for agent in reports.agents}
        sides = default if given is None else partition_agents("sides", given, reports.agents)
        if len(sides) < 2:
            raise SettingError("an opponent needs a side of its own, and there is only one. Set sides")
        self.names = list(sides)
        numbers = {agent: number for number, agents in enumerate(sides.values()) for agent in agents}
        self.side_of = {name: np.array([numbers[agent] for agent in agents]) for name, agents in groups.items()}

    def lanes(self, side: np.ndarray) -> dict[str, np.ndarray]:
        """By group, the lanes that belong to each copy's `side`, `[copies]`: bool `[lanes]`."""
        return {name: ((side[:, None] == own) | (side[:, None] == ALL)).ravel() for name, own in self.side_of.items()}

    def means(self, rewards: Mapping[str, np.ndarray], copies: int) -> np.ndarray:
        """The mean reward of each side's agents, `[copies, sides]`, from each group's `rewards`, `[lanes]`."""
        members = np.concatenate(list(self.side_of.values()))[:, None] == np.arange(len(self.names))
        paid = np.concatenate([rewards[name].reshape(copies, -1) for name in self.side_of], 1)
        return np.asarray(paid @ members / members.sum(0))


class OpponentAssignment:
    """The learner plays the sides in turn against one `opponent`: side `(first + i) % sides` in episode `i`.

    Attributes:
        side: the learner's side in each copy, or `ALL`, `[copies]`.
        against: for each copy, the key in `opponents` of the player that controls the other sides, `[copies]`.
    """

    def __init__(self, sides: Sides, copies: int, opponent: AnyPlayer | None = None, first: int = 0) -> None:
        self.sides = sides
        self.side = np.full(copies, ALL)
        self.against = np.zeros(copies, np.int64)
        self.opponents: dict[int, AnyPlayer] = {} if opponent is None else {0: opponent}
        self._episode = first + np.arange(copies)

    def assign(self, starting: np.ndarray, learner: Policy) -> None:
        """Choose sides for the copies that are `starting` an episode, bool `[copies]`. Call it before each step."""
        self.side[starting] = self._episode[starting] % len(self.sides.names)
        self._episode[starting] += len(starting)


class SelfPlayAssignment(OpponentAssignment):
    """Random sides and snapshots for `SelfPlay`. At most two snapshots play at once, to limit the forward passes."""

    def __init__(self, sides: Sides, copies: int, views: Views, settings: SelfPlay, seed: int) -> None:
        super().__init__(sides, copies)
        self.views = views
        self.settings = settings
        self.rng = np.random.default_rng(seed)
        self.snapshots: dict[int, Player] = {}  # By the step count at which each was taken.
        self.steps = 0
        self.next_opponent = 0

    def assign(self, starting: np.ndarray, learner: Policy) -> None:
        """Take a snapshot if one is due, and draw sides and opponents for the copies that are `starting`."""
        if not self.snapshots or self.steps // self.settings.every > max(self.snapshots) // self.settings.every:
            self.snapshots[self.steps] = self._snapshot(learner)
        self.steps += len(starting)
        if not starting.any():
            return
        pool = sorted(self.snapshots)[-int(self.settings.pool) :]
        playing = set(self.against[~starting & (self.side != ALL)].tolist())
        if playing <= {self.next_opponent}:
            self.next_opponent = int(self.rng.choice(pool))
        size = int(starting.sum())
        drawn = self.rng.integers(len(self.sides.names), size=size)
        self.side[starting] = np.where(self.rng.random(size) < self.settings.latest, ALL, drawn)
        self.against[starting] = self.next_opponent
        self._keep({*pool, *playing, self.next_opponent})

    def state_dict(self) -> State:
        """The sides and opponents, and each snapshot's weights and recurrent states."""
        saved = [
            (key, dict(each.policy.module.state_dict()), dict(each.states)) for key, each in self.snapshots.items()
        ]
        assigned = {"side": self.side.copy(), "against": self.against.copy(), "next_opponent": self.next_opponent}
        return {"snapshots": saved, "steps": self.steps, "rng": self.rng.bit_generator.state, **assigned}

    def load_state_dict(self, state: State, learner: Policy) -> None:
        """The inverse of `state_dict`. The snapshots are built like `learner`."""
        self.snapshots = {}
        for key, weights, states in state["snapshots"]:
            self.snapshots[key] = player = self._snapshot(learner)
            player.policy.module.load_state_dict(weights)
            player.load_states(states)
        self.side = state["side"].copy()
        self.against = state["against"].copy()
        self.next_opponent = state["next_opponent"]
        self.steps = state["steps"]
        self.rng.bit_generator.state = state["rng"]
        self._keep(set(self.snapshots))

    def _snapshot(self, learner: Policy) -> Player:
        with generators_kept(learner.device):
            return Player(learner.copy(), self.views, len(self.side))

    def _keep(self, keys: set[int]) -> None:
        self.snapshots = {key: player for key, player in self.snapshots.items() if key in keys}
        self.opponents = {key: self.snapshots[key] for key in np.unique(self.against[self.side != ALL]).tolist()}
