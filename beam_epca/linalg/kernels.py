"""Compiled loops, which release the GIL.

Importing this module loads Numba and compiles them, which takes over a second. Import it inside
the function that needs it, so that other jobs do not pay for that.
"""

import numba
import numpy as np

from beam_epca.data.arrays import Array, Sparse
from beam_epca.linalg.intrinsics import LANE_COUNT, add_scaled_lanes, prefetch

_OFFSETS = numba.types.Array(numba.int64, 1, "C", readonly=True)
_INDICES = numba.types.Array(numba.int32, 1, "C", readonly=True)
_VALUES = numba.types.Array(numba.float64, 1, "A", readonly=True)
_INPUT_VECTORS = numba.types.Array(numba.float64, 1, "C", readonly=True)
_OUTPUT_VECTORS = numba.types.Array(numba.float64, 1, "C")


def add_sparse_product(matrix: Sparse, vectors: Array, products: Array) -> None:
    """Add X'X times `vectors` to `products`.

    SciPy's `X.T @ (X @ vectors)` needs float64 values, allocates the scores of all rows and a
    result as large as `products`, and takes two to four times as long. The kernel is fastest
    if each row of both arrays starts a cache line.

    Args:
        matrix: X, shape (row_count, column_count). If it is boolean, it stores only true.
        vectors: C-contiguous float64, shape (column_count, vector_count).
        products: C-contiguous float64, of the same shape.
    """
    assert vectors.shape == products.shape and len(vectors) == matrix.shape[1]
    if matrix.dtype == bool:
        values = np.broadcast_to(1.0, matrix.nnz)
    else:
        values = matrix.data.astype(np.float64, copy=False)
    _add_product(
        matrix.indptr.astype(np.int64, copy=False),
        matrix.indices.astype(np.int32, copy=False),
        values,
        vectors.reshape(-1, copy=False),
        products.reshape(-1, copy=False),
        vectors.shape[1],
    )


@numba.njit(  # type: ignore[untyped-decorator]
    numba.void(_OFFSETS, _INDICES, _VALUES, _INPUT_VECTORS, _OUTPUT_VECTORS, numba.intp), nogil=True
)
def _add_product(
    indptr: Array, indices: Array, values: Array, vectors: Array, products: Array, vector_count: int
) -> None:
    lane_stop = vector_count - vector_count % LANE_COUNT
    scores = np.empty(LANE_COUNT)
    for row in range(len(indptr) - 1):
        # Numba checks a signed index for a negative value on each use.
        first_entry = np.uint64(indptr[row])
        entry_stop = np.uint64(indptr[row + 1])
        for first_vector in range(0, lane_stop, LANE_COUNT):
            for lane in range(LANE_COUNT):
                scores[lane] = 0
            for entry in range(first_entry, entry_stop):
                offset = indices[entry] * vector_count + first_vector
                # Cache misses dominate the time, and this overlaps those of the two loops.
                prefetch(products, offset)
                add_scaled_lanes(scores, 0, vectors, offset, values[entry])
            for entry in range(first_entry, entry_stop):
                offset = indices[entry] * vector_count + first_vector
                add_scaled_lanes(products, offset, scores, 0, values[entry])
        for vector in range(lane_stop, vector_count):
            score = 0.0
            for entry in range(first_entry, entry_stop):
                score += values[entry] * vectors[indices[entry] * vector_count + vector]
            for entry in range(first_entry, entry_stop):
                products[indices[entry] * vector_count + vector] += values[entry] * score
