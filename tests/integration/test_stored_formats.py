"""Files that a release wrote open in all later ones. Only add to `tests/stored/`; never edit it."""

import hashlib
import json
import shutil
import unicodedata
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from apache_beam.ml.transforms.base import MLTransform

from beam_epca import EPCA, InputError, Model
from beam_epca.io.model_files import FORMAT_VERSION
from tests.support.events import assert_fits_users, generate_events, to_user_frame
from tests.support.reading import collect_elements
from tests.support.reference import (
    assert_fits_table,
    assert_fits_visits,
    generate_visits,
    write_visits,
)
from tests.support.watched_stream import run_watched_stream
from tests.support.weighting import WEIGHTINGS, ReferenceModel

pytestmark = pytest.mark.usefixtures("single_worker")

STORED = Path(__file__).parents[1] / "stored"
# Each of these has what was new in that version of the model format or the state format.
FORMAT_1 = STORED / "1"
FORMAT_2 = STORED / "2"
FORMAT_3 = STORED / "3"
RELEASE = STORED / "0.2.1"
# The input of each model in RELEASE. A model's name starts with its method.
MODEL_INPUTS = {
    "pca-visits": "visits.txt",
    "pca-table": "table.csv",
    "pca-svmlight": "counts.svm",
    "pca-events": "events.csv",
    "pca-aligned": "visits-2.txt",
    "pca-estimator": "counts.svm",
    "block": "visits.txt",
    "lda": "visits.txt",
    "kernel": "table.csv",
    "entropy": "visits.txt",
    "missing": "table.csv",
    "variance": "counts.svm",
    "correlation": "table.csv",
    "target": "counts.svm",
    "window": "visits.txt",
}
STREAM_SETTINGS = {"watch": "incoming", "has_id": True, "has_label": True, "components": 2}


def read_json(path):
    return json.loads(Path(path).read_text())


def read_visits(path):
    return [line.split() for line in path.read_text().splitlines()]


def read_csv(path):
    return np.genfromtxt(path, delimiter=",", skip_header=1)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def to_dense(matrix):
    return matrix.toarray() if sp.issparse(matrix) else matrix


def assert_contains(actual, expected, key_path=""):
    """Assert that `actual` has each key and value of the JSON value `expected`, at any depth."""
    if not isinstance(expected, dict):
        assert actual == expected, key_path
        return
    for key, value in expected.items():
        assert key in actual, f"{key_path}/{key}"
        assert_contains(actual[key], value, f"{key_path}/{key}")


def copy_state(name, partition_key):
    """Copy a state of RELEASE to `state`, and return its model.

    `partition_key` is the key under which its partition must list its data: "blocks" for rows, or
    "folds" for cross-products.
    """
    shutil.copytree(RELEASE / "states" / name, "state")
    (manifest_path,) = Path("state").glob("partitions/day1/*.json")
    partition = read_json(manifest_path)["partition"]
    assert [key for key in ("blocks", "folds") if partition[key]] == [partition_key]
    (model_path,) = Path("state").glob("partitions/day1/*/model")
    return Model.load(model_path)


def get_ledger_path(input_path):
    digest = hashlib.sha256(input_path.encode()).hexdigest()[:32]
    return Path("out/_ledger", f"{digest}.json")


@pytest.fixture
def stored_window():
    """Copy the stream of RELEASE to the working directory, and return its window's directory."""
    shutil.copytree(RELEASE / "stream", ".", dirs_exist_ok=True)
    root = Path.cwd().resolve()
    for name in ("incoming/a.txt", "incoming/b.txt"):
        get_ledger_path(f"/stream/{name}").rename(get_ledger_path(f"{root}/{name}"))
    (summary_path,) = Path("out").glob("*/summary.json")
    summary_path.write_text(summary_path.read_text().replace('"/stream/', f'"{root}/'))
    return summary_path.parent


@pytest.mark.parametrize(("name", "input_name"), MODEL_INPUTS.items())
def test_transform_reproduces_released_scores(name, input_name):
    model = Model.load(RELEASE / "models" / name / "model")
    assert model.method == name.partition("-")[0]
    assert model.weighting == "none"
    actual = to_dense(model.transform(read_json(RELEASE / "inputs" / f"{input_name}.json")))
    expected = np.load(RELEASE / "models" / name / "transform.npy")
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("name", "input_name"), MODEL_INPUTS.items())
def test_project_reproduces_released_output(cli, name, input_name):
    shutil.copytree(RELEASE / "inputs", "inputs")
    cli("project", f"inputs/{input_name}", "--model", RELEASE / "models" / name / "model")
    (output_directory,) = {path.parent for path in Path("out").rglob("*.parquet")}
    # Events have no line numbers, and their row order depends on the bucket count.
    sort_keys = [("line", "ascending"), ("row_id", "ascending")]
    actual = pq.read_table(output_directory).sort_by(sort_keys)
    expected = pq.read_table(RELEASE / "models" / name / "project.parquet").sort_by(sort_keys)
    assert actual.schema == expected.schema
    assert actual.to_pydict() == expected.to_pydict()


@pytest.mark.parametrize("name", MODEL_INPUTS)
def test_save_preserves_released_model(name):
    directory = RELEASE / "models" / name / "model"
    Model.load(directory).save("saved")
    expected_metadata = read_json(directory / "model.json") | {"format_version": FORMAT_VERSION}
    assert_contains(read_json("saved/model.json"), expected_metadata)
    for file_name in ("columns.parquet", "components.parquet", "alignment.parquet"):
        expected = pq.read_table(directory / file_name)
        actual = pq.read_table(Path("saved", file_name)).select(expected.column_names)
        assert actual.schema == expected.schema
        np.testing.assert_equal(actual.to_pydict(), expected.to_pydict())


def test_estimator_loads_released_model():
    directory = RELEASE / "models/pca-estimator"
    rows = read_json(RELEASE / "inputs/counts.svm.json")
    matrix = sp.csr_array([[row.get(name, 0) for name in "123456789"] for row in rows])
    actual = EPCA.load(directory / "model").transform(matrix)
    np.testing.assert_array_equal(actual, np.load(directory / "transform.npy"))


@pytest.mark.parametrize(
    ("name", "input_name", "partition_key"),
    [
        ("visits-rows", "short-visits.txt", "blocks"),
        ("visits-cross-products", "long-visits.txt", "folds"),
    ],
)
def test_update_continues_released_visits_state(cli, name, input_name, partition_key):
    reference_model = copy_state(name, partition_key)
    new_rows = generate_visits(1, rows=40, sites=35)
    cli("update", write_visits("day2", new_rows), "--state=state", "--partition=day2")
    model = Model.load("out/day2/model")
    assert_fits_visits(model, read_visits(RELEASE / "inputs" / input_name) + new_rows, None, 2)
    assert model.coordinates == reference_model.coordinates


@pytest.mark.parametrize(
    ("name", "input_name", "partition_key"),
    [
        ("table-rows", "wide-table.csv", "blocks"),
        ("table-cross-products", "long-table.csv", "folds"),
    ],
)
def test_update_continues_released_table_state(cli, name, input_name, partition_key):
    reference_model = copy_state(name, partition_key)
    input_path = RELEASE / "inputs" / input_name
    header = input_path.read_text().splitlines()[0]
    names = header.split(",")
    stored_data = read_csv(input_path)
    assert np.isnan(stored_data).any()
    # These rows move each mean, and thereby the value that a stored missing entry is imputed with.
    new_data = np.random.default_rng(0).normal(size=(20, len(names))).round(3)
    np.savetxt("day2.csv", new_data, "%.3f", ",", header=header, comments="")
    cli("update", "day2.csv", "--state=state", "--partition=day2")
    model = Model.load("out/day2/model")
    assert_fits_table(model, np.vstack([stored_data, new_data]), names, None, 2)
    assert model.coordinates == reference_model.coordinates


def test_stream_resumes_from_released_ledger(stored_window):
    stored_files = read_files("out")
    run_watched_stream("out", window="1m", **STREAM_SETTINGS)
    shutil.rmtree("out/_ledger/leases")
    assert read_files("out") == stored_files

    window_files = read_files(stored_window)
    appended_lines = (RELEASE / "inputs/visits.txt").read_text().splitlines(keepends=True)[30:]
    with open("incoming/a.txt", "a") as file:
        file.writelines(appended_lines)
    run_watched_stream("out", window="1m", **STREAM_SETTINGS)
    assert read_files(stored_window) == window_files
    assert not Path("out/late").exists()
    (scores_directory,) = set(Path("out").glob("*/scores")) - {stored_window / "scores"}
    actual = pq.read_table(scores_directory, columns=["source", "line", "row_id"]).to_pylist()
    assert actual == [
        {"source": "incoming/a.txt", "line": 21 + index, "row_id": f"u{30 + index}"}
        for index in range(10)
    ]


@pytest.mark.usefixtures("stored_window")
def test_stream_rejects_window_that_differs_from_released_ledger():
    with pytest.raises(InputError, match="60s every 60s"):
        run_watched_stream("out", window="5m", **STREAM_SETTINGS)


def test_ml_transform_applies_released_artifacts():
    lines = (RELEASE / "ml_transform/expected.jsonl").read_text().splitlines()
    expected = {row["user"]: row for row in map(json.loads, lines)}
    rows = [{"user": user, "sites": row["sites"]} for user, row in expected.items()]
    transform = MLTransform(read_artifact_location=str(RELEASE / "ml_transform/artifacts"))
    actual = collect_elements(lambda pipeline: pipeline | beam.Create(rows) | transform)
    assert len(actual) == 40
    assert {row["user"] for row in actual} == expected.keys()
    for row in actual:
        assert row.keys() == expected[row["user"]].keys()
        assert row["embedding"] == pytest.approx(expected[row["user"]]["embedding"], abs=1e-6)


def test_update_continues_format_1_visits_state(cli):
    shutil.copytree(FORMAT_1 / "visits", "state")
    rows = read_visits(FORMAT_1 / "visits.txt")
    reference_model = Model.load(next(Path("state").glob("partitions/b/*/model")))
    assert reference_model.weighting == "none"
    assert_fits_visits(reference_model, rows, None, 2)
    expected_scores = np.loadtxt(FORMAT_1 / "scores.txt")
    np.testing.assert_allclose(reference_model.transform(rows), expected_scores, atol=1e-5)
    cli("update", write_visits("new", rows[:9]), "--state=state", "--partition=c")
    model = Model.load("out/c/model")
    assert_fits_visits(model, rows + rows[:9], None, 2)
    assert model.coordinates == reference_model.coordinates


def test_update_continues_format_1_table_state(cli):
    shutil.copytree(FORMAT_1 / "table", "state")
    cli("update", FORMAT_1 / "table.csv", "--state=state", "--partition=c")
    data = read_csv(FORMAT_1 / "table.csv")
    assert_fits_table(Model.load("out/c/model"), np.vstack([data, data]), list("abcde"), None, 2)


def test_update_continues_format_1_events_state_without_merging(cli):
    shutil.copytree(FORMAT_1 / "events", "state")
    tables = [pd.read_csv(FORMAT_1 / "events.csv"), generate_events(1)]
    tables[1].to_csv("b.csv", index=False)
    cli("update", "b.csv", "--state=state", "--partition=b")
    rows = pd.concat([to_user_frame([events]) for events in tables]).fillna(0)
    model = Model.load("out/b/model")
    assert model.settings.min_count == 2
    assert_fits_table(model, rows.to_numpy(), list(rows.columns), None, 3)


def test_update_merges_users_into_format_2_state(cli):
    # The stored files are hash buckets, so this fails if the hash of an id changes.
    shutil.copytree(FORMAT_2 / "events", "state")
    stored_events = pd.read_csv(FORMAT_2 / "events.csv")
    new_events = generate_events(1).assign(user=stored_events["user"])
    new_events.to_csv("b.csv", index=False)
    cli("update", "b.csv", "--state=state", "--partition=b", "--epca_bucket_events=200")
    assert_fits_users("out/b", to_user_frame([stored_events, new_events], "weights"), "log")


@pytest.mark.parametrize("method", ["pca", "block", "lda", "kernel", "correlation"])
def test_transform_reproduces_format_2_scores(method):
    rows = [fields[1:] for fields in read_visits(FORMAT_2 / "rows.txt")]
    directory = FORMAT_2 / "models" / method
    model = Model.load(directory)
    assert model.method == method
    assert model.weighting == "none"
    expected = np.loadtxt(directory / "expected.txt", ndmin=2)
    np.testing.assert_allclose(to_dense(model.transform(rows)), expected, atol=1e-5)


@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_format_3_model_matches_weighted_reference(weighting):
    frame = pd.read_csv(FORMAT_3 / "counts.csv")
    model = Model.load(FORMAT_3 / "models" / weighting)
    reference = ReferenceModel(frame, weighting, components=3, min_count=3)
    reference.assert_model(model)
    reference.assert_scores(model.transform(frame), frame)


def test_ml_transform_applies_format_2_artifacts():
    transform = MLTransform(read_artifact_location=str(FORMAT_2 / "artifacts"))
    rows = [{"x": 5.0, "y": 3.0}]
    actual = collect_elements(lambda pipeline: pipeline | beam.Create(rows) | transform)
    # They were fitted on (0, 0), (4, 3) and (8, 6), whose one component is (0.8, 0.6).
    assert actual == [{"x": 5, "y": 3, "scores": [pytest.approx(0.8)]}]


def test_update_matches_stored_nfd_names_to_new_input(cli, monkeypatch):
    def normalize_to_nfd(strings):
        names = [name and unicodedata.normalize("NFD", name) for name in strings.to_pylist()]
        return pa.array(names, "string")

    rows = generate_visits(0, prefix="caf\u00e9")
    flags = "--state=state", "--components=3"
    with monkeypatch.context() as patch:
        for module in ("data.strings", "jobs.partitions"):
            patch.setattr(f"beam_epca.{module}.normalize_unicode", normalize_to_nfd)
        cli("update", write_visits("day1", rows[:100]), "--partition=day1", *flags)
    assert "e\u0301" in pq.read_table("out/day1/model/columns.parquet")["name"][0].as_py()
    assert_fits_visits(Model.load("out/day1/model"), rows[:100], None, 3)
    cli("update", write_visits("day2", rows[100:]), "--partition=day2", *flags)
    assert_fits_visits(Model.load("out/day2/model"), rows, None, 3)
