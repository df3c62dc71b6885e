"""Batches have a length, can be indexed and joined, and are pytrees. The reference reads the same rows anew."""

import dataclasses

import numpy as np
import pytest
import torch
from reference import STORAGES, World, feed
from torch.utils import _pytree as pytree

from rl_data import Draw, NStep, NStepBuffer, ReturnToGo, RolloutBuffer, SequenceBuffer, Stream, Streams, nest

INDEX = np.array([3, 8, 0, 11, 6])
TWO_STREAMS = Streams(NStep(2, 0.5), other=Stream(NStep(3, 0.9), lambda steps: steps.reward + 1))
READINGS = {
    "steps": {"estimator": NStep(2, 0.5)},
    "streams": {"estimator": TWO_STREAMS},
    "sequences": {"estimator": TWO_STREAMS, "length": 3},
    "across": {"length": 3, "cross_episodes": True},
}


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(*(dict(nest.named_leaves(each)) for each in (actual, expected)), rtol=0, atol=0)


def reader(storage, reading):
    buffer = World(NStepBuffer(steps=True, **storage), 2, 0, state=True).run(12).buffer
    return lambda index: buffer.read(index, **READINGS[reading])


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("reading", READINGS)
def test_rows_that_are_selected_or_joined_are_those_that_would_be_read(storage, reading):
    read = reader(storage, reading)
    batch = read(INDEX)
    assert len(batch) == len(batch.steps) == 5
    for key in (slice(1, 4), slice(None, None, 2), [4, 0, 0], np.array([2]), INDEX > 5):
        assert_same(batch[key], read(INDEX[key]))
    assert_same(batch[torch.tensor([1, 3])], read(INDEX[[1, 3]]))
    assert_same(torch.cat([batch[:2], read(INDEX[2:])]), batch)
    assert_same(type(batch).cat([batch, batch[:1]]), read([*INDEX, INDEX[0]]))


@pytest.mark.parametrize("reading", READINGS)
def test_a_batch_is_a_pytree_of_its_tensors(reading):
    batch = reader({}, reading)(INDEX)
    leaves, spec = pytree.tree_flatten(batch)
    tensors = [leaf for leaf in nest.leaves(batch) if isinstance(leaf, torch.Tensor)]
    assert list(map(id, leaves)) == list(map(id, tensors))
    assert_same(pytree.tree_unflatten(leaves, spec), batch)
    assert pytree.tree_map(torch.Tensor.double, batch).steps.reward.dtype == torch.float64
    assert pytree.keystr(pytree.tree_flatten_with_path(batch)[0][0][0]) == ".obs"


@pytest.mark.parametrize("length", [None, 2])
def test_with_repeat_an_index_picks_one_batch_and_vmap_maps_over_them(length):
    buffer = feed(NStepBuffer(steps=True, seed=0), range(9), terminated=[4])
    batch = buffer.draw(Draw(4, NStep(2, 0.5), length=length, repeat=3))
    assert [len(each) for each in batch] == [4] * len(batch) == [4] * 3
    assert_same(batch[1], buffer.read(batch.index[1], NStep(2, 0.5), length))
    assert_same(torch.cat([batch[:1], batch[1:]]), batch)
    assert torch.vmap(lambda each: each.returns.sum())(batch).tolist() == [each.returns.sum() for each in batch]


@pytest.mark.parametrize("length", [None, 2])
def test_on_policy_batches_keep_their_whole_round(length):
    buffer = feed(RolloutBuffer(length, steps=True, seed=0), range(8))
    batch = buffer.sample(8, ReturnToGo())
    halves = batch[:1], batch[1:]
    assert len(batch) == 8 // (length or 1) and halves[0].steps is batch.steps
    assert_same(torch.cat(halves), batch)
    assert length or torch.equal(halves[1].next_obs, halves[1].obs + 1)


def test_real_and_imagined_rows_can_be_joined():
    real = feed(NStepBuffer(seed=0), [1] * 4).sample(3, NStep(1, 0.5))
    batch = torch.cat([real, dataclasses.replace(real[:2], returns=torch.zeros(2))])
    assert batch.returns.tolist() == [1, 1, 1, 0, 0]


def test_batches_that_differ_are_not_joined():
    plain, costly = (feed(SequenceBuffer(length=2), [1] * 4, **extras) for extras in ({}, {"cost": [1.0] * 4}))
    with pytest.raises(ValueError, match=r"extras\.cost is missing and \[3, B\]"):
        torch.cat([plain.read([0]), costly.read([0])])
    with pytest.raises(ValueError, match=r"obs is \[3, B, 1\] and \[2, B, 1\]"):
        torch.cat([plain.read([0]), plain.read([0], length=1)])
    with pytest.raises(TypeError, match="fields are attributes"):
        plain.read([0])["obs"]


@pytest.mark.parametrize("key", [None, [[0, 1], [2, 3]], np.eye(2, dtype=int), torch.arange(4).view(2, 2)])
def test_an_index_that_would_make_time_look_like_the_repeat_axis_is_refused(key):
    with pytest.raises(IndexError, match="one axis at most"):
        reader({}, "sequences")(INDEX)[key]
