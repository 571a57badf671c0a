"""Checks on the counted ids of an entire job, for misreads that no sample reveals."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import find_indices
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError
from beam_epca.statistics.columns import ColumnStatistics

# A smaller input can consist of distinct ids by chance.
MIN_CHECKED_ID_COUNT = 20
# The fraction of all visits that must be to ids that occur in more than one row.
MIN_REPEATED_VISIT_FRACTION = 0.05


def check_counted_ids(columns: ColumnStatistics, schema: InputSchema) -> None:
    """Raise `InputError` if the ids of `columns` were probably parsed incorrectly."""
    is_matrix = schema.container == "objects" and not (schema.list_column or schema.item_column)
    if schema.format in ("visits", "events") and not is_matrix:
        _check_integer_spellings(columns.names)
        _check_ids_repeat(columns, schema)


def _check_integer_spellings(names: pa.Array) -> None:
    """Raise `InputError` if an id occurs both as an integer and as a float: 101 and 101.0."""
    decimals = names.filter(pc.match_substring_regex(names, r"^-?\d+\.\d+$"))
    float_names = decimals.filter(pc.match_substring_regex(decimals, r"\.0+$"))
    # Among ids such as the versions 1.5 and 2.1, the ids 2 and 2.0 may be distinct.
    if 2 * len(float_names) <= len(decimals):
        return
    integer_names = pc.replace_substring_regex(float_names, r"\.0+$", "")
    duplicate_indices = np.flatnonzero(find_indices(integer_names, names) >= 0)
    if len(duplicate_indices):
        index = duplicate_indices[0]
        raise InputError(
            f"{len(duplicate_indices):,} ids are written both as integers and as floats, such as "
            f"{integer_names[index]} and {float_names[index]}, and each would become two columns. "
            "Use one notation in every file and partition; in pandas, use astype('Int64')"
        )


def _check_ids_repeat(columns: ColumnStatistics, schema: InputSchema) -> None:
    """Raise `InputError` if almost every selected id occurs in only one row."""
    counts = columns.counts[: columns.selected_count]
    repeated_visit_count = counts[counts > 1].sum()
    if len(counts) < MIN_CHECKED_ID_COUNT:
        return
    if repeated_visit_count < MIN_REPEATED_VISIT_FRACTION * counts.sum():
        example = columns.selected_names[int(counts.argmin())].as_py()
        raise InputError(
            f"only {np.count_nonzero(counts > 1):,} of {len(counts):,} ids occur in more than one "
            f"row, so there is no structure to find; one id is {example[:60]!r}. The input was "
            f"read as {schema.describe()}. Check that the ids are split from each other, and that "
            "they include no row id, time or value"
        )
