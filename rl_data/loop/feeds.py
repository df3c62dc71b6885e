"""The two ways from steps to batches: replay, and on-policy rounds."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.averages import Averages
from rl_data.batch import Batch, Sequences, Served, Transitions, from_plain, to_plain
from rl_data.buffers.base import Buffer
from rl_data.buffers.draw import Draw
from rl_data.buffers.on_policy import OnPolicy, batches_per_pass
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.replay import Replay
from rl_data.buffers.samplers import Recent
from rl_data.graphs.recording import current
from rl_data.loop import pairing
from rl_data.loop.ranks import Ranks
from rl_data.moments import UnseenObservations
from rl_data.nest import Nest
from rl_data.protocols import DeviceWork, Experience, Outputs, Policy, Progress, State
from rl_data.returns.estimators import MonteCarlo, NStep, follow, tuning
from rl_data.returns.protocol import Estimator, Stateful, parts_of
from rl_data.returns.streams import streams_of
from rl_data.settings import RunError, SettingError, count, suggestion
from rl_data.transfer import PendingRead, sync_pending

MAX_COUNT = 2**31 - 1  # Of anything in one round: steps, rows of a batch, batches or passes.
LONE = "batch"  # The name of a draw that was given none.
Draws = Draw | Mapping[str, Draw]
HeldBuffer = TypeVar("HeldBuffer", bound=Buffer)
_MOST_WAITING = 32  # Batches' feedback. Bounds how stale the draws of a long round get.
_NO_CONTEXT = nullcontext()
_MEASURE_EVERY = 16  # Draws between two looks at the age of what is served.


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
        # A subclass may expect the host's arrays, and global states are compared on the host.
        takes_tensors = device != nest.CPU and graphs.is_capturable(buffer) and not buffer.shares_state
        if takes_tensors and lanes is None and isinstance(reward, np.ndarray):
            step = obs, action, reward.astype(np.float32), next_obs, terminated, truncated, extras
            graphs.run("record", buffer.add_to, None, *transfer.upload(step, device), key=self)
        else:
            buffer.add_to(lanes, obs, action, reward, next_obs, terminated, truncated, extras)
        if self.unseen.normalizers:
            self.unseen.add(obs, None if lanes is None else lanes >= 0, counts=not experience.more)

    def deferred(self, round_over: bool) -> list[PendingRead]:
        """The buffer's checks that were put off."""
        return self.buffer.deferred()

    def start(self, actor: Policy) -> None:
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
            "queue": [_packed(self.batch)] if with_buffer and self.batch is not None else [],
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
        self.batch = next(map(_unpacked, state["queue"]), None)
        self.unseen.load_state_dict(nest.unpack(state["unseen_obs"]))
        self.begun = state["begun"]
        self.drawn_under = state["drawn_under"]

    def _lone_draw(self, setting: str) -> Draw:
        if self.named:
            raise SettingError(f"{setting} has no effect beside named draws, each of which has its own")
        return self.draws[LONE]

    def _missing_source(self, actor: Policy) -> str | None:
        """Which stream names a method that the agent lacks, as a sentence. Most often, an entry of `info` was meant."""
        for stream in (stream for estimator in self.estimators.values() for stream in streams_of(estimator)):
            if stream.computed and isinstance(source := stream.source, str) and not actor.has(source):
                return (
                    f"{type(actor.module).__name__} has no {source}(), which pays the stream {stream.name!r}. For that "
                    f"entry of info, give source=Info({source!r})"
                )
        return None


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

    def before_collecting(self, actor: Policy) -> None:
        """Update the agent's statistics only now: a round is learned from under those that it was acted with."""
        if self.unseen.normalizers:
            self.unseen.show()
        self.buffer.end_round()

    def wants_more(self) -> bool:
        """Whether some rank has too few steps, or too few of whole episodes, for its batches."""
        return not self.ranks.all(self.buffer.can_serve(self.batches_per_pass, self.planned_steps))

    def after_collecting(self, actor: Policy, progress: Progress) -> None:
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

    def refusal(self, actor: Policy, lags: bool) -> str | None:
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
        return {**super().settings(), "batches a round (passes, batch_size, collect_steps)": self.batches_per_round}

    def next_batch(self, actor: Policy, progress: Progress) -> Served:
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
        with actor.inference() if self.buffer.recompute else _NO_CONTEXT:
            self.batch = self.buffer.next_batch(self.batches_per_pass, estimator, actor.module)
        return self.batch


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
        self.ages: list[PendingRead] = []
        if not samples:
            buffer.set_draws(self.draws)
        keep = buffer.capacity // num_envs
        for name, draw in self.draws.items():
            if draw.cross_episodes and keep < (draw.length or 0):
                raise SettingError(f"draws.{name}.length needs a buffer.capacity of that many for each environment")
            if not buffer.replace and draw.sampler is None and draw.size > keep * num_envs:
                raise SettingError(f"batch_size={draw.size} without replacement needs a larger buffer.capacity")

    def before_collecting(self, actor: Policy) -> None:
        """Replay keeps everything from round to round."""

    def add(self, experience: Experience) -> None:
        """Store one vector step. A sequence needs only the recurrent state from before it."""
        experience.extras.pop("next_state", None)
        super().add(experience)

    def wants_more(self) -> bool:
        """A round has a fixed length."""
        return False

    def after_collecting(self, actor: Policy, progress: Progress) -> None:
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

    def next_batch(self, actor: Policy, progress: Progress) -> Served:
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

    def deferred(self, round_over: bool) -> list[PendingRead]:
        """The buffer's checks, the ages to log and, with `round_over`, the feedback that waits."""
        ages = self.ages
        self.ages = []
        return self.buffer.deferred() + ages + (self._waiting_feedback() if round_over and self.waiting else [])

    def state_dict(self, with_buffer: bool) -> State:
        state = super().state_dict(with_buffer)
        state["queue"] += map(_packed, self.restored if with_buffer else [])
        state["drawn_under"] = self.drawn_under if self.restored else self._tuning()
        state["priorities"] = nest.pack([(each.key, each.name, *each.arrays) for each in self.waiting if with_buffer])
        return state

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. Its batches are dropped if the settings that they were drawn under change."""
        super().load_state_dict({**state, "queue": []})
        self.restored = list(map(_unpacked, state["queue"]))
        self.waiting = [_Feedback(self, each[0], each[1], each[2:]) for each in nest.unpack(state["priorities"])]

    def settings(self) -> dict[str, object]:
        return {**super().settings(), "the names of the draws": sorted(self.draws) if self.named else None}

    def refusal(self, actor: Policy, lags: bool) -> str | None:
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

    def _draw(self, actor: Policy, due: tuple[str, ...]) -> dict[str, Batch]:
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

    def _declare(self, actor: Policy) -> None:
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
            self.ages.append(PendingRead(batch.index, partial(self._log_age, f"{prefix}age")))

    def _log_age(self, name: str, index: np.ndarray) -> None:
        total, rows = self.buffer.age(index.ravel())
        if rows:
            self.averages.add(name, float(total * self.ranks.count / rows))

    def _by_draw(self, key: str, served: Served, given: object) -> list[tuple[str, Batch, Nest]]:
        """What `training_step` returned under `key`, with the name and the batch of the draw that it is for."""
        if not isinstance(served, dict):
            return [(LONE, served, given)]
        found = []
        for name, values in by_name(key, given, served, "draw").items():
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
                sync_pending(self._waiting_feedback())
        elif all(away) and graphs.is_capturable(buffer) and (key == "write" or graphs.is_capturable(sampler)):
            return [_Feedback(self, key, name, arrays)]
        else:
            _Feedback(self, key, name, arrays)()
        return []

    def _waiting_feedback(self) -> list[PendingRead]:
        waiting = self.waiting
        self.waiting = []
        return [PendingRead(each.arrays, each.arrived) for each in waiting]


Member = ReplayFeed | OnPolicyFeed


def make_feed(
    buffer: Buffer,
    estimator: Estimator | None,
    ranks: Ranks,
    *,
    batch_size: int,
    num_envs: int,
    collect_steps: int,
    updates: int | None,
    passes: int | None,
    draws: Draws | None,
    averages: Averages,
) -> Member:
    """The feed that suits `buffer`. It serves `draws`, or else the one that `estimator` and `batch_size` make."""
    samples = draws is None
    if draws is None:
        pairing.check_estimator(buffer, estimator)
        draws = Draw(count("batch_size", batch_size, 1, MAX_COUNT), estimator)
    elif estimator is not None:
        raise SettingError("estimator and draws exclude each other: give each Draw its estimator")
    elif not (isinstance(draws, (Draw, Mapping)) and draws):
        raise SettingError(f"draws must be a Draw, or map names to one or more; got {draws!r}")
    elif isinstance(draws, Draw) and draws.every > 1:
        raise SettingError("every needs several draws, by name: an update with no batch has nothing to learn from")
    if isinstance(buffer, OnPolicy):
        if updates is not None:
            raise SettingError(f"updates does not apply to buffer={buffer.kind}: set passes")
        draw = _on_policy_draw(buffer, draws)
        return OnPolicyFeed(buffer, draw, ranks, num_envs, collect_steps, 1 if passes is None else passes)
    if not isinstance(buffer, Replay):
        raise SettingError(f"buffer must be one of rl_data's four buffers, or a subclass; got {buffer!r}")
    if passes is not None:
        raise SettingError(f"passes does not apply to buffer={buffer.kind}: set updates")
    return ReplayFeed(buffer, draws, ranks, num_envs, 1 if updates is None else updates, averages, samples)


def _on_policy_draw(buffer: OnPolicy, draws: Draws) -> Draw:
    """A pass serves each step of the round once, so a draw has nothing to choose, and only one can set the passes."""
    if not isinstance(draws, Draw):
        raise SettingError(f"named draws need a replay buffer. buffer={buffer.kind} takes one Draw(size, estimator)")
    for name in ("sampler", "share", "repeat", "cross_episodes"):
        if vars(draws)[name]:
            raise SettingError(f"draws.{name} needs a replay buffer: buffer={buffer.kind} serves each step once a pass")
    if draws.length not in (None, buffer.length):
        raise SettingError(f"buffer={buffer.kind} cuts its own sequences: set buffer.length={draws.length}")
    if draws.estimator is None:
        raise SettingError(f"a draw from buffer={buffer.kind} needs an estimator")
    pairing.check_estimator(buffer, draws.estimator)
    return draws


def by_name(key: str, given: object, names: Collection[str], kind: str) -> Mapping[str, Nest]:
    """What `training_step` returned under `key`, if it is a dict by `names`. Each is that of a `kind`."""
    if not isinstance(given, Mapping):
        raise RunError(f"training_step must return {key!r} as a dict by {kind}, such as {{{min(names)!r}: ...}}")
    for name in given.keys() - names:
        raise RunError(f"training_step returned {key!r} for {name!r}, no {kind}.{suggestion(str(name), names)}")
    return given


def _packed(served: Served) -> Nest:
    if isinstance(served, dict):
        return {"draws": {name: batch and _packed(batch) for name, batch in served.items()}}
    return nest.pack(to_plain(served))


def _unpacked(saved: State) -> Nest:
    if "draws" in saved:
        return {name: batch and _unpacked(batch) for name, batch in saved["draws"].items()}
    return from_plain(nest.unpack(saved))


def _detached(leaf: Nest) -> Nest:
    return nest.copy(leaf.detach() if isinstance(leaf, Tensor) else leaf)
