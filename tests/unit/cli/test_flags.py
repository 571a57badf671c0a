"""The flags of the commands, against the settings classes whose messages name them."""

from dataclasses import fields

import pytest

from beam_epca.cli.commands import COMMANDS, create_parsers
from beam_epca.errors import Setting, SettingStyle
from beam_epca.evaluation.settings import EvaluateSettings
from beam_epca.jobs.update_settings import UpdateSettings
from beam_epca.method_settings import MethodSettings
from beam_epca.settings import (
    FitSettings,
    ReadSettings,
    SampleSettings,
    ScoreSettings,
    WindowSettings,
)

_, PARSERS = create_parsers()
# The settings classes that each command builds from its flags.
SETTINGS_CLASSES = {
    "fit": [ReadSettings, FitSettings, ScoreSettings, MethodSettings],
    "project": [ReadSettings, ScoreSettings],
    "update": [ReadSettings, FitSettings, ScoreSettings, UpdateSettings],
    "stream": [ReadSettings, FitSettings, ScoreSettings, WindowSettings],
    "select": [ReadSettings, FitSettings, MethodSettings],
    "evaluate": [ReadSettings, FitSettings, MethodSettings, EvaluateSettings],
    "report": [],
    "sample": [SampleSettings],
}
# The fields of those classes for which a command has no flag.
FIELDS_WITHOUT_FLAG = {
    # The parameters of the selection methods.
    "fit": {
        "max_missing",
        "min_variance",
        "max_correlation",
        "min_correlation",
        "correlation",
        "top",
        "window_share",
        "stop_share",
    },
    # The settings of components, and the parameters of the methods that compute them.
    "select": {
        "variance",
        "components",
        "weighting",
        "standardize",
        "whiten",
        "max_restarts",
        "solver",
        "max_passes",
        "blocks",
        "shrinkage",
        "kernel",
        "gamma",
        "degree",
        "coef0",
        "landmarks",
        "seed",
    },
    # Its --method sets `methods`.
    "evaluate": {"method"},
}


def get_field_names(command):
    return {
        field.name
        for settings_class in SETTINGS_CLASSES[command]
        for field in fields(settings_class)
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_every_field_has_a_flag_or_is_a_listed_exception(command):
    destinations = {action.dest for action in PARSERS[command]._actions}
    assert get_field_names(command) - destinations == FIELDS_WITHOUT_FLAG.get(command, set())


@pytest.mark.parametrize("command", [name for name in COMMANDS if SETTINGS_CLASSES[name]])
def test_flags_are_spelled_as_messages_spell_them(command):
    field_names = get_field_names(command)
    actions = [action for action in PARSERS[command]._actions if action.dest in field_names]
    assert actions
    for action in actions:
        # `const` is the value that a switch sets, and None for a flag that takes a value.
        expected = Setting(action.dest, action.const).format(SettingStyle.FLAG)
        assert action.option_strings == [expected]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_has_help_text(command):
    assert [action.dest for action in PARSERS[command]._actions if not action.help] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_flag(command):
    parser = PARSERS[command]
    assert parser.flags <= set(parser.format_help().replace(",", " ").split())
