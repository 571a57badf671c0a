"""The flags of each method's parameters, and of `evaluate`."""

from argparse import ArgumentTypeError
from collections.abc import Sequence
from typing import Any

from beam_epca.cli.flags import format_flag
from beam_epca.cli.parser import Parser
from beam_epca.evaluation.settings import EvaluateSettings
from beam_epca.method_settings import CORRELATIONS, KERNELS, METHODS, MethodSettings
from beam_epca.settings import WEIGHTINGS

INTEGER: dict[str, Any] = {"type": int, "metavar": "N"}
FRACTION: dict[str, Any] = {"type": float, "metavar": "FRACTION"}
NUMBER: dict[str, Any] = {"type": float, "metavar": "X"}

# The `add_argument` options and the help text of each field of `MethodSettings`.
PARAMETER_FLAGS: dict[str, tuple[dict[str, Any], str]] = {
    "blocks": (INTEGER, "the number of equal blocks of columns, in id order"),
    "shrinkage": (FRACTION, "from 0 to 1 (default: d / (d + n), for n rows of d columns)"),
    "kernel": ({"choices": list(KERNELS)}, "the kernel function"),
    "gamma": (NUMBER, "the kernel coefficient (default: derived from the variance of the rows)"),
    "degree": (INTEGER, "the degree of the polynomial kernel"),
    "coef0": (NUMBER, "the constant term of the polynomial kernel"),
    "landmarks": (INTEGER, "the rows in the Nystrom sample; exact if it has all rows"),
    "seed": (INTEGER, "the seed of the landmarks, and of evaluate's split"),
    "max_missing": (FRACTION, "keep columns with at most this fraction of missing values"),
    "min_variance": (NUMBER, "keep columns with at least this variance after min-max scaling"),
    "max_correlation": (NUMBER, "drop a column whose correlation with a kept one exceeds this"),
    "min_correlation": (NUMBER, "the minimum absolute correlation with the label"),
    "correlation": ({"choices": CORRELATIONS}, "the correlation coefficient"),
    "top": (INTEGER, "keep the N best columns, instead of using a threshold"),
    "window_share": (FRACTION, "the fraction of all columns that each round drops"),
    "stop_share": (FRACTION, "stop once the range of row sums is below this fraction of its start"),
}


def add_method_flags(parser: Parser, methods: Sequence[str]) -> None:
    """Add a flag for each parameter that one of `methods` uses."""
    group = parser.add_argument_group("parameters of individual methods")
    for name, (options, description) in PARAMETER_FLAGS.items():
        methods_with_parameter = [
            method for method in methods if name in METHODS[method].parameters
        ]
        if not methods_with_parameter:
            continue
        help_text = f"{', '.join(methods_with_parameter)}: {description}"
        default = getattr(MethodSettings, name)
        if default is not None:
            help_text += f" (default {default})"
        group.add_argument(format_flag(name), help=help_text, **options)


def add_evaluate_flags(parser: Parser) -> None:
    """Add the flags of `EvaluateSettings`, and those of the test set."""
    group = parser.add_argument_group("evaluation (a LIST is comma-separated)")
    list_options: dict[str, Any] = {"action": "extend", "metavar": "LIST"}
    optional_methods = [method for method in METHODS if method not in ("pca", "block")]
    group.add_argument(
        "--method",
        dest="methods",
        type=_split_list,
        help=f"with labels, methods to compare besides pca and block: {', '.join(optional_methods)}"
        "; without labels, only block can be added to pca",
        **list_options,
    )
    group.add_argument(
        "--sweep-entropy",
        type=parse_numbers,
        help="also run E-PCA with each of these values of --min-entropy",
        **list_options,
    )
    group.add_argument(
        "--sweep-variance",
        type=parse_numbers,
        help="also run E-PCA with each of these values of --variance",
        **list_options,
    )
    group.add_argument(
        "--sweep-weighting",
        type=_split_list,
        help=f"also run E-PCA with each of these weightings: {', '.join(WEIGHTINGS)}",
        **list_options,
    )
    group.add_argument(
        "--sweep-components",
        type=_parse_integers,
        help="also run E-PCA with each of these values of --components, for each weighting",
        **list_options,
    )
    group.add_argument(
        "--test",
        action="append",
        default=[],
        metavar="INPUT",
        help="the test rows or, without labels, the held-out ids of each row id (default: a fifth "
        "of the rows, or of the ids of some rows, sampled with --seed)",
    )
    group.add_argument(
        "--test-label-file", action="append", metavar="FILE", help="the labels of the test set"
    )
    group.add_argument(
        "--neighbours",
        help=f"the number of neighbors for KNN (default {EvaluateSettings.neighbours})",
        **INTEGER,
    )
    group.add_argument(
        "--max-rows",
        help="train the classifiers, or evaluate recommendations, on at most N rows "
        f"(default {EvaluateSettings.max_rows})",
        **INTEGER,
    )


def _split_list(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _parse_integers(text: str) -> list[int]:
    try:
        return [int(item) for item in _split_list(text)]
    except ValueError:
        raise ArgumentTypeError(f"must be comma-separated integers, not {text!r}") from None


def parse_numbers(text: str) -> list[float]:
    """Return the numbers in the comma-separated `text`."""
    try:
        return [float(item) for item in _split_list(text)]
    except ValueError:
        raise ArgumentTypeError(f"must be comma-separated numbers, not {text!r}") from None
