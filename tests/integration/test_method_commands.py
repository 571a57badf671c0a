"""`fit --method` and `select`, from files to a saved model that `project` applies."""

from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp

from beam_epca import (
    FitBlockPCA,
    FitKernelPCA,
    FitLDA,
    InputError,
    Model,
    ParseRows,
    Project,
    SaveModel,
    SelectColumns,
    StreamEPCA,
    WriteScores,
    local_options,
)
from beam_epca.method_settings import METHODS, SELECT_METHODS
from tests.support.blocks import fit_method
from tests.support.reading import collect_elements
from tests.support.reference import assert_same_up_to_sign, generate_matrix, write_lines
from tests.support.streams import build_test_stream, create_streaming_pipeline, read_windows

pytestmark = pytest.mark.usefixtures("single_worker")

FORMATS = ["visits", "svmlight", "events", "table", "parquet"]
DATA = generate_matrix(0, "counts", rows=60, columns=9)
# An event file cannot represent an empty row.
DATA[DATA.sum(axis=1) == 0, 8] = 1
LABELS = np.where(DATA[:, 0] + np.arange(60) % 2 > 1, 1, -1)
NAMES = [f"c{index}" for index in range(9)]
# Each row's nonzero counts, by column name.
SPARSE_ROWS = [
    {name: int(count) for name, count in zip(NAMES, row, strict=True) if count} for row in DATA
]
# Each row's values by column name, and its label as "y".
RECORDS = [
    dict(zip(NAMES, row, strict=True), y=int(label))
    for row, label in zip(DATA, LABELS, strict=True)
]


def write_input(input_format):
    """Write `DATA` and `LABELS` in `input_format`, and return the path and flags that read them."""
    labeled_rows = list(zip(LABELS, SPARSE_ROWS, strict=True))
    lines = []
    if input_format == "visits":
        for label, row in labeled_rows:
            visits = [name for name, count in row.items() for _ in range(count)]
            lines.append(f"{label} {' '.join(visits)}")
        return [write_lines("in.txt", lines), "--counts"]
    if input_format == "svmlight":
        for label, row in labeled_rows:
            entries = [f"{name}:{count}" for name, count in row.items()]
            lines.append(f"{label} {' '.join(entries)}")
        return [write_lines("in.svm", lines)]
    if input_format == "events":
        for user, (label, row) in enumerate(labeled_rows):
            lines += [f"{user},{name},{count},{label}" for name, count in row.items()]
        path = write_lines("in.log", ["user,item,weight,y", *lines])
        return [path, "--format=events", "--weight-column=weight", "--label-column=y"]
    if input_format == "parquet":
        pq.write_table(pa.Table.from_pylist(RECORDS), "in.parquet")
        return ["in.parquet", "--label-column=y", "--format=table"]
    header = ",".join(RECORDS[0])
    lines = [",".join(map(str, record.values())) for record in RECORDS]
    return [write_lines("in.csv", [header, *lines]), "--label-column=y"]


def read_output_matrix(directory, model):
    """Return the scores in `directory`, or the selected columns, in the row order of `DATA`."""
    is_selection = Path(directory, "rows").exists()
    table = pq.read_table(Path(directory, "rows" if is_selection else "scores"))
    # A row of grouped events has no line number, but its id is its index.
    rows = sorted(table.to_pylist(), key=lambda row: row["line"] or int(row["row_id"]))
    if not is_selection:
        return np.array([row["scores"] for row in rows])
    if "ids" in table.column_names:
        rows = [dict(zip(row["ids"], row["values"], strict=True)) for row in rows]
    return np.array([[row.get(name, 0) for name in model.names] for row in rows])


@pytest.mark.parametrize("input_format", FORMATS)
@pytest.mark.parametrize("method", [method for method in METHODS if method != "pca"])
@pytest.mark.slow
def test_each_method_accepts_each_format(cli, method, input_format):
    is_selection = method in SELECT_METHODS
    path, *flags = write_input(input_format)
    summary = cli("select" if is_selection else "fit", path, *flags, "--method", method).summary
    model, expected = fit_method(method, DATA, labels=LABELS)
    assert (summary["method"], summary["rows"]) == (method, 60)
    assert summary.get("selected") == (model.names if is_selection else None)
    actual = read_output_matrix("out", model)
    assert_same_up_to_sign(actual, expected)

    # Projecting needs a second job, so each method does it for only one format.
    if input_format != FORMATS[list(METHODS).index(method) % len(FORMATS)]:
        return
    assert cli("project", path, "--model=out/model", output="new").summary["rows"] == 60
    np.testing.assert_array_equal(read_output_matrix("new", model), actual)
    rows = RECORDS if input_format in ("table", "parquet") else SPARSE_ROWS
    transformed = Model.load("out/model").transform(rows)
    if sp.issparse(transformed):
        transformed = transformed.toarray()
    assert_same_up_to_sign(transformed, expected)


def test_select_writes_sparse_rows_and_a_reason_per_column(cli):
    write_lines("f", ["milk bread all", "milk bread jam all", "jam all", "all", "tea all"])
    assert "bread, jam, tea" in cli("select", "f", "--method=correlation").stdout
    rows = pq.read_table("out/rows")
    assert rows.column_names[:2] == ["ids", "row_id"]
    actual_ids = [sorted(ids) for ids in rows["ids"].to_pylist()]
    assert actual_ids == [["bread"], ["bread", "jam"], ["jam"], [], ["tea"]]
    selection = pq.read_table("out/selection")
    assert selection == Model.load("out/model").selection
    assert selection.to_pylist()[3:] == [
        {
            "name": "milk",
            "kept": False,
            "score": pytest.approx(1),
            "reason": "correlation above 0.9 with a kept column of more entropy",
            "like": "bread",
        },
        {"name": "all", "kept": False, "score": None, "reason": "constant", "like": None},
    ]
    assert cli("fit", "out/rows", output="fit").summary["columns_kept"] == 3


def test_select_preserves_missing_values_and_renames_conflicting_columns(cli):
    write_lines("f.csv", ["line,line_,x", "1.5,7,", "2.25,9,4", "0.1,8,5"])
    cli("select", "f.csv", "--method=missing", "--format=table")
    expected = {
        "line__": [1.5, 2.25, 0.1],
        "line_": [7, 9, 8],
        "x": [None, 4, 5],
        "line": [2, 3, 4],
    }
    assert pq.read_table("out/rows").select(list(expected)).to_pydict() == expected


@pytest.mark.slow
def test_previous_output_in_input_directory_is_replaced_and_not_read(cli):
    Path("data/results").mkdir(parents=True)
    (path,) = write_input("svmlight")
    Path(path).rename("data/results/a.svm")
    for arguments in [
        ["select", "--method=entropy"],
        ["select", "--method=entropy", "--no-rows"],
        ["select", "--method=entropy"],
        ["fit"],
        ["fit", "--no-scores"],
    ]:
        summary = cli(*arguments, "data", output="data").summary
        files = {str(path.relative_to("data")) for path in Path("data").rglob("*.*")}
        assert files - {"report.html"} == {"results/a.svm", "summary.json", *summary["files"]}
        assert (summary["rows"], summary["rows_rejected"]) == (60, 0)
        cli("report", "data", output=None)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("fit --blocks=3", "--blocks does not apply to --method pca"),
        ("fit --method=block --min-entropy=0.1", "--min-entropy does not apply"),
        ("fit --method=block --blocks=10", "9 columns allow up to 9 blocks"),
        ("fit --method=block --blocks=0", "--blocks must be an integer of at least 1"),
        ("fit --method=lda --whiten", "--whiten does not apply"),
        ("fit --method=lda --shrinkage=2", "--shrinkage must be a fraction from 0 to 1"),
        ("fit --method=lda --align-to=x", "--align-to does not apply"),
        ("fit --method=lda --reconstruction-error", "--reconstruction-error does not apply"),
        ("fit --method=kernel --degree=2", "does not apply to --kernel rbf"),
        ("fit --method=kernel --gamma=nan", "--gamma must be a number above 0"),
        ("fit --method=window", "invalid choice"),
        ("select", "required: --method"),
        ("select --method=variance --top=2 --min-variance=0.1", "exclude each other"),
        ("select --method=window --max-correlation=0.5", "does not apply to --method window"),
        ("select --method=variance --min-variance=0.9", "lower --min-variance"),
    ],
)
def test_invalid_method_settings_fail_without_output(cli, arguments, expected):
    assert expected in cli.expect_error(*arguments.split(), *write_input("svmlight"))
    assert list(Path("out").rglob("*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["fit --method=lda", "select --method=target"])
def test_supervised_method_rejects_unlabeled_row(cli, arguments):
    write_lines("f.csv", ["a,b,y", "1.5,2,p", "2,1,q", "3,5,", "4,4,q"])
    message = cli.expect_error(*arguments.split(), "f.csv", "--label-column=y")
    assert "a label in every row" in message


def test_models_reject_operations_that_their_method_lacks(cli):
    (path,) = write_input("svmlight")
    cli("select", path, "--method=entropy", output="selected")
    cli("fit", path, "--method=lda", output="lda")
    assert "remove --flat" in cli.expect_error("project", path, "--model=selected/model", "--flat")
    assert "only pca" in cli.expect_error("fit", path, "--align-to=lda/model")
    with pytest.raises(InputError, match="has no inverse"):
        Model.load("lda/model").inverse_transform([[1.0]])
    with pytest.raises(InputError, match="has no components"):
        _ = Model.load("selected/model").components


def test_block_pca_whitens_and_reconstructs(cli):
    flags = ["--method=block", "--blocks=2", "--components=2", "--whiten", "--reconstruction-error"]
    result = cli("fit", *write_input("svmlight"), *flags)
    np.testing.assert_allclose(result.scores.std(axis=0, ddof=1), np.ones(4), rtol=1e-5)
    model = Model.load("out/model")
    column_indices = [NAMES.index(name) for name in model.names]
    residuals = DATA[:, column_indices] - model.inverse_transform(result.scores)
    expected_errors = (residuals**2).sum(axis=1)
    np.testing.assert_allclose(result.table["reconstruction_error"], expected_errors, atol=1e-4)


@pytest.mark.parametrize(
    ("method", "create_transform"),
    [
        ("block", lambda: FitBlockPCA(label_column="y")),
        ("lda", lambda: FitLDA(label_column="y")),
        ("kernel", lambda: FitKernelPCA(label_column="y")),
        ("target", lambda: SelectColumns("target", label_column="y")),
    ],
)
@pytest.mark.slow
def test_windowed_fit_skips_windows_that_cannot_be_fitted(method, create_transform):
    timed_records = [(record, 0) for record in RECORDS]
    # The second window has a single row.
    timed_records.append((RECORDS[0], 60))
    if method in ("lda", "target"):
        # The third window has unlabeled rows.
        timed_records += [(record | {"y": None}, 120) for record in RECORDS[:9]]
        timed_records += [(record, 120) for record in RECORDS[:9]]

    def build_models(pipeline):
        return (
            pipeline
            | beam.Create(timed_records)
            | beam.MapTuple(lambda record, time: beam.window.TimestampedValue(record, time))
            | beam.WindowInto(beam.window.FixedWindows(60))
            | create_transform()
        )

    (model,) = collect_elements(build_models)
    _, expected = fit_method(method, DATA, labels=LABELS)
    assert_same_up_to_sign(model.transform(RECORDS), expected)


def test_selection_model_projects_in_batch_and_streaming_pipelines():
    with beam.Pipeline(options=local_options()) as pipeline:
        rows = pipeline | beam.Create([["a", "b"], ["a", "b", "c"], ["c"], ["d"]]) | ParseRows()
        model = rows | SelectColumns("correlation")
        model | SaveModel("model")
        rows | Project(model) | WriteScores("selected")
    actual_ids = sorted(sorted(ids) for ids in pq.read_table("selected")["ids"].to_pylist())
    assert actual_ids == [["a"], ["a", "c"], ["c"], ["d"]]

    with create_streaming_pipeline() as pipeline:
        pipeline | build_test_stream([(0, "b d new")]) | StreamEPCA("out", "model")
    ((window_directory, summary),) = read_windows().values()
    assert (summary["rows"], summary["visits_unknown"]) == (1, 1)
    assert pq.read_table(window_directory / "rows")["ids"].to_pylist() == [["d"]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("fit --method=block --blocks=1", "Component 1"),
        ("fit --method=block --blocks=3", ", block 1"),
        ("fit --method=lda", "separation between labels"),
        ("fit --method=kernel", "landmark rows"),
        ("select --method=window", "By regression"),
        ("evaluate --sweep-variance=0.5,0.9 --sweep-entropy=9", "pca --variance 0.5"),
    ],
)
@pytest.mark.slow
def test_report_describes_each_method(cli, arguments, expected):
    cli(*arguments.split(), *write_input("svmlight"))
    assert cli("report", "out", output=None).stdout == "Wrote out/report.html\n"
    assert expected in Path("out/report.html").read_text("utf-8")
