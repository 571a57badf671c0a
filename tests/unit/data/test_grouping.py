import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp

from beam_epca.data.grouping import split_by_id
from tests.support.memory import build_block, build_names


@pytest.mark.parametrize("prefix_length", [300, 5_000])
def test_ids_with_long_common_prefix_are_distributed_over_buckets(prefix_length):
    distinct_ids = build_names(400, "x" * prefix_length)
    ids = pa.concat_arrays([distinct_ids, distinct_ids])
    rows = build_block(sp.csr_array(np.ones((800, 1), bool)), ids=ids).load()
    id_counts = [len(bucket.ids.unique()) for _, bucket in split_by_id(rows, 4, salt=0)]
    assert sum(id_counts) == 400
    assert max(id_counts) < 150
