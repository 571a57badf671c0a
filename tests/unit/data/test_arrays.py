import pyarrow as pa
import pytest

from beam_epca.data.arrays import find_indices
from tests.support.memory import MB, build_names, track_arrow_memory


@pytest.mark.parametrize("step", [1, 2_000])
def test_find_indices_does_not_copy_large_value_set(step):
    value_set = build_names(20_000)
    indices = [7, *range(0, len(value_set), step), 7]
    names = pa.concat_arrays([value_set.take(indices), pa.array(["unknown", None])])
    with track_arrow_memory() as pool:
        actual = find_indices(names, value_set, max_table_bytes=MB // 2)
    assert actual.tolist() == [*indices, -1, -1]
    assert pool.max_memory() < value_set.nbytes / 2
