"""`create_option_parser`, against `PipelineOptions`."""

import pytest
from apache_beam.options.pipeline_options import PipelineOptions

from beam_epca.beam_compat.option_parser import create_option_parser
from beam_epca.cli.parser import Parser
from beam_epca.errors import InputError
from beam_epca.transforms.options import TuningOptions


@pytest.fixture(scope="module")
def parser():
    return create_option_parser(Parser, prog="beam-epca")


def test_parser_has_every_pipeline_option():
    # Importing a module may register options, so create the parser after all imports.
    actual = {action.dest for action in create_option_parser(Parser)._actions}
    assert actual == set(PipelineOptions([]).get_all_options())


def test_parser_returns_the_same_values_as_beam(parser):
    argv = [
        "--runner=FlinkRunner",
        "--direct_num_workers=3",
        "--streaming",
        "--experiments=a",
        "--experiments=b",
        "--epca_block_bytes=300",
    ]
    expected = TuningOptions(argv).get_all_options(drop_default=True)
    actual = vars(parser.parse_args(argv))
    assert len(expected) == 5
    assert actual == expected


def test_parser_supports_value_provider_options():
    parser = create_option_parser(Parser)
    parser.add_value_provider_argument("--template_parameter", type=int)
    assert parser.parse_args(["--template_parameter=3"]).template_parameter.get() == 3


@pytest.mark.parametrize("flag", ["--temp_locatoin=temp", "--temp_loc=temp"])
def test_parser_does_not_accept_typo_or_abbreviation(parser, flag):
    options, remaining = parser.parse_known_args([flag])
    assert (vars(options), remaining) == ({}, [flag])


def test_parser_class_reports_invalid_value(parser):
    with pytest.raises(InputError, match=r"--direct_num_workers.*'many'.*beam-epca --help"):
        parser.parse_args(["--direct_num_workers=many"])


def test_parser_leaves_help_to_the_command(parser):
    assert "--help" not in parser.flags
