"""`parse_command_line`."""

import pytest

from beam_epca.cli.arguments import parse_command_line
from beam_epca.errors import InputError

INTEGER_TUNING_OPTIONS = ["epca_block_bytes", "epca_bucket_events", "epca_max_buckets"]


def parse_fit(*arguments):
    return parse_command_line(["fit", "--output=out", *arguments])


@pytest.mark.parametrize("name", INTEGER_TUNING_OPTIONS)
def test_tuning_option_accepts_positive_integer(name):
    _, beam_options = parse_fit(f"--{name}=1")
    assert beam_options == {name: 1}


@pytest.mark.parametrize("value", ["0", "-1", "1.5"])
@pytest.mark.parametrize("name", INTEGER_TUNING_OPTIONS)
def test_tuning_option_rejects_other_numbers(name, value):
    with pytest.raises(InputError, match=f"--{name}: must be a positive integer, not '{value}'"):
        parse_fit(f"--{name}={value}")


def test_unknown_covariance_strategy_lists_the_choices():
    with pytest.raises(InputError, match=r"--epca_covariance_strategy: invalid choice.*panels"):
        parse_fit("--epca_covariance_strategy=0")


def test_flags_accept_dashes_and_underscores():
    arguments, beam_options = parse_fit("a", "--min_count=2", "--temp-location", "temp", "b")
    assert (arguments.inputs, arguments.min_count) == (["a", "b"], 2)
    assert beam_options == {"temp_location": "temp"}


@pytest.mark.parametrize(
    ("flag", "name", "expected"),
    [
        ("--flat=true", "flat", True),
        ("--flat=False", "flat", False),
        ("--has-id=false", "has_id", False),
        ("--no-id=false", "has_id", True),
        ("--zero_based=false", "zero_based", False),
    ],
)
def test_switch_accepts_boolean_value(flag, name, expected):
    arguments, _ = parse_fit(flag)
    assert getattr(arguments, name) is expected


def test_argument_after_separator_is_an_input():
    arguments, _ = parse_fit("a", "--", "--min_count=2")
    assert (arguments.inputs, arguments.min_count) == (["a", "--min_count=2"], None)


def test_command_without_pipeline_rejects_beam_options():
    with pytest.raises(InputError, match="--runner is not a known flag"):
        parse_command_line(["report", "out", "--runner=FnApiRunner"])


@pytest.mark.parametrize(
    ("argv", "expected"), [([], "required: COMMAND"), (["fitt"], "invalid choice: 'fitt'")]
)
def test_missing_or_unknown_command_is_an_input_error(argv, expected):
    with pytest.raises(InputError, match=expected):
        parse_command_line(argv)


def test_beam_option_is_kept_when_it_equals_beam_default():
    _, beam_options = parse_fit("--direct_num_workers=1")
    assert beam_options == {"direct_num_workers": 1}


def test_mistyped_beam_flag_gets_suggestion():
    with pytest.raises(InputError, match="did you mean --temp_location"):
        parse_fit("--temp_locaton=temp")
