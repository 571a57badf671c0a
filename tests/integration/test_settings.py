"""Pipelines and commands neither ignore nor override a setting."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca import FitEPCA, InputError, ParseVisits, ReadVisits, StreamEPCA
from beam_epca.errors import SettingStyle
from tests.support.reading import collect_elements, read_rows
from tests.support.reference import generate_visits, write_lines, write_visits

pytestmark = pytest.mark.usefixtures("single_worker")


@pytest.mark.parametrize(
    ("path", "keywords", "expected_keyword", "expected_flag"),
    [
        ("rows.svm", {"counts": False}, "counts", "--no-counts"),
        ("rows.svm", {"delimiter": "comma"}, "delimiter", "--delimiter"),
        ("table.csv", {"counts": False}, "counts", "--no-counts"),
        ("table.csv", {"format": "table", "user_column": "user"}, "user_column", "--user-column"),
        ("table.csv", {"has_id": False, "id_column": "user"}, "has_id", "--no-id"),
        ("events.csv", {"format": "events", "counts": False}, "counts", "--no-counts"),
        ("events.parquet", {"format": "events", "counts": False}, "counts", "--no-counts"),
        ("events.parquet", {"format": "events", "columns": "rating"}, "columns", "--columns"),
        ("events.parquet", {"format": "events", "skip_lines": 1}, "skip_lines", "--skip-lines"),
        ("events.parquet", {"format": "table", "counts": True}, "counts", "--counts"),
        ("lists.parquet", {"format": "svmlight"}, "format", "--format svmlight"),
        (
            "lists.parquet",
            {"format": "visits", "vector_column": "sites"},
            "vector_column",
            "--vector-column",
        ),
        ("lists.parquet", {"encoding": "cp1252"}, "encoding", "--encoding"),
    ],
)
def test_read_setting_without_effect_is_rejected(path, keywords, expected_keyword, expected_flag):
    write_lines("rows.svm", ["1 1:5 2:1", "0 2:9"])
    write_lines("table.csv", ["user,x,y", "a,0.5,1.5", "b,2.5,0.5"])
    write_lines("events.csv", ["user,item,rating", "a,b,5", "c,d,3"])
    pq.write_table(pa.table({"user": [1, 2], "item": [3, 4], "rating": [5, 3]}), "events.parquet")
    pq.write_table(pa.table({"sites": [[1], [2, 3]]}), "lists.parquet")
    with pytest.raises(InputError, match=f"^{expected_keyword}[ =]") as raised:
        read_rows(path, **keywords)
    assert raised.value.message.format(SettingStyle.FLAG).startswith(f"{expected_flag} ")


def test_transform_setting_without_effect_is_rejected(cli):
    with pytest.raises(InputError, match="decimal does not apply"):
        ParseVisits(decimal="comma")
    with pytest.raises(InputError, match="max_rejected applies only"):
        StreamEPCA("out", max_rejected=0.5)
    assert "exclude each other" in cli.expect_error("fit", "visits.txt", "--no-scores", "--flat")


def test_read_setting_is_rejected_for_parsed_rows():
    path = write_visits("visits.txt", generate_visits(0))
    with pytest.raises(InputError, match=r"^has_id has no effect .* pass it to the reader"):
        collect_elements(lambda p: p | ReadVisits(path) | FitEPCA(has_id=False))


def run_update(run_command, partition, rows, *flags):
    path = write_visits(f"{partition}.txt", rows)
    return run_command("update", path, "--state=state", "--partition", partition, *flags)


def read_summary(partition):
    return json.loads(Path("out", partition, "summary.json").read_text())


@pytest.mark.slow
def test_update_does_not_override_components_after_a_small_partition(cli):
    small_rows = [["s0", "s1"], ["s1", "s2", "s3"], ["s4"]]
    for partition in ("day1", "day2"):
        run_update(cli, partition, small_rows, "--components=8")
        assert read_summary(partition)["components"] == 2
    rows = generate_visits(0)
    assert "--rebase" in run_update(cli.expect_error, "day3", rows, "--components=8")
    with pytest.raises(InputError, match="keep the 2 components"):
        StreamEPCA("stream", align_to="out/day1/model", components=8)
    run_update(cli, "day3", rows, "--components=8", "--rebase")
    assert read_summary("day3")["components"] == 8


@pytest.mark.slow
def test_update_rejects_partition_of_unknown_ids(cli):
    flags = "--components=2", "--keep-last=1", "--rebase"
    run_update(cli, "day1", generate_visits(0, prefix="old"), *flags)
    new_rows = generate_visits(1, prefix="new")
    assert "--max-unknown" in run_update(cli.expect_error, "day2", new_rows, *flags)
    assert not Path("state/partitions/day2").exists()
    run_update(cli, "day2", new_rows, *flags, "--max-unknown=1")
    # These ids are in the state, though not in the newest model.
    run_update(cli, "day3", generate_visits(2, prefix="old"), *flags)
    assert read_summary("day3")["partition_rows"] == 200
