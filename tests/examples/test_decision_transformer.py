"""The Decision Transformer earns the return that it is asked for."""

import pytest
from commands import printed

from examples import decision_transformer


@pytest.mark.slow
def test_it_follows_the_return_that_it_is_asked_for(capsys):
    decision_transformer.main(updates=400)
    found = printed(capsys)
    assert found["asked for 20"] < 40
    assert found["return"] > 3 * found["mean of the data"]
