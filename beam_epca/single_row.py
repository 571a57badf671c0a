"""The fast path of `Model.transform` for a single list of ids.

Online serving scores one row per call, where building Arrow arrays would dominate the latency.
"""

import re
from typing import Any

import numpy as np

from beam_epca.data.schema import InputSchema
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.projections.linear import LinearProjection

# An id that normalization does not change: printable ASCII, without spaces, quotes or a final .0
NORMALIZED_ID = re.compile(r"(?!.*\.0+$)[!#-~]+")


def supports_single_row(projection: LinearProjection, schema: InputSchema) -> bool:
    """Return whether a row's scores follow from a weighted sum of its distinct ids' loadings."""
    if schema.format == "table" or schema.counts or schema.vector_length:
        return False
    if len(projection.block_component_counts) != 1:
        return False
    preprocessor = projection.preprocessor
    return preprocessor.columns.is_binary and not preprocessor.has_float_names


def find_single_row_indices(rows: Any, preprocessor: Preprocessor) -> list[int] | None:
    """Return the selected columns' indices in a single list of ids.

    The result is None if `rows` is anything else, or needs the checks of `convert_rows`.
    """
    if type(rows) is not list or len(rows) != 1 or type(rows[0]) not in (list, tuple, set):
        return None
    row = rows[0]
    id_types = set(map(type, row))
    names = dict.fromkeys(map(str, row))
    if id_types != {str}:
        # Integers that repeat, or that are as many as the columns, may be a vector.
        columns = preprocessor.columns
        has_model_width = len(names) in (columns.selected_count, len(columns.names))
        if not id_types <= {int, np.int64} or len(names) < len(row) or has_model_width:
            return None
    index_by_name = preprocessor.index_by_name
    column_indices = []
    for name in names:
        index = index_by_name.get(name)
        if index is not None:
            column_indices.append(index)
        elif not NORMALIZED_ID.fullmatch(name):
            return None
    return column_indices
