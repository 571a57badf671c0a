"""Suggestions for mistyped keyword arguments."""

import inspect
from collections.abc import Callable, Collection
from difflib import get_close_matches
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from beam_epca.errors import InputError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type[Any])

# Keywords of scikit-learn and Spark, and the keywords that replace them here.
FOREIGN_KEYWORDS = {"n_components": "components", "k": "components", "random_state": "seed"}


class UnknownKeywordError(InputError, TypeError):
    """A call has a keyword argument that the function or class does not accept."""


def check_keywords(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` to raise `UnknownKeywordError` with the closest valid keyword."""
    valid_keywords = set(inspect.signature(function).parameters) - {"self"}

    @wraps(function)
    def call_with_valid_keywords(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for keyword in kwargs:
            if keyword not in valid_keywords:
                is_constructor = function.__name__ == "__init__"
                caller_name = type(args[0]).__name__ if is_constructor else function.__name__
                raise _create_error(caller_name, keyword, valid_keywords)
        return function(*args, **kwargs)

    return call_with_valid_keywords


def check_constructor_keywords(cls: Class) -> Class:
    """Decorate a class to apply `check_keywords` to its `__init__`, which may be inherited."""
    cls.__init__ = check_keywords(cls.__init__)
    return cls


def _create_error(
    caller_name: str, keyword: str, valid_keywords: Collection[str]
) -> UnknownKeywordError:
    problem = f"{caller_name} has no keyword argument {keyword!r}"
    suggestions = get_close_matches(FOREIGN_KEYWORDS.get(keyword, keyword), valid_keywords, 1)
    if suggestions:
        return UnknownKeywordError(f"{problem}; did you mean {suggestions[0]!r}?")
    return UnknownKeywordError(f"{problem}; it accepts {', '.join(sorted(valid_keywords))}")
