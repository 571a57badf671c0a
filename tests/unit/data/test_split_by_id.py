"""Hash partitioning of rows by row id."""

from dataclasses import replace

import pyarrow as pa
import pytest

from beam_epca.data.grouping import split_by_id
from tests.support.blocks import build_visit_block

ROW_COUNT = 8000
BUCKET_COUNT = 4


@pytest.mark.parametrize("id_format", ["{}", "{:016b}", "https://example.test/u/{}/profile/index"])
def test_buckets_are_balanced_for_any_id_format(id_format):
    rows = build_visit_block([["a"]] * ROW_COUNT).load()
    rows = replace(rows, ids=pa.array(map(id_format.format, range(ROW_COUNT))))
    # The second iteration splits one bucket of the first.
    for salt in (0, 1):
        buckets = [bucket for _, bucket in split_by_id(rows, BUCKET_COUNT, salt)]
        expected_sizes = [len(rows.ids) / BUCKET_COUNT] * BUCKET_COUNT
        assert [len(bucket.ids) for bucket in buckets] == pytest.approx(expected_sizes, rel=0.2)
        rows = buckets[0]
