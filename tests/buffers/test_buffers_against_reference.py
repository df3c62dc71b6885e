"""Each buffer, on each storage, goes through a random life beside the slow reference."""

import copy
import gc
import io
import pickle
import tempfile
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import COMPRESSED, STORAGES, Critic, World, advantage_of, drawable, end_rates, nstep_of, seeds

from rl_data import GAE, EpisodeBuffer, NStep, NStepBuffer, Prioritized, RolloutBuffer, SequenceBuffer

GAMMA = 0.9
EVENTS = ["add"] * 4 + ["draw"] * 3 + ["cut", "prioritize", "reload", "crash", "move", "deepcopy", "pickle"]


class Life:
    """A buffer, and what the reference expects of it. Each public method is an event."""

    def __init__(self, make, storages, storage, seed, lanes, end_rate, frames, ragged, state=False):
        self.make, self.storages, self.storage, self.frames = make, storages, storage, frames
        self.directory = tempfile.mkdtemp(dir=".")
        self.dice = np.random.default_rng(seed)
        self.world = World(self._new_buffer(), lanes, seed, end_rate, frames, ragged, state)

    def add(self):
        for _ in range(self.dice.integers(1, 7)):
            self.world.step()
            self._follow(added=True)

    def cut(self):
        self.world.cut()
        self._follow(added=False)

    def prioritize(self):
        pass

    def reload(self):
        """Into a second buffer, while the first lives on."""
        self.world.buffer = self._loaded(self._saved())

    def move(self):
        """Into any storage."""
        self.storage = self.storages[self.dice.integers(len(self.storages))]
        self.reload()

    def crash(self):
        """Save, go on for a while, lose the buffer, and resume."""
        saved = self._saved()
        doomed = copy.deepcopy(self.world, {id(self.world.buffer): self.world.buffer})
        reached = [len(lane) for lane in doomed.run(self.dice.integers(1, 12)).lanes]
        self.world.buffer = doomed.buffer = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.world.buffer = self._loaded(saved)
        assert len(caught) == self._lose(reached)

    def deepcopy(self):
        self._go_on_with(copy.deepcopy(self.world.buffer))

    def pickle(self):
        self._go_on_with(pickle.loads(pickle.dumps(self.world.buffer)))

    def _go_on_with(self, twin):
        """What is added to the original afterwards must not show in the copy."""
        copy.deepcopy(self.world, {id(self.world.buffer): self.world.buffer}).run(5)
        self.world.buffer = twin

    def _lose(self, reached):
        return False

    def _new_buffer(self):
        return self.make(frame_stack=self.frames, seed=0, directory=self.directory, **self.storage)

    def _saved(self):
        file = io.BytesIO()
        torch.save(self.world.buffer.state_dict(), file)
        return file.getvalue()

    def _loaded(self, saved):
        buffer = self._new_buffer()
        buffer.load_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
        return buffer


class ReplayLife(Life):
    def __init__(self, *args, keep, shape, n, **options):
        super().__init__(*args, **options)
        self.keep, self.shape, self.n = keep, shape, n
        self.lost = [0] * len(self.world.lanes)  # In each lane, the steps before this one went with a crash.
        self.masses = {}  # By the id of each drawable item.
        self.drawn = {}  # Their `index`, by id, from every batch so far.

    def draw(self):
        buffer, world = self.world.buffer, self.world
        held = [len(lane) - max(len(lane) - self.keep, lost) for lane, lost in zip(world.lanes, self.lost, strict=True)]
        assert len(buffer) == sum(held)
        assert buffer.can_serve(1) == bool(self.masses)
        if not self.masses:
            with pytest.raises(ValueError, match="nothing is ready"):
                buffer.sample(1, NStep(self.n, GAMMA))
            return
        batch = buffer.sample(50 * len(self.masses), NStep(self.n, GAMMA)).to("cpu")
        ids = batch.action[self.shape[1]] if buffer.sequential else batch.action
        columns = {id: column for column, id in enumerate(ids.tolist())}
        assert columns.keys() == self.masses.keys()
        items = self._items()
        for id, column in columns.items():
            self.drawn[id] = int(batch.index[column])
            assert batch.weight[column] == pytest.approx(min(self.masses.values()) / self.masses[id], rel=1e-5)
            (self._check_sequence if buffer.sequential else self._check_step)(batch, column, *items[id])

    def prioritize(self):
        """Of some rows ever drawn, many of them overwritten since."""
        self.draw()
        errors = {id: self.dice.uniform(1, 3) for id in self.drawn if self.dice.random() < 0.7}
        if errors:
            self.world.buffer.update_priorities([self.drawn[id] for id in errors], [-e for e in errors.values()])
        if self.world.buffer.sampler:
            self.masses |= {id: error for id, error in errors.items() if id in self.masses}

    def _check_step(self, batch, row, _, learning):
        total, discount, next_obs = nstep_of(self.world.following(learning[0].id, self.n), GAMMA)
        assert (batch.returns[row], batch.discount[row]) == pytest.approx((total, discount), abs=1e-5)
        assert np.array_equal(batch.obs[row], learning[0].obs) and np.array_equal(batch.next_obs[row], next_obs)

    def _check_sequence(self, batch, column, warm, learning):
        burn_in = self.shape[1]
        rows = slice(burn_in - len(warm), burn_in + len(learning))
        assert batch.action[batch.mask[:, column], column].tolist() == [step.id for step in learning]
        assert np.array_equal(batch.obs[rows, column], [step.obs for step in warm + learning])
        assert batch.state[0][column] == (warm + learning)[0].id
        for t, step in enumerate(learning, burn_in):
            total, discount, next_obs = nstep_of(self.world.following(step.id, self.n), GAMMA)
            assert (batch.returns[t, column], batch.discount[t, column]) == pytest.approx((total, discount), abs=1e-5)
            assert np.array_equal(batch.obs[batch.next_index[t, column], column], next_obs)

    def _items(self):
        def intact(warm, learning):
            lane, t = self.world.where[(warm + learning)[0].id]
            return t >= self.lost[lane]

        return {id: item for id, item in drawable(self.world, self.keep, *self.shape).items() if intact(*item)}

    def _follow(self, added):
        """A new item gets the largest mass of those that stay."""
        items = self._items()
        largest = max((mass for id, mass in self.masses.items() if id in items), default=1.0)
        self.masses = {id: self.masses.get(id, largest) for id in items}

    def _lose(self, reached):
        """A file keeps only what the lost buffer still held. Until it wraps, it has room for a stack more."""
        dropped = False
        for number, (lane, count) in enumerate(zip(self.world.lanes, reached, strict=True)):
            if self.storage == {"storage": "memmap"} and lane and count > max(len(lane), self.keep + self.frames):
                oldest = max(len(lane) - self.keep, self.lost[number])
                self.lost[number] = max(oldest, min(count - self.keep, len(lane)))
                dropped |= self.lost[number] > oldest
                if self.lost[number] == len(lane):
                    self.world.restarts.add(number)
        self._follow(added=False)
        return dropped


class OnPolicyLife(Life):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.taken = set()
        self.round = None  # The advantage of each step of the round under way, by id.
        self.left = set()  # Of this pass.

    def draw(self):
        """One batch, so that the other events fall in mid-pass."""
        buffer, world = self.world.buffer, self.world
        if self.round is None:
            whole = [id for id in world.where if buffer.kind == "rollout" or world.following(id, 999)[-1].ends]
            due = set(whole) - self.taken
            assert buffer.can_serve(1, 1) == bool(due)
            if not due:
                with pytest.raises(ValueError, match="nothing is ready"):
                    buffer.sample(3, GAE(GAMMA, 0.8), Critic())
                return
            self.round = {id: advantage_of(world.following(id, 999), GAMMA, 0.8) for id in due}
            self.taken |= due
        self.left = self.left or set(self.round)
        batch = buffer.sample(3, GAE(GAMMA, 0.8), Critic()).to("cpu")
        rows = batch.mask if buffer.sequential else slice(None)
        assert len(batch.action[rows])
        for id, advantage, obs in zip(batch.action[rows].tolist(), batch.advantage[rows], batch.obs[rows], strict=True):
            self.left.remove(id)
            assert advantage == pytest.approx(self.round[id], abs=1e-4)
            assert np.array_equal(obs, world.following(id, 1)[0].obs)

    def _follow(self, added):
        if added:
            self.round, self.left = None, set()


lives = {
    "events": st.lists(st.sampled_from(EVENTS), min_size=8, max_size=25),
    "seed": seeds,
    "lanes": st.integers(1, 3),
    "end_rate": end_rates,
    "frames": st.sampled_from([1, 3]),
    "ragged": st.booleans(),
}


def for_lives(examples, **more):
    """Calls the decorated function at once, for this many random lives."""
    return lambda check: settings(max_examples=examples)(given(**lives, **more)(check))()


few_then_many = pytest.mark.parametrize("examples", [5, pytest.param(30, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def quick_collections():
    """A load of a file that is in use collects garbage, which need not go through all of torch each time."""
    gc.freeze()
    yield
    gc.unfreeze()


def live(life, events):
    for event in ["add", *events, "draw"]:
        getattr(life, event)()


@pytest.mark.parametrize("storage", STORAGES + COMPRESSED, ids=str)
@pytest.mark.parametrize("kind", ["nstep", "sequence"])
@few_then_many
def test_the_life_of_a_replay_buffer(kind, storage, examples):
    @for_lives(examples, prioritized=st.booleans(), spare=st.integers(0, 6), n=st.integers(1, 4), data=st.data())
    def check(**drawn):
        live_as_replay(kind, storage, **drawn)


def live_as_replay(kind, storage, events, prioritized, spare, n, data, **world):
    length, burn_in, stride = 1, 0, 1
    if kind == "sequence":
        length, burn_in = data.draw(st.integers(1, 4)), data.draw(st.integers(0, 2))
        stride = data.draw(st.integers(1, length))
    keep = length + burn_in + spare

    def make(**options):
        options |= {"capacity": keep * world["lanes"], "sampler": Prioritized(1, 1, eps=1e-9) if prioritized else None}
        if kind == "nstep":
            return NStepBuffer(**options)
        return SequenceBuffer(length=length, burn_in=burn_in, overlap=length - stride, **options)

    shape = length, burn_in, stride
    options = {"state": kind == "sequence", "keep": keep, "shape": shape, "n": n}
    live(ReplayLife(make, STORAGES + COMPRESSED, storage, **world, **options), events)


ON_POLICY_STORAGES = [storage for storage in STORAGES if storage["storage"] != "memmap"]


@pytest.mark.parametrize("storage", ON_POLICY_STORAGES, ids=str)
@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer])
@few_then_many
def test_the_life_of_an_on_policy_buffer(kind, storage, examples):
    @for_lives(examples, length=st.sampled_from([None, None, 3]))
    def check(events, length, **world):
        live(OnPolicyLife(lambda **options: kind(length, **options), ON_POLICY_STORAGES, storage, **world), events)
