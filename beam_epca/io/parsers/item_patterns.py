"""Extracting the item of each event with a regular expression, such as the host of a URL."""

import re
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array
from beam_epca.data.ids import convert_ids
from beam_epca.data.strings import normalize_strings
from beam_epca.errors import InputError, Setting

# The tokens of a pattern that may contain a parenthesis: quoted text, an escape, a character class,
# and the start of an unnamed group, which is captured.
PATTERN_TOKEN = re.compile(r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|(\((?!\?))")


def check_item_pattern(pattern: str) -> None:
    """Raise `InputError` unless `pattern` is a valid RE2 pattern with a capture group."""
    setting = Setting("item_pattern", pattern)
    try:
        groups = pc.extract_regex(pa.array([""]), _name_groups(pattern))
    except pa.ArrowInvalid as error:
        raise InputError(
            setting, f" is not an RE2 pattern, which has no lookaround or backreference ({error})"
        ) from None
    if not groups.type.num_fields:
        raise InputError(setting, " has no capture group; put the item id in parentheses")


def extract_items(values: pa.Array, pattern: str) -> tuple[pa.Array, Array]:
    """Return the first group of `pattern` in each value, and a mask of the values without one.

    An empty value has a null item, but is not in the mask.
    """
    # The pattern is matched once per distinct value.
    encoded = convert_ids(values).dictionary_encode(null_encoding="encode")
    texts = normalize_strings(encoded.dictionary)
    items = normalize_strings(pc.struct_field(pc.extract_regex(texts, _name_groups(pattern)), [0]))
    is_unmatched = np.asarray(pc.and_(texts.is_valid(), items.is_null()))
    return items.take(encoded.indices), is_unmatched.take(encoded.indices)


def _name_groups(pattern: str) -> str:
    """Return `pattern` with a name for each capture group, which `extract_regex` requires."""
    group_numbers = count()

    def replace_token(token: re.Match[str]) -> str:
        return f"(?P<unnamed_group_{next(group_numbers)}>" if token[1] else token[0]

    return PATTERN_TOKEN.sub(replace_token, pattern)
