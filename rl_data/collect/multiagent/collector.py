"""Pairs each agent's action with its result, which in a turn-based game comes several steps later."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Literal, Protocol, runtime_checkable

import numpy as np

from rl_data import nest, transfer
from rl_data.boundary import ends
from rl_data.collect.envs.actions import Actions
from rl_data.collect.envs.agent_groups import Names, Reports, Space, placeholder
from rl_data.collect.multiagent.opponents import OpponentAssignment, SelfPlay, SelfPlayAssignment, Sides
from rl_data.collect.multiagent.players import Player, PlayerDecision, RandomPlayer
from rl_data.collect.multiagent.view import GroupRows, spaces_of, views_of
from rl_data.collect.reward_streams import RewardStreams
from rl_data.collect.spaces import require_same
from rl_data.nest import Nest
from rl_data.protocols import Array, Experience, Policy, State, StepResult
from rl_data.settings import SettingError
from rl_data.validator import Validator

Opponent = Policy | Literal["random"] | None


@runtime_checkable
class _KnowsSpaces(Protocol):
    observation_space: Space
    action_space: Space


@dataclass(frozen=True)
class MultiAgentOptions:
    """How a multi-agent environment is played. `RLDataModule` describes the fields."""

    teams: bool = False
    sides: Names | None = None
    self_play: SelfPlay | None = None
    opponent: Opponent = None  # Used in evaluation.
    first_side: int = 0  # The learner's side in the first evaluation episode. It differs by rank, to stay balanced.

    def check(self, reports: Reports) -> None:
        """Refuse options that do not fit the environment."""
        if not isinstance(self.self_play, (SelfPlay, NoneType)):
            raise SettingError(f"self_play must be a SelfPlay(...); got {self.self_play!r}")
        has_opponents = self.pool or self.opponent is not None
        if has_opponents and self.teams:
            raise SettingError("teams cannot be combined with a pool or an opponent, which control single agents")
        if has_opponents or self.sides is not None:
            Sides(reports, self.sides)
        if self.opponent is not None and self.opponent != "random":
            _check_opponent(self.opponent, *spaces_of(views_of(reports, self.teams)))

    @property
    def pool(self) -> bool:
        """Whether training plays against a pool of snapshots."""
        return self.self_play is not None and self.self_play.pool > 0


class MultiAgentCollector:
    """Collects from `copies` copies of a multi-agent environment. A step is `choose`, and then `finish_step`.

    Attributes:
        pending: by group, each lane's open transition: the `obs`, action and extras that wait for their result.
        assignment: which agents the learner controls, and who controls the others. None if it controls all.
        scores: with an `assignment`, the mean return so far of each side's agents in this episode, `[copies, sides]`.
        starting: the copies whose next step is the first of an episode, bool `[copies]`.
    """

    def __init__(
        self, copies: int, reports: Reports, options: MultiAgentOptions, reward_streams: RewardStreams | None
    ) -> None:
        self.copies = copies
        self.reports = reports
        self.options = options
        self.reward_streams = reward_streams
        self.views = views_of(reports, options.teams)
        self.assignment: OpponentAssignment | None = None
        self._actions = {name: Actions(view.action_space, copies * view.width) for name, view in self.views.items()}
        self._placeholder_actions = {name: placeholder(view.action_space) for name, view in self.views.items()}
        self._all_lanes = {name: np.ones(actions.shape[0], bool) for name, actions in self._actions.items()}

    def start_self_play(self, seed: int) -> None:
        """Play against snapshots from here on, if self-play has a pool."""
        if self.options.self_play is not None and self.options.pool:
            sides = Sides(self.reports, self.options.sides)
            self.assignment = SelfPlayAssignment(sides, self.copies, self.views, self.options.self_play, seed)

    def use_eval_opponent(self) -> None:
        """Play against the evaluation opponent from here on, if there is one."""
        if (other := self.options.opponent) is not None:
            opponent = RandomPlayer(self.views) if other == "random" else Player(other, self.views, self.copies)
            self.assignment = OpponentAssignment(
                Sides(self.reports, self.options.sides), self.copies, opponent, self.options.first_side
            )

    def begin(self, policy: Policy, saved: State | None = None) -> None:
        """Start new episodes in every copy, or continue those of a `state_dict`. For that, call `load_pool` first."""
        self.player = Player(policy, self.views, self.copies)
        self.scores = np.zeros((self.copies, 1))
        self.pending: dict[str, tuple[Nest, np.ndarray, dict[str, Nest]]] = dict(saved["pending"]) if saved else {}
        self.starting: np.ndarray = saved["starting"] if saved else np.ones(self.copies, bool)
        if saved:
            self.player.load_states(saved["states"])
        elif self.assignment is not None:
            for opponent in self.assignment.opponents.values():
                opponent.restart(self._all_lanes)

    def choose(self, policy: Policy, reports: Nest, explore: bool) -> np.ndarray:
        """The flat actions of the learner and its opponents, validated: `[copies, width]`."""
        self.player.policy = policy
        if self.assignment is not None:
            self.assignment.assign(self.starting, policy)
        now = self._rows(reports)
        own = self._own_lanes()
        acting = {name: rows.acts & own[name] for name, rows in now.items()}
        taken = {}
        for name, choice in self.player.choose(now, acting, explore).items():
            new = now[name].obs, *choice
            earlier = self.pending.get(name)
            self.pending[name] = (
                new if earlier is None or acting[name].all() else nest.where(acting[name], new, earlier)
            )
            taken[name] = self._checked(name, choice, acting[name])
        for key, opponent in self.assignment.opponents.items() if self.assignment else ():
            assert self.assignment is not None
            in_copies = self.assignment.against == key
            acting = {
                name: now[name].acts & ~own[name] & in_copies.repeat(view.width) for name, view in self.views.items()
            }
            if any(lanes.any() for lanes in acting.values()):
                for name, choice in opponent.choose(now, acting, explore).items():
                    taken[name] = nest.where(acting[name], self._checked(name, choice, acting[name]), taken[name])
        return np.concatenate([taken[name].reshape(self.copies, -1) for name in now], 1, dtype=np.float64)

    def finish_step(self, action: Array, outcome: StepResult) -> Experience:
        """An `Experience` with one row for each copy. Its `groups` hold the learner's transitions that ended here."""
        own = self._own_lanes()
        later = self._rows(outcome.next_obs)
        ended = {name: rows.closes & ends(rows.terminated, rows.truncated) for name, rows in later.items()}
        self.player.restart(ended)
        if self.assignment is not None:
            for opponent in self.assignment.opponents.values():
                opponent.restart(ended)
            earned = self.assignment.sides.means({name: rows.reward for name, rows in later.items()}, len(action))
            self.scores = np.where(self.starting[:, None], 0, self.scores) + earned
        self.starting = np.asarray(ends(outcome.terminated, outcome.truncated))
        groups = {name: self._transitions(name, rows, rows.closes & own[name]) for name, rows in later.items()}
        return self._per_copy_step(outcome, action, own, groups)

    def verdicts(self, over: np.ndarray) -> list[tuple[str, int]]:
        """For each copy whose episode is `over`: the learner's side, and 1 for a win, 0 for a draw or -1 for a loss."""
        if self.assignment is None:
            return []
        found = []
        for side, scores in zip(self.assignment.side[over], self.scores[over], strict=True):
            found.append(
                (self.assignment.sides.names[side], int(np.sign(scores[side] - np.delete(scores, side).max())))
            )
        return found

    def state_dict(self) -> State:
        """The open transitions, the recurrent states and the self-play pool."""
        league = self.assignment.state_dict() if isinstance(self.assignment, SelfPlayAssignment) else None
        states = dict(self.player.states)
        return {"states": states, "pending": dict(self.pending), "starting": self.starting, "league": league}

    def load_pool(self, state: State, policy: Policy) -> None:
        """Load the snapshots from a `state_dict`. They are kept even if its episodes cannot be continued."""
        if isinstance(self.assignment, SelfPlayAssignment) and state["league"] is not None:
            self.assignment.load_state_dict(state["league"], policy)

    def _rows(self, reports: Nest) -> dict[str, GroupRows]:
        return {name: view.rows(reports) for name, view in self.views.items()}

    def _own_lanes(self) -> Mapping[str, np.ndarray]:
        """By group, the lanes that the learner controls, bool `[lanes]`."""
        return self._all_lanes if self.assignment is None else self.assignment.sides.lanes(self.assignment.side)

    def _checked(self, name: str, choice: PlayerDecision, acting: np.ndarray) -> np.ndarray:
        """Validate the actions of the `acting` lanes. The other lanes get a placeholder."""
        actions = self._actions[name]
        action = choice.action
        if action.shape == actions.shape and not acting.all():
            action = nest.where(acting, action, self._placeholder_actions[name])
        return actions.take(action)

    def _transitions(self, name: str, rows: GroupRows, closes: np.ndarray) -> Experience:
        obs, action, chosen = self.pending[name]
        for key in chosen.keys() & rows.extras.keys():
            raise SettingError(f"act() gives {key!r}, and so does the environment or info_keys: rename the agent's")
        paid = None
        if self.reward_streams:
            outcome = StepResult(rows.obs, rows.reward, rows.terminated, rows.truncated, closes, rows.extras)
            paid = transfer.download(
                self.reward_streams(self.player.member(name), obs, action, chosen, outcome, Validator())
            )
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

    def _per_copy_step(
        self, outcome: StepResult, action: Array, own: Mapping[str, np.ndarray], groups: dict[str, Experience]
    ) -> Experience:
        """One row for each copy, for logging. Its reward is the sum over the agents that the learner controls."""
        copies = len(action)
        reward = np.zeros(copies)
        paid: dict[str, Nest] = {}
        for name in groups:
            rewards = outcome.next_obs["groups"][name]["reward"]
            if self.assignment is None:
                earned = rewards.sum(1)
                paid[name] = earned / rewards.shape[1]
            else:
                controlled = own[name].reshape(copies, -1)
                earned = rewards.sum(1, where=controlled)
                paid[name] = earned / np.where(controlled.any(1), controlled.sum(1), np.nan)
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


def _check_opponent(opponent: Policy, observation_space: Space, action_space: Space) -> None:
    module = opponent.module
    if not opponent.has("act"):
        raise SettingError(f"the opponent, {type(module).__name__}, has no act(obs, state, explore)")
    if isinstance(module, _KnowsSpaces):
        own = module.observation_space, module.action_space
        advice = "The opponent needs this run's environment, groups and global_state"
        require_same(own, (observation_space, action_space), ("the opponent", "this run"), advice)
