"""The validation of settings, and the spelling of its errors."""

import pickle
from dataclasses import FrozenInstanceError

import pytest

from beam_epca.errors import InputError, Message, Setting, SettingStyle
from beam_epca.method_settings import MethodSettings
from beam_epca.settings import FitSettings, ReadSettings, ScoreSettings, WindowSettings


@pytest.mark.parametrize(
    ("settings_type", "keywords"),
    [
        (ReadSettings, {"format": "xml"}),
        (ReadSettings, {"has_label": "no"}),
        (ReadSettings, {"lead_delimiter": "::"}),
        (ReadSettings, {"encoding": "rot13"}),
        (ReadSettings, {"skip_lines": -1}),
        (ReadSettings, {"max_rejected": 2}),
        (ReadSettings, {"label_column": "a", "label_file": "b"}),
        (FitSettings, {"min_entropy": -1}),
        (FitSettings, {"entropy_share": 0}),
        (FitSettings, {"memory": "4"}),
        (FitSettings, {"variance": 0.5, "components": 2}),
        (MethodSettings, {"gamma": 0}),
        (ScoreSettings, {"reconstruction_error": "false"}),
        (WindowSettings, {"window": "1.5s"}),
        (WindowSettings, {"window": "1m", "every": "2m"}),
        (WindowSettings, {"allowed_lateness": "soon"}),
    ],
)
def test_error_names_setting_in_style_of_caller(settings_type, keywords):
    with pytest.raises(InputError) as raised:
        settings_type(**keywords)
    assert raised.value.settings == list(keywords)
    assert "--" not in str(raised.value)
    for name in keywords:
        assert name in str(raised.value)
        assert "--" + name.replace("_", "-") in raised.value.message.format(SettingStyle.FLAG)


@pytest.mark.parametrize("keywords", [{"whiten": True}, {"components": 4}, {"variance": 0.5}])
def test_align_with_names_conflict_and_remedy(keywords):
    remedy = Message("pass ", Setting("rebase", True))
    with pytest.raises(InputError, match=r"or pass rebase=True$") as raised:
        FitSettings(**keywords).align_with(FitSettings(), 3, remedy)
    assert raised.value.settings == [*keywords, "rebase"]


def test_settings_are_immutable_values():
    settings = ReadSettings(delimiter="tab", columns=["a"], id_column=1)
    expected = ReadSettings(delimiter="\t", columns="a", id_column="1")
    assert pickle.loads(pickle.dumps(settings)) == expected
    assert hash(settings) == hash(expected)
    assert settings != ReadSettings()
    with pytest.raises(FrozenInstanceError):
        settings.delimiter = ","
