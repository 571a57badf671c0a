"""Commands and pipelines on S3 and on Google Cloud Storage, with servers on loopback."""

import gzip
import io
import json
import os
import tempfile
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca import (
    EPCA,
    FitEPCA,
    InputError,
    Model,
    SaveModel,
    StreamEPCA,
    load_scores,
    local_options,
)
from beam_epca.beam_io import storage
from beam_epca.beam_io.listing import list_input
from beam_epca.beam_io.storage import BEAM_FILE_SYSTEM
from beam_epca.beam_io.temp_storage import FileArrayStore
from beam_epca.cli.main import EXIT_SUCCESS, main
from beam_epca.io.arrow_filesystem import resolve_uri
from beam_epca.io.model_files import MODEL_FILES
from beam_epca.transforms import model_io
from tests.support.dataflow import DRY_RUN_FLAGS
from tests.support.events import assert_fits_users, generate_events, prepare_update, to_user_frame
from tests.support.filesystems import assert_file_system_contract
from tests.support.object_stores import bucket as bucket
from tests.support.object_stores import gcs_bucket as gcs_bucket
from tests.support.object_stores import s3_bucket as s3_bucket
from tests.support.reference import (
    assert_fits_visits,
    assert_scores,
    generate_table,
    generate_visits,
    to_dense_matrix,
    write_lines,
    write_visits,
)
from tests.support.watched_stream import run_watched_stream

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("single_worker")]

ROWS = generate_visits(0, 6000, 300)
MAX_FETCH_RATIO = 1.3
RUN_DETAIL_KEYS = {"run", "files", "model_id", "coordinates", "label_file", "seconds", "peak_bytes"}
FORMAT_FLAGS = {
    "txt": ["--format=visits"],
    "txt.gz": ["--format=visits"],
    "events.csv": ["--format=events"],
}


@pytest.fixture(scope="module")
def reference_model(tmp_path_factory):
    """A model with three components, and the content of each of its files."""
    directory = tmp_path_factory.mktemp("reference")
    with beam.Pipeline(options=local_options(direct_num_workers=1)) as pipeline:
        _ = pipeline | beam.Create(ROWS[:300]) | FitEPCA(components=3) | SaveModel(directory)
    return Model.load(directory), {name: (directory / name).read_bytes() for name in MODEL_FILES}


def upload_reference(bucket, reference_model):
    """Store the fixture `reference_model` at the key `reference`, and return the model."""
    model, model_files = reference_model
    for name, content in model_files.items():
        bucket.put_object(f"reference/{name}", content)
    return model


def test_fit_and_project_with_temporary_files_in_the_bucket(bucket, cli):
    url = bucket.url
    flags = (*bucket.flags, f"--temp_location={url}/temp", f"--epca_block_bytes={2**16}")
    bucket.put_visits("in/a.txt", ROWS[:5000])
    bucket.put_visits("in/b.txt", ROWS[5000:])
    bucket.put_object("fit/.beam-epca-staging/killed/file", b"stale")
    bucket.put_object(f"fit/scores/epca-00009-{'0' * 12}.parquet", b"a previous run's shard")
    cli(
        "fit",
        f"{url}/in/*.txt",
        "--components=20",
        "--direct_num_workers=2",
        *flags,
        output=f"{url}/fit",
    )
    cli("project", f"{url}/in", f"--model={url}/fit/model", *flags, output=f"{url}/new")

    model = Model.load(bucket.get_arrow_uri("fit/model"))
    assert_fits_visits(model, ROWS, None, 20)
    for directory in ("fit", "new"):
        table = bucket.read_scores(directory)
        scores = np.array(table["scores"].to_pylist())
        assert_scores(scores, model, to_dense_matrix(ROWS, model.names))
        assert table["line"].to_pylist() == [*range(1, 5001), *range(1, 1001)]
        loaded = load_scores(bucket.get_arrow_uri(f"{directory}/scores"))
        np.testing.assert_array_equal(loaded.matrix, scores)
    assert bucket.proxy.list_requests(bucket.download_pattern + "temp/")
    assert bucket.list_keys("temp/") == set()
    assert os.listdir() == []


@pytest.mark.parametrize("bucket", ["gcs"], indirect=True)
def test_select_and_evaluate_equal_local_results(bucket, cli):
    write_visits("in/rows.txt", ROWS[:300])
    write_lines("in/labels.txt", [str(len(row) % 2) for row in ROWS[:300]])
    bucket.put_directory("in")
    for command, flags in (
        ("select", ["--method=entropy", "--max-columns=9"]),
        ("evaluate", ["--method=pca", "--components=3"]),
    ):
        for root in (".", bucket.url):
            inputs = (f"{root}/in/rows.txt", f"--label-file={root}/in/labels.txt")
            cli(command, *inputs, *flags, *bucket.flags, output=f"{root}/{command}")
        expected = json.loads(Path(command, "summary.json").read_text())
        actual = json.loads(bucket.get_object(f"{command}/summary.json"))
        assert remove_run_details(actual) == remove_run_details(expected)
        assert bucket.list_keys(f"{command}/") == {"summary.json", *actual["files"]}


def remove_run_details(value):
    """Return a JSON value without the keys that differ between two runs."""
    if isinstance(value, list):
        return list(map(remove_run_details, value))
    if not isinstance(value, dict):
        return value
    return {key: remove_run_details(value[key]) for key in value.keys() - RUN_DETAIL_KEYS}


def test_update_and_report_use_only_the_bucket(bucket, cli, reference_model):
    url = bucket.url
    reference = upload_reference(bucket, reference_model)
    flags = (f"--state={url}/state", *bucket.flags)
    partitions = (ROWS[:900], ROWS[900:1000])
    for index, extra_flags in enumerate(([f"--align-to={url}/reference"], [])):
        bucket.put_visits("in.txt", partitions[index])
        arguments = (f"{url}/in.txt", f"--partition={index}", *flags, *extra_flags)
        cli("update", *arguments, output=f"{url}/daily")
    model = Model.load(bucket.get_arrow_uri("daily/1/model"))
    assert_fits_visits(model, ROWS[:1000], None, 3)
    assert model.coordinates == reference.coordinates
    assert len(bucket.read_scores("daily/1")) == len(partitions[1])

    cli("report", bucket.get_arrow_uri("daily"), output=None)
    assert model.model_id.encode() in bucket.get_object("daily/report.html")
    # fake-gcs-server overwrites the content type of Arrow's uploads.
    if url.startswith("s3"):
        assert bucket.get_content_type("daily/report.html") == "text/html"


def test_update_merges_users_and_prunes_in_the_bucket(bucket, cli):
    tables = [generate_events(seed) for seed in range(3)]
    flags = (f"--state={bucket.url}/state", "--keep-last=2", "--prune", *bucket.flags)
    for name, events in zip("abc", tables, strict=True):
        cli(*prepare_update(name, events, *flags))
    assert_fits_users("out/c", to_user_frame(tables[1:]))
    assert {key.split("/")[1] for key in bucket.list_keys("state/")} == {"b", "c"}


@pytest.mark.parametrize(
    ("bucket", "keyword"), [("s3", "align_to"), ("gcs", "model")], indirect=["bucket"]
)
def test_stream_reads_files_and_model_from_the_bucket(bucket, reference_model, keyword):
    url = bucket.url
    reference = upload_reference(bucket, reference_model)
    bucket.put_visits("in/a.txt", ROWS[:200])
    settings = {"watch": f"{url}/in", keyword: f"{url}/reference"}
    run_watched_stream(f"{url}/out", bucket.options, **settings)

    (summary_key,) = (key for key in bucket.list_keys("out/") if key.endswith("summary.json"))
    window = f"out/{os.path.dirname(summary_key)}"
    model = reference
    if keyword == "align_to":
        model = Model.load(bucket.get_arrow_uri(f"{window}/model"))
        assert_fits_visits(model, ROWS[:200], None, 3)
        assert model.coordinates == reference.coordinates
    scores = np.array(bucket.read_scores(window)["scores"].to_pylist())
    np.testing.assert_allclose(scores, model.transform(ROWS[:200]), atol=1e-6)


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_transforms_with_align_to_can_be_constructed_before_the_pipeline(bucket, reference_model):
    reference = upload_reference(bucket, reference_model)
    fit = FitEPCA(align_to=f"{bucket.url}/reference")
    StreamEPCA("out", align_to=f"{bucket.url}/reference")
    assert bucket.proxy.list_requests() == []
    with beam.Pipeline(options=local_options(**bucket.options)) as pipeline:
        _ = pipeline | beam.Create(ROWS[:200]) | fit | SaveModel("aligned")
    model = Model.load("aligned")
    assert_fits_visits(model, ROWS[:200], None, 3)
    assert model.coordinates == reference.coordinates


def test_stream_command_reads_align_to_with_the_pipeline_options(s3_bucket, reference_model):
    upload_reference(s3_bucket, reference_model)
    s3_bucket.put_visits("in/a.txt", ROWS[:200])
    flags = ("--align-to=s3://data/reference", "--poll=0.1s", *s3_bucket.flags, *DRY_RUN_FLAGS)
    assert main(["stream", "s3://data/in", "--output=s3://data/out", *flags]) == EXIT_SUCCESS
    assert s3_bucket.proxy.list_requests("GET /data/reference/model.json")


def test_worker_process_receives_the_endpoint(s3_bucket, cli, reference_model):
    reference = upload_reference(s3_bucket, reference_model)
    s3_bucket.put_visits("in.txt", ROWS[:200])
    flags = ("--direct_running_mode=multi_processing", "--direct_num_workers=1", *s3_bucket.flags)
    cli("fit", "s3://data/in.txt", "--align-to=s3://data/reference", *flags, output="s3://data/out")
    assert Model.load(s3_bucket.get_arrow_uri("out/model")).coordinates == reference.coordinates


def encode_input(input_format, row_count):
    """Return a file of random data, which compression cannot shrink by much."""
    generator = np.random.default_rng(row_count)
    values = generator.integers(0, 400, (row_count, 8))
    if input_format == "parquet":
        table = pa.table({f"x{index}": generator.normal(size=row_count) for index in range(8)})
        file = io.BytesIO()
        pq.write_table(table, file, row_group_size=20_000)
        return file.getvalue()
    if input_format == "csv":
        lines = ["a,b,c,d,e,f,g,h", *(",".join(map(str, row)) for row in (values / 8).tolist())]
    elif input_format == "events.csv":
        lines = ["user,item", *(f"user{row[0]}-{row[1]},item{row[2]}" for row in values.tolist())]
    else:
        lines = [" ".join(f"s{value}" for value in row) for row in values.tolist()]
    data = "\n".join(lines).encode()
    return gzip.compress(data, 1) if input_format == "txt.gz" else data


@pytest.mark.parametrize(
    ("bucket", "input_format", "file_count", "row_count"),
    [
        ("gcs", "txt", 1, 60_000),
        ("s3", "txt.gz", 1, 2_000),
        ("gcs", "csv", 20, 1_000),
        ("gcs", "events.csv", 1, 5_000),
        ("s3", "parquet", 1, 45_000),
        ("gcs", "parquet", 20, 500),
    ],
    indirect=["bucket"],
)
def test_fit_fetches_its_input_about_once(bucket, cli, input_format, file_count, row_count):
    data = encode_input(input_format, row_count)
    for index in range(file_count):
        bucket.put_object(f"in/{index}.{input_format}", data)
    flags = ("--components=2", "--no-scores", f"--epca_block_bytes={2**20}", *bucket.flags)
    result = cli("fit", f"{bucket.url}/in", *flags, *FORMAT_FLAGS.get(input_format, ()))
    input_bytes = file_count * len(data)
    assert input_bytes <= bucket.proxy.count_bytes() <= MAX_FETCH_RATIO * input_bytes
    if input_format != "events.csv":
        assert result.summary["rows"] == file_count * row_count


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_fit_uses_one_client_and_local_temporary_files(bucket, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    bucket.put_visits("in.txt", ROWS)
    initial_client_count = storage._create_client.cache_info().misses
    cli("fit", f"{bucket.url}/in.txt", "--components=2", *bucket.flags, output=f"{bucket.url}/out")
    assert storage._create_client.cache_info().misses == initial_client_count + 1
    assert bucket.proxy.list_requests(r"\.arrow") == []
    assert list(tmp_path.glob("beam-epca-*")) == []


def test_temporary_arrays_take_one_request_each_and_are_deleted_in_a_batch(bucket):
    bucket.configure_beam()
    store = FileArrayStore(f"{bucket.url}/temp")
    # The largest is buffered on disk, and is more than one chunk of a GCS upload.
    arrays = [np.arange(size) for size in (3_000, 4_000, 2_500_000)]
    references = [store.put({"values": array}) for array in arrays]
    bucket.proxy.clear()
    for reference, array in zip(references, arrays, strict=True):
        np.testing.assert_array_equal(reference.load()["values"], array)
    assert len(bucket.proxy.list_requests()) == len(arrays)

    bucket.proxy.clear()
    BEAM_FILE_SYSTEM.delete_files(reference.path for reference in references)
    assert len(bucket.proxy.list_requests()) == 1
    assert bucket.list_keys("temp/") == set()


def test_file_systems_meet_contract(bucket):
    bucket.configure_beam()
    assert_file_system_contract(BEAM_FILE_SYSTEM, f"{bucket.url}/run[1]")
    assert_file_system_contract(*resolve_uri(bucket.get_arrow_uri("run1")))


def test_save_replaces_a_model(bucket):
    bucket.configure_beam()
    uri = bucket.get_arrow_uri("model")
    for component_count, save_model, path in (
        (2, Model.save, uri),
        (3, model_io.save_model, f"{bucket.url}/model"),
        (4, Model.save, uri),
    ):
        expected = EPCA(component_count).fit(generate_table(0)).model_
        save_model(expected, path)
        for actual in (Model.load(uri), model_io.load_model(f"{bucket.url}/model")):
            np.testing.assert_array_equal(actual.components, expected.components)
        assert bucket.list_keys("model/") - {""} == set(MODEL_FILES)


def test_list_input_expands_object_patterns(bucket):
    bucket.configure_beam()
    for key in ("run[1]/a.txt", "run1/b.txt", "run1/day/c.txt", "table/day=1/d.parquet"):
        bucket.put_object(key, b"content")
    for pattern, expected in (
        ("/run[1]", ["run[1]/a.txt"]),
        ("/run[1]/*.txt", ["run[1]/a.txt"]),
        ("/run1/**/*.txt", ["run1/b.txt", "run1/day/c.txt"]),
        ("/table", ["table/day=1/d.parquet"]),
        ("", ["run1/b.txt", "run1/day/c.txt", "run[1]/a.txt", "table/day=1/d.parquet"]),
    ):
        files = list_input([bucket.url + pattern])
        assert [file.path.removeprefix(f"{bucket.url}/") for file in files] == expected
    bucket.put_object("table/_delta_log/0.json", b"{}")
    with pytest.raises(InputError, match="Delta Lake"):
        list_input([f"{bucket.url}/table"])
