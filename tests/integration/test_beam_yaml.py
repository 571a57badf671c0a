"""Pipelines in Beam YAML."""

import json
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.yaml import main

from beam_epca import Model
from beam_epca.io.score_files import ROW_SCHEMA
from tests.support.manual import ROOT
from tests.support.reference import (
    assert_fits_table,
    assert_fits_visits,
    assert_scores,
    generate_table,
    generate_visits,
    read_scores,
    to_dense_matrix,
    write_lines,
    write_visits,
)
from tests.support.weighting import (
    FIT_SETTINGS,
    ReferenceModel,
    generate_frames,
    to_id_lists,
    write_frame,
)

ROWS = generate_visits(0, rows=40)


@pytest.fixture(autouse=True)
def _offline_clone(isolated_environment, monkeypatch):
    """Copy the pipeline files, and fail a test that opens a connection or starts a process."""
    shutil.copytree(ROOT / "pipelines", "pipelines")
    blocked_calls = []
    original_init = subprocess.Popen.__init__

    def block_call(*arguments, **_):
        # Beam catches some errors and falls back, so the calls are also recorded.
        blocked_calls.append(arguments)
        raise OSError(arguments)

    def allow_only_java_lookup(process, argv, *arguments, **options):
        if argv[0] != "which":
            block_call(argv)
        original_init(process, argv, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", block_call)
    monkeypatch.setattr(socket.socket, "connect", block_call)
    monkeypatch.setattr(subprocess.Popen, "__init__", allow_only_java_lookup)
    yield
    assert not blocked_calls


def create_step(transform_type, source=None, **config):
    spec = {"type": transform_type, "config": config}
    if source:
        spec["input"] = source
    return spec


def run_pipeline(*steps):
    spec = {
        "pipeline": {"transforms": steps},
        "providers": [{"include": "pipelines/provider.yaml"}],
    }
    main.run(["--runner=FnApiRunner", f"--yaml_pipeline={json.dumps(spec, indent=1)}"])


def read_json(prefix):
    lines = (line for file in Path().glob(f"{prefix}*") for line in file.read_text().splitlines())
    return list(map(json.loads, lines))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.slow
def test_manual_examples_run(cli, monkeypatch, caplog):
    manual = (ROOT / "docs" / "integrations.md").read_text("utf-8")
    (commands,) = re.findall(r"(?s)```sh\n(.*?)```", manual)
    (pipeline,) = re.findall(r"(?s)```yaml\n(.*?)```", manual)
    sample_argv, fit_argv = map(shlex.split, commands.replace("\\\n", "").splitlines())
    assert (sample_argv[0], fit_argv[:2]) == ("beam-epca", ["python", "-m"])
    cli(*sample_argv[1:], output=None)
    monkeypatch.setattr(sys, "argv", fit_argv[2:])
    with caplog.at_level("INFO"):  # Restores the level, which Beam's program sets.
        runpy.run_module(fit_argv[2], run_name="__main__")
    model = Model.load("out/model")
    rows = [line.split()[1:] for line in Path("visits.txt").read_text().splitlines()]
    data = to_dense_matrix(rows, model.names)
    singular_values = np.linalg.svd(data - data.mean(axis=0), compute_uv=False)
    np.testing.assert_allclose(
        model.eigenvalues, singular_values[:8] ** 2 / (len(rows) - 1), rtol=1e-6
    )
    assert_scores(read_scores("out/scores")[1], model, data)

    main.run([f"--yaml_pipeline_file={write_lines('scoring.yaml', [pipeline])}"])
    (scored_row,) = read_json("scored.json")
    assert list(scored_row) == ["scores", *ROW_SCHEMA.names]
    assert scored_row["row_id"] == "ann"
    assert_scores([scored_row["scores"]], model, to_dense_matrix([["24409", "38115"]], model.names))


@pytest.mark.slow
def test_csv_rows_are_scored_and_filtered_as_beam_rows():
    data = generate_table(0, columns=3)
    write_lines(
        "t.csv", ["user,a,b,c", *(f"{index},{a},{b},{c}" for index, (a, b, c) in enumerate(data))]
    )
    run_pipeline(
        create_step("ReadFromCsv", path="t.csv"),
        create_step("FitEPCA", "ReadFromCsv", components=2, id_column="user"),
        create_step("SaveModel", "FitEPCA", path="model"),
        create_step(
            "Project",
            {"rows": "ReadFromCsv", "model": "FitEPCA"},
            as_rows=True,
            reconstruction_error=True,
        ),
        create_step("Filter", "Project", language="python", keep="scores[0] > 0"),
        create_step("WriteToJson", "Filter", path="kept"),
        create_step("WriteToParquet", "Project", path="all"),
    )
    model = Model.load("model")
    data = assert_fits_table(model, data, list("abc"), None, 2)
    centered = data - data.mean(axis=0)
    expected = centered @ model.components.T
    filtered_rows = sorted(read_json("kept"), key=lambda row: int(row["row_id"]))
    row_indices = [int(row["row_id"]) for row in filtered_rows]
    assert row_indices == np.flatnonzero(expected[:, 0] > 0).tolist()
    assert_scores([row["scores"] for row in filtered_rows], model, data[row_indices])
    errors = ((centered - expected @ model.components) ** 2).sum(axis=1)[row_indices]
    np.testing.assert_allclose(
        [row["reconstruction_error"] for row in filtered_rows], errors, atol=1e-3
    )
    assert len(pq.read_table(list(map(str, Path().glob("all*"))))) == len(data)


@pytest.mark.slow
def test_weighted_model_outputs_recommendations_as_beam_rows():
    training, new = generate_frames(0, "visits")
    write_frame("new", new, "visits")
    records = [{"user": index, "sites": row} for index, row in enumerate(to_id_lists(training))]
    run_pipeline(
        create_step("Create", elements=records),
        create_step("FitEPCA", "Create", weighting="tfidf", id_column="user", **FIT_SETTINGS),
        create_step("ReadRows", paths="new", format="visits", has_id=True),
        create_step(
            "Project",
            {"rows": "ReadRows", "model": "FitEPCA"},
            as_rows=True,
            reconstruction_error=True,
            top_n=3,
        ),
        create_step("WriteToJson", "Project", path="scored"),
    )
    reference = ReferenceModel(training, "tfidf", **FIT_SETTINGS)
    reference.assert_table(pa.Table.from_pylist(read_json("scored")), new, 3)


@pytest.mark.slow
def test_model_fitted_on_events_scores_files():
    events = [{"user": index, "site": site} for index, row in enumerate(ROWS) for site in row]
    run_pipeline(
        create_step("Create", elements=events),
        create_step("ParseRows", "Create", user_column="user", item_column="site"),
        create_step("FitEPCA", "ParseRows", variance=0.8),
        create_step("SaveModel", "FitEPCA", path="model"),
    )
    model = Model.load("model")
    assert_fits_visits(model, ROWS, 0.8)
    run_pipeline(
        create_step("ReadRows", paths=[write_visits("f", ROWS)], like="model", format="visits"),
        create_step("Project", "ReadRows", model="model"),
        create_step("WriteScores", "Project", folder="scores"),
    )
    assert_scores(read_scores("scores")[1], model, to_dense_matrix(ROWS, model.names))


@pytest.mark.parametrize(
    ("last_step", "expected_message"),
    [
        (
            create_step("ReadRows", paths="f", has_lable=True),
            "ReadRows.* line .*'has_lable'; did you mean 'has_label'",
        ),
        (
            create_step("FitEPCA", "Rows", componets=2),
            "FitEPCA.* line .*'componets'; did you mean 'components'",
        ),
        (create_step("FitEPCA", "Rows", n_components=2), "did you mean 'components'"),
        (create_step("FitEPCA", "Rows", min_count=0), "FitEPCA.* line .*: min_count must be"),
        (create_step("SaveModel", "Rows", folder="m"), "SaveModel.* line .*'folder'"),
        (create_step("SaveModel", "Rows", path=""), "name is empty"),
        (create_step("SaveModel", "Rows", path="m"), "SaveModel.*Model.*RowBlock"),
        (
            create_step("Project", "Rows", modle="m"),
            "Project.* line .*'modle'; did you mean 'model'",
        ),
        (create_step("Project", "Rows"), "Project takes one model"),
        (
            create_step("Project", {"rows": "Rows", "model": "Rows"}, model="m"),
            "Project takes one model",
        ),
        (create_step("Project", {"data": "Rows", "model": "Rows"}), "Project takes one model"),
        (
            create_step("WriteScores", "Rows", folder="s", flatt=True),
            "WriteScores.* line .*'flatt'; did you mean 'flat'",
        ),
    ],
)
def test_invalid_config_fails_pipeline_construction(last_step, expected_message):
    read = create_step("ReadRows", paths=write_visits("f", ROWS)) | {"name": "Rows"}
    with pytest.raises(ValueError, match=expected_message) as raised:
        run_pipeline(read, last_step)
    assert "--" not in str(raised.value)
