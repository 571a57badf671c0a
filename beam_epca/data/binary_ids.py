r"""A reversible conversion of UUIDs and binary ids to strings.

Ids of a fixed 16 bytes take the form of a UUID. Ids of variable length that are plain text remain
that text. All others are `\x` and their hexadecimal digits, as PostgreSQL exports them.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.strings import get_bytes_and_offsets, match_regex, split_at_offsets

UUID_BYTES = 16
# The indices of the hexadecimal digits that a dash precedes.
UUID_DASH_INDICES = [8, 12, 16, 20]
HEX_PREFIX = "\\x"
# Valid UTF-8 without control characters, by the byte ranges of RFC 3629. It matches bytes.
TEXT_PATTERN = (
    r"^([ -~]|[\xc2-\xdf][\x80-\xbf]"
    r"|(\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f])[\x80-\xbf]"
    r"|(\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2})*$"
)
# Text that the normalization of ids would trim or unquote, or that resembles the hexadecimal form.
IRREVERSIBLE_TEXT_PATTERN = r'^( |"|\\x)| $'


def is_binary_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is UUID, or bytes of a fixed or a variable length."""
    storage_type = _get_storage_type(data_type)
    variable_types = (pa.binary(), pa.large_binary(), pa.binary_view())
    return storage_type in variable_types or pa.types.is_fixed_size_binary(storage_type)


def format_binary_ids(ids: pa.Array) -> pa.Array:
    """Return the string of each of `ids`, whose type satisfies `is_binary_type`."""
    storage = getattr(ids, "storage", ids)
    if storage.type == pa.binary(UUID_BYTES):
        return pc.if_else(storage.is_valid(), _format_uuids(storage), None)
    values = storage.cast(pa.binary())
    is_text = np.zeros(len(values), bool)
    if not pa.types.is_fixed_size_binary(storage.type):
        is_text = match_regex(values, TEXT_PATTERN) & ~match_regex(
            values, IRREVERSIBLE_TEXT_PATTERN
        )
    is_text |= np.asarray(values.is_null())
    if not is_text.all():
        data, offsets = get_bytes_and_offsets(values)
        digits = split_at_offsets(data.tobytes().hex().encode(), 2 * offsets[1:])
        hex_strings = pc.binary_join_element_wise(HEX_PREFIX, digits, "")
        values = pc.if_else(is_text, values, hex_strings.cast(pa.binary()))
    return values.cast(pa.string())


def parse_binary_ids(strings: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Return the ids of `data_type` that `format_binary_ids` converts to `strings`.

    Raises:
        ValueError: If a string does not have the form of that type.
    """
    storage_type = _get_storage_type(data_type)
    if storage_type == pa.binary(UUID_BYTES):
        values = _decode_hex(pc.replace_substring(strings, "-", ""))
    else:
        is_hex = pc.starts_with(strings, HEX_PREFIX)
        digits = pc.if_else(is_hex, pc.utf8_slice_codeunits(strings, len(HEX_PREFIX)), None)
        values = pc.if_else(is_hex, _decode_hex(digits), strings.cast(pa.binary()))
    return values.cast(storage_type).cast(data_type)


def _get_storage_type(data_type: pa.DataType) -> pa.DataType:
    return getattr(data_type, "storage_type", data_type)


def _format_uuids(uuids: pa.Array) -> pa.Array:
    data, _ = get_bytes_and_offsets(uuids.fill_null(bytes(UUID_BYTES)).cast(pa.binary()))
    digits = np.frombuffer(data.tobytes().hex().encode(), np.uint8).reshape(-1, 2 * UUID_BYTES)
    characters = np.insert(digits, UUID_DASH_INDICES, ord("-"), axis=1)
    end_offsets = characters.shape[1] * np.arange(1, len(uuids) + 1)
    return split_at_offsets(characters.tobytes(), end_offsets)


def _decode_hex(digits: pa.Array) -> pa.Array:
    data, offsets = get_bytes_and_offsets(digits.fill_null(""))
    values = split_at_offsets(bytes.fromhex(data.tobytes().decode()), offsets[1:] // 2)
    return pc.if_else(digits.is_valid(), values.view(pa.binary()), None)
