"""The cross-product matrix of sparse binary rows, against a dense product."""

import numpy as np
import pytest
import scipy.sparse as sp

from beam_epca.linalg.cross_products import compute_cross_products


@pytest.mark.parametrize(("row_count", "density"), [(3_000, 0.002), (300, 0.3), (70_000, 0.99)])
def test_cross_products_are_exact(row_count, density):
    rng = np.random.default_rng(row_count)
    data = rng.random((row_count, 40)) < density * np.r_[np.ones(20), rng.random(20) ** 4]
    column_indices = rng.permutation(40)[:33]
    expected = data[:, column_indices].T.astype(float) @ data[:, column_indices]
    actual = compute_cross_products(sp.csr_array(data), column_indices)
    np.testing.assert_array_equal(actual, expected)
