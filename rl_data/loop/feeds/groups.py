"""One feed for each group of agents, served together."""

from collections.abc import Mapping, Sequence

import numpy as np

from rl_data.batch import Served
from rl_data.loop.feeds.followers import Follower, Member
from rl_data.loop.feeds.on_policy import OnPolicyFeed
from rl_data.loop.feeds.replay import ReplayFeed
from rl_data.protocols import Actor, DeviceWork, Experience, Outputs, Progress, State
from rl_data.settings import RunError, suggestion
from rl_data.transfer import Deferred

MAX_SILENT_STEPS = 10_000  # A run does not wait longer than this for a group that makes no step.
_FED_BACK = ("priority", "write")


class GroupFeeds:
    """A `Feed` for an environment of several agents. A lone group's batch and saved state are those of its own feed.

    Every update has a batch of each group. On-policy, the smallest group sets how many there are in a pass.
    """

    def __init__(self, feeds: Mapping[str, Member], widths: Mapping[str, int]) -> None:
        self.widths = widths  # Each group's lanes in one copy.
        self.feeds = dict(feeds)
        self.several = len(feeds) > 1
        self.first, *others = feeds.values()
        self.followers = [Follower(feed, self.first) for feed in others]
        self.silent_steps = dict.fromkeys(feeds, 0)
        smallest = min(feeds.values(), key=lambda feed: feed.batches_per_round)
        self.batches_per_round = smallest.batches_per_round
        for name, feed in feeds.items():
            feed.batches_per_round = smallest.batches_per_round
            if isinstance(feed, ReplayFeed):
                feed.label = f"{name}/" * self.several
            elif isinstance(smallest, OnPolicyFeed):
                feed.batches_per_pass = smallest.batches_per_pass

    def members(self, actor: Actor) -> list[tuple[Member, Actor]]:
        """Each feed, set like the first, with the part of the agent that it serves."""
        for follower in self.followers:
            follower.update()
        return [(feed, actor.group(name) if self.several else actor) for name, feed in self.feeds.items()]

    def before_collecting(self, actor: Actor) -> None:
        """A round begins."""
        for feed, member in self.members(actor):
            feed.before_collecting(member)

    def add(self, experience: Experience) -> None:
        """Store each group's transitions."""
        assert experience.groups is not None
        for name, feed in self.feeds.items():
            steps = experience.groups[name]
            feed.add(steps)
            silent = steps.lanes is not None and steps.lanes.max() < 0
            self.silent_steps[name] = self.silent_steps[name] + 1 if silent else 0

    def wants_more(self) -> bool:
        """Whether some group has too few steps for its batches."""
        wanting = [name for name, feed in self.feeds.items() if feed.wants_more()]
        for name, feed in self.feeds.items():
            if self.silent_steps[name] >= MAX_SILENT_STEPS and (name in wanting or not len(feed.buffer)):
                raise RunError(
                    f"no agent of the group {name!r} has made a step in {MAX_SILENT_STEPS:,} steps of env, and each "
                    "update needs a batch of every group. Put its agents in another group"
                )
        return bool(wanting)

    def after_collecting(self, actor: Actor, progress: Progress) -> None:
        """The round's steps are all in."""
        for feed, member in self.members(actor):
            feed.after_collecting(member, progress)

    def ready(self) -> bool:
        """Whether every group can be served."""
        answers = [feed.ready() for feed in self.feeds.values()]  # Each asks the other ranks, so none is skipped.
        return all(answers)

    def next_batch(self, actor: Actor, progress: Progress) -> Served:
        """With several groups, a dict of their batches."""
        served = [feed.next_batch(member, progress) for feed, member in self.members(actor)]
        return dict(zip(self.feeds, served, strict=True)) if self.several else served[0]  # type: ignore[arg-type]

    def feedback(self, outputs: Outputs) -> Sequence[DeviceWork]:
        """With several groups, `priority` and `write` are dicts by group."""
        if not self.several:
            return self.first.feedback(outputs)
        given = {key: self._by_group(key, outputs[key]) for key in _FED_BACK if outputs.get(key) is not None}
        work: list[DeviceWork] = []
        for name, feed in self.feeds.items():
            work += feed.feedback({key: values.get(name) for key, values in given.items()})
        return work

    def deferred(self, round_over: bool) -> list[Deferred]:
        """What any feed has put off."""
        return [each for feed in self.feeds.values() for each in feed.deferred(round_over)]

    def start(self, actor: Actor) -> None:
        """A fit begins."""
        for feed, member in self.members(actor):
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

    def _by_group(self, key: str, given: object) -> Mapping[str, object]:
        if not isinstance(given, Mapping):
            raise RunError(
                f"training_step must return {key!r} as a dict by group, such as {{{min(self.feeds)!r}: ...}}"
            )
        for name in given.keys() - self.feeds.keys():
            raise RunError(f"training_step returned {key!r} for {name!r}, no group.{suggestion(str(name), self.feeds)}")
        return given
