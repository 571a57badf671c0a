"""Vectorized operations on Arrow string arrays: zero-copy splitting, search and normalization."""

import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array, iter_slices

# Includes the byte order mark and the no-break space.
WHITESPACE = " \t\r\n\ufeff\xa0"
# Replaces a delimiter inside quotes while a line is being split. It is a Unicode noncharacter.
QUOTED_DELIMITER = "\ufdd0"
# A field in double quotes, in which a literal quote is doubled.
QUOTED_FIELD_PATTERN = '^"([^"]|"")*"$'
# Text is scanned in chunks of this size, which stay in the CPU cache.
SCAN_BYTES = 2**18
MAX_ASCII_BYTE = 127


def split_at_offsets(data: bytes | memoryview, end_offsets: Array) -> pa.Array:
    """Return the consecutive strings that end at `end_offsets` in `data`, without copying it."""
    offsets = np.zeros(len(end_offsets) + 1, np.int32)
    offsets[1:] = end_offsets
    return pa.StringArray.from_buffers(len(end_offsets), pa.py_buffer(offsets), pa.py_buffer(data))


def get_bytes_and_offsets(strings: pa.Array) -> tuple[Array, Array]:
    """Return a uint8 view of the concatenated `strings`, and their offsets in it.

    The offsets have shape (len(strings) + 1,). String i is `data[offsets[i] : offsets[i + 1]]`.
    """
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(
        offset_buffer, np.int32, count=len(strings) + 1, offset=np.int32().itemsize * strings.offset
    )
    data = np.frombuffer(data_buffer or b"", np.uint8)
    return data[offsets[0] : offsets[-1]], offsets - offsets[0]


def contains_any(strings: pa.Array, substrings: str | list[str]) -> bool:
    """Return whether any of `substrings` occurs in the concatenation of `strings`.

    This scan runs at memory speed, so callers use it to skip slower steps on clean input. A match
    may cross the boundary between two strings.

    Args:
        strings: The strings to search.
        substrings: A list of substrings, or a string of single characters.
    """
    data = get_bytes_and_offsets(strings)[0]
    patterns = [substring.encode() for substring in substrings]
    overlap = max(map(len, patterns), default=0)
    for chunk_slice in iter_slices(len(data), SCAN_BYTES):
        chunk = data[chunk_slice.start : chunk_slice.stop + overlap].tobytes()
        # The search for a single byte is much faster, and usually fails.
        if any(pattern[:1] in chunk and pattern in chunk for pattern in patterns):
            return True
    return False


def find_bytes(data: Array, predicate: Callable[[Array], Array]) -> Array:
    """Return the indices of the bytes of `data` for which the vectorized `predicate` is true."""
    indices = [np.zeros(0, np.intp)]
    for chunk_slice in iter_slices(len(data), SCAN_BYTES):
        indices.append(np.flatnonzero(predicate(data[chunk_slice])) + chunk_slice.start)
    return np.concatenate(indices)


def match_regex(strings: pa.Array, pattern: str) -> Array:
    """Return a mask of the strings that contain a match of the RE2 `pattern`. Nulls are false."""
    return np.asarray(pc.match_substring_regex(strings, pattern).fill_null(False))


def is_in(strings: pa.Array, values: list[str | None]) -> Array:
    """Return a mask of the strings that equal one of `values`. None matches a null."""
    return np.asarray(pc.is_in(strings, pa.array(values, pa.string())))


def set_null_where(mask: Array, strings: pa.Array) -> pa.Array:
    """Return `strings` with null wherever `mask` is true."""
    return pc.if_else(mask, None, strings) if mask.any() else strings


def normalize_unicode(strings: pa.Array) -> pa.Array:
    """Return `strings` in NFC form. Up to pyarrow 24, `utf8_normalize` gives NFD instead."""
    data = get_bytes_and_offsets(strings)[0]
    if _is_ascii(data) or unicodedata.is_normalized("NFC", data.tobytes().decode()):
        return strings
    encoded = strings.dictionary_encode()
    normalized = map(partial(unicodedata.normalize, "NFC"), encoded.dictionary.to_pylist())
    return pa.array(normalized, pa.string()).take(encoded.indices)


def normalize_strings(fields: pa.Array, delimiter: str = "") -> pa.Array:
    """Return `fields` trimmed, unquoted and in NFC form, with null for each empty result.

    Args:
        fields: The strings to normalize.
        delimiter: The delimiter that the fields were split at. It is trimmed like whitespace, and
            replaces `QUOTED_DELIMITER` inside quotes.
    """
    if not _is_ascii(get_bytes_and_offsets(fields)[0]):
        fields = pc.replace_substring(normalize_unicode(fields), "\xa0", " ")
    if contains_any(fields, WHITESPACE + delimiter):
        fields = pc.utf8_trim(fields, WHITESPACE + delimiter)
    if contains_any(fields, '"'):
        unquoted = pc.utf8_slice_codeunits(fields, 1, -1)
        unquoted = pc.replace_substring(unquoted, '""', '"')
        unquoted = pc.replace_substring(unquoted, QUOTED_DELIMITER, delimiter)
        unquoted = pc.utf8_trim(unquoted, WHITESPACE)
        fields = pc.if_else(match_regex(fields, QUOTED_FIELD_PATTERN), unquoted, fields)
    is_empty = np.diff(get_bytes_and_offsets(fields)[1]) == 0
    return set_null_where(is_empty, fields)


def to_strings(values: pa.Array) -> pa.Array:
    """Convert numbers, times or text to strings. 101.0 becomes "101", and NaN becomes null."""
    if pa.types.is_decimal(values.type):
        # Arrow formats a decimal integer as "101.00", and zero as "0E-10".
        return pc.replace_substring_regex(values.cast(pa.string()), r"\.0+$|^(0)E-\d+$", r"\1")
    if not pa.types.is_floating(values.type):
        return values.cast(pa.string())
    values = pc.if_else(pc.is_nan(values), None, values.cast(pa.float64()))
    is_int64 = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
    integer_strings = values.cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(is_int64, integer_strings, values.cast(pa.string()))


def _is_ascii(data: Array) -> bool:
    return bool(data.max(initial=0) <= MAX_ASCII_BYTE)
