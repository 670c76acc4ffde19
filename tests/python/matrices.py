"""Splits a test's cases between `make test` and `make test-full`."""

import pytest


def quick_and_full(quick, full):
    """The cases for `parametrize` or a fixture's `params`. A tuple holds a case's several arguments."""
    arguments = [case if isinstance(case, tuple) else (case,) for case in full]
    return [*quick, *(pytest.param(*case, marks=pytest.mark.full) for case in arguments)]
