"""Parse web access logs in the common or the combined log format of Apache and nginx."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array
from beam_epca.data.blocks import RejectedRecords, Rows
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import is_in, match_regex, set_null_where
from beam_epca.io.parsers.tables import convert_table_to_rows
from beam_epca.io.parsers.validator import RowValidator

# A backslash escapes the next character.
QUOTED_TEXT = r'(?:[^"\\]|\\.)*'
QUOTED_WORD = r'(?:[^"\\ ]|\\.)*'
FIELD_PATTERNS = {
    "client": r"\S+",
    "user": r"\S+",
    "time": r"\d\d/\w{3}/\d{4}:[^\]]+",
    "method": QUOTED_WORD,
    "url": QUOTED_WORD,
    "status": r"\d{3}",
    "bytes": r"\d+|-",
    "referrer": QUOTED_TEXT,
    "agent": QUOTED_TEXT,
}
# Such as: 10.0.0.1 - ann [31/Jan/2027:23:59:00 +0100] "GET /a HTTP/1.1" 200 512
# A request may be malformed, as in "-". The next byte always selects one alternative, which lets
# RE2 use its one-pass engine for up to four groups.
COMMON_TEMPLATE = (
    r'^[ \t]*{client} \S+ {user} \[{time}\] "{method}(?: {url}(?: {protocol})?)?" {status} {bytes}'
)
# The combined format continues with these fields. Any later ones are ignored.
COMBINED_TEMPLATE = COMMON_TEMPLATE + '(?: "{referrer}" "{agent}")?'
TIME_FORMAT = "%d/%b/%Y:%H:%M:%S %z"
ABSENT_VALUES: list[str | None] = ["-", "", None]
BLANK_LINE_PATTERN = r"^[\s\x{feff}]*$"


def parse_access_log(
    lines: pa.Array, schema: InputSchema, validator: RowValidator
) -> tuple[Rows, RejectedRecords]:
    """Return one row for each request. One without a user or an item is skipped and counted."""
    table, is_request = extract_log_fields(lines, schema.used_fields)
    if not is_request.all():
        validator.skip_rows(match_regex(lines, BLANK_LINE_PATTERN))
        validator.reject_rows(~is_request, "is not in the common or the combined log format")
    for name in (schema.user_column, schema.item_column):
        validator.skip_unmatched_events(np.asarray(table[name].is_null()))
    return convert_table_to_rows(table, schema, validator)


def extract_log_fields(lines: pa.Array, names: Collection[str]) -> tuple[pa.Table, Array]:
    """Return the fields `names` of each line, and a mask of the lines that are requests.

    An absent value is null, except that an absent size is 0.
    """
    groups = {
        name: f"(?P<{name}>{pattern})" if name in names else f"(?:{pattern})"
        for name, pattern in FIELD_PATTERNS.items()
    }
    template = COMBINED_TEMPLATE if "referrer" in names or "agent" in names else COMMON_TEMPLATE
    # Matching bytes is faster than matching UTF-8, and all delimiters are ASCII.
    pattern = template.format(protocol=QUOTED_TEXT, **groups)
    matches = pc.extract_regex(lines.view(pa.binary()), pattern)
    columns = {}
    for name in names:
        values = pc.struct_field(matches, name).view(pa.string())
        values = set_null_where(is_in(values, ABSENT_VALUES), values)
        if name == "time":
            values = pc.strptime(values, TIME_FORMAT, "s", error_is_null=True)
        elif name == "bytes":
            values = values.fill_null("0")
        columns[name] = values
    return pa.table(columns), np.asarray(matches.is_valid())
