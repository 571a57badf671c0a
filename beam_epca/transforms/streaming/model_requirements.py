"""Loading a saved model only if a running stream can score its rows with it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.data.blocks import RejectedRecords, RowBlock, Rows
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError
from beam_epca.io.model_files import COLUMNS_FILE, COMPONENTS_FILE
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.method_settings import check_score_settings
from beam_epca.model import Model
from beam_epca.runtime.resources import get_memory_limit
from beam_epca.scoring import score_block
from beam_epca.settings import ScoreSettings
from beam_epca.transforms.model_io import load_model, open_model

# The fraction of the process's memory limit that the current and the new model may take together.
MAX_MEMORY_FRACTION = 0.75
BYTES_PER_MEGABYTE = 10**6


@dataclass(frozen=True)
class ExpectedInput:
    """The properties of a stream's parsed rows that each of its models must accept.

    Attributes:
        value_semantics: What a matrix entry represents.
        vector_length: The number of positional columns, or 0 if columns have names.
        column_names: The columns that are parsed, for a table with named columns. Otherwise empty.
    """

    value_semantics: str
    vector_length: int
    column_names: frozenset[str]

    @classmethod
    def from_input_spec(cls, input_spec: ModelInputSpec) -> "ExpectedInput":
        """Return the properties of rows that are parsed for the model with `input_spec`."""
        names = input_spec.column_names.to_pylist() if input_spec.has_named_table_columns else []
        schema = input_spec.schema
        return cls(schema.value_semantics, schema.vector_length, frozenset(names))

    def find_difference(self, input_spec: ModelInputSpec) -> str | None:
        """Return why the model with `input_spec` cannot score these rows, or None if it can."""
        schema = input_spec.schema
        if schema.value_semantics != self.value_semantics:
            return f"{schema.value_semantics}, not {self.value_semantics}"
        if schema.vector_length != self.vector_length:
            required_columns = _describe_columns(schema.vector_length)
            return f"{required_columns}, not {_describe_columns(self.vector_length)}"
        if input_spec.has_named_table_columns:
            new_names = set(input_spec.selected_names.to_pylist()) - self.column_names
            if new_names:
                return f"the additional column {min(new_names)!r}"
        return None


def load_usable_model(
    path: str,
    score_settings: ScoreSettings,
    expected_input: ExpectedInput | None,
    used_bytes: int = 0,
) -> tuple[Model, int]:
    """Return the model in the directory `path`, and its approximate size in memory.

    Args:
        path: The model directory.
        score_settings: The columns that the model must produce.
        expected_input: The rows that the model must accept, or None for any.
        used_bytes: The size of the model that stays in memory while this one loads.

    Raises:
        InputError: If the model is unreadable, does not meet these requirements, or is too large.
    """
    model_bytes = _estimate_model_bytes(path)
    # The operating system may kill a process that exceeds its limit, so this check comes first.
    available_bytes = int(MAX_MEMORY_FRACTION * get_memory_limit()) - used_bytes
    if model_bytes > available_bytes:
        raise InputError(
            f"the model at {path} needs {model_bytes // BYTES_PER_MEGABYTE:,} MB of memory, and "
            f"{available_bytes // BYTES_PER_MEGABYTE:,} MB are available; use a machine with more "
            "memory, or fit fewer components"
        )
    model = load_model(path)
    check_score_settings(model.method, score_settings)
    difference = expected_input and expected_input.find_difference(model.input_spec)
    if difference:
        raise InputError(
            f"the model at {path} requires a different input schema ({difference}); restart the "
            "stream to use it"
        )
    _score_probe_row(model, score_settings)
    return model, model_bytes


def _describe_columns(vector_length: int) -> str:
    return f"vectors of {vector_length:,} values" if vector_length else "named columns"


def _estimate_model_bytes(path: str) -> int:
    """Return the uncompressed size of the model's arrays, from the Parquet footers."""
    byte_count = 0
    with open_model(path) as reader:
        for name in (COLUMNS_FILE, COMPONENTS_FILE):
            with reader.open_parquet(name) as parquet_file:
                metadata = parquet_file.metadata
                for index in range(metadata.num_row_groups):
                    byte_count += metadata.row_group(index).total_byte_size
    return byte_count


def _score_probe_row(model: Model, score_settings: ScoreSettings) -> None:
    """Use `model` as a window does, so that an inconsistent model.json raises its error now."""
    no_text = pa.nulls(1, pa.string())
    matrix = sp.csr_array(np.ones((1, 1), bool))
    rows = Rows(model.preprocessor.names[:1], matrix, no_text, no_text, np.zeros(1, np.int32))
    block = RowBlock.from_rows(rows, RejectedRecords.create_empty(), InputSchema())
    list(score_block(model, block, score_settings))
    model.build_summary()
