"""The contrastive agent reaches goals, and its curriculum spreads them."""

import pytest
from commands import printed

from examples import contrastive


@pytest.mark.slow
def test_it_reaches_goals_as_the_curriculum_spreads_them(capsys, monkeypatch):
    spreads = []
    reset = contrastive.Field.reset

    def noting_reset(self, **options):
        spreads.append(self.spread)
        return reset(self, **options)

    monkeypatch.setattr(contrastive.Field, "reset", noting_reset)
    contrastive.main(total_steps=8_000)
    found = printed(capsys)
    assert found["success rate"] > 0.5 > 5 * found["random actions"]
    assert spreads == sorted(spreads) and spreads[:16] == [0.5] * 16 and 2.5 in spreads
