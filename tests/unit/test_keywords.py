"""Suggestions for mistyped keyword arguments."""

import inspect

import pytest

from beam_epca import InputError
from beam_epca.keywords import check_keywords


@check_keywords
def fit(components=None, min_count=1):
    return components, min_count


@pytest.mark.parametrize(
    "keyword, expected",
    [
        ("componets", "did you mean 'components'"),
        ("n_components", "did you mean 'components'"),
        ("k", "did you mean 'components'"),
        ("mincount", "did you mean 'min_count'"),
        ("xyz", "it accepts components, min_count"),
    ],
)
def test_unknown_keyword_names_valid_one(keyword, expected):
    with pytest.raises(TypeError, match=f"fit has no keyword argument '{keyword}'") as raised:
        fit(**{keyword: 1})
    assert expected in str(raised.value)
    assert isinstance(raised.value, InputError)


def test_valid_call_and_signature_are_unchanged():
    assert fit(3, min_count=2) == (3, 2)
    assert list(inspect.signature(fit).parameters) == ["components", "min_count"]
