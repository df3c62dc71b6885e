import numpy as np
import pytest
import torch
from reference import STORAGES, World, feed

from rl_data import NStep, NStepBuffer, Prioritized
from rl_data.storage.ops.device_tree import DeviceTree
from rl_data.storage.tree import SumTree

ONE_STEP = NStep(1, 1)


@pytest.fixture(params=[storage for storage in STORAGES if storage["storage"] != "memmap"], ids=str)
def make(request):
    def make(priorities, capacity=8, alpha=1, beta=1):
        buffer = NStepBuffer(capacity, Prioritized(alpha, beta, eps=1e-40), seed=0, **request.param)
        feed(buffer, [0] * len(priorities)).update_priorities(range(len(priorities)), priorities)
        return buffer

    return make


def frequencies(buffer, draws=40_000):
    return np.bincount(buffer.sample(draws, ONE_STEP).action.cpu()) / draws


def masses(buffer):
    return sorted(buffer.live.tree.state_dict()["masses"])


def test_frequencies_follow_the_priorities(make):
    priorities = np.array([1, 4, -9, 16, 0.25])
    np.testing.assert_allclose(frequencies(make(priorities, alpha=0.5)), abs(priorities) ** 0.5 / 10.5, atol=0.01)


def test_an_outlier_leaves_no_trace(make):
    buffer = make([1e17, 1])
    buffer.update_priorities([0], [1])
    np.testing.assert_allclose(frequencies(buffer), [0.5, 0.5], atol=0.01)
    assert masses(feed(buffer, [0], start=2)) == [1, 1, 1]


@pytest.mark.parametrize("tree", [SumTree(4), DeviceTree(4, torch.device("cpu"))], ids=["numba", "torch"])
def test_the_search_never_finds_an_empty_leaf(tree):
    tree.load_state_dict({"slots": np.array([1, 2]), "masses": np.array([1.0, 3.0])})
    assert tree.find(np.array([0.0, 1.0]))[0].tolist() == [1, 2]


def test_nan_is_refused_or_on_a_device_skipped_and_reported(make):
    buffer = make([1, 3])
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priorities([0, 1], [2, np.nan])
        buffer.check_priorities()
    assert masses(buffer) == ([1, 3] if buffer.storage == "ram" else [2, 3])


def test_alpha_applies_once_to_a_new_step(make):
    assert masses(feed(make([1, 6.25], alpha=0.5), [0], start=2)) == [1, 2.5, 2.5]


def test_an_update_for_an_overwritten_step_is_dropped(make):
    buffer = feed(make([1, 2], capacity=2), [0, 0], start=2)
    buffer.update_priorities([0, 1], [50, 50])
    assert masses(buffer) == [2, 2]


def test_weights_are_relative_to_the_batch(make):
    buffer = make([1, 2, 8])
    batches = (buffer.sample(2, ONE_STEP) for _ in range(200))
    assert next(batch for batch in batches if batch.action.tolist() == [1, 2]).weight.tolist() == [1, 0.25]


def test_a_column_of_errors_is_refused(make):
    with pytest.raises(ValueError, match=r"shape \[2, 1\]"):
        make([1, 1]).update_priorities([0, 1], [[1], [1]])


def test_a_million_extreme_updates():
    rng = np.random.default_rng(0)
    world = World(NStepBuffer(600, Prioritized(1, 1, eps=1e-40), seed=0), 2, 0).run(100)
    buffer = world.buffer
    for _ in range(1000):
        batch = buffer.sample(50, ONE_STEP)
        assert batch.action.min() >= len(world.where) - 600 and torch.equal(batch.action, batch.index)
        world.step()
        buffer.update_priorities(rng.integers(0, len(world.where), 1000), 10 ** rng.uniform(-30, 30, 1000))
    held, priorities = np.arange(len(world.where))[-600:], 1e-20 * (1 + np.arange(600) % 3)
    buffer.update_priorities(held, priorities)
    drawn = frequencies(buffer, 200_000)[held]
    np.testing.assert_allclose([drawn[i::3].sum() for i in range(3)], [1 / 6, 2 / 6, 3 / 6], atol=0.005)


@pytest.mark.parametrize("storage", STORAGES[2:], ids=str)
def test_the_device_draws_the_same_rows_as_the_host(storage):
    worlds = [World(NStepBuffer(600, Prioritized(), seed=0, **options), 3, 0) for options in ({}, storage)]
    for _ in range(8):
        batches = [world.run(40).buffer.sample(32, NStep(3, 0.9)) for world in worlds]
        torch.testing.assert_close(vars(batches[0]), vars(batches[1].to("cpu")))
        for world, batch in zip(worlds, batches, strict=True):
            world.buffer.update_priorities(batch.index, batch.action % 7)
