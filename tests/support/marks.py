"""Dividing a test's parameters between `make test` and `make test-slow`."""

import pytest


def mark_slow(values, except_for):
    """Return `values` as parameters, which are slow unless they are in `except_for`.

    A tuple has one value for each of the test's parameter names.
    """
    values = list(values)
    assert all(value in values for value in except_for)
    return [
        pytest.param(
            *(value if isinstance(value, tuple) else [value]),
            marks=() if value in except_for else pytest.mark.slow,
        )
        for value in values
    ]
