"""From steps to batches that are drawn from everything held."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from rl_data import graphs, nest
from rl_data.averages import Averages
from rl_data.batch import Batch, Sequences, Served, Transitions
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.replay import Replay
from rl_data.buffers.samplers import Recent
from rl_data.graphs.recording import current
from rl_data.loop import pairing
from rl_data.loop.feeds.base import LONE, MAX_COUNT, BufferFeed, Draws, packed, unpacked
from rl_data.loop.ranks import Ranks
from rl_data.nest import Nest
from rl_data.protocols import Actor, DeviceWork, Experience, Outputs, Progress, State
from rl_data.returns.estimators import NStep, follow, tuning
from rl_data.settings import RunError, SettingError, count, suggestion
from rl_data.transfer import Deferred, settle

_MOST_WAITING = 32  # Batches' feedback. Bounds how stale the draws of a long round get.
_NO_CONTEXT = nullcontext()
_MEASURE_EVERY = 16  # Draws between two looks at the age of what is served.


@dataclass
class _Feedback:
    """What `training_step` returned under `key` for the draw `name` of `feed`. Calling it hands that to the buffer."""

    feed: "ReplayFeed"
    key: str
    name: str
    arrays: tuple[Nest, Nest, Nest]  # The steps' indices, their mask or None, and the values.

    def __call__(self) -> None:
        steps, mask, values = self.arrays
        buffer = self.feed.buffer
        draw = self.feed.draws[self.name]
        graphs.requires(buffer)
        if self.key == "write":
            buffer.write(steps, values, mask)
        elif mask is not None:
            buffer.update_priorities(steps, values, draw, mask)
        elif self.feed.samples:  # A subclass's method may take no more.
            buffer.update_priorities(steps, values)
        else:
            buffer.update_priorities(steps, values, draw)

    def arrived(self, arrays: Nest) -> None:
        """Call it, with `arrays` as they came from a device."""
        replace(self, arrays=arrays)()


class ReplayFeed(BufferFeed[Replay]):
    """Serves `updates` batches a round, drawn from everything held.

    Args:
        samples: the draw was given as `estimator` and `batch_size`. Those go to `buffer.sample`, which a subclass may
            have replaced.
    """

    warms_up = True
    label = ""  # Goes before the names of its metrics.

    def __init__(
        self, buffer: Replay, draws: Draws, ranks: Ranks, num_envs: int, updates: int, averages: Averages, samples: bool
    ) -> None:
        super().__init__(buffer, draws, ranks)
        self.batches_per_round = count("updates", updates, 1, MAX_COUNT)
        self.averages = averages
        self.samples = samples
        self.restored: list[Served] = []  # A checkpoint's batches, which are served first.
        self.waiting: list[_Feedback] = []  # Its values are on a device, and its steps on the host.
        self.ages: list[Deferred] = []
        if not samples:
            buffer.set_draws(self.draws)
        keep = buffer.capacity // num_envs
        for name, draw in self.draws.items():
            if draw.cross_episodes and keep < (draw.length or 0):
                raise SettingError(f"draws.{name}.length needs a buffer.capacity of that many for each environment")
            if not buffer.replace and draw.sampler is None and draw.size > keep * num_envs:
                raise SettingError(f"batch_size={draw.size} without replacement needs a larger buffer.capacity")

    def before_collecting(self, actor: Actor) -> None:
        """Replay keeps everything from round to round."""

    def add(self, experience: Experience) -> None:
        """Store one vector step. A sequence needs only the recurrent state from before it."""
        experience.extras.pop("next_state", None)
        super().add(experience)

    def wants_more(self) -> bool:
        """A round has a fixed length."""
        return False

    def after_collecting(self, actor: Actor, progress: Progress) -> None:
        """Bring the agent's statistics up to date."""
        if self.unseen.normalizers:
            self.unseen.show()

    def ready(self) -> bool:
        """Whether every rank can serve every draw. If not, batches from before a loss of steps are dropped too."""
        wanted = [self.draws[LONE].size] if self.samples else self.draws.values()
        ready = self.ranks.all(all(map(self.buffer.can_serve, wanted)))
        if not ready:
            self.batch = None
            self.restored = []
        return ready

    def next_batch(self, actor: Actor, progress: Progress) -> Served:
        """The next update's batch. It stays the next one until it gets its `feedback`."""
        if self.batch is not None:
            return self.batch
        done = progress.updates_done
        due: tuple[str, ...] = ()
        asks_agent = False
        for name, draw in self.draws.items():
            estimator = draw.estimator
            follow(estimator, progress)
            if isinstance(sampler := draw.sampler or self.buffer.sampler, Prioritized):
                sampler.progress = progress.progress
            if done % draw.every == 0:
                due += (name,)
                asks_agent |= not (estimator is None or (isinstance(estimator, NStep) and estimator.fusable))
        if self.restored and self.drawn_under in (None, self._tuning()):
            self.batch = self.restored.pop(0)
            return self.batch
        self.restored = []
        with actor.inference() if asks_agent else _NO_CONTEXT:
            drawn = graphs.run("draw", self._draw, actor, due, key=(self, due))
        for name in due:
            if done % (self.draws[name].every * _MEASURE_EVERY) == 0 and progress.env_steps:
                self._measure(name, drawn[name], progress)
        self.batch = dict.fromkeys(self.draws) | drawn if self.named else drawn[LONE]
        return self.batch

    def feedback(self, outputs: Outputs) -> Sequence[DeviceWork]:
        """Set priorities, and write back. Gives the part of that which a graph could do, to be called at once."""
        served = self.batch
        assert served is not None
        self.batch = None
        work: list[DeviceWork] = []
        for key in ("priority", "write"):
            if outputs.get(key) is not None:
                for name, batch, values in self._by_draw(key, served, outputs[key]):
                    work += self._take(key, name, batch, values)
        return work

    def deferred(self, round_over: bool) -> list[Deferred]:
        """The buffer's checks, the ages to log and, with `round_over`, the feedback that waits."""
        ages = self.ages
        self.ages = []
        return self.buffer.deferred() + ages + (self._waiting_feedback() if round_over and self.waiting else [])

    def state_dict(self, with_buffer: bool) -> State:
        """Tensors and plain values."""
        state = super().state_dict(with_buffer)
        state["queue"] += packed(self.restored if with_buffer else [])
        state["drawn_under"] = self.drawn_under if self.restored else self._tuning()
        state["priorities"] = nest.pack([(each.key, each.name, *each.arrays) for each in self.waiting if with_buffer])
        return state

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. Its batches are dropped if the settings that they were drawn under change."""
        super().load_state_dict({**state, "queue": []})
        self.restored = unpacked(state["queue"])
        self.waiting = [_Feedback(self, each[0], each[1], each[2:]) for each in nest.unpack(state["priorities"])]

    def settings(self) -> dict[str, object]:
        """What must match for a saved run to go on."""
        return {**super().settings(), "the names of the draws": sorted(self.draws) if self.named else None}

    def refusal(self, actor: Actor, lags: bool) -> str | None:
        """Why the agent cannot learn from this feed, if it cannot. Replay takes steps of any age."""
        for name, draw in self.draws.items():
            if draw.share and self.buffer.demos is None:
                return f"draws{f'.{name}' * self.named}.share needs demonstrations: set demos.dataset"
        if missing := self._missing_source(actor):
            return missing
        # Replay keeps a recurrent state only where a sequence begins, so a step's value takes an unroll.
        unrolls = actor.initial_state(1) is not None
        for estimator in self.estimators.values():
            needs = ["evaluate" if unrolls and method == "value" else method for method in estimator.needs]
            if missing := pairing.missing_method(actor, needs, estimator, self.buffer):
                return missing
        return None

    def _tuning(self) -> list[object]:
        return [bool(self.buffer.rewritten), *map(tuning, self.estimators.values())]

    def _draw(self, actor: Actor, due: tuple[str, ...]) -> dict[str, Batch]:
        if current.recording is not None:
            self._declare(actor)
        drawn: dict[str, Batch] = {}
        for name in due:
            draw = self.draws[name]
            if self.samples and draw.estimator is not None:
                drawn[name] = self.buffer.sample(draw.size, draw.estimator, actor.module)
            else:
                drawn[name] = self.buffer.draw(draw, actor.module)
        return drawn

    def _declare(self, actor: Actor) -> None:
        """Tell a graph under way what it depends on, beside what the buffer will."""
        graphs.depends_on(lambda: tuple(self.draws.values()))
        graphs.requires(self.buffer)
        part = graphs.depends_on(lambda: self.buffer.live or self.buffer.demos)
        if part is None or part.store.on_host:
            graphs.refuse("the steps are stored on the host")
        elif part.store.device != actor.device:
            graphs.refuse("the steps are stored on another device than the agent")

    def _measure(self, name: str, batch: Batch, progress: Progress) -> None:
        """Log how many steps have been served for each one collected. Their age waits until a device is read anyway."""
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
            self.ages.append(Deferred(batch.index, partial(self._log_age, f"{prefix}age")))

    def _log_age(self, name: str, index: np.ndarray) -> None:
        total, rows = self.buffer.age(index.ravel())
        if rows:
            self.averages.add(name, float(total * self.ranks.count / rows))

    def _by_draw(self, key: str, served: Served, given: object) -> list[tuple[str, Batch, Nest]]:
        """What `training_step` returned under `key`, with the name and the batch of the draw that it is for."""
        if not isinstance(served, dict):
            return [(LONE, served, given)]
        if not isinstance(given, Mapping):
            raise RunError(f"training_step must return {key!r} as a dict by draw, such as {{{min(served)!r}: ...}}")
        found = []
        for name, values in given.items():
            if name not in served:
                raise RunError(f"training_step returned {key!r} for {name!r}, no draw.{suggestion(str(name), served)}")
            if values is not None:
                if (batch := served[name]) is None:
                    raise RunError(f"training_step returned {key!r} for {name!r}, which was not due at this update")
                found.append((name, batch, values))
        return found

    def _take(self, key: str, name: str, batch: Batch, values: Nest) -> list[DeviceWork]:
        """Apply feedback, or give it back if it lies on the steps' device. What would have to leave a device waits."""
        assert isinstance(batch, (Transitions, Sequences))
        buffer = self.buffer
        sampler = self.draws[name].sampler or buffer.sampler
        mask = batch.mask if isinstance(batch, Sequences) else None
        if key == "write":
            arrays = batch.step_index, mask, values
        elif sampler is None or type(sampler) is Recent:
            return []
        else:
            arrays = batch.index, mask if buffer.hindsight else None, values
        away = [isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in nest.leaves(values)]
        part = buffer.live or buffer.demos
        if any(away) and part is not None and part.store.device.type == "cpu":
            self.waiting.append(_Feedback(self, key, name, nest.apply(_detached, arrays)))
            if len(self.waiting) == _MOST_WAITING:
                settle(self._waiting_feedback())
        elif all(away) and graphs.is_capturable(buffer) and (key == "write" or graphs.is_capturable(sampler)):
            return [_Feedback(self, key, name, arrays)]
        else:
            _Feedback(self, key, name, arrays)()
        return []

    def _waiting_feedback(self) -> list[Deferred]:
        waiting = self.waiting
        self.waiting = []
        return [Deferred(each.arrays, each.arrived) for each in waiting]


def _detached(leaf: Nest) -> Nest:
    return nest.copy(leaf.detach() if isinstance(leaf, Tensor) else leaf)
