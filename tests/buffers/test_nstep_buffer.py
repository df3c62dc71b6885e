import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import STORAGES, World, end_rates, feed, gammas, nstep_of, row_at, seeds

from rl_data import GAE, NStep, NStepBuffer, Prioritized, TDLambda, nest, returns


def assert_rows_match(batch, world, n, gamma):
    batch = batch.to("cpu")
    for row, id in enumerate(batch.action.tolist()):
        window = world.following(id, n)
        total, discount, next_obs = nstep_of(window, gamma)
        assert batch.returns[row].item() == pytest.approx(total, abs=1e-5)
        assert batch.discount[row].item() == pytest.approx(discount)
        assert np.array_equal(batch.obs[row], window[0].obs)
        assert np.array_equal(batch.next_obs[row], next_obs)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@given(
    seed=seeds,
    lanes=st.integers(1, 3),
    keep=st.integers(1, 9),
    steps=st.integers(1, 30),
    n=st.sampled_from([1, 2, 3, 5, 50]),
    gamma=gammas,
    end_rate=end_rates,
    frames=st.sampled_from([1, 1, 2, 4]),
    ragged=st.booleans(),
    raw=st.booleans(),
)
def test_every_row_matches_the_reference(storage, seed, lanes, keep, steps, n, gamma, end_rate, frames, ragged, raw):
    buffer = NStepBuffer(keep * lanes, replace=False, frame_stack=frames, seed=seed, steps=raw, **storage)
    world = World(buffer, lanes, seed, end_rate, frames, ragged).run(steps)
    held = sorted(step.id for step in world.held(keep))
    assert len(buffer) == len(held)
    if held:
        batch = buffer.sample(len(held), NStep(n, gamma))
        assert sorted(batch.action.tolist()) == held
        assert_rows_match(batch, world, n, gamma)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@given(seed=seeds, steps=st.integers(1, 30), frames=st.sampled_from([1, 3]), prioritized=st.booleans())
def test_a_loaded_buffer_goes_on_like_the_original(storage, seed, steps, frames, prioritized):
    def make(seed):
        return NStepBuffer(20, Prioritized() if prioritized else None, frame_stack=frames, seed=seed, **storage)

    world = World(make(seed), 2, seed, frames=frames).run(steps)
    file = io.BytesIO()
    torch.save(world.buffer.state_dict(), file)
    original, world.buffer = world.buffer, None
    twin = copy.deepcopy(world)
    world.buffer, twin.buffer = original, make(seed + 1)
    twin.buffer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    batches = [each.run(7).buffer.sample(30, NStep(3, 0.5)) for each in (world, twin)]
    assert torch.equal(batches[0].index, batches[1].index)
    assert_rows_match(batches[1], twin, 3, 0.5)


def everything(buffer, n, gamma=0.5):
    return buffer.sample(len(buffer), NStep(n, gamma))


@pytest.mark.parametrize("flag, discount", [("terminated", 0), ("truncated", 0.25)])
def test_a_window_stops_at_the_episodes_end(flag, discount):
    batch = everything(feed(feed(NStepBuffer(8, replace=False), [2, 4], **{flag: [1]}), [100], start=50), n=3)
    assert (batch.returns[row_at(batch, 0)], batch.discount[row_at(batch, 0)]) == (4, discount)


@pytest.mark.parametrize("terminal, total, next_obs", [((), 45, 10), ([0], 0, 1), ([6], 21, 7)])
def test_ten_steps_undiscounted(terminal, total, next_obs):
    batch = everything(feed(NStepBuffer(16, replace=False), range(12), terminal), n=10, gamma=1)
    assert (batch.returns[row_at(batch, 0)], batch.next_obs[row_at(batch, 0)]) == (total, next_obs)


def test_a_window_stops_at_the_write_head():
    batch = everything(feed(NStepBuffer(4, replace=False), range(1, 7)), n=3)
    assert (batch.returns[row_at(batch, 4)], batch.discount[row_at(batch, 4)]) == (8, 0.25)


def test_a_reset_observation_is_never_a_successor():
    batch = everything(feed(feed(NStepBuffer(8, replace=False), [0, 0], truncated=[1], start=10), [0], start=50), n=1)
    assert [batch.next_obs[row_at(batch, obs)] for obs in (10, 11)] == [11, 12]


def test_sarsa_reads_its_next_action_from_the_steps():
    buffer = NStepBuffer(8, replace=False, steps=True)
    batch = everything(feed(buffer, [0, 0, 0], action=[7, 8, 9], log_prob=[-1, -2, -3], weight=[0.25, 1, 1]), n=2)
    row = row_at(batch, 0)
    assert (batch.steps.action[2, row], batch.steps.log_prob[2, row], batch.weight[row]) == (9, -3, 0.25)
    assert batch.steps.valid[:, row_at(batch, 1)].tolist() == [True, True, False]


def test_without_replacement():
    buffer = feed(NStepBuffer(8, replace=False), range(5))
    assert sorted(everything(buffer, 1).action.tolist()) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"6 steps.*holds 5"):
        buffer.sample(6, NStep(1, 0.5))


def test_draws_are_uniform_over_uneven_lanes():
    world = World(NStepBuffer(300, seed=0), 3, 0, ragged=True).run(12)
    counts = np.bincount(world.buffer.sample(50_000, NStep(1, 1)).action)
    np.testing.assert_allclose(counts, 50_000 / len(world.where), rtol=0.1)


class Tenfold:
    def value(self, obs, state):
        return 10 * obs[:, 0]


def test_td_lambda_ignores_stale_values_and_padding():
    buffer = feed(NStepBuffer(8, replace=False), [1, 2], value=[99, 99])
    batch = buffer.sample(2, TDLambda(0.5, 0.5), Tenfold())
    assert [batch.returns[row_at(batch, obs)] for obs in (0, 1)] == [1 + 0.5 * (5 + 6), 12]
    assert batch.discount.tolist() == [0, 0]
    assert batch.next_obs[:, 0].tolist() == [2, 2]


def test_a_users_estimator_cannot_sum_into_padding():
    class Own:
        horizon, needs = 4, ()

        def __call__(self, steps, agent):
            next_value = 10 * steps.next_obs[..., 0]
            total = returns.nstep(steps.reward, next_value, steps.terminated, steps.truncated, gamma=0.5, n=4)
            return {"returns": total, "note": steps.reward * 2}

    batch = feed(NStepBuffer(8, replace=False), [1, 2]).sample(2, Own())
    assert (batch.returns[row_at(batch, 0)], batch.extras["note"][row_at(batch, 0)]) == (1 + 1 + 5, 2)


def test_one_batch_carries_both_targets():
    batch = feed(NStepBuffer(8, replace=False), [1, 2, 4], [2]).sample(3, NStep(3, 0.5, one_step=True))
    one_step = [batch.extras[f"one_step_{name}"][row_at(batch, 0)] for name in ("returns", "discount", "next_obs")]
    assert (batch.returns[row_at(batch, 0)], batch.discount[row_at(batch, 0)], one_step) == (3, 0, [1, 0.5, 1])


def good_step():
    return {
        "obs": np.zeros((2, 3), np.uint8),
        "action": np.array([0, 1]),
        "reward": np.ones(2),
        "next_obs": np.ones((2, 3), np.uint8),
        "terminated": np.zeros(2, bool),
        "truncated": np.zeros(2, bool),
    }


BAD = {
    "shape": ({"next_obs": np.ones((2, 4), np.uint8)}, r"next_obs has shape \[2, 4\].*environment"),
    "column_reward": ({"reward": np.ones((2, 1))}, "reward has shape"),
    "floats_for_integers": ({"action": np.array([0.0, 1.5])}, "action of environment 1"),
    "overflow": ({"obs": np.array([[0, 0, 0], [0, 300, 0]])}, "obs of environment 1"),
    "nan_reward": ({"reward": np.array([0, np.nan])}, "reward of environment 1"),
    "reward_beyond_float32": ({"reward": np.array([1e39, 0])}, "reward of environment 0"),
    "flag": ({"terminated": np.array([0, 0.5])}, "terminated of environment 1"),
    "new_extra": ({"bonus": np.ones(2)}, "bonus was not given"),
    "text": ({"action": ["a", "b"]}, "action must hold numbers"),
}


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("change, message", BAD.values(), ids=BAD)
def test_bad_input_changes_nothing(storage, change, message):
    buffer = NStepBuffer(4, **storage)
    buffer.add(**good_step())
    before = copy.deepcopy(buffer.state_dict())
    with pytest.raises(ValueError, match=message):
        buffer.add(**good_step() | change)
    torch.testing.assert_close(buffer.state_dict()["live"], before["live"], rtol=0, atol=0)


def test_a_bad_first_step_fixes_nothing():
    buffer = NStepBuffer(4)
    with pytest.raises(ValueError, match="reward"):
        buffer.add(**good_step() | {"reward": [np.nan, 0]})
    assert len(feed(buffer, [1])) == 1


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_lists_tensors_and_views_are_copied_alike(storage):
    buffer = NStepBuffer(8, replace=False, **storage)
    obs = np.arange(8, dtype=np.float16).reshape(2, 4)[:, ::2]
    buffer.add(obs, [0, 1], torch.tensor([1, 2]), torch.from_numpy(obs + 1), [0, 1], np.zeros(2))
    obs[:] = 0
    batch = everything(buffer, 1).to("cpu")
    order = batch.action.argsort()
    assert batch.obs.dtype == torch.float16
    assert (batch.obs[order].tolist(), batch.discount[order].tolist()) == ([[0, 2], [4, 6]], [0.5, 0])


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_nested_observations_keep_each_dtype(storage):
    def obs(t):
        return {"image": np.full((1, 2, 2), t, np.uint8), "more": (np.full((1, 3), t, np.float32), np.array([t > 1]))}

    buffer = NStepBuffer(4, replace=False, **storage)
    for t in range(6):
        buffer.add(obs(t), [t], [0], dict(reversed(obs(t + 1).items())), [False], [False])
    batch = everything(buffer, 1).to("cpu")
    for row, t in enumerate(batch.action.tolist()):
        expected = nest.apply(lambda leaf: torch.from_numpy(leaf)[0], obs(t + 1))
        torch.testing.assert_close(nest.apply(lambda leaf, row=row: leaf[row], batch.next_obs), expected)
    assert buffer.store.schema.obs.fields[0].nbytes == 4
    with pytest.raises(ValueError, match=r"obs\.more is missing"):
        buffer.add({"image": obs(0)["image"]}, [0], [0], obs(1), [False], [False])


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_stacks_with_repeat_padding(storage):
    buffer = NStepBuffer(8, replace=False, frame_stack=3, **storage)
    buffer.add([[1, 1, 1]], [0], [0], [[1, 1, 2]], [False], [False])
    with pytest.raises(ValueError, match="shifted by one frame"):
        buffer.add([[1, 1, 2]], [1], [0], [[2, 3, 4]], [True], [False])
    buffer.add([[1, 1, 2]], [1], [0], [[1, 2, 3]], [True], [False])
    batch = everything(buffer, 1)
    rows = sorted(zip(batch.obs.tolist(), batch.next_obs.tolist(), batch.discount.tolist(), strict=True))
    assert rows == [([1, 1, 1], [1, 1, 2], 0.5), ([1, 1, 2], [1, 2, 3], 0)]


def test_threaded_gathers_equal_single_ones():
    rng, buffer = np.random.default_rng(0), NStepBuffer(64, seed=0)
    frames = rng.integers(0, 255, (21, 2, 100, 100), dtype=np.uint8)
    for t in range(20):
        buffer.add(frames[t], [t, t], [0, 0], frames[t + 1], [0, 0], [0, 0])
    torch.set_num_threads(3)
    try:
        batch = buffer.sample(256, NStep(1, 1))
    finally:
        torch.set_num_threads(1)
    assert np.array_equal(batch.next_obs, frames[batch.action + 1, batch.index % 2])


def test_a_copy_is_independent():
    buffer = feed(NStepBuffer(8, replace=False), [1])
    twin = feed(copy.deepcopy(buffer), [2], start=1)
    assert (len(buffer), sorted(everything(twin, 2).returns.tolist())) == (1, [2, 2])


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: NStepBuffer(8).sample(1, NStep(1, 1)), "empty"),
        (lambda: feed(NStepBuffer(8), [1]).sample(1, GAE(1, 1)), "whole rollouts"),
        (lambda: feed(NStepBuffer(1e13), [1]), r"needs \d+\.\d TB of memory, and .* is available"),
        (lambda: feed(NStepBuffer(1e13, storage="memmap"), [1]), "TB of disk"),
        (lambda: NStepBuffer(1).add(**good_step()), "0 steps for each of 2"),
        (lambda: NStepBuffer(8, frame_stack=4).add(**good_step()), "4 frames first"),
        (lambda: NStepBuffer(8).add(**good_step(), action_mask=[[1, 0], [0, 0]]), "row 1 allows no action"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("later_steps, lost", [(0, 0), (3, 6), (40, 20)])
def test_memmap_drops_what_was_overwritten_after_the_checkpoint(tmp_path, recwarn, frames, later_steps, lost):
    def make():
        return NStepBuffer(20, Prioritized(), frame_stack=frames, storage="memmap", directory=tmp_path, seed=0)

    world = World(make(), 2, 0, end_rate=0.05, frames=frames).run(25)
    saved = copy.deepcopy(world.buffer.state_dict())
    World(world.buffer, 2, 1, frames=frames).run(later_steps)
    world.buffer = make()
    world.buffer.load_state_dict(saved)
    assert (len(world.buffer), len(recwarn)) == (20 - lost, bool(lost))
    assert_rows_match(world.run(1).buffer.sample(500, NStep(3, 0.5)), world, 3, 0.5)


def test_extras_are_stored_alike_in_any_order_and_form():
    buffer = NStepBuffer(8)
    forms = [
        {"log_prob": torch.tensor([0.0]), "value": torch.tensor([10.0])},
        {"log_prob": torch.tensor([1.0]), "value": np.array([11], np.float32)},
        {"value": torch.tensor([12.0]), "log_prob": torch.tensor([2.0])},
        {"log_prob": torch.tensor([3.0], requires_grad=True), "value": torch.tensor([13.0]).bfloat16()},
        {"log_prob": np.array([4.0]), "value": [14], "state": None},
    ]
    for t, extras in enumerate(forms):
        buffer.add([t], [0], [0.0], [t + 1], [False], [False], **extras)
    with pytest.raises(ValueError, match="value has shape"):
        buffer.add([5], [0], [0.0], [6], [False], [False], log_prob=torch.zeros(1), value=torch.zeros(2))
    [episode] = buffer.episodes()
    assert episode["extras"]["log_prob"].tolist() == [0, 1, 2, 3, 4]
    assert episode["extras"]["value"].tolist() == [10, 11, 12, 13, 14]
