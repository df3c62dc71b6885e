"""The two ways from steps to batches: replay, and on-policy rounds."""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from typing import Generic, Protocol, TypeVar, runtime_checkable

from torch import Tensor

from rl_data import batch as batches
from rl_data import nest
from rl_data.batch import Batch
from rl_data.buffers.base import Buffer
from rl_data.buffers.on_policy import OnPolicy, batches_per_pass
from rl_data.buffers.replay import Replay
from rl_data.loop import pairing
from rl_data.loop.observations import UnseenObservations
from rl_data.loop.ranks import Ranks
from rl_data.protocols import Actor, Experience, Outputs, Progress, State
from rl_data.returns import Estimator, MonteCarlo, NStep
from rl_data.settings import SettingError, count
from rl_data.transfer import Deferred, settle

MAX_COUNT = 2**31 - 1  # Of anything in one round: steps, rows of a batch, batches or passes.
_MOST_WAITING_PRIORITIES = 32  # Batches. Bounds how stale the draws of a long round get.
HeldBuffer = TypeVar("HeldBuffer", bound=Buffer)


@runtime_checkable
class _Stateful(Protocol):
    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State, /) -> None: ...


class BufferFeed(ABC, Generic[HeldBuffer]):
    """What the two `Feed`s share: the buffer, the batches drawn ahead, and observations for the agent's statistics."""

    batches_per_round: int
    warms_up: bool

    def __init__(self, buffer: HeldBuffer, estimator: Estimator, ranks: Ranks, batch_size: int) -> None:
        self.buffer = buffer
        self.estimator = estimator
        self.ranks = ranks
        self.batch_size = count("batch_size", batch_size, 1, MAX_COUNT)
        self.queue: deque[Batch] = deque()  # Drawn, and not yet learned from. The first may be with the agent now.
        self.unseen = UnseenObservations()
        self.begun = False

    def add(self, experience: Experience) -> None:
        """Store one vector step."""
        lanes, obs, action, reward, next_obs, terminated, truncated, extras, *_ = experience
        self.buffer.add_to(lanes, obs, action, reward, next_obs, terminated, truncated, extras)
        self.unseen.add(obs, None if lanes is None else lanes >= 0)

    def next_batch(self, actor: Actor, left: int, progress: Progress) -> Batch:
        """The first of the round's `left` batches. It stays the next one until it gets its `feedback`."""
        if not self.queue:
            self.queue.extend(self._draw(actor, left, progress))
        return self.queue[0]

    def feedback(self, outputs: Outputs) -> None:
        """The agent has learned from the batch."""
        self.queue.popleft()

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

    def cut(self) -> None:
        """Truncate the open episodes."""
        self.buffer.cut()

    def settings(self) -> dict[str, object]:
        """What must match for a saved run to go on."""
        return dict(self.buffer.settings())

    def state_dict(self, with_buffer: bool) -> State:
        """Tensors and plain values."""
        return {
            "estimator": nest.pack(self.estimator.state_dict()) if isinstance(self.estimator, _Stateful) else None,
            "buffer": self.buffer.state_dict() if with_buffer else None,
            "queue": nest.pack([batches.to_plain(batch) for batch in self.queue if with_buffer]),
            "unseen_obs": nest.pack(self.unseen.state_dict()),
            "begun": self.begun,
        }

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        if state["buffer"] is not None:
            self.buffer.load_state_dict(state["buffer"])
        if state["estimator"] is not None and isinstance(self.estimator, _Stateful):
            self.estimator.load_state_dict(nest.unpack(state["estimator"]))
        self.queue = deque(map(batches.from_plain, nest.unpack(state["queue"])))
        self.unseen.load_state_dict(nest.unpack(state["unseen_obs"]))
        self.begun = state["begun"]

    @abstractmethod
    def _draw(self, actor: Actor, left: int, progress: Progress) -> list[Batch]:
        """At least one of the round's `left` batches."""


class ReplayFeed(BufferFeed[Replay]):
    """Serves `updates` batches a round, drawn from everything held."""

    warms_up = True

    def __init__(
        self, buffer: Replay, estimator: Estimator, ranks: Ranks, batch_size: int, num_envs: int, updates: int
    ) -> None:
        super().__init__(buffer, estimator, ranks, batch_size)
        self.batches_per_round = count("updates", updates, 1, MAX_COUNT)
        self.priorities: list[tuple[Tensor, Tensor]] = []  # Each batch's index, and its errors on a device.
        if not buffer.replace and self.batch_size > buffer.capacity // num_envs * num_envs:
            raise SettingError(f"batch_size={batch_size} without replacement needs a larger buffer.capacity")

    def before_collecting(self, actor: Actor) -> None:
        """Replay keeps everything from round to round."""

    def add(self, experience: Experience) -> None:
        """Store one vector step. A sequence needs only the recurrent state from before it."""
        experience.extras.pop("next_state", None)
        super().add(experience)

    def wants_more(self) -> bool:
        """A round has a fixed length."""
        return False

    def after_collecting(self, actor: Actor) -> None:
        """Bring the agent's statistics up to date."""
        self.unseen.show()

    def ready(self) -> bool:
        """Whether every rank can draw a batch. If not, batches from before a loss of steps are dropped too."""
        ready = self.ranks.all(self.buffer.can_serve(self.batch_size))
        if not ready:
            self.queue.clear()
        return ready

    def feedback(self, outputs: Outputs) -> None:
        """Set the batch's priorities. Those that would have to leave a device wait for the round's end."""
        batch = self.queue.popleft()
        errors = outputs.get("priority")
        if self.buffer.sampler is None or errors is None:
            return
        assert isinstance(batch, (batches.Transitions, batches.Sequences))
        if isinstance(errors, Tensor) and not errors.is_cpu and batch.index.is_cpu:
            self.priorities.append((batch.index, errors.detach().clone()))
            if len(self.priorities) == _MOST_WAITING_PRIORITIES:
                settle(self._waiting_priorities())
        else:
            self.buffer.update_priorities(batch.index, errors)

    def deferred(self, round_over: bool) -> list[Deferred]:
        """The buffer's checks and, with `round_over`, the priorities that wait."""
        return super().deferred(round_over) + (self._waiting_priorities() if round_over else [])

    def state_dict(self, with_buffer: bool) -> State:
        """Tensors and plain values."""
        return {**super().state_dict(with_buffer), "priorities": list(self.priorities) if with_buffer else []}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        super().load_state_dict(state)
        self.priorities = list(state["priorities"])

    def refusal(self, actor: Actor, lags: bool) -> str | None:
        """Why the agent cannot learn from this feed, if it cannot. Replay takes steps of any age."""
        # Replay keeps a recurrent state only where a sequence begins, so a step's value takes an unroll.
        unrolls = actor.initial_state(1) is not None
        needs = ["evaluate" if unrolls and method == "value" else method for method in self.estimator.needs]
        return pairing.missing_method(actor, needs, self.estimator, self.buffer)

    def _waiting_priorities(self) -> list[Deferred]:
        waiting = self.priorities
        self.priorities = []
        return [Deferred(errors, partial(self.buffer.update_priorities, index)) for index, errors in waiting]

    def _draw(self, actor: Actor, left: int, progress: Progress) -> list[Batch]:
        if self.buffer.sampler is not None:
            self.buffer.sampler.progress = progress.progress
        only_sums = isinstance(self.estimator, NStep) and self.estimator.fusable
        with contextlib.nullcontext() if only_sums else actor.inference():
            return list(self.buffer.sample_many(left, self.batch_size, self.estimator, actor.module))


class OnPolicyFeed(BufferFeed[OnPolicy]):
    """Serves each round's steps once a pass, and then drops them."""

    warms_up = False

    def __init__(
        self,
        buffer: OnPolicy,
        estimator: Estimator,
        ranks: Ranks,
        batch_size: int,
        num_envs: int,
        collect_steps: int,
        passes: int,
    ) -> None:
        super().__init__(buffer, estimator, ranks, batch_size)
        self.planned_steps = count("num_envs * collect_steps", num_envs * collect_steps, 1, MAX_COUNT)
        self.batches_per_pass = batches_per_pass(num_envs * buffer.items(collect_steps), self.batch_size)
        self.batches_per_round = count("passes", passes, 1, MAX_COUNT) * self.batches_per_pass

    def before_collecting(self, actor: Actor) -> None:
        """Update the agent's statistics only now: a round is learned from under those that it was acted with."""
        self.unseen.show()

    def wants_more(self) -> bool:
        """Whether some rank has too few steps, or too few of whole episodes, for its batches."""
        return not self.ranks.all(self.buffer.can_serve(self.batches_per_pass, self.planned_steps))

    def after_collecting(self, actor: Actor) -> None:
        """Estimate the round's targets."""
        self.buffer.start_round(self.estimator, actor.module)

    def ready(self) -> bool:
        """A round goes on until it can be served."""
        return True

    def refusal(self, actor: Actor, lags: bool) -> str | None:
        """Why the agent cannot learn from this feed, if it cannot. With `lags`, older weights act."""
        estimator = self.estimator
        needs = list(estimator.needs)
        cuts_episodes = isinstance(estimator, MonteCarlo) and self.buffer.kind == "rollout"
        if (cuts_episodes or isinstance(estimator, NStep)) and "evaluate" not in needs:
            needs.append("value")
        if actor.initial_state(1) is not None and actor.has("evaluate"):
            needs = [method for method in needs if method != "value"]
        if lags and not pairing.corrects_lag(estimator) and not pairing.corrects_lag(actor.module):
            name = type(actor.module).__name__
            return f"background collection acts with older weights, and {name} needs estimator=vtrace for that"
        return pairing.missing_method(actor, needs, estimator, self.buffer)

    def settings(self) -> dict[str, object]:
        """What must match for a saved run to go on."""
        return {**super().settings(), "batches a round (passes, batch_size, collect_steps)": self.batches_per_round}

    def _draw(self, actor: Actor, left: int, progress: Progress) -> list[Batch]:
        with actor.inference() if self.buffer.recompute else contextlib.nullcontext():
            return [self.buffer.next_batch(self.batches_per_pass, self.estimator, actor.module)]


def make_feed(
    buffer: Buffer,
    estimator: Estimator,
    ranks: Ranks,
    *,
    batch_size: int,
    num_envs: int,
    collect_steps: int,
    updates: int | None,
    passes: int | None,
) -> ReplayFeed | OnPolicyFeed:
    """The feed that suits `buffer`."""
    if isinstance(buffer, OnPolicy):
        if updates is not None:
            raise SettingError(f"updates does not apply to buffer={buffer.kind}: set passes")
        passes = 1 if passes is None else passes
        return OnPolicyFeed(buffer, estimator, ranks, batch_size, num_envs, collect_steps, passes)
    if not isinstance(buffer, Replay):
        raise SettingError(f"buffer must be one of rl_data's four buffers, or a subclass; got {buffer!r}")
    if passes is not None:
        raise SettingError(f"passes does not apply to buffer={buffer.kind}: set updates")
    return ReplayFeed(buffer, estimator, ranks, batch_size, num_envs, 1 if updates is None else updates)
