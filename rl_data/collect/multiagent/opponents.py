"""Which side the learning agent plays in each copy of a game, and against whom."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rl_data.collect.envs.agent_groups import Names, Reports, shared_out
from rl_data.collect.multiagent.players import Player, RandomPlayer, Views
from rl_data.collect.seeds import generators_kept
from rl_data.protocols import Policy, State
from rl_data.settings import SettingError, count, within

MAX_POOL = 1_000
Plays = Player | RandomPlayer
ALL = -1  # In the place of a side: the learner has every seat, and there is no opponent.


@dataclass(frozen=True)
class SelfPlay:
    """Train against earlier weights, as well as against the present ones.

    Args:
        pool: this many of the newest snapshots are kept. With 0, the present weights take every seat.
        every: environment steps of one rank between snapshots.
        latest: the share of episodes in which the present weights take every seat. In the others they play one side,
            drawn at random, against a snapshot, and only that side's steps are stored.
    """

    pool: int = 10
    every: int = 10_000
    latest: float = 0.5

    def __post_init__(self) -> None:
        count("pool", self.pool, 0, MAX_POOL)
        count("every", self.every)
        within("latest", self.latest)


class Sides:
    """The agents that win or lose together: as `given`, or else each group of several, or else each agent alone.

    Attributes:
        of: by group, the number of each agent's side, `[agents]`.
    """

    def __init__(self, reports: Reports, given: Names | None) -> None:
        groups = {name: group.agents for name, group in reports.groups.items()}
        default = groups if len(groups) > 1 else {str(agent): (agent,) for agent in reports.agents}
        sides = default if given is None else shared_out("sides", given, reports.agents)
        if len(sides) < 2:
            raise SettingError("an opponent needs a side of its own, and there is only one: see sides")
        self.names = list(sides)
        numbers = {agent: number for number, agents in enumerate(sides.values()) for agent in agents}
        self.of = {name: np.array([numbers[agent] for agent in agents]) for name, agents in groups.items()}

    def lanes(self, side: np.ndarray) -> dict[str, np.ndarray]:
        """By group, bool `[lanes]`: the seats of each copy's `side`, `[copies]`."""
        return {name: ((side[:, None] == own) | (side[:, None] == ALL)).ravel() for name, own in self.of.items()}

    def means(self, rewards: Mapping[str, np.ndarray], copies: int) -> np.ndarray:
        """`[copies, sides]`: the mean over each side's agents of `rewards`, by group `[lanes]`."""
        members = np.concatenate(list(self.of.values()))[:, None] == np.arange(len(self.names))
        paid = np.concatenate([rewards[name].reshape(copies, -1) for name in self.of], 1)
        return np.asarray(paid @ members / members.sum(0))


class OpponentAssignment:
    """The learner plays each side in turn against one `opponent`: in episode `i`, side `(first + i) % sides`.

    Attributes:
        side: `[copies]`, the learner's, or `ALL`.
        against: `[copies]`, the key in `opponents` of whoever has the other seats.
    """

    def __init__(self, sides: Sides, copies: int, opponent: Plays | None = None, first: int = 0) -> None:
        self.sides = sides
        self.side = np.full(copies, ALL)
        self.against = np.zeros(copies, np.int64)
        self.opponents: dict[int, Plays] = {} if opponent is None else {0: opponent}
        self._episode = first + np.arange(copies)

    def seat(self, starting: np.ndarray, learner: Policy) -> None:
        """Call it before each step. New episodes are `starting` in these copies, bool `[copies]`."""
        self.side[starting] = self._episode[starting] % len(self.sides.names)
        self._episode[starting] += len(starting)


class SelfPlayAssignment(OpponentAssignment):
    """Seats drawn by `SelfPlay`. At most two snapshots play at a time, so a step costs at most three passes."""

    def __init__(self, sides: Sides, copies: int, views: Views, rules: SelfPlay, seed: int) -> None:
        super().__init__(sides, copies)
        self.views = views
        self.rules = rules
        self.rng = np.random.default_rng(seed)
        self.snapshots: dict[int, Player] = {}  # By the steps at which each was taken.
        self.steps = 0
        self.next_opponent = 0

    def seat(self, starting: np.ndarray, learner: Policy) -> None:
        """Also take a snapshot, if one is due."""
        if not self.snapshots or self.steps // self.rules.every > max(self.snapshots) // self.rules.every:
            self.snapshots[self.steps] = self._snapshot(learner)
        self.steps += len(starting)
        if not starting.any():
            return
        pool = sorted(self.snapshots)[-int(self.rules.pool) :]
        playing = set(self.against[~starting & (self.side != ALL)].tolist())
        if playing <= {self.next_opponent}:
            self.next_opponent = int(self.rng.choice(pool))
        size = int(starting.sum())
        drawn = self.rng.integers(len(self.sides.names), size=size)
        self.side[starting] = np.where(self.rng.random(size) < self.rules.latest, ALL, drawn)
        self.against[starting] = self.next_opponent
        self._keep({*pool, *playing, self.next_opponent})

    def state_dict(self) -> State:
        """The seats, and the snapshots' weights and recurrent states."""
        saved = [(key, dict(each.actor.module.state_dict()), dict(each.states)) for key, each in self.snapshots.items()]
        seats = {"side": self.side.copy(), "against": self.against.copy(), "next_opponent": self.next_opponent}
        return {"snapshots": saved, "steps": self.steps, "rng": self.rng.bit_generator.state, **seats}

    def load_state_dict(self, state: State, learner: Policy) -> None:
        """The inverse of `state_dict`. The snapshots are built like `learner`."""
        self.snapshots = {}
        for key, weights, states in state["snapshots"]:
            self.snapshots[key] = player = self._snapshot(learner)
            player.actor.module.load_state_dict(weights)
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
