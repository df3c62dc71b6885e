"""From a round's steps to batches that serve each of them once a pass."""

import contextlib

from rl_data.batch import Served
from rl_data.buffers.on_policy import OnPolicy, batches_per_pass
from rl_data.loop import pairing
from rl_data.loop.feeds.base import MAX_COUNT, BufferFeed
from rl_data.loop.ranks import Ranks
from rl_data.protocols import Actor, Outputs, Progress
from rl_data.returns import Estimator, MonteCarlo, NStep
from rl_data.returns.protocol import parts_of
from rl_data.returns.schedules import follow, tuning
from rl_data.settings import RunError, count


class OnPolicyFeed(BufferFeed[OnPolicy]):
    """Serves each round's steps once a pass, and then drops them."""

    warms_up = False
    estimator: Estimator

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
        buffer.expect(collect_steps)
        self.batches_per_pass = batches_per_pass(num_envs * buffer.items(collect_steps), self.batch_size)
        self.batches_per_round = count("passes", passes, 1, MAX_COUNT) * self.batches_per_pass

    def before_collecting(self, actor: Actor) -> None:
        """Update the agent's statistics only now: a round is learned from under those that it was acted with."""
        self.unseen.show()

    def wants_more(self) -> bool:
        """Whether some rank has too few steps, or too few of whole episodes, for its batches."""
        return not self.ranks.all(self.buffer.can_serve(self.batches_per_pass, self.planned_steps))

    def after_collecting(self, actor: Actor, progress: Progress) -> None:
        """Estimate the round's targets. Schedules move only here, so that a round is estimated once."""
        follow(self.estimator, progress)
        self.drawn_under = [tuning(self.estimator)]
        self.buffer.start_round(self.estimator, actor.module)

    def ready(self) -> bool:
        """A round goes on until it can be served."""
        return True

    def feedback(self, outputs: Outputs) -> None:
        """The agent has learned from the batch."""
        if outputs.get("write") is not None:
            raise RunError("training_step returned 'write', which needs a replay buffer: a round's steps are dropped")
        super().feedback(outputs)

    def refusal(self, actor: Actor, lags: bool) -> str | None:
        """Why the agent cannot learn from this feed, if it cannot. With `lags`, older weights act."""
        estimator = self.estimator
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

    def _draw(self, actor: Actor, left: int, progress: Progress) -> list[Served]:
        conditions = [tuning(self.estimator)]
        if self.drawn_under not in (None, conditions):
            with actor.inference():
                self.buffer.estimate_again(self.estimator, actor.module)
        self.drawn_under = conditions
        with actor.inference() if self.buffer.recompute else contextlib.nullcontext():
            return [self.buffer.next_batch(self.batches_per_pass, self.estimator, actor.module)]
