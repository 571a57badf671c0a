"""The stored format of a row block."""

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp

from beam_epca.data.arrays import to_dense
from beam_epca.data.blocks import RejectedRecords, RowBlock, Rows
from beam_epca.data.schema import InputSchema
from tests.support.memory import build_block

REJECTED_KEYS = ["rejected_lines", "rejected_texts", "rejected_reasons"]


def test_stored_keys_and_values_are_stable():
    rows = Rows(
        names=pa.array(["a", "b"]),
        matrix=sp.csr_array([[0.5, 2], [0, 3]]),
        ids=pa.array(["first", "second"]),
        labels=pa.array(["yes", None]),
        line_indices=np.array([0, 2]),
    )
    rejected = RejectedRecords(np.array([1]), pa.array(["text"]), pa.array(["reason"]))
    arrays = RowBlock.from_rows(rows, rejected, InputSchema()).data.load()
    assert {key: array.tolist() for key, array in arrays.items()} == {
        "names": ["a", "b"],
        "ids": ["first", "second"],
        "labels": ["yes", None],
        "lines": [0, 2],
        "indices": [0, 1, 1],
        "ends": [0, 2, 3],
        "values": [5, 20, 30],
        "divisor": [10],
        "rejected_lines": [1],
        "rejected_texts": ["text"],
        "rejected_reasons": ["reason"],
    }


@pytest.mark.parametrize(
    ("matrix", "matrix_keys"),
    [
        (sp.csr_array(np.eye(2, dtype=bool)), ["indices"]),
        (sp.csr_array(np.ones((2, 2), bool)), ["indices", "ends"]),
        (np.array([[0.5, 2], [0, 3]]), ["values", "divisor"]),
        (np.array([[np.pi, 2], [np.nan, 3]]), ["values"]),
    ],
)
def test_default_arrays_are_omitted_and_restored(matrix, matrix_keys):
    block = build_block(matrix)
    assert list(block.data.load()) == ["names", *matrix_keys, *REJECTED_KEYS]
    rows = block.load()
    np.testing.assert_array_equal(to_dense(rows.matrix), to_dense(matrix), strict=True)
    assert rows.ids.to_pylist() == [None, None]
    assert rows.labels.to_pylist() == [None, None]
    assert rows.line_indices.tolist() == [0, 1]
