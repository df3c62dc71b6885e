"""`Draw(future=)`, `Draw(full=True)` and a scheduled share, against a plain list of every step."""

import pickle
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import COMPRESSED, STORAGES, World, feed
from toys import Counting, Probe, fit

from rl_data import (
    GAE,
    Anneal,
    Draw,
    Hindsight,
    NStep,
    NStepBuffer,
    Prioritized,
    Recent,
    RLDataModule,
    RolloutBuffer,
    SequenceBuffer,
    SettingError,
    TDLambda,
)
from rl_data.agents import DQN
from rl_data.cli.build import draw_sections

every_storage = pytest.mark.parametrize("storage", [*STORAGES, COMPRESSED[0]], ids=str)
worlds = {
    "seed": st.integers(0, 999),
    "keep": st.integers(5, 12),
    "steps": st.integers(6, 30),
    "end_rate": st.sampled_from([0.0, 0.2, 0.6]),
    "ragged": st.booleans(),
    "frames": st.sampled_from([1, 2]),
}
DEMO = {
    "observations": -1 - np.arange(5, dtype=np.float32)[:, None],
    "actions": [-1, -2, -3, -4],
    "rewards": [1] * 4,
    "terminations": [False] * 3 + [True],
    "truncations": [False] * 4,
}


def make_world(storage, draw, seed, keep, steps, end_rate, ragged, frames):
    """The buffer learns of `draw` halfway, so both its first look at the steps and its updates are tested."""
    buffer = NStepBuffer(2 * keep, seed=seed, frame_stack=frames, **storage)
    world = World(buffer, 2, seed, end_rate, frames, ragged).run(steps // 2)
    buffer.set_draws({"draw": draw})
    buffer.can_serve(draw)
    return world.run(steps - steps // 2)


def with_demo(buffer):
    buffer.add_demonstrations([DEMO])
    return buffer


@every_storage
@settings(max_examples=15)
@given(**worlds, length=st.sampled_from([None, 3]), by_priority=st.booleans(), future=st.sampled_from([0.7, 1.0]))
def test_a_future_observation_is_a_later_one_of_the_steps_own_episode(storage, length, by_priority, future, **shape):
    draw = Draw(200, NStep(2, 0.5), future=future, length=length, sampler=Prioritized() if by_priority else None)
    world = make_world(storage, draw, **shape)
    batch = world.buffer.draw(draw).to("cpu")
    has_step = batch.step_index >= 0
    assert not batch.future_steps[~has_step].any() and not batch.future_obs[~has_step].any()
    rows = (field[has_step].numpy() for field in (batch.action, batch.future_steps, batch.future_obs))
    for id, ahead, obs in zip(*rows, strict=True):
        assert ahead >= 1 and np.array_equal(obs, world.following(id, 99)[ahead - 1].next_obs)


@pytest.mark.parametrize("storage", STORAGES[::2], ids=str)
@pytest.mark.parametrize("future", [0.0, 0.5, 0.99, 1.0])
def test_its_distance_is_geometric_among_the_observations_that_are_left(storage, future):
    buffer = feed(NStepBuffer(seed=0, **storage), [0] * 7, terminated=[3])  # The second episode is still open.
    batch = buffer.draw(Draw(35_000, future=future))
    found = Counter(zip(batch.action.tolist(), batch.future_steps.tolist(), strict=True))
    expected = {}
    for step, left in enumerate([4, 3, 2, 1, 3, 2, 1]):
        chances = future ** np.arange(left)
        expected |= {(step, k): 5000 * chance / chances.sum() for k, chance in enumerate(chances, 1) if chance}
    assert found.keys() == expected.keys()
    assert all(abs(found[key] - mean) < 4 * mean**0.5 for key, mean in expected.items())


def test_every_storage_finds_the_same_future_in_long_episodes_and_in_demonstrations():
    batches = []
    for storage in STORAGES[::2]:
        buffer = feed(with_demo(NStepBuffer(304, seed=0, **storage)), [0] * 400, terminated=[*range(90, 130, 3), 330])
        batches.append(buffer.draw(Draw(500, NStep(1, 0.5), future=0.995, share=0.2, repeat=2)).to("cpu"))
    batch = batches[0]
    assert all(torch.equal(other.future_steps, batch.future_steps) for other in batches)
    direction = torch.where(batch.extras["demo"], -1, 1)
    assert torch.equal(batch.future_obs[..., 0], batch.obs[..., 0] + direction * batch.future_steps)
    assert batch.future_steps.max() > 128 and batch.future_obs.min() == -5
    assert batch.future_obs[(batch.action >= 0) & (batch.action <= 330)].max() == 331


@every_storage
@settings(max_examples=15)
@given(**worlds, length=st.integers(1, 4), sampler=st.sampled_from([None, Prioritized(), Recent(99)]))
def test_full_serves_exactly_the_sequences_without_padding(storage, length, sampler, **shape):
    draw = Draw(400, length=length, full=True, sampler=sampler)
    world = make_world(storage, draw, **shape)
    windows = [world.following(step.id, length) for step in world.held(shape["keep"])]
    expected = {tuple(step.id for step in window) for window in windows if len(window) == length}
    assert world.buffer.can_serve(draw) == bool(expected)
    if expected:
        batch = world.buffer.draw(draw).to("cpu")
        assert batch.valid.all() and batch.mask[:length].all()
        assert set(map(tuple, batch.action[:length].T.tolist())) == expected


@pytest.mark.parametrize("storage", STORAGES[::2], ids=str)
def test_full_sequences_follow_their_priorities_and_can_run_out(storage):
    buffer = feed(NStepBuffer(6, Prioritized(1, eps=1e-9), seed=0, **storage), [0] * 6, terminated=[3, 5])
    buffer.set_draws({"chunks": (draw := Draw(4000, length=3, full=True))})
    buffer.update_priorities([0, 1, 2], [1.0, 3.0, 99.0], draw)
    assert buffer.draw(draw).index.bincount().tolist() == pytest.approx([1000, 3000], abs=110)
    assert feed(buffer, [0], terminated=[0]).draw(draw).index.unique().tolist() == [1]
    assert not feed(buffer, [0], terminated=[0]).can_serve(draw)


@pytest.mark.parametrize("kind", [NStepBuffer, partial(SequenceBuffer, length=2)])
def test_full_needs_no_registration_and_works_with_demonstrations_and_recent(kind):
    buffer = feed(with_demo(kind(seed=0)), [0] * 8, terminated=[3, 4, 5, 6, 7])
    for sampler in (None, Recent(1)):  # The newest steps hold no full sequence, so older ones are served.
        batch = buffer.draw(Draw(99, length=3, full=True, share=0.5, sampler=sampler))
        assert batch.index.unique().tolist() == [-2, -1, 0, 1]


def test_a_share_of_demonstrations_that_are_too_short_is_refused():
    buffer = feed(with_demo(NStepBuffer(seed=0)), [0] * 8)
    with pytest.raises(SettingError, match="hold no sequence of 5 steps"):
        buffer.draw(Draw(8, length=5, full=True, share=0.5))
    for share in (0, None):
        assert (buffer.draw(Draw(8, length=5, full=True, share=share)).index >= 0).all()


def test_full_without_replacement():
    buffer = feed(NStepBuffer(replace=False, seed=0), [0] * 8, terminated=[3])
    assert sorted(buffer.draw(Draw(4, length=3, full=True)).index.tolist()) == [0, 1, 4, 5]
    assert not buffer.can_serve(Draw(5, length=3, full=True))


@every_storage
def test_a_loaded_buffer_goes_on_with_the_same_rows(storage):
    draw = Draw(50, length=3, full=True, future=0.9)
    buffer = feed(NStepBuffer(12, seed=0, **storage), [0] * 20, terminated=[9, 11, 16])
    buffer.draw(draw)
    copy = pickle.loads(pickle.dumps(buffer))
    first, second = (vars(feed(each, [0] * 4).draw(draw)) for each in (buffer, copy))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("share", [Anneal(1, 0, 4), lambda run: max(1 - run.updates_done / 4, 0)])
def test_a_share_follows_its_schedule(share):
    buffer = NStepBuffer()
    buffer.add_demonstrations([DEMO | {"observations": np.zeros((5, 3)), "actions": [0] * 4}])
    fit(agent := Probe(), RLDataModule(Counting, buffer, draws=Draw(8, share=share), total_steps=6))
    assert [int(batch.extras["demo"].sum()) for batch in agent.batches] == [8, 6, 4, 2, 0, 0]


def test_a_run_without_a_full_sequence_does_not_blame_the_warm_up():
    data = RLDataModule(Counting, NStepBuffer(), draws=Draw(8, length=9, full=True), total_steps=6)
    with pytest.warns(UserWarning, match="before every draw had enough steps"):
        fit(Probe(), data)


def on_policy(**options):
    draw = Draw(4, GAE(0.5, 0.5), **options)
    return RLDataModule(Counting, RolloutBuffer(2), draws=draw, total_steps=8, collect_steps=2)


def relabelling(draw):
    NStepBuffer(hindsight=Hindsight(compute_terminated=max)).set_draws({"draw": draw})


def by_a_reference_agent(draw):
    data = RLDataModule(Counting, NStepBuffer(), draws=draw, total_steps=8)
    data.check(DQN(data.observation_space, data.action_space))


REFUSALS = {
    "future must be a number in": lambda: Draw(4, future=1.5),
    "full needs a length": lambda: Draw(4, full=True),
    "excludes cross_episodes": lambda: Draw(4, length=2, full=True, cross_episodes=True),
    "share must be a number in": lambda: Draw(4, share=Anneal(1, -1, 9)),
    "share, by its schedule at update 0, must": lambda: Draw(4, share=lambda run: 2),
    "future needs a replay buffer": lambda: on_policy(future=0.0),
    "full needs a replay buffer": lambda: on_policy(length=2, full=True),
    "future excludes hindsight": lambda: relabelling(Draw(4, future=0.5)),
    "full excludes hindsight": lambda: relabelling(Draw(4, length=2, full=True)),
    "no repeat, length or future": lambda: by_a_reference_agent(Draw(4, TDLambda(0.5, 0.5), future=0.5)),
    r"buffer\.capacity": lambda: RLDataModule(
        Counting, NStepBuffer(3), draws=Draw(4, length=4, full=True), total_steps=8
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(SettingError, match=message):
        REFUSALS[message]()


def test_the_config_tells_a_draw_named_future_from_the_argument():
    named = {"future": {"size": 4, "future": 0.9}, "full": {"length": 2}}
    assert draw_sections(named) == {"draws.future": named["future"], "draws.full": named["full"]}
    for lone in ({"future": 0.9}, {"share": {"_target_": "rl_data.Anneal"}}):
        assert draw_sections(lone) == {"draws": lone}


def test_large_nested_observations_are_gathered_by_several_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    buffer = NStepBuffer(99, seed=0)
    for t in range(20):
        obs, next_obs = ({"image": np.full((1, 200, 200), at, np.uint8), "t": [at]} for at in (t, t + 1))
        buffer.add(obs, [0], [0], next_obs, [t == 9], [False])
    batch = buffer.draw(Draw(100, NStep(1, 0.5), future=0.9))
    expected = batch.obs["t"] + batch.future_steps
    assert torch.equal(batch.future_obs["t"], expected) and expected[batch.obs["t"] < 10].max() == 10
    assert (batch.future_obs["image"] == expected[:, None, None]).all()
