"""Commands and pipelines stay within the memory budget, or reject the input."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca import InputError
from beam_epca.data.grouping import concatenate_rows
from beam_epca.io.parsers import parquet
from beam_epca.jobs.project import check_model_fits
from beam_epca.runtime import budget
from beam_epca.transforms import group_events
from tests.support.memory import MB, URL_PREFIX, build_names
from tests.support.reading import read_rows
from tests.support.reference import write_lines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("user", "item", "user_count"),
    [("{url}{index}", "a", 2_000), ("{index}", "{url}{index}", 2_000), ("a", "{url}{index}", 1)],
)
def test_event_buckets_are_bounded_in_bytes(user, item, user_count, monkeypatch):
    loaded_bytes = []

    def record_and_concatenate(batches):
        loaded_bytes.append(sum(rows.ids.nbytes + rows.names.nbytes for rows in batches))
        return concatenate_rows(batches)

    monkeypatch.setattr(group_events, "concatenate_rows", record_and_concatenate)
    # A single user repeats 100 items; otherwise all 2,000 events differ.
    indices = np.arange(2_000) % max(user_count, 100)
    write_lines("log", [f"{user},{item}".format(url=URL_PREFIX, index=index) for index in indices])
    options = {"epca_bucket_events": 4_000, "epca_block_bytes": 50_000}
    result = read_rows("log", options=options, format="events", header=False)
    assert len(result.ids) == user_count
    assert sum(map(len, result.entries)) == len(set(indices))
    assert max(loaded_bytes) < 250_000


def test_fit_rejects_parquet_metadata_that_exceeds_budget(cli, monkeypatch):
    monkeypatch.setattr(parquet, "COLUMN_OBJECT_BYTES", 100 * MB)
    pq.write_table(pa.table({"a": [1.5, 2, 4], "b": [0.5, 7, 1]}), "table.parquet")
    assert "Parquet metadata" in cli.expect_error("fit", "table.parquet", "--memory", "500MB")
    assert cli("fit", "table.parquet", "--memory", "600MB").summary["rows"] == 3


def test_fit_rejects_parquet_dictionary_that_exceeds_budget(cli):
    items = build_names(2_000, "x" * 10_000).dictionary_encode()
    pq.write_table(pa.table({"user": np.arange(2_000) % 9, "item": items}), "log.parquet")
    message = cli.expect_error("fit", "log.parquet", "--format", "events", "--memory", "400MB")
    assert "categorical ids as plain strings" in message


def test_project_rejects_model_that_exceeds_budget(cli, monkeypatch):
    Path("visits").write_text("a b\nb c d\na\n")
    cli("fit", "visits", "--format", "visits")
    monkeypatch.setattr(budget, "THREAD_BYTES", 1)
    with pytest.raises(InputError, match="loading the model at out/model"):
        check_model_fits("out/model", budget.PROCESS_BYTES + 100)
    check_model_fits("out/model", budget.PROCESS_BYTES + MB)
