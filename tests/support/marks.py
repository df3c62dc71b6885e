"""Marks for the cases of a parametrised test."""

import pytest


def slow_except(cases, quick):
    """`cases` as parameters, of which `make test` runs only those in `quick`."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
