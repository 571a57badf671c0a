"""The usage line and the examples at the start of each --help."""

import shlex

import pytest

from beam_epca.cli.arguments import parse_command_line
from beam_epca.cli.commands import create_parsers
from beam_epca.cli.help_text import COMMAND_HELP
from tests.support.manual import is_tested_elsewhere
from tests.support.reference import generate_visits, write_lines, write_visits


@pytest.mark.parametrize("command", ["", *COMMAND_HELP])
def test_help_starts_with_usage_and_two_valid_examples(command):
    root_parser, command_parsers = create_parsers()
    lines = command_parsers.get(command, root_parser).format_help().splitlines()
    assert lines[0].startswith(f"usage: beam-epca {command}")
    assert [lines[1], lines[2], lines[5]] == ["", "examples:", ""]
    for line in lines[3:5]:
        program, *argv = shlex.split(line)
        arguments, _ = parse_command_line(argv)
        assert (program, arguments.command) == ("beam-epca", command or argv[0])


@pytest.mark.slow
def test_examples_succeed_in_order(cli):
    rows = generate_visits(0)
    for path in ("visits.txt", "new.txt"):
        write_visits(path, rows)
    clicks = (f"u{index},{item}" for index, row in enumerate(rows) for item in row)
    write_lines("clicks.csv", ["user,item", *clicks])
    write_lines("names.csv", ["s1,News"])
    for command_help in COMMAND_HELP.values():
        for argv in map(shlex.split, command_help.examples):
            if not is_tested_elsewhere(["beam-epca", *argv]):
                assert cli(*argv, output=None).stdout
