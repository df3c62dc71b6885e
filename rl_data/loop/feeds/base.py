"""What the two feeds share."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from rl_data import batch as batches
from rl_data import graphs, nest, transfer
from rl_data.batch import Served
from rl_data.buffers.base import Buffer
from rl_data.buffers.draw import Draw
from rl_data.loop.ranks import Ranks
from rl_data.moments import UnseenObservations
from rl_data.protocols import Actor, Experience, State
from rl_data.returns import Estimator
from rl_data.returns.protocol import Stateful
from rl_data.returns.streams import streams_of
from rl_data.settings import SettingError, count
from rl_data.transfer import Deferred

MAX_COUNT = 2**31 - 1  # Of anything in one round: steps, rows of a batch, batches or passes.
LONE = "batch"  # The name of a draw that was given none.
Draws = Draw | Mapping[str, Draw]
HeldBuffer = TypeVar("HeldBuffer", bound=Buffer)


class BufferFeed(Generic[HeldBuffer]):
    """What the two `Feed`s share: the buffer, its draws, and the observations for the agent's statistics.

    Attributes:
        named: whether the draws were given by name, so that an update gets a dict.
        batch: the one that the agent has, until its feedback. A checkpoint holds it, so a resume serves it again.
        drawn_under: the estimators' settings for what was estimated but not yet served. None: not known.
    """

    batches_per_round: int
    warms_up: bool

    def __init__(self, buffer: HeldBuffer, draws: Draws, ranks: Ranks) -> None:
        self.buffer = buffer
        self.named = isinstance(draws, Mapping)
        self.draws = dict(draws) if isinstance(draws, Mapping) else {LONE: draws}
        self.ranks = ranks
        self.batch: Served | None = None
        self.drawn_under: list[object] | None = None
        self.unseen = UnseenObservations()
        self.begun = False

    @property
    def estimators(self) -> dict[str, Estimator]:
        """Each draw's, by its name."""
        return {name: draw.estimator for name, draw in self.draws.items() if draw.estimator is not None}

    @property
    def estimator(self) -> Estimator | None:
        """That of a lone draw. A new one applies to the next batch."""
        return None if self.named else self.draws[LONE].estimator

    @estimator.setter
    def estimator(self, estimator: Estimator | None) -> None:
        self.draws[LONE] = replace(self._lone_draw("estimator"), estimator=estimator)

    @property
    def batch_size(self) -> int:
        """The size of the first draw. That of a lone draw can be set."""
        return next(iter(self.draws.values())).size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self.draws[LONE] = replace(self._lone_draw("batch_size"), size=count("batch_size", size, 1, MAX_COUNT))

    def add(self, experience: Experience) -> None:
        """Store one vector step. From the host to a device it goes in one copy."""
        lanes, obs, action, reward, next_obs, terminated, truncated, extras, *_ = experience
        buffer = self.buffer
        device = nest.CPU if buffer.store is None else buffer.store.device
        if device != nest.CPU and lanes is None and isinstance(reward, np.ndarray) and _takes_tensors(buffer):
            step = obs, action, reward.astype(np.float32), next_obs, terminated, truncated, extras
            graphs.run("record", buffer.add_to, None, *transfer.upload(step, device), key=self)
        else:
            buffer.add_to(lanes, obs, action, reward, next_obs, terminated, truncated, extras)
        if self.unseen.normalizers:
            self.unseen.add(obs, None if lanes is None else lanes >= 0, counts=not experience.more)

    def deferred(self, round_over: bool) -> list[Deferred]:
        """The buffer's checks that were put off."""
        return self.buffer.deferred()

    def start(self, actor: Actor) -> None:
        """In a new run, the agent's statistics start from what the buffer holds, such as demonstrations."""
        self.unseen.watch(actor.normalizers, actor.device)
        if actor.normalizers and not self.begun:
            for episode in self.buffer.episodes():
                self.unseen.add(episode["observations"])
            self.unseen.show()
        self.begun = True

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate the open episodes: all, or where `lanes`, `[num_envs]`, is set."""
        if lanes is None:
            self.buffer.cut()  # A subclass's may take no lanes.
        else:
            self.buffer.cut(lanes)

    def settings(self) -> dict[str, object]:
        """What must match for a saved run to go on."""
        return dict(self.buffer.settings())

    def state_dict(self, with_buffer: bool) -> State:
        """Tensors and plain values."""
        states = {name: each.state_dict() for name, each in self.estimators.items() if isinstance(each, Stateful)}
        return {
            "estimator": nest.pack(states.pop(LONE, None)),
            "estimators": nest.pack(states),
            "buffer": self.buffer.state_dict() if with_buffer else None,
            "queue": packed([self.batch] if with_buffer and self.batch is not None else []),
            "unseen_obs": nest.pack(self.unseen.state_dict()),
            "begun": self.begun,
            "drawn_under": self.drawn_under,
        }

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        if state["buffer"] is not None:
            self.buffer.load_state_dict(state["buffer"])
        states = {LONE: state["estimator"], **state["estimators"]}
        for name, estimator in self.estimators.items():
            if states.get(name) is not None and isinstance(estimator, Stateful):
                estimator.load_state_dict(nest.unpack(states[name]))
        self.batch = next(iter(unpacked(state["queue"])), None)
        self.unseen.load_state_dict(nest.unpack(state["unseen_obs"]))
        self.begun = state["begun"]
        self.drawn_under = state["drawn_under"]

    def _lone_draw(self, setting: str) -> Draw:
        if self.named:
            raise SettingError(f"{setting} has no effect beside named draws, each of which has its own")
        return self.draws[LONE]

    def _missing_source(self, actor: Actor) -> str | None:
        """Which stream names a method that the agent lacks, as a sentence. Most often, an entry of `info` was meant."""
        for stream in (stream for estimator in self.estimators.values() for stream in streams_of(estimator)):
            if stream.computed and isinstance(source := stream.source, str) and not actor.has(source):
                return (
                    f"{type(actor.module).__name__} has no {source}(), which pays the stream {stream.name!r}. For that "
                    f"entry of info, give source=Info({source!r})"
                )
        return None


def packed(queue: Iterable[Served]) -> list[State]:
    """Batches as a checkpoint holds them."""
    return [nest.pack(_to_plain(served)) for served in queue]


def unpacked(saved: Iterable[State]) -> list[Served]:
    """The inverse of `packed`."""
    return [_from_plain(nest.unpack(plain)) for plain in saved]


def _takes_tensors(buffer: Buffer) -> bool:
    """A subclass may expect the host's arrays, and global states are compared on the host."""
    return graphs.is_capturable(buffer) and not buffer.shares_state


def _to_plain(served: Served) -> State:
    if isinstance(served, dict):
        return {"draws": {name: batch and batches.to_plain(batch) for name, batch in served.items()}}
    return batches.to_plain(served)


def _from_plain(plain: State) -> Served:
    if "draws" in plain:
        return {name: batch and batches.from_plain(batch) for name, batch in plain["draws"].items()}
    batch: Served = batches.from_plain(plain)
    return batch
