import numpy as np
import pytest

from beam_epca.linalg.shards import iter_panel_bounds


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_panels_cover_lower_triangle_once_within_entry_limit(seed):
    column_count, max_entries = np.random.default_rng(seed).integers(1, [300, 5000]).tolist()
    covered_rows = []
    for start, stop in iter_panel_bounds(column_count, max_entries):
        covered_rows += range(start, stop)
        # A panel has at least one row, which has `stop` entries.
        assert (stop - start) * stop <= max(max_entries, stop)
    assert covered_rows == list(range(column_count))
