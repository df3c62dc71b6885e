"""What `make test` runs of a costly test."""

import pytest
from hypothesis import settings


def slow_except(cases, quick):
    """`cases` as parameters, of which `make test` runs only those in `quick`."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def fewer_examples(divisor):
    """Hypothesis settings for a costly property: the profile's number of examples, divided by `divisor`."""
    return settings(max_examples=settings().max_examples // divisor)
