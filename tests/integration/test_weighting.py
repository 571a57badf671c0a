"""Weighting and recommendations in batch commands and pipelines, against a dense reference."""

from itertools import product
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.ml.inference.base import RunInference
from apache_beam.ml.transforms.base import MLTransform

from beam_epca import (
    EPCAHandler,
    EPCAScores,
    FitEPCA,
    InputError,
    Model,
    Project,
    SaveModel,
    SelectColumns,
    load_scores,
)
from tests.support.blocks import STRATEGY_NAMES, fit_frame
from tests.support.marks import mark_slow
from tests.support.reading import collect_elements
from tests.support.reference import assert_same_up_to_sign, write_lines
from tests.support.weighting import (
    FIT_FLAGS,
    FIT_SETTINGS,
    WEIGHTINGS,
    ReferenceModel,
    generate_frames,
    to_id_lists,
    write_frame,
)

INPUT_FORMATS = [
    "visits",
    "counts",
    "svmlight",
    "table",
    "events",
    "weighted events",
    "Parquet lists",
    "Parquet table",
]
BINARY_FORMATS = ["visits", "events", "Parquet lists"]


@pytest.mark.parametrize(
    "input_format, weighting",
    mark_slow(product(INPUT_FORMATS, WEIGHTINGS), except_for=[("counts", "tfidf")]),
)
def test_fit_and_project_match_reference(cli, input_format, weighting):
    seed = INPUT_FORMATS.index(input_format) + WEIGHTINGS.index(weighting)
    data_kind = "visits" if input_format in BINARY_FORMATS else "counts"
    training, new = generate_frames(
        seed, data_kind, prefix="" if input_format == "svmlight" else "s"
    )
    if "events" in input_format:
        # An empty row has no event.
        new = new[1:]
    scaling = {"standardize": seed % 2 == 1, "whiten": seed % 3 == 1}
    reference = ReferenceModel(training, weighting, **FIT_SETTINGS, **scaling)
    fit_flags = [*FIT_FLAGS, f"--weighting={weighting}"]
    fit_flags += [f"--{name}" for name, is_set in scaling.items() if is_set]
    score_flags = ["--top-n=4", "--reconstruction-error", f"--epca_block_bytes={300 * (1 + seed)}"]

    fit_run = cli("fit", *write_frame("training", training, input_format), *fit_flags, *score_flags)
    reference.assert_model(Model.load("out/model"))
    reference.assert_table(fit_run.table, training, 4)
    assert fit_run.summary["settings"]["weighting"] == weighting
    new_input = write_frame("new", new, input_format)
    run = cli("project", *new_input, "--model=out/model", *score_flags, output="projected")
    reference.assert_table(run.table, new, 4)


@pytest.mark.slow
@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_fit_matches_reference_for_each_strategy(cli, strategy, weighting):
    training, _ = generate_frames(0, rows=150, columns=80)
    flags = [f"--epca_covariance_strategy={strategy}", "--epca_block_bytes=2000", "--no-scores"]
    cli("fit", *write_frame("in", training), *FIT_FLAGS, f"--weighting={weighting}", *flags)
    ReferenceModel(training, weighting, **FIT_SETTINGS).assert_model(Model.load("out/model"))


@pytest.mark.slow
@pytest.mark.parametrize("weighting", ["binary", "tfidf", "degree"])
@pytest.mark.parametrize("method", ["block", "lda", "kernel"])
def test_fit_of_other_methods_equals_unweighted_fit_of_weighted_rows(cli, method, weighting):
    training, _ = generate_frames(0)
    training = training.drop(columns=["s13", "s14"])
    reference = ReferenceModel(training, weighting, 2)
    weighted = pd.DataFrame(reference.weight_rows(training), columns=reference.names)
    labels = np.arange(len(training)) % 3
    expected = fit_frame(weighted, method, labels=labels, components=2).transform(weighted)
    training.assign(label=labels).to_csv("in.csv", index=False)
    flags = [f"--method={method}", f"--weighting={weighting}", "--epca_block_bytes=900"]
    run = cli("fit", "in.csv", "--format=table", "--label-column=label", "--components=2", *flags)
    assert_same_up_to_sign(run.scores, expected)


@pytest.mark.usefixtures("single_worker")
@pytest.mark.parametrize(
    "weighting",
    mark_slow(WEIGHTINGS, except_for=["degree"]),
)
def test_python_transforms_match_reference(weighting):
    frames = training, new = generate_frames(0, "visits")
    records, new_records = (
        [{"user": index, "sites": row} for index, row in enumerate(to_id_lists(frame))]
        for frame in frames
    )
    settings = FIT_SETTINGS | {"weighting": weighting}
    reference = ReferenceModel(training, **settings)

    def fit_and_project(pipeline):
        model = pipeline | beam.Create(records) | FitEPCA(id_column="user", **settings)
        model | SaveModel("model")
        new_rows = pipeline | "New" >> beam.Create(new_records)
        return new_rows | Project(model, reconstruction_error=True, top_n=3)

    blocks = collect_elements(fit_and_project)
    reference.assert_model(Model.load("model"))
    reference.assert_table(pa.concat_tables(block.table for block in blocks), new, 3)

    inference = RunInference(EPCAHandler("model"))
    results = collect_elements(lambda p: p | beam.Create(to_id_lists(new)) | inference)
    scores = {tuple(result.example): result.inference for result in results}
    reference.assert_scores([scores[tuple(row)] for row in to_id_lists(new)], new)

    write = MLTransform(write_artifact_location="artifacts")
    write = write.with_transform(EPCAScores("sites", **settings))
    read = MLTransform(read_artifact_location="artifacts")
    for transform, rows, frame in ((write, records, training), (read, new_records, new)):
        results = collect_elements(
            lambda p, step=transform, rows=rows: p | beam.Create(rows) | step
        )
        scores = {row["user"]: row["scores"] for row in results}
        reference.assert_scores([scores[index] for index in range(len(rows))], frame)


@pytest.fixture
def saved_model():
    """Save a "tfidf" model of counts in `model`, and return its training rows."""
    training, _ = generate_frames(0, prefix="")
    fit_frame(training, weighting="tfidf", **FIT_SETTINGS).save("model")
    return training


@pytest.mark.usefixtures("single_worker")
def test_project_writes_recommendations_beside_flat_scores(cli):
    training, new = generate_frames(0, prefix="")
    fit_frame(training, weighting="log", **FIT_SETTINGS).save("model")
    cli("project", *write_frame("new", new, "svmlight"), "--model=model", "--flat", "--top-n=99")
    table = pq.read_table("out/scores")
    assert table.schema.field("recommendations").type == pa.list_(pa.string())
    reference = ReferenceModel(training, "log", **FIT_SETTINGS)
    reference.assert_scores(table.select(["pc_1", "pc_2", "pc_3"]).to_pandas(), new)
    reference.assert_scores(load_scores("out").matrix, new)
    reference.assert_recommendations(table["recommendations"].to_pylist(), new, 99)


@pytest.mark.usefixtures("single_worker")
@pytest.mark.parametrize(
    "value, problem", [(-1, "negative"), pytest.param(np.nan, "missing", marks=pytest.mark.slow)]
)
def test_commands_name_the_column_of_an_invalid_value(cli, value, problem):
    training, _ = generate_frames(0)
    fit_frame(training, container="dense", weighting="log").save("model")
    training.loc[9, "s3"] = value
    arguments = write_frame("in", training, "table")
    for command, flag in (("fit", "--weighting=log"), ("project", "--model=model")):
        message = cli.expect_error(command, *arguments, flag)
        assert f"{problem} value in column 's3'" in message
        assert "--weighting log" in message
        assert not Path("out/summary.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "argv, expected_message",
    [
        (["select", "--weighting=log"], "--weighting"),
        (["project", "--model=model", "--weighting=log"], "--weighting"),
        (["fit", "--weighting=idf"], "tfidf"),
        (["fit", "--align-to=model"], "fitted with --weighting tfidf"),
        (["fit", "--align-to=model", "--weighting=log"], "fitted with --weighting tfidf"),
        (["update", "--align-to=model", "--state=s", "--partition=a"], "--weighting tfidf"),
        (["stream", "--align-to=model"], "fitted with --weighting tfidf"),
        (["stream", "--model=model", "--weighting=log"], "--weighting applies only to fitting"),
        (["fit", "--top-n=0"], "--top-n must be"),
        (["fit", "--top-n=3", "--no-scores"], "--top-n"),
        (["update", "--top-n=3", "--no-scores", "--state=s", "--partition=a"], "--top-n"),
        (["fit", "--top-n=3", "--method=lda"], "--top-n"),
        (["fit", "--top-n=3", "--method=kernel"], "--top-n"),
        (["project", "--top-n=3", "--model=selection"], "--top-n"),
    ],
)
def test_command_rejects_inapplicable_weighting_or_top_n(cli, saved_model, argv, expected_message):
    fit_frame(saved_model, "entropy").save("selection")
    assert expected_message in cli.expect_error(*argv, write_lines("in", ["s1 s2", "s2 s3"]))


@pytest.mark.usefixtures("saved_model")
def test_transforms_reject_inapplicable_weighting_or_top_n():
    with pytest.raises(TypeError, match="weighting"):
        SelectColumns("entropy", weighting="log")
    with pytest.raises(InputError, match="top_n must be"):
        Project("model", top_n=0)
    with pytest.raises(InputError, match=r"fitted with weighting='tfidf'"):
        collect_elements(lambda p: p | beam.Create([["s1"]]) | FitEPCA("model", weighting="log"))


@pytest.mark.slow
def test_fit_aligns_to_model_with_the_same_weighting(cli, saved_model):
    training, _ = generate_frames(1, prefix="")
    flags = ["--align-to=model", "--weighting=tfidf", *FIT_FLAGS]
    run = cli("fit", *write_frame("in", training, "svmlight"), *flags)
    reference = ReferenceModel(saved_model, "tfidf", **FIT_SETTINGS)
    expected = ReferenceModel(training, "tfidf", **FIT_SETTINGS).align_scores(training, reference)
    np.testing.assert_allclose(run.scores, expected, atol=1e-5)
