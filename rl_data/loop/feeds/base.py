"""What the replay feed and the on-policy feed share."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from rl_data import graphs, nest, transfer
from rl_data.batch import Served, from_plain, to_plain
from rl_data.buffers.base import Buffer
from rl_data.buffers.draw import Draw
from rl_data.loop.ranks import Ranks
from rl_data.moments import UnseenObservations
from rl_data.nest import Nest
from rl_data.protocols import Experience, Policy, State
from rl_data.returns.protocol import Estimator, Stateful, discount_infos
from rl_data.returns.streams import streams_of
from rl_data.settings import SettingError, count
from rl_data.transfer import PendingRead

MAX_COUNT = 2**31 - 1  # The limit on anything in one round: steps, rows of a batch, batches or passes.
UNNAMED_DRAW = "batch"  # The name of a draw that was given without one.
NO_CONTEXT = nullcontext()
Draws = Draw | Mapping[str, Draw]
AnyBuffer = TypeVar("AnyBuffer", bound=Buffer)


class BufferFeed(Generic[AnyBuffer]):
    """The base of both feeds. It stores steps in the buffer, and passes observations to the agent's normalizers.

    Attributes:
        named: whether the draws were given by name, so that an update gets a dict of batches.
        batch: the batch being learned from, until its feedback. It is saved, so that a resume serves it again.
        drawn_under: the estimators' settings when the targets that are still to be served were computed, if known.
        unseen: the observations that the agent's normalizers have not been updated with yet.
        begun: whether the run has started, in this fit or before a resume.
    """

    def __init__(self, buffer: AnyBuffer, draws: Draws, ranks: Ranks) -> None:
        self.buffer = buffer
        self.named = isinstance(draws, Mapping)
        self.draws = dict(draws) if isinstance(draws, Mapping) else {UNNAMED_DRAW: draws}
        self.ranks = ranks
        self.batch: Served | None = None
        self.drawn_under: list[object] | None = None
        self.unseen = UnseenObservations()
        self.begun = False

    @property
    def estimators(self) -> dict[str, Estimator]:
        """The estimator of each draw that has one, by the draw's name."""
        return {name: draw.estimator for name, draw in self.draws.items() if draw.estimator is not None}

    @property
    def estimator(self) -> Estimator | None:
        """The estimator of an unnamed draw. Setting it applies to the next batch."""
        return None if self.named else self.draws[UNNAMED_DRAW].estimator

    @estimator.setter
    def estimator(self, estimator: Estimator | None) -> None:
        self.draws[UNNAMED_DRAW] = replace(self._unnamed_draw("estimator"), estimator=estimator)

    @property
    def batch_size(self) -> int:
        """The size of the first draw. In replay, setting it applies to the next batch."""
        return next(iter(self.draws.values())).size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self.draws[UNNAMED_DRAW] = replace(
            self._unnamed_draw("batch_size"), size=count("batch_size", size, 1, MAX_COUNT)
        )

    def add(self, experience: Experience) -> None:
        """Store one vector step. Arrays that must go from the host to a device are uploaded in one copy."""
        lanes, obs, action, reward, next_obs, terminated, truncated, extras, *_ = experience
        buffer = self.buffer
        device = nest.CPU if buffer.store is None else buffer.store.device
        # A subclass of the buffer may expect NumPy arrays, and global states are compared on the host.
        takes_tensors = device != nest.CPU and graphs.is_capturable(buffer) and not buffer.shares_state
        if takes_tensors and lanes is None and isinstance(reward, np.ndarray):
            step = obs, action, reward.astype(np.float32), next_obs, terminated, truncated, extras
            validated = True  # By the collector. A graph takes only positional inputs.
            graphs.run("record", buffer.add_to, None, *transfer.upload(step, device), validated, key=self)
        else:
            buffer.add_to(lanes, obs, action, reward, next_obs, terminated, truncated, extras, validated=True)
        if self.unseen.normalizers:
            on_all_ranks = not (experience.more or buffer.group_size)  # Whether each rank adds such a step.
            self.unseen.add(obs, None if lanes is None else lanes >= 0, counts=on_all_ranks)

    def pending_reads(self, round_over: bool) -> list[PendingRead]:
        """The buffer's checks that were postponed to avoid a GPU sync."""
        return self.buffer.pending_reads()

    def start(self, policy: Policy) -> None:
        """Begin a fit. In a new run, the normalizers first see what the buffer holds, such as demonstrations."""
        if (state := policy.stored_state()) is not None:
            self.buffer.expect_state(state)
        discounts = {info.key for estimator in self.estimators.values() for info in discount_infos(estimator)}
        self.buffer.expect_discounts(tuple(sorted(discounts)))
        self.unseen.watch(policy.normalizers, policy.device)
        if policy.normalizers and not self.begun:
            for episode in self.buffer.episodes():
                self.unseen.add(episode["observations"])
            self.unseen.update_normalizers()
        self.begun = True

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate the open episodes: all of them, or those where `lanes`, `[num_envs]`, is set."""
        self.buffer.cut(lanes)

    def settings(self) -> dict[str, object]:
        """The settings that must be equal in a run that resumes this one."""
        return dict(self.buffer.settings())

    def state_dict(self, with_buffer: bool) -> State:
        """The feed's state as tensors and plain values. Unless `with_buffer` is set, it holds no steps."""
        states = {name: each.state_dict() for name, each in self.estimators.items() if isinstance(each, Stateful)}
        return {
            "estimator": nest.pack(states.pop(UNNAMED_DRAW, None)),
            "estimators": nest.pack(states),
            "buffer": self.buffer.state_dict() if with_buffer else None,
            "queue": [pack_batch(self.batch)] if with_buffer and self.batch is not None else [],
            "unseen_obs": nest.pack(self.unseen.state_dict()),
            "begun": self.begun,
            "drawn_under": self.drawn_under,
        }

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        if state["buffer"] is not None:
            self.buffer.load_state_dict(state["buffer"])
        states = {UNNAMED_DRAW: state["estimator"], **state["estimators"]}
        for name, estimator in self.estimators.items():
            if states.get(name) is not None and isinstance(estimator, Stateful):
                estimator.load_state_dict(nest.unpack(states[name]))
        self.batch = next(map(unpack_batch, state["queue"]), None)
        self.unseen.load_state_dict(nest.unpack(state["unseen_obs"]))
        self.begun = state["begun"]
        self.drawn_under = state["drawn_under"]

    def _unnamed_draw(self, setting: str) -> Draw:
        if self.named:
            raise SettingError(f"{setting} has no effect beside named draws, each of which has its own")
        return self.draws[UNNAMED_DRAW]

    def _missing_source(self, policy: Policy) -> str | None:
        """The message for a stream whose source names a method that the agent lacks. Usually `Info` was meant."""
        for stream in (stream for estimator in self.estimators.values() for stream in streams_of(estimator)):
            if stream.computed and isinstance(source := stream.source, str) and not policy.has(source):
                return (
                    f"{type(policy.module).__name__} has no {source}(), which pays the stream {stream.name!r}. For "
                    f"that entry of info, give source=Info({source!r})"
                )
        return None


def pack_batch(served: Served) -> Nest:
    """A batch, or a dict of them by draw, as tensors and plain values for a checkpoint."""
    if isinstance(served, dict):
        return {"draws": {name: None if batch is None else pack_batch(batch) for name, batch in served.items()}}
    return nest.pack(to_plain(served))


def unpack_batch(saved: State) -> Nest:
    """The inverse of `pack_batch`."""
    if "draws" in saved:
        return {name: None if batch is None else unpack_batch(batch) for name, batch in saved["draws"].items()}
    return from_plain(nest.unpack(saved))
