"""Sets up a multi-agent run: one feed and buffer for each group of agents that share a policy."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from rl_data.batch import Served
from rl_data.buffers.base import Buffer
from rl_data.buffers.replay import Replay
from rl_data.collect.config import CollectorConfig
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.multiagent.opponents import Sides
from rl_data.collect.multiagent.view import spaces_of, views_of
from rl_data.loop import pairing
from rl_data.loop.feeds import Draws, Member, OnPolicyFeed, ReplayFeed, by_name
from rl_data.protocols import Experience, Feedback, Outputs, Policy, Progress, State
from rl_data.returns import Estimator
from rl_data.returns.estimators import BuiltIn, copy_settings
from rl_data.returns.protocol import parts_of
from rl_data.returns.streams import streams_of
from rl_data.settings import RunError, SettingError
from rl_data.transfer import PendingRead

Parts = tuple[Buffer, Estimator | None, Draws | None]
MAX_IDLE_STEPS = 10_000  # A group that makes no step for this long ends the run with an error.
Component = TypeVar("Component")


class Grouping:
    """A multi-agent run's groups. The first uses the user's buffer, estimator and draws; the others get copies.

    Args:
        make_feed: builds a feed from those `parts` and the most rows that one vector step gives.

    Attributes:
        task: the given task, changed so that its environments report each agent's own `info` entries.
        observation_space, action_space: of one lane. With several groups, each is a Dict by group.
    """

    def __init__(
        self, reports: Reports, task: CollectorConfig, parts: Parts, make_feed: Callable[[Parts, int], Member]
    ) -> None:
        self.reports = reports
        self.multi_agent_options = multi_agent_options = task.multi_agent_options
        buffer = parts[0]
        multi_agent_options.check(reports)
        if task.life_key:
            raise SettingError("life_key needs an environment of one agent: have each agent terminate by itself")
        if isinstance(buffer, Replay) and buffer.hindsight is not None:
            raise SettingError("buffer.hindsight needs an environment of one agent")
        if len(buffer):
            self.check_demonstrations()
        views = views_of(reports, multi_agent_options.teams)
        feeds: dict[str, Member] = {}
        for name, view in views.items():
            own = _copy_for_group(parts, next(iter(feeds.values()))) if feeds else parts
            lanes = task.num_envs * view.width
            takes_turns = reports.turn_based and buffer.on_policy  # Then only one agent steps at a time.
            feeds[name] = make_feed(own, max(lanes // len(reports.agents), 1) if takes_turns else lanes)
            own[0].shares_state = reports.state is not None and view.width > 1 and not reports.turn_based
        self.feeds = GroupFeeds(feeds, {name: view.width for name, view in views.items()})
        self.observation_space, self.action_space = spaces_of(views)
        self.task = _asking_for_info(task)

    def check(self, policy: Policy, draws: Draws | None, background: bool) -> None:
        """Refuse an agent that cannot learn from each group's feed."""
        name = type(policy.module).__name__
        if background and self.reports.refuses_threads:
            raise SettingError(f"background cannot be used: {self.reports.refuses_threads}")
        if not policy.has("act"):
            raise SettingError(f"{name} has no act(obs, state, explore), which the collector needs")
        unserved = self.feeds.several and not policy.has("group")
        hint = f"With several groups, {name} needs group(name), which gives the module with that group's methods"
        if unserved and (policy.normalizers or policy.initial_state(1) is not None):
            raise SettingError(hint)
        for feed, member in self.feeds.members(policy):
            refusal = pairing.agent_refusal(member, feed.buffer, False, draws) or feed.refusal(member, background)
            if refusal and unserved:
                raise SettingError(f"{hint}: {refusal}")
            pairing.refuse(refusal)

    def check_demonstrations(self) -> None:
        """Refuse demonstrations, unless there is one group and no global state."""
        if len(self.reports.groups) > 1 or self.reports.state is not None:
            raise SettingError("demonstrations cannot be combined with several groups or with global_state")

    def settings(self) -> dict[str, object]:
        """What must match for a saved run to go on."""
        multi_agent_options = self.multi_agent_options
        sides = Sides(self.reports, multi_agent_options.sides).side_of if multi_agent_options.pool else {}
        return {
            "groups": {name: list(map(str, group.agents)) for name, group in self.reports.groups.items()},
            "teams": multi_agent_options.teams,
            "self_play.pool": "above 0" if multi_agent_options.pool else 0,
            "sides": {name: numbers.tolist() for name, numbers in sides.items()},
        }


def refuse_for_one_agent(task: CollectorConfig) -> None:
    """Refuse multi-agent settings beside a single-agent environment."""
    agent_groups = task.recipe.agent_groups
    multi_agent_options = task.multi_agent_options
    given = {
        "groups": agent_groups.groups,
        "global_state": agent_groups.global_state,
        "teams": multi_agent_options.teams,
        "sides": multi_agent_options.sides,
        "self_play": multi_agent_options.self_play,
        "an opponent": multi_agent_options.opponent,
    }
    for name, value in given.items():
        if value:
            raise SettingError(f"{name} needs an environment of several agents, from PettingZoo or VMAS")


def _asking_for_info(task: CollectorConfig) -> CollectorConfig:
    if not task.info_keys:
        return task
    agent_groups = replace(task.recipe.agent_groups, info={key: task.stream_keys.get(key) for key in task.info_keys})
    recipe = replace(task.recipe, agent_groups=agent_groups)
    eval_recipe = recipe if task.eval_recipe is task.recipe else replace(task.eval_recipe, agent_groups=agent_groups)
    return replace(task, recipe=recipe, eval_recipe=eval_recipe)


class GroupFeeds:
    """A `Feed` that combines one feed for each group. With a single group, its batches are that feed's own.

    Every update gets one batch for each group. On-policy, the smallest group sets the number of batches in a pass.
    """

    def __init__(self, feeds: Mapping[str, Member], widths: Mapping[str, int]) -> None:
        self.widths = widths  # Each group's lanes in one copy.
        self.feeds = dict(feeds)
        self.several = len(feeds) > 1
        self.first, *others = feeds.values()
        self.mirrors = [SettingsMirror(feed, self.first) for feed in others]
        self.idle_steps = dict.fromkeys(feeds, 0)
        for name, feed in feeds.items():
            if isinstance(feed, ReplayFeed):
                feed.label = f"{name}/" * self.several
            else:
                feed.peers = [peer for peer in feeds.values() if isinstance(peer, OnPolicyFeed)]

    @property
    def batches_per_round(self) -> int:
        """See `Feed.batches_per_round`. All groups have the same number."""
        return self.first.batches_per_round

    def members(self, policy: Policy) -> list[tuple[Member, Policy]]:
        """Each group's feed, with the first feed's current settings, and that group's policy."""
        for mirror in self.mirrors:
            mirror.update()
        return [(feed, policy.group(name) if self.several else policy) for name, feed in self.feeds.items()]

    def before_collecting(self, policy: Policy) -> None:
        """See `Feed.before_collecting`."""
        for feed, member in self.members(policy):
            feed.before_collecting(member)

    def add(self, experience: Experience) -> None:
        """Store each group's transitions."""
        assert experience.groups is not None
        for name, feed in self.feeds.items():
            steps = experience.groups[name]
            feed.add(steps)
            idle = steps.lanes is not None and steps.lanes.max() < 0
            self.idle_steps[name] = self.idle_steps[name] + 1 if idle else 0

    def wants_more(self) -> bool:
        """Whether some group has too few steps for its batches."""
        wanting = [name for name, feed in self.feeds.items() if feed.wants_more()]
        for name, feed in self.feeds.items():
            if self.idle_steps[name] >= MAX_IDLE_STEPS and (name in wanting or not len(feed.buffer)):
                raise RunError(
                    f"no agent of the group {name!r} has made a step in {MAX_IDLE_STEPS:,} steps of env, and each "
                    "update needs a batch of every group. Put its agents in another group"
                )
        return bool(wanting)

    def after_collecting(self, policy: Policy, progress: Progress) -> None:
        """See `Feed.after_collecting`."""
        for feed, member in self.members(policy):
            feed.after_collecting(member, progress)

    def ready(self) -> bool:
        """Whether every group can be served."""
        answers = [feed.ready() for feed in self.feeds.values()]  # Each is a collective call, so none may be skipped.
        return all(answers)

    def next_batch(self, policy: Policy, progress: Progress) -> Served:
        """With several groups, a dict of their batches."""
        served = [feed.next_batch(member, progress) for feed, member in self.members(policy)]
        return dict(zip(self.feeds, served, strict=True)) if self.several else served[0]  # type: ignore[arg-type]

    def feedback(self, outputs: Outputs) -> Sequence[Feedback]:
        """With several groups, `priority` and `write` are dicts by group."""
        if not self.several:
            return self.first.feedback(outputs)
        keys = [key for key in ("priority", "write") if outputs.get(key) is not None]
        given = {key: by_name(key, outputs[key], self.feeds, "group") for key in keys}
        work: list[Feedback] = []
        for name, feed in self.feeds.items():
            work += feed.feedback({key: values.get(name) for key, values in given.items()})
        return work

    def pending_reads(self, round_over: bool) -> list[PendingRead]:
        """The pending device reads of all feeds."""
        return [each for feed in self.feeds.values() for each in feed.pending_reads(round_over)]

    def start(self, policy: Policy) -> None:
        """See `Feed.start`."""
        for feed, member in self.members(policy):
            feed.start(member)

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate the open episodes: all, or those of the copies where `lanes`, `[num_envs]`, is set."""
        for name, feed in self.feeds.items():
            feed.cut(None if lanes is None else lanes.repeat(self.widths[name]))

    def state_dict(self, with_buffer: bool) -> State:
        """The first group's state, with the others' under `other_groups`."""
        states = {name: feed.state_dict(with_buffer) for name, feed in self.feeds.items()}
        first = next(iter(states))
        return {**states.pop(first), "group": first, "other_groups": states}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        states = {state["group"]: state, **state["other_groups"]}
        for name, feed in self.feeds.items():
            feed.load_state_dict(states[name])


def _copy_for_group(part: Component, first: Member) -> Component:
    """A deep copy of a part of `first`. Streams keep their sources: a copied network would never be trained."""
    sources = [stream.source for estimator in first.estimators.values() for stream in streams_of(estimator)]
    return copy.deepcopy(part, {id(source): source for source in sources})


class SettingsMirror:
    """Copies later changes of the `first` group's settings to another group's `feed`, but not running statistics."""

    def __init__(self, feed: Member, first: Member) -> None:
        self.feed = feed
        self.first = first
        self.copies: list[tuple[object, object]] = [(first.estimator, feed.estimator)]
        for original, own in self._estimators():
            self.copies += zip(original.transforms, own.transforms, strict=True)

    def update(self) -> None:
        """Copy the settings that have changed. Unchanged objects keep their identity, so graphs stay valid."""
        if self.feed.batch_size != self.first.batch_size:
            self.feed.batch_size = self.first.batch_size
        if self.feed.estimator is not (estimator := self._copy_of(self.first.estimator)):
            self.feed.estimator = estimator
        for original, own in self._estimators():
            copy_settings(own, original)
            own.transforms[:] = [self._copy_of(transform) for transform in original.transforms]

    def _estimators(self) -> list[tuple[BuiltIn, BuiltIn]]:
        pairs: list[tuple[object, object]] = []
        for name, estimator in self.first.estimators.items():
            pairs += zip(parts_of(estimator), parts_of(self.feed.estimators[name]), strict=True)
        return [(first, own) for first, own in pairs if isinstance(first, BuiltIn) and isinstance(own, BuiltIn)]

    def _copy_of(self, part: Component) -> Component:
        for original, own in self.copies:
            if original is part:
                return cast(Component, own)
        made = _copy_for_group(part, self.first)
        self.copies.append((part, made))
        return made
