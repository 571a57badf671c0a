"""Parsing a command line into the command's arguments and Beam's pipeline options."""

from argparse import Namespace
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, TypeVar

from beam_epca.cli.commands import create_parsers
from beam_epca.cli.parser import Parser

SettingsT = TypeVar("SettingsT")


def parse_command_line(argv: list[str]) -> tuple[Namespace, dict[str, Any]]:
    """Return the command's arguments, and the pipeline options that `argv` sets.

    A flag may be spelled with `-` or `_`, and a switch may be given as `--flat=true`.

    Raises:
        InputError: If the command or a flag is unknown, or a value has the wrong type.
    """
    root_parser, command_parsers = create_parsers()
    if not argv or argv[0] not in command_parsers:
        # This handles --help and --version, and reports a missing or unknown command.
        root_parser.parse_args(argv)
        root_parser.error("the command must be the first argument")
    command, *argv = argv
    parser = command_parsers[command]
    argv = _remove_switch_values(_normalize_spelling(argv, parser.flags), parser)
    beam_options: dict[str, Any] = {}
    beam_flags: set[str] = set()
    if parser.accepts_beam_options and _list_unknown_flags(argv, parser.flags):
        beam_options, argv, beam_flags = _extract_beam_options(argv)
    unknown_flags = _list_unknown_flags(argv, parser.flags)
    if unknown_flags:
        message = f"{unknown_flags[0]} is not a known flag"
        suggestions = get_close_matches(unknown_flags[0], parser.flags | beam_flags, 1)
        if suggestions:
            message += f" (did you mean {suggestions[0]}?)"
        parser.error(message)
    return parser.parse_intermixed_args(argv, Namespace(command=command)), beam_options


def get_keywords(arguments: Namespace, *settings_classes: Any) -> dict[str, Any]:
    """Return the fields of the dataclasses `settings_classes` that `arguments` has a value for."""
    names = [field.name for settings_class in settings_classes for field in fields(settings_class)]
    values = vars(arguments)
    return {name: values[name] for name in names if values.get(name) is not None}


def create_settings(arguments: Namespace, settings_class: type[SettingsT]) -> SettingsT:
    """Return an instance of the dataclass `settings_class` with the values of `arguments`."""
    return settings_class(**get_keywords(arguments, settings_class))


def _extract_beam_options(argv: list[str]) -> tuple[dict[str, Any], list[str], set[str]]:
    """Return the pipeline options in `argv`, the remaining arguments, and all of Beam's flags."""
    # These import Beam, which takes a second. Defining `TuningOptions` registers its flags.
    import beam_epca.transforms.options  # noqa: F401
    from beam_epca.beam_compat.option_parser import create_option_parser

    parser = create_option_parser(Parser, prog="beam-epca")
    parsed, remaining = parser.parse_known_args(_normalize_spelling(argv, parser.flags))
    return vars(parsed), remaining, parser.flags


def _split_at_separator(argv: list[str]) -> tuple[list[str], list[str]]:
    """Split `argv` before `--`, after which no argument is a flag."""
    index = argv.index("--") if "--" in argv else len(argv)
    return argv[:index], argv[index:]


def _list_unknown_flags(argv: list[str], known_flags: set[str]) -> list[str]:
    arguments, _ = _split_at_separator(argv)
    flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("--")]
    return [flag for flag in flags if flag not in known_flags]


def _remove_switch_values(argv: list[str], parser: Parser) -> list[str]:
    """Replace `--flat=true` by `--flat`, and `--has-id=false` by `--no-id`.

    A Dataflow template passes a value with every flag.
    """
    arguments, positional_arguments = _split_at_separator(argv)
    result = []
    for argument in arguments:
        flag, _, value = argument.partition("=")
        if parser.is_switch(flag) and value.lower() == "true":
            result.append(flag)
        elif parser.is_switch(flag) and value.lower() == "false":
            result += parser.list_opposite_flags(flag)
        else:
            result.append(argument)
    return result + positional_arguments


def _normalize_spelling(argv: list[str], known_flags: set[str]) -> list[str]:
    """Spell each of `known_flags` as its parser does, whether it was typed with `-` or `_`."""
    flags_by_dashed_spelling = {flag.replace("_", "-"): flag for flag in known_flags}
    arguments, positional_arguments = _split_at_separator(argv)
    result = []
    for argument in arguments:
        flag, equals_sign, value = argument.partition("=")
        if flag not in known_flags:
            flag = flags_by_dashed_spelling.get(flag.replace("_", "-"), flag)
        result.append(flag + equals_sign + value)
    return result + positional_arguments
