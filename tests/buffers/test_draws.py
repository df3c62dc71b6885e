"""Every way of reading a replay buffer, against the slow reference."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import STORAGES, World, drawable, end_rates, feed, gammas, nstep_of, seeds

from rl_data import GAE, Draw, NStep, NStepBuffer, Prioritized, Recent, SequenceBuffer, SettingError, nest
from rl_data.returns.transforms import Scale

every_storage = pytest.mark.parametrize("storage", STORAGES, ids=str)
worlds = {
    "seed": seeds,
    "keep": st.integers(5, 12),
    "steps": st.integers(1, 30),
    "end_rate": end_rates,
    "ragged": st.booleans(),
    "frames": st.sampled_from([1, 3]),
}
sums = {"n": st.integers(1, 4), "gamma": gammas}
KINDS = [NStepBuffer, lambda capacity, **options: SequenceBuffer(capacity, 3, 1, 1, **options)]
EPISODE = {
    "observations": np.array([[-4.0], [-3.0], [-2.0], [-1.0]]),
    "actions": [-7, -8, -9],
    "rewards": [1, 1, 1],
    "terminations": [False] * 3,
    "truncations": [False] * 3,
    "infos": {"cost": [0.5, 1.5, 2.5]},
}


def make_world(storage, seed, keep, steps, end_rate, ragged, frames, kind=NStepBuffer, draw=None):
    buffer = kind(2 * keep, seed=seed, frame_stack=frames, **storage)
    buffer.set_draws({"keeps_states": Draw(1, length=1)} if draw and draw.length else {})
    world = World(buffer, 2, seed, end_rate, frames, ragged, state=True).run(steps // 2)
    buffer.set_draws({"draw": draw} if draw else {})  # With steps both before and after.
    return world.run(steps - steps // 2)


def index_of(world, step):
    lane, t = world.where[step.id]
    return t * len(world.lanes) + lane


def columns_of(batch):
    return {id: column for column, id in enumerate(batch.action[0].tolist())}


def with_demos(buffer, **options):
    buffer.add_demonstrations([EPISODE], **options)
    return buffer


@every_storage
@given(**worlds)
def test_raw_steps(storage, **shape):
    world = make_world(storage, **shape)
    held = {step.id: step for step in world.held(shape["keep"])}
    assert world.buffer.can_serve(Draw(1)) == bool(held)
    if held:
        batch = world.buffer.draw(Draw(500)).to("cpu")
        rows = {id: row for row, id in enumerate(batch.action.tolist())}
        assert rows.keys() == held.keys()
        for id, row in rows.items():
            step = held[id]
            served = batch.reward, batch.returns, batch.terminated, batch.truncated, batch.discount, batch.step_index
            flags = step.terminated, step.truncated, not step.terminated
            assert [field[row].item() for field in served] == [step.reward, step.reward, *flags, index_of(world, step)]
            assert np.array_equal(batch.obs[row], step.obs) and np.array_equal(batch.next_obs[row], step.next_obs)


@every_storage
@given(**worlds, **sums, length=st.integers(1, 5), kind=st.sampled_from(KINDS), by_priority=st.booleans())
def test_sequences_within_an_episode(storage, n, gamma, length, by_priority, **shape):
    draw = Draw(500, NStep(n, gamma), length=length, sampler=Prioritized() if by_priority else None)
    world = make_world(storage, **shape, draw=draw)
    held = world.held(shape["keep"])
    assert world.buffer.can_serve(draw) == bool(held)
    if not held:
        return
    batch = world.buffer.draw(draw).to("cpu")
    assert columns_of(batch).keys() == {step.id for step in held}
    for id, column in columns_of(batch).items():
        learning = world.following(id, length)
        assert batch.mask[:, column].tolist() == [t < len(learning) for t in range(length + n)]
        assert batch.step_index[batch.mask[:, column], column].tolist() == [index_of(world, s) for s in learning]
        for t, step in enumerate(learning):
            total, discount, next_obs = nstep_of(world.following(step.id, n), gamma)
            assert (batch.returns[t, column], batch.discount[t, column]) == pytest.approx((total, discount), abs=1e-5)
            assert np.array_equal(batch.obs[t, column], step.obs)
            assert np.array_equal(batch.obs[batch.next_index[t, column], column], next_obs)


def rows_from(lane, start, length, last_obs):
    """Each row's step, and its observation. A row that holds only a last observation has no step."""
    rows = []
    for step in lane[start:]:
        rows.append((step, step.obs))
        if last_obs and (step.ends or step is lane[-1]):
            rows.append((None, step.next_obs))
    return rows[:length]


@every_storage
@given(**worlds, **sums, length=st.integers(1, 5), last_obs=st.booleans(), by_priority=st.booleans())
def test_sequences_across_episodes(storage, n, gamma, length, last_obs, by_priority, **shape):
    sampler = Prioritized() if by_priority else None
    draw = Draw(500, NStep(n, gamma), length=length, cross_episodes=True, last_obs=last_obs, sampler=sampler)
    world = make_world(storage, **shape, draw=draw)
    runs = {
        lane[t].id: rows_from(lane, t, length, last_obs)
        for lane in world.lanes
        for t in range(max(len(lane) - shape["keep"], 0), len(lane))
        if len(lane) - t + last_obs >= length
    }
    assert world.buffer.can_serve(draw) == bool(runs)
    if not runs:
        return
    batch = world.buffer.draw(draw).to("cpu")
    assert columns_of(batch).keys() == runs.keys() and batch.valid.all()
    for id, column in columns_of(batch).items():
        assert batch.state[0][column] == id
        assert batch.mask[:, column].tolist() == [step is not None for step, _ in runs[id]]
        for t, (step, obs) in enumerate(runs[id]):
            assert np.array_equal(batch.obs[t, column], obs)
            served = [field[t, column].item() for field in (batch.first, batch.terminated, batch.reward, batch.action)]
            assert served == ([step.age == 0, step.terminated, step.reward, step.id] if step else [0] * 4)
            if step:
                total, discount, next_obs = nstep_of(world.following(step.id, min(n, length - t)), gamma)
                assert batch.returns[t, column] == pytest.approx(total, abs=1e-5)
                assert batch.discount[t, column] == pytest.approx(discount)
                assert batch.step_index[t, column] == index_of(world, step)
                assert np.array_equal(batch.next_obs[t, column], next_obs)


def test_the_last_observation_is_a_row_of_its_own():
    buffer = feed(feed(NStepBuffer(8), [1, 2], terminated=[1], start=1), [4], start=7)
    batch = buffer.read([0], length=5, cross_episodes=True, last_obs=True)
    assert batch.obs.flatten().tolist() == [1, 2, 3, 7, 8]
    assert batch.first.flatten().tolist() == [True, False, False, True, False]
    assert batch.mask.flatten().tolist() == [True, True, False, True, False]


@every_storage
def test_a_sequence_whose_state_was_not_kept_is_refused(storage):
    buffer = feed(SequenceBuffer(20, 4, 1, seed=0, **storage), [0] * 12, state=np.arange(1.0, 13))
    assert buffer.read([0, 4, 8]).state.tolist() == [1, 4, 8]
    with pytest.raises(ValueError, match="sequence in row 1 begins at a step that kept no recurrent state"):
        buffer.read([4, 6])
    with pytest.raises(ValueError, match="set_draws first"):
        buffer.draw(Draw(50, length=2))


def test_a_draw_with_a_length_makes_a_sequence_buffer_keep_every_state():
    buffer = SequenceBuffer(40, 8)
    buffer.set_draws({"model": (draw := Draw(200, length=2))})
    batch = World(buffer, 2, 0, state=True).run(30).buffer.draw(draw)
    assert torch.equal(batch.state[0].long(), batch.action[0])


@every_storage
@given(**worlds, **sums, kind=st.sampled_from(KINDS), length=st.sampled_from([None, 3]), demos=st.booleans())
def test_reading_by_index_gives_the_batch_that_was_drawn(storage, kind, n, gamma, length, demos, **shape):
    def make(capacity, **options):
        buffer = kind(capacity + 20 * demos, **options)
        buffer.set_draws({"draw": draw})
        if demos:
            source = World(NStepBuffer(10, frame_stack=shape["frames"]), 1, 1, frames=shape["frames"]).run(10).buffer
            buffer.add_demonstrations(source.episodes())
        return buffer

    draw = Draw(16, NStep(n, gamma), length=length)
    buffer = make_world(storage, **shape, kind=make, draw=draw).buffer
    if buffer.can_serve(draw):
        drawn = buffer.draw(draw)
        torch.testing.assert_close(vars(buffer.read(drawn.index, NStep(n, gamma), length)), vars(drawn), rtol=0, atol=0)


@every_storage
@pytest.mark.parametrize("sampler", [None, Prioritized(), Recent(5)], ids=["uniform", "prioritized", "recent"])
@pytest.mark.parametrize("share", [None, 0.1, 0.5])
@pytest.mark.parametrize("length", [None, 2])
def test_a_repeat_is_that_many_draws(storage, sampler, share, length):
    def make(repeat):
        buffer = with_demos(NStepBuffer(20, seed=0, steps=True, **storage))
        buffer.set_draws(
            {"a": (draw := Draw(3, NStep(2, 0.5), sampler=sampler, share=share, length=length, repeat=repeat))}
        )
        feed(buffer, range(9), terminated=[4], state=np.arange(9.0))
        buffer.update_priorities(
            torch.arange(-3, 9).view(*[1] * bool(repeat), -1), torch.arange(12.0).view(*[1] * bool(repeat), -1), draw
        )
        return buffer, draw

    (whole, repeated), (single, once) = make(12), make(None)
    batch = whole.draw(repeated)
    for row in range(12):
        expected = single.draw(once)
        for ours, theirs in ((batch, expected), (batch.steps, expected.steps)):
            for name, value in vars(theirs).items():
                if isinstance(value, torch.Tensor):
                    torch.testing.assert_close(vars(ours)[name][row], value, msg=name)


@every_storage
@pytest.mark.parametrize("estimator", [NStep(2, 1), NStep(2, 1, [Scale(1)])], ids=["summed", "estimated"])
def test_a_mixed_batch_is_shuffled(storage, estimator):
    buffer = feed(with_demos(NStepBuffer(20, seed=0, **storage)), [10] * 9)
    batch = buffer.draw(Draw(256, estimator, share=0.5)).to("cpu")
    demo = batch.extras["demo"]
    assert demo.sum() == 128 and demo.view(4, 64).float().mean(1).tolist() == pytest.approx([0.5] * 4, abs=0.2)
    for told in (batch.index < 0, batch.action < 0, batch.obs[:, 0] < 0, batch.returns < 10):
        assert torch.equal(told, demo)


@every_storage
@pytest.mark.parametrize("length", [None, 1])
def test_each_part_gets_the_extras_of_the_other(storage, length):
    buffer = with_demos(NStepBuffer(20, **storage), info_keys=["cost"])
    assert buffer.read([-2], NStep(1, 1), length).extras["cost"].flatten()[0] == 1.5
    other = feed(copy.deepcopy(buffer), [0], own=[3])
    feed(buffer, [0], cost=[2])
    for index, cost in (([0], [2]), ([-3], [2.5]), ([0, -1], [2, 0.5])):
        served = buffer.read(index, NStep(1, 1), length).extras["cost"]
        assert served.flatten()[: len(index)].tolist() == cost and served.is_floating_point()
    extras = other.read([0, -1], NStep(1, 1), length).extras
    assert [extras[name].flatten()[:2].tolist() for name in ("cost", "own")] == [[0, 0.5], [3, 0]]


def test_a_second_draw_adds_no_stored_bytes():
    def saved_bytes(draws):
        buffer = NStepBuffer(100)
        buffer.set_draws(draws)
        state = World(buffer, 2, 0).run(60).buffer.state_dict()
        return sum(leaf.nbytes for leaf in nest.leaves(state) if isinstance(leaf, torch.Tensor))

    several = {"a": Draw(8, NStep(3, 0.9)), "b": Draw(4, length=9, cross_episodes=True, sampler=Recent(20))}
    assert saved_bytes(several) == saved_bytes({}) > 0


# Samplers


@every_storage
@given(**worlds, window=st.integers(1, 30), length=st.integers(1, 4))
def test_recent_draws_the_newest_of_each_lane(storage, window, length, **shape):
    world = make_world(storage, **shape)
    starts = [lane[-shape["keep"] :][: -length + 1 or None] for lane in world.lanes]
    expected = {step.id for lane in starts for step in lane[-((window + 1) // 2) :]}
    if expected:
        batch = world.buffer.draw(Draw(500, length=length, cross_episodes=True, sampler=Recent(window)))
        assert columns_of(batch).keys() == expected


@every_storage
@given(**worlds, window=st.integers(1, 30))
def test_recent_keeps_to_the_starts_of_a_sequence_buffer(storage, window, **shape):
    def kind(capacity, **options):
        return SequenceBuffer(capacity, 3, 1, 1, Recent(window), **options)

    world = make_world(storage, **shape, kind=kind)
    newest = {step.id for step in world.held(max((window + 1) // 2, 6))}
    starts = drawable(world, shape["keep"], 3, 1, 2).keys()
    if starts:
        assert set(world.buffer.sample(500, NStep(1, 1)).action[1].tolist()) == starts & newest


def test_recent_is_uniform_and_takes_any_demonstration():
    buffer = feed(with_demos(NStepBuffer(50, Recent(4), seed=0), share=3 / 7), [0] * 20)
    counts = Counter(buffer.sample(7000, NStep(1, 1)).action.tolist())
    assert counts == pytest.approx(dict.fromkeys([-7, -8, -9, 16, 17, 18, 19], 1000), rel=0.1)


class Worst:
    """Draws the held step with the largest error, a new one first."""

    def __init__(self):
        self.errors = {}

    def added(self, index):
        self.errors |= dict.fromkeys(index.tolist(), np.inf)

    def update(self, index, errors):
        self.errors |= dict(zip(index.tolist(), errors.tolist(), strict=True))

    def draw(self, held, n, rng):
        known = np.array(sorted(self.errors, key=self.errors.get, reverse=True))
        return known[np.array(held.has(known).tolist())][:1].repeat(n), np.full(n, 0.25)

    def state_dict(self):
        return {"errors": self.errors}

    def load_state_dict(self, state):
        self.errors = dict(state["errors"])


@every_storage
@pytest.mark.parametrize("own", [True, False])
def test_a_users_sampler_hears_of_steps_and_errors_and_is_saved(storage, own):
    def make():
        buffer = NStepBuffer(6, Worst() if own else None, **storage)
        draw = Draw(2, share=0.5, sampler=None if own else Worst())
        return feed(with_demos(buffer), [0]), draw

    buffer, draw = make()
    buffer.set_draws({"a": draw})
    feed(buffer, [0] * 4, start=1)
    buffer.update_priorities([-1, -2, -3, 0, 1, 2, 3, 4], [1.0, 5, 1, 9, 9, 1, 3, 2], draw)
    loaded, draw = make()
    loaded.set_draws({"a": draw})
    loaded.load_state_dict(buffer.state_dict())
    batch = loaded.draw(draw)
    assert (sorted(batch.index.tolist()), batch.weight.tolist()) == ([-2, 3], [0.25, 0.25])


@every_storage
def test_each_draw_has_its_own_priorities(storage):
    def make():
        buffer = NStepBuffer(8, Prioritized(1, 0, eps=1e-9), seed=0, **storage)
        draws = {
            "own": Draw(50),
            "step": Draw(50, sampler=Prioritized(1, 0, eps=1e-9)),
            "run": Draw(50, length=2, cross_episodes=True),
        }
        buffer.set_draws(draws)
        return buffer, draws

    buffer, draws = make()
    feed(buffer, [0] * 4)
    for favourite, draw in enumerate(draws.values()):
        buffer.update_priorities(np.arange(4), np.eye(4)[favourite], draw)
    loaded, draws = make()
    loaded.load_state_dict(buffer.state_dict())
    assert [set(loaded.draw(draw).index.tolist()) for draw in draws.values()] == [{0}, {1}, {2}]
    with pytest.raises(SettingError, match=r"draws\.step\.sampler"):
        NStepBuffer(8, Prioritized(1)).load_state_dict(buffer.state_dict())


def test_errors_of_repeated_sequences_reduce_over_the_mask():
    buffer = feed(feed(NStepBuffer(8, seed=0), [0], terminated=[0]), [0, 0], start=5)
    sampler = Prioritized(1, 1, eps=1e-12, eta=0.5)
    draw = Draw(40, length=3, cross_episodes=True, last_obs=True, repeat=2, sampler=sampler)
    buffer.set_draws({"a": draw})
    batch = buffer.draw(draw)
    buffer.update_priorities(batch.index, (batch.obs[..., 0] + 1).masked_fill(~batch.mask, torch.nan), draw)
    first, second = 0.5 * 6 + 0.5 * 3.5, 0.5 * 7 + 0.5 * 6.5
    assert sorted(set(buffer.draw(draw).weight.flatten().tolist())) == pytest.approx([first / second, 1])


# Write-back


@every_storage
@given(**worlds, later=st.integers(0, 8), last_obs=st.booleans())
def test_write_back(storage, later, last_obs, **shape):
    class Adding(NStepBuffer):
        def add_to(self, *step):
            super().add_to(*step[:7], step[7] | {"latent": np.full((2, 2), -1, np.float32)})

    world = make_world(storage, **shape, kind=Adding)
    draw = Draw(6, length=3, cross_episodes=last_obs, last_obs=last_obs)
    if not world.buffer.can_serve(draw):
        return
    batch = world.buffer.draw(draw).to("cpu")
    world.run(later)
    values = torch.arange(float(batch.mask.numel())).view_as(batch.mask)
    chosen = batch.mask & torch.from_numpy(world.rng.random(values.shape) < 0.7)
    new = {"latent": torch.stack([values, -values], -1), "state": (values, {"twice": values.long()})}
    written = world.buffer.write(batch.step_index, new, mask=chosen)
    held = world.held(shape["keep"])
    expected = dict(zip(batch.action[chosen].tolist(), values[chosen].tolist(), strict=True))
    assert written == len(expected.keys() & {step.id for step in held})
    after = world.buffer.read([index_of(world, step) for step in held], length=1).to("cpu")
    for column, step in enumerate(held):
        value = expected.get(step.id)
        assert after.extras["latent"][0, column].tolist() == ([-1, -1] if value is None else [value, -value])
        assert after.state[0][column] == (step.id if value is None else value)
        assert after.action[0, column] == step.id and np.array_equal(after.obs[0, column], step.obs)


@every_storage
def test_a_write_to_an_overwritten_step_is_dropped(storage):
    buffer = feed(NStepBuffer(2, replace=False, **storage), [0, 0], value=[1.0, 2.0])
    batch = buffer.sample(2, NStep(1, 1))
    feed(buffer, [0], start=2, value=[3.0])
    assert buffer.write(batch.step_index, {"value": [9.0, 9.0]}) == 1
    assert buffer.read([1, 2]).extras["value"].tolist() == [9, 3]


@every_storage
def test_writes_reach_demonstrations_but_never_by_padding(storage):
    buffer = feed(with_demos(NStepBuffer(9, **storage), info_keys=["cost"]), [0], cost=[7.0], own=[1.0])
    batch = buffer.read([-3, 0], length=2)
    assert buffer.write(batch.step_index, dict.fromkeys(["cost", "own"], torch.full((3, 2), 4.0))) == 2
    loaded = NStepBuffer(9, **storage)
    loaded.load_state_dict(buffer.state_dict())
    extras = loaded.read([-1, -2, -3, 0]).extras
    assert (extras["cost"].tolist(), extras["own"].tolist()) == ([0.5, 1.5, 4, 4], [0, 0, 0, 4])


@pytest.mark.parametrize(
    "values, mask, message",
    [
        ({"latnt": [1.0, 1.0]}, None, "Did you mean latent"),
        ({"action": [1, 1]}, None, "'action' cannot be written"),
        ({"latent": [1.0]}, None, "must begin like step_index"),
        ({"state": [5.0, 5.0], "latent": np.ones((2, 3))}, None, "latent has shape"),
        ({"latent": [5.0, 5.0], "state": np.ones((2, 3))}, None, "state has shape"),
        ({"latent": [1.0, 1.0]}, [1, 0], "mask bool"),
        ([1.0, 1.0], None, "dict by name"),
    ],
)
def test_a_bad_write_changes_nothing(values, mask, message):
    buffer = feed(NStepBuffer(4), [0, 0], latent=[0.0, 0.0], state=[0.0, 0.0])
    with pytest.raises(ValueError, match=message):
        buffer.write([0, 1], values, mask)
    batch = buffer.read([0, 1], length=1)
    assert not batch.extras["latent"].any() and not batch.state.any()


@pytest.mark.parametrize("name", ["reward", "reward_vector", "obs"])
def test_what_the_environment_gave_cannot_be_written(name):
    buffer = feed(NStepBuffer(4), [[1.0, 2.0]])
    with pytest.raises(ValueError, match="stay as they came"):
        buffer.write([0], {name: [[9.0, 9.0]]})
    assert buffer.read([0]).returns.tolist() == [[1, 2]]


def test_a_mask_is_not_taken_for_an_index():
    with pytest.raises(ValueError, match="step_index must be whole numbers"):
        feed(NStepBuffer(4), [0, 0], latent=[0.0, 0.0]).write([True, False], {"latent": [1.0, 1.0]})


@every_storage
def test_a_state_counts_as_written_only_where_one_is_kept(storage):
    buffer = feed(SequenceBuffer(20, 4, **storage), [0] * 8, state=[1.0] * 8)
    assert buffer.write(np.arange(8), {"state": np.arange(8.0)}) == 2
    assert buffer.read([0, 4]).state.tolist() == [0, 4]


class Wild:
    def __init__(self, index):
        self.index = index

    def draw(self, held, n, rng):
        return self.index, None


class Drawing:
    def __init__(self, draw):
        self.draw = draw


def drawn_by(function, size=3):
    return feed(NStepBuffer(9, Drawing(function)), [0] * 9).draw(Draw(size)).index.tolist()


@pytest.mark.parametrize("kind", [np.float32, torch.tensor, list])
def test_fractions_may_be_any_array(kind):
    assert drawn_by(lambda held, n, rng: (held.at(kind([0.0, 0.5, 0.9])), None)) == [0, 4, 8]


def test_the_newest_of_the_newest_are_no_more():
    assert drawn_by(lambda held, n, rng: (held.newest(2).newest(9).at([0.0, 0.4, 0.9]), None)) == [7, 7, 8]


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda held, n, rng: (held.at(np.arange(n)), None), r"fractions in \[0, 1\)"),
        (lambda held, n, rng: (held.at(-rng.random(n)), None), r"fractions in \[0, 1\)"),
        (lambda held, n, rng: (held.at(np.full(n, np.nan)), None), r"fractions in \[0, 1\)"),
        (lambda held, n, rng: held.at(rng.random(n)), "must give a pair"),
        (lambda held, n, rng: (np.arange(n), [1, np.nan, 1]), "gave the weight nan"),
        (lambda held, n, rng: (np.arange(n), [1, -2, 1]), "gave the weight -2"),
    ],
)
def test_a_samplers_slips_are_refused(function, message):
    with pytest.raises(ValueError, match=message):
        drawn_by(function)


def two_steps():
    return feed(NStepBuffer(2), [0] * 3)


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: Draw(0), "size must be a whole number"),
        (lambda: Draw(1, share=2), "share must be"),
        (lambda: Draw(1, "nstep"), "estimator must be callable"),
        (lambda: Draw(1, NStep), "estimator must be an object"),
        (lambda: Draw(1, sampler=Recent), "sampler must be"),
        (lambda: two_steps().draw(Draw(2, share=0.5)), "share needs demonstrations"),
        (lambda: Draw(1, cross_episodes=True), "needs a length"),
        (lambda: Draw(1, length=2, last_obs=True), "needs cross_episodes"),
        (lambda: two_steps().draw(Draw(1, GAE(1, 1), length=2)), "GAE works only with"),
        (lambda: two_steps().draw(Draw(1, sampler=Prioritized())), "set_draws"),
        (lambda: two_steps().draw(Draw(1, sampler=Worst())), "set_draws"),
        (lambda: two_steps().draw(Draw(1, sampler=Wild([0]))), "index 0, which is not among those held"),
        (lambda: two_steps().draw(Draw(2, sampler=Wild([1]))), "must give 2 whole numbers"),
        (lambda: two_steps().draw(Draw(10**9, repeat=10**9)), "memory"),
        (lambda: two_steps().set_draws({"a": Draw(1, length=3, cross_episodes=True)}), "needs 3 steps"),
        (lambda: two_steps().read([0]), "step 0 is not held"),
        (lambda: two_steps().read([-1]), "step -1 is not held"),
        (lambda: two_steps().read([1.5]), "whole numbers"),
        (lambda: feed(with_demos(NStepBuffer(9), info_keys=["cost"]), [0], cost=[[1, 2]]), "cost has shape"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
