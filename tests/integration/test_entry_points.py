"""The same rows get the same scores through every entry point, or a clear error."""

import json
from decimal import Decimal
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from apache_beam.ml.transforms.base import MLTransform
from sklearn.datasets import dump_svmlight_file

from beam_epca import (
    EPCA,
    EPCAHandler,
    EPCAScores,
    FitEPCA,
    InputError,
    Model,
    ParseVisits,
    Project,
    ReadSvmlight,
    ReadTable,
    StreamEPCA,
    load_scores,
)
from tests.support.reading import collect_elements
from tests.support.reference import (
    generate_matrix,
    generate_visits,
    to_dense_matrix,
    write_lines,
    write_visits,
)
from tests.support.streams import build_test_stream, create_streaming_pipeline, read_windows

pytestmark = pytest.mark.usefixtures("single_worker")

COMPONENT_COUNT = 3
ID_TYPES = [str, int, float, str.encode, np.int32, Decimal]


def compute_reference_scores(data):
    """Return PCA scores by a dense SVD, with each component's largest loading positive."""
    centered = data - data.mean(axis=0)
    components = np.linalg.svd(centered, full_matrices=False)[2][:COMPONENT_COUNT]
    largest_loadings = components[np.arange(COMPONENT_COUNT), np.abs(components).argmax(axis=1)]
    return centered @ components.T * np.sign(largest_loadings)


def assert_all_match(scores_by_entry_point, expected):
    for entry_point, actual in scores_by_entry_point.items():
        np.testing.assert_allclose(actual, expected, atol=2e-5, err_msg=entry_point)


def sort_by_row_id(scores, row_ids):
    return np.asarray(scores)[np.argsort(list(map(int, row_ids)))]


def run_project(elements, parse_transform=None, **settings):
    def build_pipeline(pipeline):
        rows = pipeline | beam.Create(elements)
        if parse_transform is not None:
            rows = rows | parse_transform
        return rows | Project("model", **settings)

    table = pa.concat_tables(block.table for block in collect_elements(build_pipeline))
    return sort_by_row_id(table["scores"].to_pylist(), table["row_id"].to_pylist())


def run_project_command(cli, path, *flags):
    cli("project", path, "--model=model", *flags, output="projected")
    scores = load_scores("projected")
    return scores.matrix if scores.ids[0] is None else sort_by_row_id(scores.matrix, scores.ids)


def run_stream(messages, output_directory, **settings):
    with create_streaming_pipeline() as pipeline:
        # Several bundles, one of a single message, since each bundle is converted separately.
        bundles = [[(0, message) for message in part] for part in (messages[:1], messages[1:])]
        pipeline | build_test_stream(*bundles) | StreamEPCA(output_directory, "model", **settings)
    ((window_directory, summary),) = read_windows(output_directory).values()
    assert summary["rows_rejected"] == 0
    scores = load_scores(window_directory)
    return sort_by_row_id(scores.matrix, scores.ids)


def run_inference(rows):
    handler = EPCAHandler("model")
    return [
        prediction.inference for prediction in handler.run_inference(rows, handler.load_model())
    ]


def run_ml_transform(records, column):
    transform = MLTransform(
        write_artifact_location="artifacts",
        transforms=[EPCAScores(column, components=COMPONENT_COUNT)],
    )
    results = collect_elements(lambda pipeline: pipeline | beam.Create(records) | transform)
    return sort_by_row_id([row["scores"] for row in results], [row["user"] for row in results])


def write_parquet(path, columns):
    pq.write_table(pa.table(columns), path)
    return path


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_lists_of_ids_get_the_same_scores_at_every_entry_point(cli, seed):
    random = np.random.default_rng(seed)
    rows = generate_visits(seed, int(random.integers(40, 90)), 25, prefix="")
    names = sorted({name for row in rows for name in row})
    data = to_dense_matrix(rows, names)
    fit_run = cli("fit", write_visits("visits.txt", rows), "--components", COMPONENT_COUNT)
    Model.load("out/model").save("model")
    model = Model.load("model")
    scores = {"fit": fit_run.scores, "project": run_project_command(cli, "visits.txt")}

    for id_type in ID_TYPES:
        lists = [list(map(id_type, row)) for row in rows]
        labels = list(map(id_type, names))
        containers = {
            "lists": lists,
            "sets": list(map(frozenset, lists)),
            "iterators": map(iter, lists),
            "arrays": list(map(np.array, lists)),
            "weight dicts": [dict.fromkeys(row, 1) for row in lists],
            "records": [{"user": "ann", "sites": row} for row in lists],
            "Beam rows": [beam.Row(user=7, sites=row) for row in lists],
            "Arrow array": pa.array(lists),
            "Arrow table": pa.table({"sites": lists}),
            "pandas Series": pd.Series(lists),
            "pandas lists": pd.DataFrame({"sites": lists}),
            "pandas indicators": pd.DataFrame(data, columns=labels),
            "pandas sparse": pd.DataFrame(data, columns=labels).astype(pd.SparseDtype(float, 0)),
            "pandas rows": [row for _, row in pd.DataFrame(data, columns=labels).iterrows()],
            "Polars Series": pl.from_arrow(pa.array(lists)),
            "Polars table": pl.from_arrow(pa.table({"sites": lists})),
        }
        for container_name, container in containers.items():
            scores[f"{container_name} of {id_type}"] = model.transform(container)
        scores[f"single rows of {id_type}"] = [model.transform([row])[0] for row in lists]
        scores[f"RunInference of {id_type}"] = run_inference(lists)
        estimator = EPCA(COMPONENT_COUNT, names=labels)
        scores[f"EPCA.fit of {id_type}"] = estimator.fit_transform(sp.csr_array(data))
        scores[f"EPCA.load of {id_type}"] = EPCA.load("model", labels).transform(data)

    mixed = [[ID_TYPES[random.integers(4)](name) for name in row] for row in rows]
    records = [{"user": index, "sites": row} for index, row in enumerate(mixed)]
    lines = [f"{index} {' '.join(row)}" for index, row in enumerate(rows)]
    events = [(index, float(name)) for index, row in enumerate(rows) for name in row]
    write_lines("events.csv", ["user,item", *(f"{user},{item}" for user, item in events)])
    floats = [list(map(float, row)) for row in rows]
    messages = [json.dumps({"user": index, "sites": row}) for index, row in enumerate(floats)]
    scores |= {
        "mixed ids": model.transform(mixed),
        "Project": run_project(records, id_column="user"),
        "ParseVisits": run_project(lines, ParseVisits(has_id=True)),
        "Parquet": run_project_command(cli, write_parquet("lists", {"sites": floats})),
        "events": run_project_command(cli, "events.csv", "--format=events", "--delimiter=comma"),
        "stream of lines": run_stream(lines, "lines", has_id=True),
        "stream of JSON": run_stream(messages, "json", id_column="user"),
        "MLTransform": run_ml_transform(records, "sites"),
    }
    assert_all_match(scores, compute_reference_scores(data))


@pytest.mark.parametrize(
    ("data_type", "fit_container"),
    [("visits", sp.csr_array), ("counts", sp.csr_array), ("counts", np.array)],
)
@pytest.mark.slow
def test_vectors_get_the_same_scores_at_every_entry_point(cli, data_type, fit_container):
    data = generate_matrix(len(data_type), data_type, rows=50, columns=9)
    estimator = EPCA(COMPONENT_COUNT)
    scores = {"EPCA.fit": estimator.fit_transform(fit_container(data))}
    estimator.save("model")
    model = Model.load("model")
    frame = pd.DataFrame(data)
    matrices = {
        "floats": data,
        "integers": data.astype(int),
        "lists": data.astype(int).tolist(),
        "CSR": sp.csr_matrix(data),
        "COO": sp.coo_array(data),
        "pandas": frame,
        "pandas reversed": frame.iloc[:, ::-1],
        "Polars": pl.DataFrame(data, schema=list("123456789")),
    }
    for name, matrix in matrices.items():
        if name != "pandas reversed":
            scores[f"EPCA.transform of {name}"] = EPCA.load("model").transform(matrix)
        scores[name] = model.transform(matrix)
    scores["EPCA.transform of reordered pandas"] = estimator.transform(frame.iloc[:, ::-1])
    scores["single rows"] = [model.transform([row])[0] for row in data.astype(int).tolist()]
    scores["sparse rows"] = run_inference(list(sp.csr_matrix(data)))
    scores["Arrow"] = model.transform(pa.table({"vector": data.tolist()}))

    records = [{"user": index, "vector": row} for index, row in enumerate(data.tolist())]
    frame.to_csv("table.csv", index=False)
    scores |= {
        "Project": run_project([beam.Row(**record) for record in records], id_column="user"),
        "stream": run_stream(list(map(json.dumps, records)), "json", id_column="user"),
        "Parquet": run_project_command(
            cli, write_parquet("vectors", {"x": data.astype(int).tolist()})
        ),
        "CSV": run_project_command(cli, "table.csv", "--format=table"),
    }
    for zero_based in (True, False):
        dump_svmlight_file(data, np.ones(len(data)), "rows.svm", zero_based=zero_based)
        scores[f"svmlight, zero_based={zero_based}"] = run_project_command(cli, "rows.svm")
    assert_all_match(scores, compute_reference_scores(data))


@pytest.fixture
def positional_model():
    estimator = EPCA(2).fit(sp.csr_array(generate_matrix(0, "counts", columns=6)))
    estimator.save("model")
    return estimator.model_


@pytest.mark.parametrize(("flag", "column_index"), [("--zero-based", 2), ("--one-based", 1)])
def test_project_requires_index_base_without_evidence(cli, positional_model, flag, column_index):
    write_lines("rows.svm", ["1 2:5"])
    assert flag in cli.expect_error("project", "rows.svm", "--model=model")
    expected = positional_model.transform(5 * np.eye(6)[[column_index]])
    run = cli("project", "rows.svm", "--model=model", flag)
    np.testing.assert_allclose(run.scores, expected, atol=1e-6)
    assert ("column indices from 0" in run.stdout) == (flag == "--zero-based")


def test_project_rejects_index_of_the_other_base(cli, positional_model):
    write_lines("rows.svm", ["1 0:5 2:1"])
    assert "has the index 0" in cli.expect_error(
        "project", "rows.svm", "--model=model", "--one-based"
    )
    assert "apply only to" in cli.expect_error("fit", "rows.svm", "--zero-based")


@pytest.mark.parametrize("rows", [[{2: 1.0}], [{"0": 1.0}], [["0", "2"]], [[1, 3]], np.eye(5)])
def test_transform_rejects_ambiguous_indices_and_wrong_widths(positional_model, rows):
    with pytest.raises(InputError, match=r"start at 0 or at 1|index 0|6 values"):
        positional_model.transform(rows)


def test_project_checks_blocks_that_were_read_without_the_model(positional_model):
    write_lines("rows.svm", ["1 2:5"])
    write_lines("table.csv", ["0.5,1.5", "2.5,0.5"])
    for reader, message in (
        (ReadSvmlight("rows.svm"), "like="),
        (ReadTable("table.csv"), "6 values"),
    ):
        with pytest.raises(InputError, match=message):
            collect_elements(lambda pipeline, reader=reader: pipeline | reader | Project("model"))


@pytest.mark.parametrize("convert", [np.array, sp.csr_array, np.ndarray.tolist])
@pytest.mark.parametrize("dtype", [float, int, bool])
@pytest.mark.parametrize("row_count", [1, 20])
def test_transform_never_reads_vectors_as_ids(convert, dtype, row_count):
    data = generate_matrix(0, "visits")
    model = EPCA(2, names=range(14)).fit(sp.csr_array(data)).model_
    with pytest.raises(InputError, match="have names"):
        model.transform(convert(data[:row_count].astype(dtype)))


@pytest.fixture
def one_based_model(cli):
    """A model of svmlight with ids 1 to 6, and the dense integer matrix that it was fitted on."""
    data = np.random.default_rng(0).permutation(600).reshape(100, 6) + 1
    dump_svmlight_file(data, np.ones(len(data)), "one_based.svm", zero_based=False)
    cli("fit", "one_based.svm", "--components", COMPONENT_COUNT)
    Model.load("out/model").save("model")
    return Model.load("model"), data


def test_transform_never_reads_distinct_integers_of_the_models_width_as_ids(one_based_model):
    model, data = one_based_model
    for rows in (data, data.tolist(), data[:1].tolist()):
        with pytest.raises(InputError, match="have names"):
            model.transform(rows)


def test_columns_from_zero_are_not_matched_to_ids_from_one(cli, one_based_model):
    model, data = one_based_model
    frame = pd.DataFrame(data)
    for table in (frame, frame.astype(pd.SparseDtype(int, 0))):
        with pytest.raises(InputError, match="labeled 0 to 5"):
            model.transform(table)
    frame.to_parquet("table.parquet")
    with pytest.raises(InputError, match="labeled 0 to 5"):
        collect_elements(lambda pipeline: pipeline | ReadTable("table.parquet") | Project("model"))
    dump_svmlight_file(data, np.ones(len(data)), "zero_based.svm")
    assert "zero_based=False" in cli.expect_error(
        "project", "zero_based.svm", "--model=model", output="new"
    )

    actual = model.transform(frame.set_axis(range(1, 7), axis=1))
    np.testing.assert_allclose(actual, compute_reference_scores(data), atol=1e-2)


def test_index_zero_that_a_small_fit_missed_is_an_unknown_id(cli):
    cli("fit", write_lines("small.svm", ["1 1:2 2:1", "0 2:3", "1 1:1 3:4"]), output="fit")
    write_lines("new.svm", ["1 0:1 1:2 2:1", "0 2:3 3:1"] * 20)
    assert cli("project", "new.svm", "--model=fit/model").summary["visits_unknown"] == 20


def test_fit_does_not_read_integer_vectors_with_one_short_row_as_ids():
    rows = [*generate_matrix(0, "counts").astype(int).tolist(), [1, 2]]
    with pytest.raises(InputError, match="vector_column="):
        collect_elements(lambda pipeline: pipeline | beam.Create(rows) | FitEPCA())


def test_estimator_matches_integer_column_labels_by_name():
    data = generate_matrix(0, "counts", columns=4)
    frame = pd.DataFrame(data, columns=[40, 10, 30, 20])
    estimator = EPCA(COMPONENT_COUNT).fit(frame)
    actual = estimator.transform(frame.sort_index(axis=1))
    np.testing.assert_allclose(actual, compute_reference_scores(data), atol=1e-5)
    with pytest.raises(InputError, match="lacks"):
        estimator.transform(frame.set_axis([40, 10, 30, 50], axis=1))
    with pytest.raises(InputError, match="same column labels"):
        estimator.partial_fit(frame.sort_index(axis=1))


def test_transform_rejects_float_ids_that_lost_digits(cli):
    cli("fit", write_visits("visits.txt", generate_visits(0, prefix="")))
    with pytest.raises(InputError, match="32-bit float"):
        Model.load("out/model").transform([np.array([1, 2**24 + 3], np.float32)])


def test_model_with_float_names_matches_integer_ids(cli):
    rows = generate_visits(0, prefix="")
    write_visits("visits.txt", [[f"{name}.0" for name in row] for row in rows])
    expected = cli("fit", "visits.txt", "--format=visits", "--components=3").scores
    model = Model.load(Path("out/model"))
    for id_type in (int, float, str):
        actual = [model.transform([list(map(id_type, row))])[0] for row in rows[:20]]
        np.testing.assert_allclose(actual, expected[:20], atol=1e-5)
