"""The feed for on-policy learning."""

from collections.abc import Callable, Sequence

from rl_data.batch import Served
from rl_data.buffers.draw import Draw
from rl_data.buffers.on_policy import OnPolicyBuffer
from rl_data.loop import pairing
from rl_data.loop.feeds.base import MAX_COUNT, NO_CONTEXT, UNNAMED_DRAW, BufferFeed
from rl_data.loop.ranks import Ranks
from rl_data.nest import Nest
from rl_data.protocols import Feedback, Outputs, Policy, Progress, State
from rl_data.returns.estimators import MonteCarlo, NStep, follow, tuning
from rl_data.returns.protocol import parts_of
from rl_data.settings import RunError, count


class OnPolicyFeed(BufferFeed[OnPolicyBuffer]):
    """Serves each step of a round once in each of `passes` passes, and then drops the round.

    Args:
        upcoming_obs: gives what the environments will act on next, `[num_envs, ...]`, or None if that is not known.

    Attributes:
        peers: with several groups of agents, the feeds of all. Each update needs a batch of every group, so the
            smallest group decides how many batches a pass has.
    """

    warms_up = False
    _counts_sequences = True  # Older checkpoints turn this off, so that their runs resume exactly.

    def __init__(
        self,
        buffer: OnPolicyBuffer,
        draw: Draw,
        ranks: Ranks,
        num_envs: int,
        collect_steps: int,
        passes: int,
        upcoming_obs: Callable[[], Nest],
    ) -> None:
        super().__init__(buffer, draw, ranks)
        self.planned_steps = count("num_envs * collect_steps", num_envs * collect_steps, 1, MAX_COUNT)
        self.planned_items = num_envs * buffer.items(collect_steps)
        self.passes = count("passes", passes, 1, MAX_COUNT)
        self.upcoming_obs = upcoming_obs
        self.peers = [self]
        self._agent: object = None
        buffer.expect(collect_steps)
        self._own_batches = self._planned_batches()  # In a pass over the current round, ignoring the peers.

    @property
    def batches_per_round(self) -> int:
        """The number of batches in the current round."""
        return self.passes * min(peer._own_batches for peer in self.peers)

    @property
    def most_batches_per_round(self) -> int:
        """A bound on `batches_per_round`. Sequences split at episode starts, so there may be one for each step."""
        fewest_steps = min(peer.planned_steps for peer in self.peers)
        return self.passes * self.buffer.batches_per_pass(fewest_steps, self.batch_size)

    def start(self, policy: Policy) -> None:
        """Begin a fit. A resumed round may be estimated again, which can need the upcoming observations."""
        super().start(policy)
        self._agent = policy.module
        self.buffer.upcoming_obs = self.upcoming_obs()

    def before_collecting(self, policy: Policy) -> None:
        """Drop the last round. The normalizers are updated only now, so learning used the same statistics as acting."""
        if self.unseen.normalizers:
            self.unseen.update_normalizers()
        self.buffer.end_round()
        if self.buffer.group_size:
            self.buffer.drop_waiting()

    def wants_more(self) -> bool:
        """Whether some rank has too few steps for its batches, or too few steps of finished episodes."""
        self.buffer.upcoming_obs = self.upcoming_obs()
        estimator = self.draws[UNNAMED_DRAW].estimator
        return not self.ranks.all(self.buffer.can_serve(self._planned_batches(), self.planned_steps, estimator))

    def after_collecting(self, policy: Policy, progress: Progress) -> None:
        """Estimate the round's targets. Schedules advance only here, so that a round is estimated once."""
        if self.unseen.nbytes:
            self.unseen.shrink()
        buffer = self.buffer
        estimator = self.estimators[UNNAMED_DRAW]
        follow(estimator, progress)
        self.drawn_under = [tuning(estimator)]
        buffer.start_round(estimator, policy.module)
        items = self.planned_items
        # Each episode start in the round adds a sequence, and a round of groups is as long as its episodes.
        if buffer.group_size or (buffer.sequential and self._counts_sequences):
            [items] = self.ranks.largest(buffer.round_size())
        self._own_batches = buffer.batches_per_pass(items, self.batch_size)

    def ready(self) -> bool:
        """Whether every rank has something to serve. `wants_more` ensures that, unless all its groups are dropped."""
        return not self.buffer.group_size or self.ranks.all(self.buffer.round_size(self._agent) > 0)

    def next_batch(self, policy: Policy, progress: Progress) -> Served:
        """The next update's batch. The same one is returned until it gets its `feedback`."""
        if self.batch is not None:
            return self.batch
        buffer = self.buffer
        estimator = self.draws[UNNAMED_DRAW].estimator
        assert estimator is not None
        settings: list[object] = [tuning(estimator)]
        if self.drawn_under not in (None, settings):
            with policy.inference():
                buffer.estimate_again(estimator, policy.module)
        self.drawn_under = settings
        batches = self._own_batches if len(self.peers) == 1 else self.batches_per_round // self.passes
        with policy.inference() if buffer.recompute else NO_CONTEXT:
            self.batch = buffer.next_batch(batches, estimator, policy.module)
        return self.batch

    def feedback(self, outputs: Outputs) -> Sequence[Feedback]:
        """Note that the agent has learned from the batch. Nothing goes back to an on-policy buffer."""
        if outputs.get("write") is not None:
            raise RunError("training_step returned 'write', which needs a replay buffer: a round's steps are dropped")
        self.batch = None
        return ()

    def refusal(self, policy: Policy, lags: bool) -> str | None:
        """Why the agent cannot learn from this feed. None if it can. `lags` says that stale weights collect."""
        estimator = self.estimators[UNNAMED_DRAW]
        needs = list(estimator.needs)
        bootstrapping = (MonteCarlo, NStep) if self.buffer.kind == "rollout" else NStep
        if any(isinstance(part, bootstrapping) and "evaluate" not in part.needs for part in parts_of(estimator)):
            needs.append("value")
        if policy.stored_state() is not None and policy.has("evaluate"):
            needs = [method for method in needs if method != "value"]
        if lags and not all(map(pairing.corrects_lag, parts_of(estimator))) and not pairing.corrects_lag(policy.module):
            name = type(policy.module).__name__
            return f"background collection acts with older weights, and {name} needs estimator=vtrace for that"
        return self._missing_source(policy) or pairing.missing_method(policy, needs, estimator, self.buffer)

    def settings(self) -> dict[str, object]:
        """See `BufferFeed.settings`. This adds the planned number of batches in a round."""
        planned = self.passes * self._planned_batches()
        return {**super().settings(), "batches a round (passes, batch_size, collect_steps)": planned}

    def state_dict(self, with_buffer: bool) -> State:
        """See `BufferFeed.state_dict`."""
        own = {"batches_per_pass": self._own_batches, "counts_sequences": self._counts_sequences}
        return super().state_dict(with_buffer) | own

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        super().load_state_dict(state)
        saved = state.get("batches_per_pass", self._planned_batches())
        self._own_batches = count("the saved batches_per_pass", saved)
        self._counts_sequences = bool(state.get("counts_sequences", False))

    def _planned_batches(self) -> int:
        """The batches in a pass, if no episode ends within the round."""
        return self.buffer.batches_per_pass(min(peer.planned_items for peer in self.peers), self.batch_size)
