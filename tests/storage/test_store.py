"""`Store`, below the buffers: overwriting extras in place."""

import numpy as np
import pytest
import torch
from reference import STORAGES, feed

from rl_data import NStepBuffer, SequenceBuffer

FILES = {"storage": "memmap", "directory": "steps"}


def with_extras(**storage):
    return feed(NStepBuffer(8, **storage), [0] * 5, latent=np.zeros((5, 2), np.float32), flag=[True] * 5)


def stored(buffer):
    [episode] = buffer.episodes()
    assert episode["actions"].tolist() == [0, 1, 2, 3, 4] and episode["extras"]["flag"].all()
    return episode["extras"]["latent"][:, 1].tolist()


def overwrite(buffer, slots, values):
    store = buffer.store
    latent = torch.tensor(values, dtype=torch.float64)[:, None].expand(-1, 2)
    store.overwrite(torch.tensor(slots, dtype=torch.int64, device=store.device), {"latent": latent})


@pytest.mark.parametrize("storage", [*STORAGES, FILES], ids=str)
@pytest.mark.parametrize("slots", [[], [-1, -1], [3, -1, 1, 3], [0, -1, 0, -1], [4, 3, 2, 1, 0]])
def test_overwriting_skips_and_lets_the_last_win(storage, slots):
    buffer = with_extras(**storage)
    overwrite(buffer, slots, range(1, len(slots) + 1))
    last = {slot: value for value, slot in enumerate(slots, 1)}
    assert stored(buffer) == [last.get(slot, 0) for slot in range(5)]


@pytest.mark.parametrize("bad, message", [({"action": [1]}, "not stored"), ({"flag": [[True]]}, "flag has shape")])
def test_a_bad_overwrite_changes_nothing(bad, message):
    buffer = with_extras()
    with pytest.raises(ValueError, match=message):
        buffer.store.overwrite(torch.tensor([0]), {"latent": np.ones((1, 2)), **bad})
    assert stored(buffer) == [0] * 5


def test_a_load_restores_the_extras_that_were_overwritten_in_the_file_since():
    buffer = with_extras(**FILES)
    overwrite(buffer, [1], [7])
    state = buffer.state_dict()
    overwrite(buffer, [1, 2], [8, 9])
    buffer.load_state_dict(state)
    assert stored(buffer) == [0, 7, 0, 0, 0]


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_only_the_states_that_are_held_are_overwritten(storage):
    buffer = feed(SequenceBuffer(8, 2, **storage), [0] * 4, state=[1.0] * 4)
    states, store = buffer.live.states, buffer.store
    states.overwrite(torch.tensor([2, -1, 1, 2], device=store.device), np.arange(4.0) + 5, store.validator)
    assert states.get(torch.arange(4, device=store.device)).tolist() == [1, 0, 8, 0]


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_a_vector_reward_is_held_beside_its_sum(storage):
    [episode] = feed(NStepBuffer(8, **storage), [[1, 2], [3, 5], [0, 1]]).episodes()
    assert episode["rewards"].tolist() == [3, 8, 1]
    assert episode["extras"]["reward_vector"].tolist() == [[1, 2], [3, 5], [0, 1]]
