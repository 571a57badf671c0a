"""The commands, and the flags that belong to one command only."""

from beam_epca import __version__
from beam_epca.cli import flags
from beam_epca.cli.help_text import COMMAND_HELP, ROOT_HELP
from beam_epca.cli.method_flags import add_evaluate_flags, add_method_flags
from beam_epca.cli.parser import Parser
from beam_epca.method_settings import FIT_METHODS, METHODS, SELECT_METHODS, MethodSettings
from beam_epca.settings import (
    KAFKA_LATENESS_SECONDS,
    MAX_UNKNOWN,
    MAX_UNKNOWN_IN_UPDATE,
    POLL_SECONDS,
    TIME_COLUMN_LATENESS,
    SampleSettings,
    WindowSettings,
)


def create_parsers() -> tuple[Parser, dict[str, Parser]]:
    """Return the top-level parser, and the parser of each command by name."""
    root = Parser(prog="beam-epca", **ROOT_HELP.get_parser_options())
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(
        title="commands", required=True, metavar="COMMAND", prog=root.prog
    )
    for name, add_flags in COMMANDS.items():
        command_help = COMMAND_HELP[name]
        options = command_help.get_parser_options()
        add_flags(commands.add_parser(name, help=command_help.description, **options))
    return root, commands.choices


def _add_fit_command(parser: Parser) -> None:
    flags.add_job_flags(parser)
    flags.add_score_flags(parser)
    parser.add_argument("--no-scores", action="store_true", help="write only the model")
    parser.add_argument(
        "--method",
        choices=FIT_METHODS,
        help=f"the algorithm (default {MethodSettings.method}, which is E-PCA)",
    )
    flags.add_fit_flags(parser)
    add_method_flags(parser, FIT_METHODS)


def _add_project_command(parser: Parser) -> None:
    flags.add_job_flags(parser)
    flags.add_score_flags(parser)
    parser.add_argument(
        "--model", required=True, metavar="DIR/model", help="the model directory that fit wrote"
    )
    _add_max_unknown_flag(parser, MAX_UNKNOWN, "model")


def _add_update_command(parser: Parser) -> None:
    flags.add_job_flags(parser)
    flags.add_score_flags(parser)
    parser.add_argument(
        "--state", required=True, metavar="DIR", help="the directory that stores the partitions"
    )
    parser.add_argument(
        "--partition",
        required=True,
        metavar="NAME",
        help="the input's name, such as a date; it replaces a stored partition of that name, and "
        "the run writes to OUTPUT/NAME",
    )
    parser.add_argument(
        "--keep-last", type=int, metavar="N", help="fit on only the last N partitions, by name"
    )
    parser.add_argument(
        "--prune", action="store_true", help="delete the partitions that --keep-last excludes"
    )
    flags.add_switch_pair(
        parser,
        "merge_users",
        "event logs: fit and score one row per user over all retained partitions, and store "
        "user ids (the default for a new state)",
        "event logs: fit one row per user and partition, and score only the new partition",
    )
    parser.add_argument("--rebase", action="store_true", help="do not align to the previous model")
    _add_max_unknown_flag(parser, MAX_UNKNOWN_IN_UPDATE, "state")
    parser.add_argument(
        "--no-scores", action="store_true", help="store and refit, but write no scores"
    )
    flags.add_fit_flags(parser)
    group = parser.add_argument_group(
        "the filter, components, score columns and --keep-last carry over from the previous run"
    )
    group.add_argument(
        "--reset-settings", action="store_true", help="use their defaults, unless they are given"
    )
    for name in ("standardize", "whiten", "flat", "reconstruction_error"):
        group.add_argument(
            flags.format_flag(name, False),
            dest=name,
            action="store_false",
            help=f"turn {flags.format_flag(name)} off",
        )
        # None means that neither flag was given.
        parser.set_defaults(**{name: None})


def _add_max_unknown_flag(parser: Parser, default: float, id_source: str) -> None:
    parser.add_argument(
        "--max-unknown",
        type=float,
        default=default,
        metavar="FRACTION",
        help=f"fail if a larger fraction of the visits is to ids that are not in the {id_source} "
        "(default %(default)s)",
    )


def _add_stream_command(parser: Parser) -> None:
    sources = "directories or globs to watch, pubsub://projects/... or kafka://HOST:PORT/TOPIC"
    flags.add_job_flags(parser, sources)
    flags.add_score_flags(parser)
    group = parser.add_argument_group("streaming (a DURATION is like 30s, 5m, 1h or 1d)")
    group.add_argument(
        "--model",
        metavar="DIR/model",
        help="score with the newest model at this path or glob (default: fit each window)",
    )
    group.add_argument(
        "--window", metavar="DURATION", help=f"the window size (default {WindowSettings.window})"
    )
    group.add_argument(
        "--every", metavar="DURATION", help="the period of sliding windows (default: fixed windows)"
    )
    group.add_argument(
        "--allowed-lateness",
        metavar="DURATION",
        help="how long a window stays open after its end "
        f"(default 0; {KAFKA_LATENESS_SECONDS}s for Kafka; "
        f"{TIME_COLUMN_LATENESS} with --time-column)",
    )
    group.add_argument(
        "--poll",
        default=POLL_SECONDS,
        metavar="DURATION",
        help="the interval between checks for new files and a newer model (default %(default)gs)",
    )
    group.add_argument(
        "--kafka-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a property of the Kafka consumer; may be repeated",
    )
    flags.add_fit_flags(parser)


def _add_select_command(parser: Parser) -> None:
    flags.add_job_flags(parser)
    parser.add_argument(
        "--method", required=True, choices=SELECT_METHODS, help="the selection criterion"
    )
    parser.add_argument(
        "--no-rows",
        dest="no_scores",
        action="store_true",
        help="write only the selection, not the reduced rows",
    )
    flags.add_filter_flags(parser)
    add_method_flags(parser, SELECT_METHODS)


def _add_evaluate_command(parser: Parser) -> None:
    flags.add_job_flags(parser)
    add_evaluate_flags(parser)
    flags.add_fit_flags(parser, supports_alignment=False)
    add_method_flags(parser, tuple(METHODS))


def _add_report_command(parser: Parser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the --output of any other command")
    parser.add_argument(
        "--names", metavar="FILE", help="a CSV or TSV file with an id and its name on each line"
    )
    parser.add_argument("--encoding", metavar="NAME", help="that file's encoding (default utf-8)")


def _add_sample_command(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="the file to write")
    descriptions = {
        "rows": "the number of rows",
        "sites": "the number of possible ids",
        "seed": "the random seed",
    }
    for name, description in descriptions.items():
        help_text = f"{description} (default {getattr(SampleSettings, name)})"
        parser.add_argument(f"--{name}", type=int, metavar="N", help=help_text)


# The function that adds the flags of each command.
COMMANDS = {
    "fit": _add_fit_command,
    "project": _add_project_command,
    "update": _add_update_command,
    "stream": _add_stream_command,
    "select": _add_select_command,
    "evaluate": _add_evaluate_command,
    "report": _add_report_command,
    "sample": _add_sample_command,
}
