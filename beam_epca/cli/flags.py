"""The groups of flags that several commands share."""

from typing import Any

from beam_epca.cli.parser import Parser
from beam_epca.errors import Setting, SettingStyle
from beam_epca.formats import get_format_names
from beam_epca.settings import (
    DEFAULT_MAX_COMPONENTS,
    DEFAULT_VARIANCE,
    ENTROPIES,
    MAX_REJECTED,
    SOLVERS,
    WEIGHTINGS,
    FitSettings,
)

# The help text of each --ROLE-column flag.
COLUMN_ROLES = {
    "id": "the row id",
    "label": "the label",
    "user": "an event's user, who becomes a row",
    "item": "an event's item, which becomes a column",
    "weight": "an event's weight; the weights of one user and item are summed",
    "time": "a timestamp, which is not a feature; for stream, the event time",
    "list": "lists of ids",
    "values": "lists with the values of the ids in --list-column",
    "vector": "lists of numbers, Spark ML vectors, or maps from id to value",
}


def format_flag(name: str, value: Any = None) -> str:
    """Return the flag of the setting `name`, followed by `value` if there is one."""
    return Setting(name, value).format(SettingStyle.FLAG)


def add_job_flags(parser: Parser, input_help: str = "files, directories or globs") -> None:
    """Add the flags of every command that runs a pipeline."""
    parser.accepts_beam_options = True
    parser.epilog = (
        "Beam's pipeline options, such as --runner and --temp_location, are also accepted,\n"
        "as are the --epca_* tuning options in docs/deployment.md."
    )
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=input_help)
    parser.add_argument(
        "--input", action="append", default=[], help="an INPUT, for schedulers that pass only flags"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="the output directory")
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        help="the memory budget of one worker, such as 4GB (default: half of the machine's)",
    )
    parser.add_argument(
        "--runner-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of the runner that Beam's Python SDK does not define; may be repeated",
    )
    parser.add_argument("--verbose", action="store_true", help="log progress and Beam's messages")
    _add_schema_flags(parser)
    _add_visit_flags(parser)
    _add_field_flags(parser)


def add_score_flags(parser: Parser) -> None:
    """Add the flags of `ScoreSettings`."""
    parser.add_argument(
        "--flat", action="store_true", help="write columns pc_1 ... pc_k instead of one list"
    )
    parser.add_argument(
        "--reconstruction-error",
        action="store_true",
        help="add each row's squared distance from the components, as an anomaly score",
    )
    parser.add_argument(
        "--top-n",
        type=int,
        metavar="N",
        help="add the column recommendations: the best N ids that each row lacks",
    )


def add_filter_flags(parser: Parser) -> None:
    """Add the flags of the entropy filter."""
    group = parser.add_argument_group("entropy filter (default: keep all nonconstant columns)")
    group.add_argument(
        "--min-entropy", type=float, metavar="BITS", help="keep columns with more entropy than this"
    )
    group.add_argument(
        "--entropy-share",
        type=float,
        metavar="FRACTION",
        help="keep the fewest columns that have this fraction of the total entropy",
    )
    group.add_argument(
        "--max-columns", type=int, metavar="N", help="keep the N columns with the most entropy"
    )
    group.add_argument(
        "--min-count",
        type=int,
        metavar="N",
        help="also require a column to be nonzero in at least N rows",
    )
    group.add_argument(
        "--entropy",
        choices=ENTROPIES,
        help="compute entropy over the values (default), or over zero versus nonzero",
    )


def add_fit_flags(parser: Parser, supports_alignment: bool = True) -> None:
    """Add the flags of `FitSettings`, including those of the entropy filter."""
    add_filter_flags(parser)
    default = f"--variance {DEFAULT_VARIANCE}, but at most {DEFAULT_MAX_COMPONENTS}"
    group = parser.add_argument_group(f"components (default: {default})")
    group.add_argument(
        "--variance",
        type=float,
        metavar="FRACTION",
        help="keep the fewest components that explain this fraction of the variance",
    )
    group.add_argument("--components", type=int, metavar="K", help="keep K components")
    group.add_argument(
        "--weighting",
        choices=WEIGHTINGS,
        help="weight the values first: tfidf to classify or cluster rows, degree to recommend "
        f"(default {FitSettings.weighting})",
    )
    if supports_alignment:
        group.add_argument(
            "--align-to",
            metavar="MODEL",
            help="rotate the scores into this saved model's coordinates, and keep its k",
        )
    group.add_argument(
        "--standardize", action="store_true", help="scale each column to unit variance first"
    )
    group.add_argument("--whiten", action="store_true", help="scale each score to unit variance")
    group.add_argument(
        "--max-restarts",
        type=int,
        metavar="N",
        help="restarts of the iterative solver before the dense solver takes over "
        f"(default {FitSettings.max_restarts})",
    )
    group.add_argument(
        "--solver",
        choices=SOLVERS,
        help="the eigensolver of PCA (default auto: the fastest that fits in --memory)",
    )
    group.add_argument(
        "--max-passes",
        type=int,
        metavar="N",
        help="passes of the distributed solver before one worker takes over "
        f"(default {FitSettings.max_passes})",
    )


def add_switch_pair(group: Any, name: str, true_help: str, false_help: str) -> None:
    """Add one flag that sets `name` to True, and one that sets it to False."""
    pair = group.add_mutually_exclusive_group()
    for value, help_text in ((True, true_help), (False, false_help)):
        flag = format_flag(name, value)
        pair.add_argument(flag, dest=name, action="store_const", const=value, help=help_text)


def _add_schema_flags(parser: Parser) -> None:
    group = parser.add_argument_group("input schema (default: inferred from a sample)")
    group.add_argument("--format", choices=get_format_names(), help="the input format")
    add_switch_pair(group, "has_id", "rows start with a row id", "rows have no leading id")
    add_switch_pair(
        group,
        "has_label",
        "rows start with a label, after the row id if there is one",
        "rows have no leading label",
    )
    group.add_argument(
        "--label-file", action="append", metavar="FILE", help="one label per line, in row order"
    )
    group.add_argument(
        "--delimiter", metavar="TEXT", help="space, tab, comma, semicolon, or characters such as ::"
    )
    group.add_argument(
        "--skip-fields", type=int, metavar="N", help="fields to skip after the row id and label"
    )
    group.add_argument(
        "--skip-lines", type=int, metavar="N", help="lines to skip at the start of each file"
    )
    group.add_argument("--encoding", metavar="NAME", help="the text encoding (default utf-8)")
    add_switch_pair(
        group, "multiline", "quoted fields may contain line breaks", "each line is one record"
    )
    add_switch_pair(
        group,
        "transpose",
        "a MatrixMarket file's columns are the rows, as in 10x files",
        "a MatrixMarket file's rows are the rows",
    )
    group.add_argument(
        "--max-rejected",
        type=float,
        metavar="FRACTION",
        help=f"fail if a larger fraction of the lines is invalid (default {MAX_REJECTED})",
    )


def _add_visit_flags(parser: Parser) -> None:
    group = parser.add_argument_group("visits and events")
    add_switch_pair(
        group, "counts", "count every occurrence of an id in a row", "count each id once per row"
    )
    add_switch_pair(group, "spmf", "-1 and -2 are SPMF separators", "-1 and -2 are ids")
    add_switch_pair(
        group,
        "zero_based",
        "ids are column indices from 0, for a model with unnamed columns",
        "ids are column indices from 1, for a model with unnamed columns",
    )
    group.add_argument(
        "--lead-delimiter",
        metavar="CHAR",
        help="the delimiter after a row id or label, if it differs from --delimiter",
    )


def _add_field_flags(parser: Parser) -> None:
    title = "input with columns (a COLUMN is a name, or a position from 1)"
    group = parser.add_argument_group(title)
    add_switch_pair(group, "header", "a header line names the columns", "there is no header line")
    group.add_argument("--decimal", metavar="MARK", help="the decimal separator: point or comma")
    group.add_argument(
        "--columns", action="append", metavar="GLOB", help="the feature columns; may be repeated"
    )
    for role, help_text in COLUMN_ROLES.items():
        group.add_argument(f"--{role}-column", metavar="COLUMN", help=help_text)
    group.add_argument(
        "--item-pattern",
        metavar="REGEX",
        help="an event's item is the first group of this; events without a match are skipped",
    )
    group.add_argument(
        "--passthrough",
        action="append",
        metavar="COLUMN",
        help="copy this column to the scores with its own type, for joins; may be repeated",
    )
