"""The reading half of a replay buffer: drawing batches, and taking priorities and written values back."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from torch import Tensor

from rl_data import graphs, nest
from rl_data.batch import VECTOR_REWARD, Sequences, Transitions
from rl_data.buffers import feedback
from rl_data.buffers.assembly import stacked
from rl_data.buffers.draw import MAX_BATCH_SIZE, Draw, DrawRequirements, items_of
from rl_data.buffers.estimator_traits import buffer_refusal, ignores_episode_ends, sequence_refusal
from rl_data.buffers.hindsight import Hindsight
from rl_data.buffers.index_sampler import IndexSampler, SampledIndices
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.reading import Reader, add_future, require_room
from rl_data.buffers.replay_storage import ReplayStorage
from rl_data.buffers.samplers import Sampler
from rl_data.buffers.windows import SequenceSpec
from rl_data.graphs.recording import current
from rl_data.nest import Nest, Rows
from rl_data.returns.estimators import NStep, fusable
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError, count
from rl_data.storage.kernels import COUNT, OLDEST
from rl_data.storage.store import Store
from rl_data.transfer import PendingRead, sync_pending

_SMALL_BATCH = 1024  # Up to this many rows are drawn without a check of the free memory.
_DEFAULT_DRAW = Draw(1)  # The options of `sample`, which brings its own size and estimator.
_EXTRAS_THAT_CHANGE_TARGETS = frozenset(("weight", VECTOR_REWARD))
# Attributes that a captured graph need not watch, or that `_declare_dependencies` names by themselves.
_UNWATCHED = (
    *("store", "live", "demos", "sampler", "rewritten"),
    *("_requirements", "_full_items", "_direct_store", "_validator", "_skipped_priorities"),
)
_MISSING_STATE = (
    "the sequence in {} begins at a step that kept no recurrent state. A SequenceBuffer keeps every state "
    "only if it knows of a Draw with a length before the steps are added: call buffer.set_draws first, or in a resumed "
    "run leave the length out"
)


class Replay(ReplayStorage):
    """A buffer that keeps its steps until newer ones overwrite them. See `Buffer` for the other options.

    `batch.index` identifies a step for good. A demonstration's index is negative: -1 for the first step, and so on.

    Args:
        capacity: steps held, demonstrations included. The live ones are split evenly over the environments.
        sampler: `Prioritized(...)`, `Recent(...)` or another `Sampler`; None for uniform draws.
    """

    replace = True
    _skipped_priorities: Tensor | None = None  # On a device, how many were not finite. A graph adds to it in place.

    def set_draws(self, draws: Mapping[str, Draw]) -> None:
        """Register `draws`, so that the buffer keeps the priorities and states that they need, and saves them by name.

        `RLDataModule` calls this. In your own loop, call it before `load_state_dict`, and before using a draw whose
        sampler has a state.
        """
        for name, draw in draws.items():
            if not (isinstance(name, str) and name and isinstance(draw, Draw)):
                raise SettingError(f"draws must map names to Draw(...); got {name!r}: {draw!r}")
            if reason := self._draw_refusal(draw, draw.estimator) or (self.hindsight and self.hindsight.refusal(draw)):
                raise SettingError(f"draws.{name}: {reason}")
        required = DrawRequirements(self.sampler, self._items, draws)
        if self.store is not None and self.store.index.keep < required.min_lane_steps:
            steps = required.min_lane_steps
            raise SettingError(f"a draw needs {steps:,} steps in each environment: raise buffer.capacity")
        self._set_requirements(required)

    def steps_in(self, draw: Draw) -> int:
        """The largest number of steps to learn from in one batch of `draw`."""
        return draw.size * (draw.repeat or 1) * (draw.length or self._items.length)

    def can_serve(self, batch_size: int | Draw) -> bool:
        """Whether `sample(batch_size, ...)` would give a batch now; or, given a `Draw`, whether `draw` would."""
        draw, size = (batch_size, batch_size.size) if isinstance(batch_size, Draw) else (_DEFAULT_DRAW, batch_size)
        if isinstance(draw.estimator, NStep | None) and self._fast_path_store(draw) is not None:
            return True
        return self._index_sampler(draw, draw.estimator).can_serve(size)

    def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Transitions | Sequences:
        """Draw `batch_size` rows with the targets of `estimator`. Pass the `agent` if the estimator needs values."""
        return self._draw(_DEFAULT_DRAW, batch_size, estimator, agent)

    def draw(self, draw: Draw, agent: object = None) -> Transitions | Sequences:
        """Draw the batch that `draw` describes. Pass the `agent` if the estimator needs values."""
        return self._draw(draw, draw.size, draw.estimator, agent)

    def read(
        self,
        index: Nest,
        estimator: Estimator | None = None,
        length: int | None = None,
        *,
        cross_episodes: bool = False,
        last_obs: bool = False,
        agent: object = None,
    ) -> Transitions | Sequences:
        """The batch that a `Draw` with these arguments would give if it chose the steps `index`, `[B]`.

        Hindsight is not applied, and the weights are 1. A sequence that runs past the newest step is padded. A step
        that is not held raises `ValueError`; on an accelerator, that check forces a sync.
        """
        held = feedback.held_index(index, self.live, self.demos)
        draw = Draw(len(held), estimator, length=length, cross_episodes=cross_episodes, last_obs=last_obs)
        if reason := self._draw_refusal(draw, estimator):
            raise SettingError(reason)
        chosen = SampledIndices.of(held, int((held < 0).sum()), self.live, self.demos)
        spec = self._sequence_spec(draw)
        if spec is None and ignores_episode_ends(estimator) and (waits := chosen.await_next_episode()).any():
            raise ValueError(
                f"step {held[waits][0]} ends an episode, and episodic=False needs the next episode's first step: add "
                "that first"
            )
        batch = self._reader(None).batch(chosen, spec, estimator, agent)
        self._require_states(batch)
        return batch

    def write(self, step_index: Nest, values: Mapping[str, Nest], mask: Nest = None) -> int | Tensor:
        """Replace extras or the recurrent state of stored steps. Returns how many steps: on a device, a tensor `[]`.

        A step that has been overwritten since is skipped. If several rows name one step, the last wins. Bad input
        raises `ValueError` and changes nothing.

        Args:
            step_index: `batch.step_index`, of any shape.
            values: by name, extras that the steps were added with, or `state`. Each is `[*step_index.shape, ...]`.
            mask: bool, shaped like `step_index`. Only these rows are written.
        """
        partitions = {name: each for name, each in (("live", self.live), ("demos", self.demos)) if each is not None}
        self._declare_dependencies()
        if self._state_dtypes.names and isinstance(values, Mapping):
            values = self._state_dtypes.encode(dict(values))
        written = feedback.write_back(partitions, step_index, values, mask, self._validator)
        graphs.on_host(self._note_rewritten, tuple(written))
        return sum(written.values())

    def age(self, index: Rows) -> tuple[int, int]:
        """For the live steps among `index`, `[B]`: the sum of their ages in environment steps, and their number."""
        if self.live is None:
            return 0, 0
        steps = nest.to_numpy(index)
        ring = self.live.store.index
        position, lane = np.divmod(steps[steps >= 0], ring.lanes)
        # This assumes that every lane has added as many steps since as the step's own lane.
        return int((ring.cursor[COUNT, lane] - 1 - position).sum()) * ring.lanes, len(position)

    def update_priorities(self, index: Nest, errors: Nest, draw: Draw | None = None, mask: Nest = None) -> None:
        """Set the priorities of the steps or sequences `index` from their `errors`.

        Rows that have been overwritten since are skipped, and without a sampler all are. NaN or infinity raises
        `ValueError` and changes nothing. On a device that check would force a sync, so there such rows are skipped and
        `check_priorities` raises later.

        Args:
            index: `batch.index`, `[B]`.
            errors: `[B]`, or for sequences `[T, B]`.
            draw: the one that served the batch, if any. With its `repeat`, `index` and `errors` have that axis first.
            mask: `batch.mask`. It is needed with hindsight and with `episodic=False`, which may shorten a sequence.
        """
        draw = draw or _DEFAULT_DRAW
        index_sampler = self._index_sampler(draw)
        self._declare_dependencies(index_sampler.sampler)
        spec = self._sequence_spec(draw)
        skipped = feedback.set_priorities(index_sampler, index, errors, mask, spec, bool(draw.repeat), self.demo_bonus)
        if skipped is None:
            return
        if self._skipped_priorities is None or self._skipped_priorities.device != skipped.device:
            self._skipped_priorities = skipped
        else:
            self._skipped_priorities += skipped

    def check_priorities(self) -> None:
        """Raise `ValueError` if a device has skipped priorities that were not finite. This forces a GPU sync."""
        sync_pending(self.pending_reads())

    def pending_reads(self) -> list[PendingRead]:
        """See `Buffer.pending_reads`. This adds the check of priorities."""
        pending = super().pending_reads()
        if (skipped := self._skipped_priorities) is not None:
            pending.append(PendingRead(skipped, partial(_refuse_skipped, skipped)))
        return pending

    def _draw(self, draw: Draw, size: int, estimator: Estimator | None, agent: object) -> Transitions | Sequences:
        """Make one drawn batch.

        For a uniform draw of plain `NStep` sums on the host, `kernels.nstep` does it all, without calling the
        estimator. Any other draw chooses indices with an `IndexSampler`, and a `Reader` builds their batch.
        """
        is_small = type(size) is int and 0 < size * (draw.repeat or 1) <= _SMALL_BATCH
        if fusable(estimator):
            if is_small and (store := self._fast_path_store(draw)) is not None:
                plain = store.nstep(self.rng.random(size), estimator.n, estimator.gamma)  # type: ignore[arg-type]
                if draw.future is not None:
                    plain.future_obs, plain.future_steps = store.future(plain.index, self.rng, draw.future_scale)
                return plain
        elif reason := self._draw_refusal(draw, estimator):
            raise SettingError(reason)
        if draw.share and self.demos is None:
            raise SettingError("share needs demonstrations: first call buffer.add_demonstrations")
        if self.hindsight and (reason := self.hindsight.refusal(draw)):
            raise SettingError(reason)
        size = size if is_small else count("batch_size", size, maximum=MAX_BATCH_SIZE)
        index_sampler = self._index_sampler(draw, estimator)
        if current.recording is not None:
            self._declare_dependencies(index_sampler.sampler, estimator)
        if not graphs.depends_on(partial(index_sampler.can_serve, size)):
            raise ValueError(self._why_not_ready(index_sampler, size))
        if not is_small:
            require_room(self.live or self.demos, size * (draw.repeat or 1), 1)
        chosen = index_sampler.choose(size, self.rng, draw.repeat or 1)
        spec = self._sequence_spec(draw)
        relabels = spec is None or (self._relabels_draws and not spec.across)
        batch = self._reader(self.hindsight if relabels else None).batch(chosen, spec, estimator, agent)
        if draw.length is not None:
            self._require_states(batch)
        if draw.future is not None:
            add_future(batch, draw.future_scale, self.live, self.demos, self.rng)
        return batch if draw.repeat is None else stacked(batch, draw.repeat)

    def _fast_path_store(self, draw: Draw) -> Store | None:
        """The store, if one numba kernel can do all of `draw`: uniform single steps from the host, served unchanged."""
        live = self.live
        if live is None or self.demos or live.tree or live.states or self.hindsight or self.serve_steps:
            return None
        if self.sampler is not None or draw.sampler is not None or not self.replace:
            return None
        store = live.store
        if draw.share or draw.length or draw.repeat or not store.on_host:
            return None
        cursor = store.index.cursor
        has_steps = cursor.item(COUNT, 0) > cursor.item(OLDEST, 0)  # Looking at the first lane is quick, and enough.
        return store if has_steps and _EXTRAS_THAT_CHANGE_TARGETS.isdisjoint(store.schema.columns.template) else None

    def _index_sampler(self, draw: Draw, estimator: Estimator | None = None) -> IndexSampler:
        if self.demos is not None and self.storage == "device" and self.demos.store.on_host:
            self._relocate()  # No run has chosen a device for the demonstrations, so they take the default one.
        sampler = draw.sampler or self.sampler
        items = items_of(draw, self._items)
        tree = "" if self.sequential and draw.length is None else None
        if isinstance(sampler, Prioritized):
            is_own = draw.sampler is None and items == self._items
            tree = "" if is_own else self._requirements.trees.get((sampler, items))
            is_registered = tree is not None
        else:
            tree = self._tree_of_full_sequences(items) if items.full else tree
            is_registered = draw.sampler is None or self._requirements.supports(draw.sampler)
        if not is_registered:
            raise SettingError(f"{type(sampler).__name__} has a state: first call buffer.set_draws({{name: draw}})")
        is_single = draw.length is None and not self.sequential
        return IndexSampler(
            self.live,
            self.demos,
            items,
            tree,
            sampler,
            share=None if draw.share is None and self.demo_share is None else partial(self._share_of, draw),
            replace=self.replace or sampler is not None,
            shuffles=self._shuffles or bool(self._requirements.draws),
            needs_next_episode=is_single
            and not isinstance(estimator, NStep | None)
            and ignores_episode_ends(estimator),
        )

    def _share_of(self, draw: Draw) -> float:
        return (self.demo_share if draw.share is None else draw.current_share) or 0.0

    def _reader(self, hindsight: Hindsight | None) -> Reader:
        return Reader(self.live, self.demos, self.serve_steps, self.capacity, self._state_dtypes, hindsight, self.rng)

    def _sequence_spec(self, draw: Draw) -> SequenceSpec | None:
        """The shape of the sequences that `draw` serves. None for single steps."""
        if draw.length is not None:
            return SequenceSpec(0, draw.length, draw.cross_episodes, draw.last_obs)
        return SequenceSpec(self._items.burn_in, self._items.length, self._items.across) if self.sequential else None

    def _declare_dependencies(self, sampler: Sampler | None = None, estimator: Estimator | None = None) -> None:
        """Tell a graph that is being captured which settings it depends on. The stores declare their own tensors."""
        if current.recording is None:
            return
        if any(store.on_host for store in self._stores()):
            graphs.refuse("the steps are stored on the host")
        graphs.uses(self, ignore=_UNWATCHED)
        graphs.depends_on(lambda: (self.live, self.demos, self.sampler, self._requirements))
        graphs.uses(sampler, ignore=["progress"])  # That only moves `beta`, which each replay reads from the host.
        graphs.uses(estimator)

    def _draw_refusal(self, draw: Draw, estimator: Estimator | None) -> str | None:
        if estimator is None or fusable(estimator):
            return None
        if draw.length is None:
            return self.refusal(estimator)
        contiguous = draw.cross_episodes and not draw.last_obs
        return buffer_refusal(estimator, "sequence") or sequence_refusal(estimator, contiguous)

    def _why_not_ready(self, index_sampler: IndexSampler, size: int) -> str:
        if index_sampler.lacks_second_step():
            reason = "an environment's only step ends an episode, and episodic=False needs the step after it"
        elif not index_sampler.replace:
            shared = "" if index_sampler.share is None else f", and demos.share is {index_sampler.share()}"
            return f"cannot draw {size} steps without replacement: the buffer holds {len(self)}{shared}"
        else:
            reason = "no sequence is complete yet" if len(self) else "the buffer is empty"
        return f"nothing is ready to draw: {reason}. Add more steps first"

    def _require_states(self, batch: Transitions | Sequences) -> None:
        """Refuse sequences whose first step kept no recurrent state. They would get zeros, which look like a state."""
        live = self.live
        if self._items.stride == 1 or live is None or live.states is None or batch.step_index is None:
            return
        first_row = (batch.step_index >= 0).byte().argmax(0, keepdim=True)  # Burn-in may begin with padding.
        first = batch.step_index.gather(0, first_row)[0]
        has_state = live.states.places[live.store.index.slots_of(first)] > 0
        self._validator.refuse((first >= 0) & ~has_state, _MISSING_STATE)

    def _note_rewritten(self, partitions: tuple[str, ...]) -> None:
        self.rewritten = self.rewritten.union(partitions)


def _refuse_skipped(counter: Tensor, skipped: int) -> None:
    if skipped:
        counter.zero_()
        raise ValueError(f"priorities must be finite; {skipped} were NaN or infinite, and were skipped")
