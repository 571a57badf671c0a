"""The reasons that are stored with rejected records."""

import pyarrow as pa
import pytest

from beam_epca.data.schema import InputSchema
from beam_epca.errors import SettingStyle, set_setting_style
from beam_epca.io.readers import parse_lines


@pytest.mark.parametrize(
    ("schema", "line", "keyword", "flag"),
    [
        (InputSchema(), "a\0b c\ufffd", "encoding", "--encoding"),
        (InputSchema(), "1:2 3:4", "format='svmlight'", "--format svmlight"),
        (InputSchema(delimiter=","), "a;b,c", "delimiter='comma'", "--delimiter comma"),
        (InputSchema(delimiter="|"), "1 2|c", "delimiter='|'", "--delimiter '|'"),
        (InputSchema(format="svmlight", has_label=True), "ann 1:2", "has_id=True", "--has-id"),
        (InputSchema(vector_length=3), "0 2", "zero_based=False", "--one-based"),
    ],
)
def test_reason_names_setting_in_current_style(schema, line, keyword, flag):
    for style, expected in [(SettingStyle.KEYWORD, keyword), (SettingStyle.FLAG, flag)]:
        previous_style = set_setting_style(style)
        try:
            _, rejected = parse_lines(pa.array([line + "\n"]), schema)
        finally:
            set_setting_style(previous_style)
        (reason,) = rejected.reasons.to_pylist()
        assert reason.endswith(" " + expected)
