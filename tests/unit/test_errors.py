"""One structured error, spelled for each kind of caller."""

import pickle

import pytest

from beam_epca.errors import InputError, Message, Setting, SettingStyle


@pytest.mark.parametrize(
    "setting, keyword_text, flag_text",
    [
        (Setting("min_count"), "min_count", "--min-count"),
        (Setting("methods"), "methods", "--method"),
        (Setting("skip_fields", 0), "skip_fields=0", "--skip-fields 0"),
        (Setting("skip_fields", 1), "skip_fields=1", "--skip-fields 1"),
        (Setting("format", "table"), "format='table'", "--format table"),
        (Setting("id_column", "user id"), "id_column='user id'", "--id-column 'user id'"),
        (Setting("has_label", True), "has_label=True", "--has-label"),
        (Setting("has_label", False), "has_label=False", "--no-label"),
        (Setting("header", False), "header=False", "--no-header"),
        (Setting("zero_based", False), "zero_based=False", "--one-based"),
    ],
)
def test_setting_is_spelled_as_each_caller_types_it(setting, keyword_text, flag_text):
    assert setting.format(SettingStyle.KEYWORD) == keyword_text
    assert setting.format(SettingStyle.FLAG) == flag_text


def test_user_text_is_never_rewritten():
    error = InputError("--min-count/{max_columns}.txt: lower ", Message(Setting("min_count")))
    assert str(error) == "--min-count/{max_columns}.txt: lower min_count"
    flag_text = error.message.format(SettingStyle.FLAG)
    assert flag_text == "--min-count/{max_columns}.txt: lower --min-count"


def test_pickled_error_keeps_its_settings():
    error = InputError("pass ", Message.join(" or ", [Setting("top", 5), Setting("memory")]))
    unpickled = pickle.loads(pickle.dumps(error))
    assert str(unpickled) == "pass top=5 or memory"
    assert unpickled.settings == ["top", "memory"]
