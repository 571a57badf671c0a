"""Reading svmlight files."""

import numpy as np
import pytest

from beam_epca import InputError, Model
from tests.support.reading import read_rows
from tests.support.reference import assert_fits_table, assert_scores, write_lines

pytestmark = pytest.mark.usefixtures("single_worker")

VALID_LINES = ["1 1:2.5 3:-1"] * 200


def test_reader_accepts_all_svmlight_syntax():
    large_id = "90000000000000000000001"
    lines = [
        "Exported examples",
        "# a comment",
        "+1 qid:3 7:2.5 \t 0:-1e-3 # 9:9",
        "",
        "-1",
        "2.0 007:4 12:0  ",
        " 3:1 word:2",
        f"1,0 {large_id}:1#tight",
    ]
    actual = read_rows(write_lines("input", lines))
    assert actual.rejected == []
    assert actual.labels == ["+1", "-1", "2.0", None, "1,0"]
    assert actual.lines == [3, 5, 6, 7, 8]
    expected = [{"7": 2.5, "0": -0.001}, {}, {"7": 4}, {"3": 1, "word": 2}, {large_id: 1}]
    assert actual.entries == expected


@pytest.mark.parametrize(
    ("line", "expected_reason"),
    [
        ("one 1:2", "label"),
        ("1 2 1:2", "id:value"),
        ("1 1:2 3", "id:value"),
        ("1:2 3", "id:value"),
        ("1 1:", "id:value"),
        ("1 :2", "id:value"),
        ("1 1: 2", "id:value"),
        ("1 1:2:3", "id:value"),
        ("1 1:x", "finite"),
        ("1 1:inf", "finite"),
        ("1 1:nan", "finite"),
        ("1 1:2,5", "finite"),
        ("1 1:2 01:3", "twice"),
    ],
)
@pytest.mark.parametrize("line_index", [0, 200])
@pytest.mark.slow
def test_reader_rejects_only_the_invalid_line(line, expected_reason, line_index):
    lines = [*VALID_LINES[:line_index], line, *VALID_LINES[line_index:]]
    actual = read_rows(write_lines("input", lines))
    (rejected,) = actual.rejected
    assert (rejected["line"], rejected["text"]) == (line_index + 1, line)
    assert expected_reason in rejected["reason"]
    assert actual.entries == [{"1": 2.5, "3": -1}] * 200


def test_row_ids_require_has_id():
    path = write_lines("input", ["ann 1 4:2", "bob -1 5:1", "cy"])
    with pytest.raises(InputError, match="cannot be read"):
        read_rows(path)
    actual = read_rows(path, has_id=True)
    assert actual.ids == ["ann", "bob", "cy"]
    assert actual.labels == ["1", "-1", None]


@pytest.mark.slow
@pytest.mark.parametrize("density", [0.05, 0.9])
def test_fit_project_and_transform_give_the_same_scores(cli, density):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(300, 40)) * (rng.random((300, 40)) < density)
    records = []
    lines = []
    for row in data.tolist():
        record = {str(index): row[index] for index in rng.permutation(40) if row[index]}
        records.append(record)
        lines.append("0 " + " ".join(f"{name}:{value!r}" for name, value in record.items()))
    path = write_lines("input", lines)

    fit_run = cli("fit", path, output="fit")
    model = Model.load("fit/model")
    reordered_data = assert_fits_table(model, data, [str(index) for index in range(40)])
    assert_scores(fit_run.scores, model, reordered_data)
    assert_scores(model.transform(records), model, reordered_data)
    assert cli("project", path, "--model", "fit/model").table == fit_run.table
