"""From a round's steps to batches that serve each of them once a pass."""

import contextlib
from collections.abc import Sequence

from rl_data.batch import Served
from rl_data.buffers.draw import Draw
from rl_data.buffers.on_policy import OnPolicy, batches_per_pass
from rl_data.loop import pairing
from rl_data.loop.feeds.base import LONE, MAX_COUNT, BufferFeed
from rl_data.loop.ranks import Ranks
from rl_data.protocols import Actor, DeviceWork, Outputs, Progress
from rl_data.returns.estimators import MonteCarlo, NStep, follow, tuning
from rl_data.returns.protocol import parts_of
from rl_data.settings import RunError, count


class OnPolicyFeed(BufferFeed[OnPolicy]):
    """Serves each round's steps once a pass, and then drops them."""

    warms_up = False

    def __init__(
        self, buffer: OnPolicy, draw: Draw, ranks: Ranks, num_envs: int, collect_steps: int, passes: int
    ) -> None:
        super().__init__(buffer, draw, ranks)
        self.planned_steps = count("num_envs * collect_steps", num_envs * collect_steps, 1, MAX_COUNT)
        buffer.expect(collect_steps)
        self.batches_per_pass = batches_per_pass(num_envs * buffer.items(collect_steps), self.batch_size)
        self.batches_per_round = count("passes", passes, 1, MAX_COUNT) * self.batches_per_pass

    def before_collecting(self, actor: Actor) -> None:
        """Update the agent's statistics only now: a round is learned from under those that it was acted with."""
        if self.unseen.normalizers:
            self.unseen.show()
        self.buffer.end_round()

    def wants_more(self) -> bool:
        """Whether some rank has too few steps, or too few of whole episodes, for its batches."""
        return not self.ranks.all(self.buffer.can_serve(self.batches_per_pass, self.planned_steps))

    def after_collecting(self, actor: Actor, progress: Progress) -> None:
        """Estimate the round's targets. Schedules move only here, so that a round is estimated once."""
        if self.unseen.nbytes:
            self.unseen.shrink()
        estimator = self.estimators[LONE]
        follow(estimator, progress)
        self.drawn_under = [tuning(estimator)]
        self.buffer.start_round(estimator, actor.module)

    def ready(self) -> bool:
        """A round goes on until it can be served."""
        return True

    def feedback(self, outputs: Outputs) -> Sequence[DeviceWork]:
        """The agent has learned from the batch."""
        if outputs.get("write") is not None:
            raise RunError("training_step returned 'write', which needs a replay buffer: a round's steps are dropped")
        self.batch = None
        return ()

    def refusal(self, actor: Actor, lags: bool) -> str | None:
        """Why the agent cannot learn from this feed, if it cannot. With `lags`, older weights act."""
        estimator = self.estimators[LONE]
        needs = list(estimator.needs)
        bootstrapping = (MonteCarlo, NStep) if self.buffer.kind == "rollout" else NStep
        if any(isinstance(part, bootstrapping) and "evaluate" not in part.needs for part in parts_of(estimator)):
            needs.append("value")
        if actor.initial_state(1) is not None and actor.has("evaluate"):
            needs = [method for method in needs if method != "value"]
        if lags and not all(map(pairing.corrects_lag, parts_of(estimator))) and not pairing.corrects_lag(actor.module):
            name = type(actor.module).__name__
            return f"background collection acts with older weights, and {name} needs estimator=vtrace for that"
        return self._missing_source(actor) or pairing.missing_method(actor, needs, estimator, self.buffer)

    def settings(self) -> dict[str, object]:
        """What must match for a saved run to go on."""
        return {**super().settings(), "batches a round (passes, batch_size, collect_steps)": self.batches_per_round}

    def next_batch(self, actor: Actor, progress: Progress) -> Served:
        """The next update's batch. It stays the next one until it gets its `feedback`."""
        if self.batch is not None:
            return self.batch
        estimator = self.draws[LONE].estimator
        assert estimator is not None
        conditions: list[object] = [tuning(estimator)]
        if self.drawn_under not in (None, conditions):
            with actor.inference():
                self.buffer.estimate_again(estimator, actor.module)
        self.drawn_under = conditions
        with actor.inference() if self.buffer.recompute else contextlib.nullcontext():
            self.batch = self.buffer.next_batch(self.batches_per_pass, estimator, actor.module)
        return self.batch
