"""The user holds the first group's parts. Each other group has copies, whose settings follow those."""

import copy
from typing import TypeVar, cast

from rl_data.loop.feeds.on_policy import OnPolicyFeed
from rl_data.loop.feeds.replay import ReplayFeed
from rl_data.returns.estimators import BuiltIn, adopt
from rl_data.returns.protocol import parts_of
from rl_data.returns.streams import streams_of

Member = ReplayFeed | OnPolicyFeed
Part = TypeVar("Part")


def copy_for_group(part: Part, first: Member) -> Part:
    """A deep copy of a part of `first`. Streams keep their sources: a copied network would never be trained."""
    sources = [stream.source for estimator in first.estimators.values() for stream in streams_of(estimator)]
    return copy.deepcopy(part, {id(source): source for source in sources})


class Follower:
    """Keeps `feed`, which was made from copies of the parts of `first`, set like it. Statistics stay apart."""

    def __init__(self, feed: Member, first: Member) -> None:
        self.feed = feed
        self.first = first
        self.copies: list[tuple[object, object]] = [(first.estimator, feed.estimator)]
        for original, own in self._estimators():
            self.copies += zip(original.transforms, own.transforms, strict=True)

    def update(self) -> None:
        """Take over what has been set since. What has not keeps its identity, on which graphs depend."""
        if self.feed.batch_size != self.first.batch_size:
            self.feed.batch_size = self.first.batch_size
        if self.feed.estimator is not (estimator := self._copy_of(self.first.estimator)):
            self.feed.estimator = estimator
        for original, own in self._estimators():
            adopt(own, original)
            own.transforms[:] = [self._copy_of(transform) for transform in original.transforms]

    def _estimators(self) -> list[tuple[BuiltIn, BuiltIn]]:
        pairs: list[tuple[object, object]] = []
        for name, estimator in self.first.estimators.items():
            pairs += zip(parts_of(estimator), parts_of(self.feed.estimators[name]), strict=True)
        return [(first, own) for first, own in pairs if isinstance(first, BuiltIn) and isinstance(own, BuiltIn)]

    def _copy_of(self, part: Part) -> Part:
        for original, own in self.copies:
            if original is part:
                return cast(Part, own)
        made = copy_for_group(part, self.first)
        self.copies.append((part, made))
        return made
