"""The feed for replay: it draws each update's batches, and passes priorities and written values to the buffer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from rl_data import graphs, nest
from rl_data.averages import Averages
from rl_data.batch import Batch, Sequences, Served, Transitions
from rl_data.buffers.estimator_traits import ignores_episode_ends
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.replay import Replay
from rl_data.buffers.samplers import Recent
from rl_data.graphs.recording import current
from rl_data.loop import pairing
from rl_data.loop.feeds.base import MAX_COUNT, NO_CONTEXT, UNNAMED_DRAW, BufferFeed, Draws, pack_batch, unpack_batch
from rl_data.loop.ranks import Ranks
from rl_data.nest import Nest
from rl_data.protocols import Experience, Feedback, Outputs, Policy, Progress, State
from rl_data.returns.estimators import follow, fusable, tuning
from rl_data.settings import RunError, SettingError, count, suggestion
from rl_data.transfer import PendingRead, sync_pending

_MAX_DOWNLOADS = 32  # Bounds how stale the priorities get within a long round.
_MEASURE_EVERY = 16  # Draws between two measurements of the served steps' age.


@dataclass
class _Feedback:
    """The priorities or written values for one draw's batch. Calling it applies them to the buffer.

    Attributes:
        key: "priority" or "write", as in the result of `training_step`.
        name: of the draw.
        arrays: the steps' indices, their mask or None, and the values.
    """

    feed: "ReplayFeed"
    key: str
    name: str
    arrays: tuple[Nest, Nest, Nest]
    on_device: bool = False

    def __call__(self) -> None:
        steps, mask, values = self.arrays
        feed = self.feed
        graphs.requires(feed.buffer)
        try:
            if self.key == "write":
                feed.buffer.write(steps, values, mask)
            else:
                feed.buffer.update_priorities(steps, values, feed.draws[self.name], mask)
        except Exception:
            feed.unapplied.clear()  # Bad feedback must not reach a checkpoint, or every resume would fail on it.
            raise
        graphs.on_host(partial(feed.unapplied.pop, (self.key, self.name), None))

    def saved(self) -> tuple[Nest, ...]:
        """The key, the name and the three arrays, for a checkpoint."""
        return self.key, self.name, *nest.apply(_detached_copy, self.arrays)


class ReplayFeed(BufferFeed[Replay]):
    """Serves `updates` batches in each round, drawn from all the steps that are held.

    Attributes:
        label: goes before the names of its metrics.
        restored: the batches from a checkpoint, which are served first.
        unapplied: the last update's feedback, by key and draw, until it has been applied. It is saved, so that
            Ctrl-C between a priority update and a write loses neither.
        downloads: feedback whose values are on a device, for steps on the host. To avoid a GPU sync at each update, it
            is applied at the end of the round.
    """

    warms_up = True
    label = ""

    def __init__(
        self, buffer: Replay, draws: Draws, ranks: Ranks, num_envs: int, updates: int, averages: Averages
    ) -> None:
        super().__init__(buffer, draws, ranks)
        self.batches_per_round = self.most_batches_per_round = count("updates", updates, 1, MAX_COUNT)
        self.averages = averages
        self.restored: list[Served] = []
        self.unapplied: dict[tuple[str, str], _Feedback] = {}
        self.downloads: list[_Feedback] = []
        self._pending_ages: list[PendingRead] = []
        keep = buffer.capacity // num_envs
        for name, draw in self.draws.items():
            if (draw.cross_episodes or draw.full) and keep < (draw.length or 0):
                raise SettingError(f"draws.{name}.length needs a buffer.capacity of that many for each environment")
            if not buffer.replace and draw.sampler is None and draw.size > keep * num_envs:
                raise SettingError(f"batch_size={draw.size} without replacement needs a larger buffer.capacity")

    def start(self, policy: Policy) -> None:
        """Begin a fit, and apply any feedback that an interruption left over."""
        super().start(policy)
        for feedback in list(self.unapplied.values()):
            feedback()

    def before_collecting(self, policy: Policy) -> None:
        """Nothing to do: replay keeps its steps from round to round."""

    def add(self, experience: Experience) -> None:
        """Store one vector step. Replay needs only the recurrent state from before a step."""
        experience.extras.pop("next_state", None)
        super().add(experience)

    def wants_more(self) -> bool:
        """Always False: a round has a fixed length."""
        return False

    def after_collecting(self, policy: Policy, progress: Progress) -> None:
        """Update the agent's normalizers."""
        if self.unseen.normalizers:
            self.unseen.update_normalizers()

    def ready(self) -> bool:
        """Whether every rank can serve every draw. If not, any batches that were drawn earlier are dropped."""
        ready = self.ranks.all(all(map(self.buffer.can_serve, self.draws.values())))
        if not ready:
            self.batch = None
            self.restored = []
        return ready

    def next_batch(self, policy: Policy, progress: Progress) -> Served:
        """The next update's batch. The same one is returned until it gets its `feedback`."""
        if self.batch is not None:
            return self.batch
        done = progress.updates_done
        due: tuple[str, ...] = ()
        calls_agent = False
        for name, draw in self.draws.items():
            estimator = draw.estimator
            follow(estimator, progress)
            if draw.share is not None:
                draw.follow(progress)
            if isinstance(sampler := draw.sampler or self.buffer.sampler, Prioritized):
                sampler.progress = progress.progress
            if done % draw.every == 0:
                due += (name,)
                calls_agent |= not (estimator is None or fusable(estimator))
        if self.restored and self.drawn_under in (None, self._draw_settings()):
            self.batch = self.restored.pop(0)
            return self.batch
        self.restored = []
        with policy.inference() if calls_agent else NO_CONTEXT:
            drawn = graphs.run("draw", self._draw, policy, due, key=(self, due))
        for name in due:
            if done % (self.draws[name].every * _MEASURE_EVERY) == 0 and progress.env_steps:
                self._log_replay_metrics(name, drawn[name], progress)
        self.batch = dict.fromkeys(self.draws) | drawn if self.named else drawn[UNNAMED_DRAW]
        return self.batch

    def feedback(self, outputs: Outputs) -> Sequence[Feedback]:
        """Queue the `priority` and `write` that `training_step` returned. The caller must call each one returned."""
        served = self.batch
        assert served is not None
        for key in ("priority", "write"):
            if outputs.get(key) is not None:
                for name, batch, values in _by_draw(key, served, outputs[key]):
                    self._queue(key, name, batch, values)
        self.batch = None
        if len(self.downloads) >= _MAX_DOWNLOADS:
            sync_pending(self._pending_downloads())
        return [*self.unapplied.values()]

    def pending_reads(self, round_over: bool) -> list[PendingRead]:
        """The buffer's checks, the ages to log and, if the round is over, the feedback in `downloads`."""
        ages = self._pending_ages
        self._pending_ages = []
        return self.buffer.pending_reads() + ages + (self._pending_downloads() if round_over and self.downloads else [])

    def refusal(self, policy: Policy, lags: bool) -> str | None:
        """Why the agent cannot learn from this feed. None if it can. Replay accepts steps from stale weights."""
        for name, draw in self.draws.items():
            if draw.share and self.buffer.demos is None:
                setting = f"draws{f'.{name}' * self.named}.share"
                raise SettingError(f"{setting} needs demonstrations: set demos.dataset, or call add_dataset")
        if missing := self._missing_source(policy):
            return missing
        # Replay keeps a recurrent state only where a sequence begins, so the value of a step needs an unroll.
        unrolls = policy.stored_state() is not None
        for estimator in self.estimators.values():
            needs = ["evaluate" if unrolls and method == "value" else method for method in estimator.needs]
            if missing := pairing.missing_method(policy, needs, estimator, self.buffer):
                return missing
        return None

    def settings(self) -> dict[str, object]:
        """See `BufferFeed.settings`. This adds the names of the draws."""
        return {**super().settings(), "the names of the draws": sorted(self.draws) if self.named else None}

    def state_dict(self, with_buffer: bool) -> State:
        """See `BufferFeed.state_dict`. This adds the feedback that has not been applied yet."""
        state = super().state_dict(with_buffer)
        state["queue"] += map(pack_batch, self.restored if with_buffer else [])
        state["drawn_under"] = self.drawn_under if self.restored else self._draw_settings()
        state["priorities"] = nest.pack([each.saved() for each in self.downloads if with_buffer])
        state["unapplied"] = nest.pack([each.saved() for each in self.unapplied.values() if with_buffer])
        return state

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. The saved batches are dropped if the estimators' settings have changed."""
        super().load_state_dict({**state, "queue": []})
        self.restored = list(map(unpack_batch, state["queue"]))
        self.downloads = [_Feedback(self, each[0], each[1], each[2:]) for each in nest.unpack(state["priorities"])]
        unapplied = nest.unpack(state.get("unapplied", []))
        self.unapplied = {each[:2]: _Feedback(self, each[0], each[1], each[2:]) for each in unapplied}

    def _draw_settings(self) -> list[object]:
        return [bool(self.buffer.rewritten), *map(tuning, self.estimators.values())]

    def _draw(self, policy: Policy, due: tuple[str, ...]) -> dict[str, Batch]:
        if current.recording is not None:
            self._declare_dependencies(policy)
        drawn: dict[str, Batch] = {}
        for name in due:
            drawn[name] = self.buffer.draw(self.draws[name], policy.module)
        return drawn

    def _declare_dependencies(self, policy: Policy) -> None:
        """Tell a graph that is being captured what it depends on. The buffer declares the rest."""
        graphs.depends_on(lambda: tuple(self.draws.values()))
        graphs.requires(self.buffer)
        partition = graphs.depends_on(lambda: self.buffer.live or self.buffer.demos)
        if partition is None or partition.store.on_host:
            graphs.refuse("the steps are stored on the host")
        elif partition.store.device != policy.device:
            graphs.refuse("the steps are stored on another device than the agent")

    def _log_replay_metrics(self, name: str, batch: Batch, progress: Progress) -> None:
        """Log the replay ratio, and the age of the served steps. On a device, the age waits for the round's sync."""
        draw = self.draws[name]
        prefix = f"replay/{self.label}{f'{name}/' * self.named}"
        steps = self.buffer.steps_in(draw) / draw.every
        served = (progress.updates_done + 1) * steps * self.ranks.count
        self.averages.add(f"{prefix}ratio", served / progress.env_steps)
        if not isinstance(batch, (Transitions, Sequences)):
            return
        if batch.index.is_cpu:
            self._log_age(f"{prefix}age", batch.index.numpy())
        else:
            self._pending_ages.append(PendingRead(batch.index, partial(self._log_age, f"{prefix}age")))

    def _log_age(self, name: str, index: np.ndarray) -> None:
        total, rows = self.buffer.age(index.ravel())
        if rows:
            self.averages.add(name, float(total * self.ranks.count / rows))

    def _queue(self, key: str, name: str, batch: Batch, values: Nest) -> None:
        """Put one draw's feedback in `unapplied` or, if it would have to leave a device, in `downloads`."""
        assert isinstance(batch, (Transitions, Sequences))
        buffer = self.buffer
        draw = self.draws[name]
        sampler = draw.sampler or buffer.sampler
        mask = batch.mask if isinstance(batch, Sequences) else None
        if key == "write":
            arrays = batch.step_index, mask, values
        elif sampler is None or type(sampler) is Recent:
            return
        else:
            needs_mask = mask is not None and (buffer.hindsight or ignores_episode_ends(draw.estimator))
            arrays = batch.index, mask if needs_mask else None, values
        on_device = [isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in nest.leaves(values)]
        partition = buffer.live or buffer.demos
        if any(on_device) and partition is not None and partition.store.device.type == "cpu":
            self.downloads.append(_Feedback(self, key, name, nest.apply(_detached_copy, arrays)))
            return
        captures = all(on_device) and graphs.is_capturable(buffer) and (key == "write" or graphs.is_capturable(sampler))
        self.unapplied[key, name] = _Feedback(self, key, name, arrays, captures)

    def _pending_downloads(self) -> list[PendingRead]:
        return [PendingRead(each.arrays, self._apply_first_download) for each in self.downloads]

    def _apply_first_download(self, arrays: Nest) -> None:
        first = self.downloads[0]
        self.unapplied[first.key, first.name] = arrived = replace(first, arrays=arrays)
        del self.downloads[0]
        arrived()


def by_name(key: str, given: object, names: Collection[str], kind: str) -> Mapping[str, Nest]:
    """What `training_step` returned under `key`, checked to be a dict by `names`. `kind` is "draw" or "group"."""
    if not isinstance(given, Mapping):
        raise RunError(f"training_step must return {key!r} as a dict by {kind}, such as {{{min(names)!r}: ...}}")
    for name in given.keys() - names:
        raise RunError(f"training_step returned {key!r} for {name!r}, no {kind}.{suggestion(str(name), names)}")
    return given


def _by_draw(key: str, served: Served, given: object) -> list[tuple[str, Batch, Nest]]:
    """Split what `training_step` returned under `key` into each draw's name, batch and values."""
    if not isinstance(served, dict):
        return [(UNNAMED_DRAW, served, given)]
    found = []
    for name, values in by_name(key, given, served, "draw").items():
        if values is not None:
            if (batch := served[name]) is None:
                raise RunError(f"training_step returned {key!r} for {name!r}, which was not due at this update")
            found.append((name, batch, values))
    return found


def _detached_copy(leaf: Nest) -> Nest:
    return nest.copy(leaf.detach() if isinstance(leaf, Tensor) else leaf)
