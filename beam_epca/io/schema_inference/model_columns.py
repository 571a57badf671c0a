"""Matching input columns to a model's, without shifting them or confusing vectors with ids.

A model is positional if `schema.vector_length` is set: it was fitted on rows without column names,
and its columns are "1", "2" and so on. Any other model identifies its columns only by name.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import find_indices
from beam_epca.data.blocks import Rows
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import is_in
from beam_epca.errors import InputError, Setting
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.settings import ReadSettings

# The index 0 proves a shifted index base if it occurs in this number and this fraction of the
# sampled rows, and the model's input would have had it in `MIN_EXPECTED_ZERO_COUNT` rows.
MIN_INDEX_ZERO_COUNT = 2
MIN_INDEX_ZERO_FRACTION = 0.01
MIN_EXPECTED_ZERO_COUNT = 10
AMBIGUOUS_INDICES = (
    "the model was fitted on columns without names, and these ids could be column indices that "
    "start at 0 or at 1"
)
UNNAMED_VALUES = (
    "the model's columns have names, and these rows are vectors without names. Columns are matched "
    "by name, so pass a table with a header, dicts or lists of ids; for a matrix, use "
    "EPCA.load(path, names=...)"
)


def check_vector_length(vector_length: int, model_schema: InputSchema) -> None:
    """Raise `InputError` unless the model takes vectors of `vector_length` values."""
    if not model_schema.vector_length:
        raise InputError(UNNAMED_VALUES)
    if vector_length != model_schema.vector_length:
        raise InputError(
            f"the model was fitted on rows of {model_schema.vector_length:,} values, and these "
            f"have {vector_length:,}. If the difference is a row id or a label, pass ",
            Setting("has_id", True),
            " or ",
            Setting("has_id", False),
            ", and ",
            Setting("has_label", True),
            " or ",
            Setting("has_label", False),
        )


def check_default_labels(names: pa.Array, model_spec: ModelInputSpec) -> None:
    """Raise `InputError` if `names` are 0, 1, 2... and a model with named columns has no "0".

    pandas gives those labels to unnamed columns, so matching by name would shift them by one.
    """
    if len(names) < 2 or names[0].as_py() != "0" or not _lacks_column_zero(model_spec):
        return
    if names.equals(pa.array(np.arange(len(names))).cast(pa.string())):
        raise InputError(
            f"the columns are labeled 0 to {len(names) - 1}, like an array without names, and the "
            "model has no column 0. Label each column with its name in the model"
        )


def check_svmlight_index_base(path: str, rows: Rows, model_spec: ModelInputSpec) -> None:
    """Raise `InputError` if sampled `rows` count from 0, and the model's input counted from 1."""
    has_named_indices = (
        model_spec.schema.format == "svmlight" and not model_spec.schema.vector_length
    )
    if not has_named_indices or not _lacks_column_zero(model_spec):
        return
    row_count = len(rows.line_indices)
    zero_count = rows.count_nonzero()[is_in(rows.names, ["0"])].sum()
    zero_fraction = zero_count / max(row_count, 1)
    # A rare column may be new, and a small fit may have missed even a frequent one.
    is_frequent = zero_count >= MIN_INDEX_ZERO_COUNT and zero_fraction >= MIN_INDEX_ZERO_FRACTION
    is_unexpected = zero_fraction * model_spec.row_count >= MIN_EXPECTED_ZERO_COUNT
    if is_frequent and is_unexpected and is_in(model_spec.column_names, ["1"]).any():
        raise InputError(
            f"{zero_count:,} of {row_count:,} sampled rows of {path} have the index 0, and "
            "the model was fitted on indices from 1, so every column would be shifted. Write the "
            "file with indices from 1, as dump_svmlight_file does with zero_based=False"
        )


def _lacks_column_zero(model_spec: ModelInputSpec) -> bool:
    column_names = model_spec.column_names
    # A stream's graph carries only the number of ids, as an array of nulls.
    return column_names.type != pa.null() and not is_in(column_names, ["0"]).any()


def needs_index_base(schema: InputSchema, model_spec: ModelInputSpec | None) -> bool:
    """Return whether the ids of `schema` are column indices of a positional model."""
    is_positional_model = bool(model_spec and model_spec.schema.vector_length)
    return is_positional_model and not _has_known_positions(schema)


def _has_known_positions(schema: InputSchema) -> bool:
    """Return whether the input defines the position of each value, as a Spark vector does."""
    return schema.format == "table" or (schema.format == "sparse" and schema.vector_length > 0)


def resolve_index_base(
    schema: InputSchema,
    settings: ReadSettings,
    model_spec: ModelInputSpec | None,
    sampled_ids: pa.Array | None = None,
) -> InputSchema:
    """Return `schema` with the index base that `settings` state or that `sampled_ids` prove.

    For a model with 6 columns, the id "0" proves the base 0, and the id "6" proves the base 1.

    Args:
        schema: The input schema of the new input.
        settings: The read settings, of which `zero_based` is used.
        model_spec: The input spec of the model that the rows are read for, if any.
        sampled_ids: The ids in a sample of the input, or None if there is no sample.

    Raises:
        InputError: If the base is required and unknown, or is set and does not apply.
    """
    zero_based = settings.zero_based
    if model_spec is None or not needs_index_base(schema, model_spec):
        if zero_based is not None:
            raise InputError(
                Setting("zero_based", True),
                " and ",
                Setting("zero_based", False),
                " apply only to ids that are read for a model whose columns have no names; remove "
                "the setting",
            )
        return schema
    vector_length = model_spec.schema.vector_length
    if zero_based is None and sampled_ids is not None:
        has_zero = bool(is_in(sampled_ids, ["0"]).any())
        has_last_index = bool(is_in(sampled_ids, [str(vector_length)]).any())
        if has_zero != has_last_index:
            zero_based = has_zero
    if zero_based is None:
        raise InputError(
            f"{AMBIGUOUS_INDICES}. Pass ",
            Setting("zero_based", True),
            " if the first column is 0, as scikit-learn's dump_svmlight_file writes it, or ",
            Setting("zero_based", False),
            " if it is 1",
        )
    return replace(schema, vector_length=vector_length, zero_based=zero_based)


def check_block_columns(schema: InputSchema, names: pa.Array, model_spec: ModelInputSpec) -> None:
    """Raise `InputError` if a block that was read without the model does not match its columns.

    Args:
        schema: The input schema of the block.
        names: The column names of the block.
        model_spec: The input spec of the model.
    """
    remedy = "pass like=MODEL_PATH to the reader"
    if needs_index_base(schema, model_spec) and not schema.vector_length:
        raise InputError(f"{AMBIGUOUS_INDICES}; {remedy}")
    if not _has_known_positions(schema):
        return
    if schema.vector_length:
        check_vector_length(schema.vector_length, model_spec.schema)
    elif model_spec.schema.vector_length and is_in(names, ["0"]).any():
        raise InputError(f"the model's columns start at 1, and these start at 0; {remedy}")
    else:
        check_default_labels(names, model_spec)
    if schema.format == model_spec.schema.format == "table":
        selected_names = model_spec.selected_names
        missing_indices = np.flatnonzero(find_indices(selected_names, names) < 0)
        if len(missing_indices):
            raise InputError(
                f"the input lacks {len(missing_indices):,} of the model's columns, such as "
                f"{selected_names[missing_indices[0]].as_py()!r}; columns are matched by name"
            )
