"""FastTD3 projects distributions correctly, and learns on Hover."""

import pytest
import torch
from commands import printed

from examples import fast_td3


def test_the_projection_splits_a_value_between_its_neighbours():
    values = torch.tensor([[-1.0, 0.5, 1.125, 25.0] + [0.0] * 37])  # The atoms are 0, 0.5, ..., 20.
    probs = torch.tensor([[0.1, 0.2, 0.4, 0.3] + [0.0] * 37])
    expected = torch.tensor([[0.1, 0.2, 0.3, 0.1] + [0.0] * 36 + [0.3]])
    torch.testing.assert_close(fast_td3.project(values, probs), expected)


@pytest.mark.slow
def test_it_hovers_better_than_chance(capsys):
    fast_td3.main(total_steps=150_000, batch_size=256)
    found = printed(capsys)
    assert found["return"] > 2 * found["random actions"]
