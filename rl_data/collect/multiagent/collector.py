"""Joins each agent's action to its outcome, which in a game of turns comes some steps later."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Literal, Protocol, runtime_checkable

import numpy as np

from rl_data import nest, transfer
from rl_data.boundary import ends
from rl_data.collect.envs.adapter import Actions
from rl_data.collect.envs.agent_groups import Names, Reports, Space, blank
from rl_data.collect.multiagent.opponents import OpponentAssignment, SelfPlay, SelfPlayAssignment, Sides
from rl_data.collect.multiagent.players import Player, PlayerDecision, RandomPlayer
from rl_data.collect.multiagent.view import GroupRows, spaces_of, views_of
from rl_data.collect.reward_streams import RewardStreams
from rl_data.collect.spaces import require_same
from rl_data.nest import Nest
from rl_data.protocols import Array, Experience, Policy, State, StepResult
from rl_data.settings import SettingError

Opponent = Policy | Literal["random"] | None


@runtime_checkable
class _KnowsSpaces(Protocol):
    observation_space: Space
    action_space: Space


@dataclass(frozen=True)
class MultiAgentOptions:
    """How an environment of several agents is played. `RLDataModule` describes the fields."""

    teams: bool = False
    sides: Names | None = None
    self_play: SelfPlay | None = None
    opponent: Opponent = None  # in evaluation
    first_side: int = 0  # The learner's in an evaluation's first episode. Ranks differ, so that the sides stay even.

    def check(self, reports: Reports) -> None:
        """Refuse rules that do not fit the environment."""
        if not isinstance(self.self_play, (SelfPlay, NoneType)):
            raise SettingError(f"self_play must be a SelfPlay(...); got {self.self_play!r}")
        seats = self.pool or self.opponent is not None
        if seats and self.teams:
            raise SettingError("teams cannot be combined with a pool or an opponent, which are seated by agent")
        if seats or self.sides is not None:
            Sides(reports, self.sides)
        if self.opponent is not None and self.opponent != "random":
            _check_opponent(self.opponent, *spaces_of(views_of(reports, self.teams)))

    @property
    def pool(self) -> bool:
        """Whether training has opponents."""
        return self.self_play is not None and self.self_play.pool > 0


class MultiAgentCollector:
    """The several agents of `copies` environments, which give `reports`. A step is `choose`, and then `conclude`.

    Attributes:
        pending: by group, each lane's latest `obs`, action and extras, which wait for their outcome.
        seating: None if the learner has every seat.
        scores: with `seating`, `[copies, sides]`: what each side's agents have earned on average in this episode.
    """

    def __init__(self, copies: int, reports: Reports, rules: MultiAgentOptions, payments: RewardStreams | None) -> None:
        self.copies = copies
        self.reports = reports
        self.rules = rules
        self.payments = payments
        self.views = views_of(reports, rules.teams)
        self.seating: OpponentAssignment | None = None
        self._actions = {name: Actions(view.action_space, copies * view.width) for name, view in self.views.items()}
        self._idle = {name: blank(view.action_space) for name, view in self.views.items()}
        self._everywhere = {name: np.ones(actions.shape[0], bool) for name, actions in self._actions.items()}

    def seat_league(self, seed: int) -> None:
        """From now on, seat the opponents of self-play, if there are any."""
        if self.rules.self_play is not None and self.rules.pool:
            sides = Sides(self.reports, self.rules.sides)
            self.seating = SelfPlayAssignment(sides, self.copies, self.views, self.rules.self_play, seed)

    def seat_opponent(self) -> None:
        """From now on, seat the opponent of evaluation, if there is one."""
        if (other := self.rules.opponent) is not None:
            opponent = RandomPlayer(self.views) if other == "random" else Player(other, self.views, self.copies)
            self.seating = OpponentAssignment(
                Sides(self.reports, self.rules.sides), self.copies, opponent, self.rules.first_side
            )

    def begin(self, actor: Policy, saved: State | None = None) -> None:
        """New episodes begin in every copy, or those of a `state_dict` go on, after `load_pool`."""
        self.player = Player(actor, self.views, self.copies)
        self.scores = np.zeros((self.copies, 1))
        self.pending: dict[str, tuple[Nest, np.ndarray, dict[str, Nest]]] = dict(saved["pending"]) if saved else {}
        self.starting: np.ndarray = saved["starting"] if saved else np.ones(self.copies, bool)
        if saved:
            self.player.load_states(saved["states"])
        elif self.seating is not None:
            for opponent in self.seating.opponents.values():
                opponent.restart(self._everywhere)

    def choose(self, actor: Policy, reports: Nest, explore: bool) -> np.ndarray:
        """`[copies, width]`: the checked actions of the learner and of its opponents."""
        self.player.actor = actor
        if self.seating is not None:
            self.seating.seat(self.starting, actor)
        now = self._rows(reports)
        own = self._own_lanes()
        acting = {name: rows.acts & own[name] for name, rows in now.items()}
        taken = {}
        for name, choice in self.player.choose(now, acting, explore).items():
            new = now[name].obs, *choice
            held = self.pending.get(name)
            self.pending[name] = new if held is None or acting[name].all() else nest.where(acting[name], new, held)
            taken[name] = self._checked(name, choice, acting[name])
        for key, opponent in self.seating.opponents.items() if self.seating else ():
            assert self.seating is not None
            there = self.seating.against == key
            acting = {name: now[name].acts & ~own[name] & there.repeat(view.width) for name, view in self.views.items()}
            if any(marks.any() for marks in acting.values()):
                for name, choice in opponent.choose(now, acting, explore).items():
                    taken[name] = nest.where(acting[name], self._checked(name, choice, acting[name]), taken[name])
        return np.concatenate([taken[name].reshape(self.copies, -1) for name in now], 1, dtype=np.float64)

    def conclude(self, action: Array, outcome: StepResult) -> Experience:
        """The step of every copy, which are its rows. The learner's finished transitions are in its `groups`."""
        own = self._own_lanes()
        later = self._rows(outcome.next_obs)
        ended = {name: rows.closes & ends(rows.terminated, rows.truncated) for name, rows in later.items()}
        self.player.restart(ended)
        if self.seating is not None:
            for opponent in self.seating.opponents.values():
                opponent.restart(ended)
            earned = self.seating.sides.means({name: rows.reward for name, rows in later.items()}, len(action))
            self.scores = np.where(self.starting[:, None], 0, self.scores) + earned
        self.starting = np.asarray(ends(outcome.terminated, outcome.truncated))
        groups = {name: self._transitions(name, rows, rows.closes & own[name]) for name, rows in later.items()}
        return self._whole(outcome, action, own, groups)

    def verdicts(self, over: np.ndarray) -> list[tuple[str, int]]:
        """For the copies that are `over`, the learner's side, and 1 if that has earned the most, 0 for a tie, or -1."""
        if self.seating is None:
            return []
        found = []
        for side, scores in zip(self.seating.side[over], self.scores[over], strict=True):
            found.append((self.seating.sides.names[side], int(np.sign(scores[side] - np.delete(scores, side).max()))))
        return found

    def state_dict(self) -> State:
        """What the environments' own state leaves out."""
        league = self.seating.state_dict() if isinstance(self.seating, SelfPlayAssignment) else None
        states = dict(self.player.states)
        return {"states": states, "pending": dict(self.pending), "starting": self.starting, "league": league}

    def load_pool(self, state: State, actor: Policy) -> None:
        """Take the snapshots from a `state_dict`. They are kept even if its episodes cannot go on."""
        if isinstance(self.seating, SelfPlayAssignment) and state["league"] is not None:
            self.seating.load_state_dict(state["league"], actor)

    def _rows(self, reports: Nest) -> dict[str, GroupRows]:
        return {name: view.rows(reports) for name, view in self.views.items()}

    def _own_lanes(self) -> Mapping[str, np.ndarray]:
        return self._everywhere if self.seating is None else self.seating.sides.lanes(self.seating.side)

    def _checked(self, name: str, choice: PlayerDecision, acting: np.ndarray) -> np.ndarray:
        """What was chosen for a lane that does not act may be anything."""
        actions = self._actions[name]
        action = choice.action
        if action.shape == actions.shape and not acting.all():
            action = nest.where(acting, action, self._idle[name])
        return actions.take(action)

    def _transitions(self, name: str, rows: GroupRows, closes: np.ndarray) -> Experience:
        obs, action, chosen = self.pending[name]
        for key in chosen.keys() & rows.extras.keys():
            raise SettingError(f"act() gives {key!r}, and so does the environment or info_keys: rename the agent's")
        paid = None
        if self.payments:
            outcome = StepResult(rows.obs, rows.reward, rows.terminated, rows.truncated, closes, rows.extras)
            paid = transfer.download(self.payments(self.player.member(name), obs, action, chosen, outcome))
        return Experience(
            lanes=None if closes.all() else np.where(closes, np.arange(len(closes)), -1),
            obs=obs,
            action=self._actions[name].stored(action),
            reward=np.where(closes, rows.reward, 0.0),
            next_obs=rows.obs,
            terminated=rows.terminated,
            truncated=rows.truncated,
            extras=chosen | rows.extras,
            game_over=ends(rows.terminated, rows.truncated),
            paid=paid and {stream: np.where(closes, amounts, 0.0) for stream, amounts in paid.items()},
        )

    def _whole(
        self, outcome: StepResult, action: Array, own: Mapping[str, np.ndarray], groups: dict[str, Experience]
    ) -> Experience:
        """The step of each copy, for what is logged: it earns what all the learner's seats do."""
        copies = len(action)
        reward = np.zeros(copies)
        paid: dict[str, Nest] = {}
        for name in groups:
            rewards = outcome.next_obs["groups"][name]["reward"]
            if self.seating is None:
                earned = rewards.sum(1)
                paid[name] = earned / rewards.shape[1]
            else:
                seats = own[name].reshape(copies, -1)
                earned = rewards.sum(1, where=seats)
                paid[name] = earned / np.where(seats.any(1), seats.sum(1), np.nan)
            reward += earned
        for steps in groups.values():
            for stream, amounts in (steps.paid or {}).items():
                if stream in groups:
                    raise SettingError(f"a group and a stream are both named {stream!r}: rename one")
                paid[stream] = paid.get(stream, 0) + np.asarray(amounts).reshape(copies, -1).sum(1)
        return Experience(
            lanes=None if outcome.active is None else np.where(outcome.active, np.arange(copies), -1),
            obs=None,
            action=action,
            reward=reward,
            next_obs=None,
            terminated=outcome.terminated,
            truncated=outcome.truncated,
            extras={},
            game_over=self.starting,
            success=outcome.success,
            paid=paid,
            groups=groups,
        )


def _check_opponent(opponent: Policy, sees: Space, does: Space) -> None:
    module = opponent.module
    if not opponent.has("act"):
        raise SettingError(f"the opponent, {type(module).__name__}, has no act(obs, state, explore)")
    if isinstance(module, _KnowsSpaces):
        own = module.observation_space, module.action_space
        advice = "The opponent needs this run's environment, groups and global_state"
        require_same(own, (sees, does), ("the opponent", "this run"), advice)
