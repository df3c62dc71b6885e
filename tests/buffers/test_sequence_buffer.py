import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import STORAGES, World, drawable, end_rates, feed, gammas, nstep_of, seeds

from rl_data import NStep, Prioritized, Retrace, SequenceBuffer, TDLambda, VTrace
from rl_data.returns.transforms import Scale

shapes = {
    "seed": seeds,
    "length": st.integers(1, 5),
    "burn_in": st.integers(0, 4),
    "overlap": st.integers(0, 4),
    "spare": st.integers(0, 9),
    "steps": st.integers(1, 40),
    "n": st.integers(1, 4),
    "gamma": gammas,
    "end_rate": end_rates,
    "ragged": st.booleans(),
    "frames": st.sampled_from([1, 3]),
}


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@given(**shapes)
def test_against_the_reference(
    storage, seed, length, burn_in, overlap, spare, steps, n, gamma, end_rate, ragged, frames
):
    overlap, keep = overlap % length, burn_in + length + spare
    buffer = SequenceBuffer(2 * keep, length, burn_in, overlap, seed=seed, frame_stack=frames, **storage)
    world = World(buffer, 2, seed, end_rate, frames, ragged, state=True).run(steps)
    expected = drawable(world, keep, length, burn_in, length - overlap)
    if not expected:
        with pytest.raises(ValueError, match="nothing is ready"):
            buffer.sample(1, NStep(n, gamma))
        return
    batch = buffer.sample(600, NStep(n, gamma)).to("cpu")
    columns = {id: column for column, id in enumerate(batch.action[burn_in].tolist())}
    assert columns.keys() == expected.keys()
    for id, column in columns.items():
        warm, learning = expected[id]
        top, rows = burn_in - len(warm), warm + world.following(id, length + n - 1)
        row_numbers = range(len(batch.mask))
        assert batch.mask[:, column].tolist() == [burn_in <= t < burn_in + len(learning) for t in row_numbers]
        assert batch.valid[:, column].tolist() == [top <= t <= top + len(rows) for t in row_numbers]
        assert batch.action[top : top + len(rows), column].tolist() == [step.id for step in rows]
        assert np.array_equal(batch.obs[top : top + len(rows), column], np.stack([step.obs for step in rows]))
        assert (batch.state[0][column], batch.state[1]["twice"][column]) == (rows[0].id, 2 * rows[0].id)
        for t, step in enumerate(learning, burn_in):
            total, discount, next_obs = nstep_of(world.following(step.id, n), gamma)
            assert (batch.returns[t, column], batch.discount[t, column]) == pytest.approx((total, discount), abs=1e-5)
            assert np.array_equal(batch.obs[batch.next_index[t, column], column], next_obs)
    learned = set(batch.action[batch.mask].tolist())
    for lane in world.lanes:
        for t, step in enumerate(lane):
            if t - step.age >= len(lane) - keep and world.following(step.id, 99)[-1].ends:
                assert step.id in learned


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@given(**shapes)
def test_runs_across_episodes(
    storage, seed, length, burn_in, overlap, spare, steps, n, gamma, end_rate, ragged, frames
):
    overlap, rows = overlap % length, burn_in + length
    buffer = SequenceBuffer(
        2 * (rows + spare), length, burn_in, overlap, cross_episodes=True, seed=0, frame_stack=frames, **storage
    )
    world = World(buffer, 2, seed, end_rate, frames, ragged, state=True).run(steps)
    runs = {
        lane[t].id: lane[t : t + rows]
        for lane in world.lanes
        for t in range(0, len(lane) - rows + 1, length - overlap)
        if t >= len(lane) - rows - spare
    }
    assert buffer.can_serve(1) == bool(runs)
    if runs:
        batch = buffer.sample(400, NStep(n, gamma)).to("cpu")
        columns = {id: column for column, id in enumerate(batch.action[0].tolist())}
        assert columns.keys() == runs.keys() and batch.valid.all()
        for id, column in columns.items():
            assert batch.first[:, column].tolist() == [step.age == 0 for step in runs[id]]
            assert batch.state[0][column] == id
            for t, step in enumerate(runs[id]):
                total, _, next_obs = nstep_of(world.following(step.id, min(n, rows - t)), gamma)
                assert batch.returns[t, column] == pytest.approx(total, abs=1e-5)
                assert np.array_equal(batch.next_obs[t, column], next_obs)


def two_episodes(buffer):
    return feed(feed(buffer, [0] * 4, [3]), [0] * 4, [3], start=10)


def starts(buffer):
    return sorted(set(buffer.sample(200, NStep(1, 1)).obs[buffer.burn_in, :, 0].tolist()))


def test_a_sequence_goes_when_its_first_row_does():
    assert starts(two_episodes(SequenceBuffer(6, 2))) == [2, 10, 12]
    assert starts(two_episodes(SequenceBuffer(6, 2, burn_in=1))) == [10, 12]


def test_burn_in_stays_within_the_episode():
    batch = two_episodes(SequenceBuffer(16, 1, burn_in=2)).sample(200, NStep(1, 1))
    column = (batch.obs[2, :, 0] == 11).nonzero()[0, 0]
    assert (batch.valid[:2, column].tolist(), batch.obs[1, column, 0]) == ([False, True], 10)


def test_states_are_kept_only_where_a_sequence_can_begin():
    buffer = World(SequenceBuffer(1000, 50), 1, 0, end_rate=0, state=True).run(3000).buffer
    assert len(buffer.live.states.pools[0]) < 30


def test_errors_reduce_over_the_mask():
    buffer = feed(SequenceBuffer(16, 4, burn_in=1, sampler=Prioritized(1, 1, eps=1e-12), seed=0), [0] * 6, [5])
    batch = buffer.sample(50, NStep(1, 1))
    errors = torch.where(batch.obs[..., 0] == 4, 3.0, 5.0).masked_fill(~batch.mask, torch.nan)
    buffer.update_priorities(batch.index, errors)
    assert sorted(set(buffer.sample(50, NStep(1, 1)).weight.tolist())) == pytest.approx([(0.9 * 5 + 0.1 * 4) / 5, 1])


class OnPolicy:
    def evaluate(self, steps):
        value = steps.obs[..., 0].masked_fill(~steps.valid, torch.nan)
        return {"value": value, "q": value, "next_value": steps.next_obs[..., 0], "log_prob": 0 * value}


@pytest.mark.parametrize("kind", [TDLambda, Retrace, VTrace])
def test_estimators_through_evaluate(kind):
    buffer = feed(SequenceBuffer(8, 3, burn_in=2), [1, 2], truncated=[1], log_prob=[0, 0], state=[0.0, 0.0])
    batch = buffer.sample(1, kind(0.5, 0.5), OnPolicy())
    assert batch.returns[batch.mask].tolist() == [1 + 0.5 * (0.5 * 1 + 0.5 * 3), 3]
    assert batch.returns.isfinite().all() and not batch.discount.any()
    if kind is VTrace:
        assert torch.equal(batch.extras["q_returns"], batch.returns)


def test_refusals():
    with pytest.raises(ValueError, match="overlap must be less than length"):
        SequenceBuffer(100, 4, overlap=4)
    with pytest.raises(ValueError, match="one sequence needs 6"):
        feed(SequenceBuffer(5, 4, burn_in=2), [0])
    with pytest.raises(ValueError, match="state was not given"):
        feed(feed(SequenceBuffer(5, 4), [0]), [0], state=[1.0])


@pytest.mark.parametrize("frames", [1, 2])
def test_threads_share_a_large_draw_of_sequences(frames):
    rng = np.random.default_rng(0)
    film = rng.integers(256, size=(2, 42, 100, 100), dtype=np.uint8)
    buffer = SequenceBuffer(40, 4, 2, 3, frame_stack=frames)
    for t in range(40):
        ends = rng.random(2) < 0.2
        buffer.add(film[:, t : t + frames], [t, t], [t, -t], film[:, t + 1 : t + 1 + frames], ends, [False] * 2)
    index = buffer.sample(64, NStep(2, 0.5)).index
    torch.set_num_threads(4)
    try:
        batch = buffer.read(index, NStep(2, 0.5))
    finally:
        torch.set_num_threads(1)
    # With a transform, the window, the gather and the estimate are separate calls.
    expected = buffer.read(index, NStep(2, 0.5, [Scale(1.0)]))
    torch.testing.assert_close(vars(batch), vars(expected), rtol=0, atol=0)
