"""MatrixMarket files, compared with what SciPy wrote."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from beam_epca import InputError
from tests.support.containers import MATRIX, format_matrix_market
from tests.support.reading import parse_files
from tests.support.reference import write_lines

LINES = format_matrix_market(MATRIX)


def to_matrix(result):
    matrix = np.zeros((len(result.entries), result.schema.vector_length))
    for row, entries in zip(matrix, result.entries, strict=True):
        row[[int(name) - 1 for name in entries]] = list(entries.values())
    return matrix


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("form", ["real", "integer", "pattern", "array"])
def test_matrix_equals_the_written_one(form, symmetry):
    random = np.random.default_rng(0)
    matrix = random.integers(1, 9, (12, 12)) * (random.random((12, 12)) < 0.3)
    matrix[[0, 5, 11]] = 0
    matrix[:, [0, 5, 11]] = 0
    matrix = {"general": matrix[:, :7], "symmetric": matrix + matrix.T}.get(
        symmetry, matrix - matrix.T
    )
    if form == "pattern":
        matrix = np.sign(
            np.tril(abs(matrix)) - np.triu(abs(matrix)) if "skew" in symmetry else matrix
        )
    elif form != "integer":
        matrix = matrix / 8
    written = matrix if form == "array" else sp.coo_array(matrix)
    scipy.io.mmwrite(
        "in.mtx", written, "a comment", None if form == "array" else form, symmetry=symmetry
    )
    for block_bytes in (16, 2**20):
        actual = parse_files("in.mtx", block_bytes)
        np.testing.assert_array_equal(to_matrix(actual), matrix)
        assert actual.lines == list(map(int, actual.ids)) == list(range(1, 13))
        np.testing.assert_array_equal(
            to_matrix(parse_files("in.mtx", block_bytes, transpose=True)), matrix.T
        )


def test_files_are_stacked():
    write_lines("in/a.mtx", LINES)
    write_lines("in/b.mtx", format_matrix_market(np.zeros((2, 9))))
    np.testing.assert_array_equal(to_matrix(parse_files("in")), np.pad(MATRIX, [(0, 2), (0, 0)]))
    write_lines("in/c.mtx", format_matrix_market(MATRIX.T))
    with pytest.raises(InputError, match=r"c\.mtx has rows of 40 values, but 9 are expected"):
        parse_files("in")


@pytest.mark.parametrize(
    ("lines", "expected_message"),
    [
        (LINES[:-1], "truncated"),
        ([*LINES, "1 1 1"], "more than the"),
        ([*LINES[:-1], "1 1 1,5"], rf"in\.mtx:{len(LINES)} '1 1 1,5'"),
        ([*LINES[:-1], "1 1.5 1"], "does not have the form"),
        ([*LINES[:-1], "1 1 nan"], "finite numbers"),
        ([*LINES[:-1], "1 1 1e31"], "beyond"),
        ([*LINES[:-1], "0 1 1"], "rows from 1 to 40"),
        ([*LINES[:-1], "1 10 1"], "columns from 1 to 9"),
        (LINES[:2], "size line"),
        ([LINES[0], "1 x 1"], "invalid MatrixMarket header"),
        ([LINES[0], f"{2**31} 1 0"], "the limit"),
        ([LINES[0].replace("real", "complex"), *LINES[1:]], "complex"),
        ([LINES[0].replace("general", "symmetric"), *LINES[1:]], "not square"),
    ],
)
def test_invalid_file_is_refused(lines, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_files(write_lines("in.mtx", lines), block_bytes=100)


@pytest.mark.parametrize(
    "settings", [{"format": "events"}, {"skip_lines": 2}, {"passthrough": "1"}]
)
def test_inapplicable_setting_is_refused(settings):
    with pytest.raises(InputError, match="does not apply to a MatrixMarket file"):
        parse_files(write_lines("in.mtx", LINES), **settings)
