"""The variance of all columns that a subset of them explains by least-squares regression."""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from beam_epca.algorithms.feature_selection.correlation_matrix import CorrelationMatrix
from beam_epca.data.arrays import Array, sum_squares
from beam_epca.linalg.conjugate_gradient import solve_conjugate_gradient
from beam_epca.linalg.operators import CovarianceOperator

# A kept column is linearly dependent if the others leave less than this fraction of its variance.
DEPENDENCE_TOLERANCE = 1e-10
# The number of random combinations of dropped columns in an estimate, and its solver's tolerance.
PROBE_COUNT = 24
PROBE_TOLERANCE = 1e-3


def compute_r_squared(correlations: CorrelationMatrix, kept_indices: Array) -> Array:
    """Return the R² of each column's regression on the columns at the sorted `kept_indices`.

    This holds the correlation matrix of the kept columns in memory.
    """
    kept_correlations = np.empty((len(kept_indices), len(kept_indices)))

    def copy_kept_rows(panel: slice) -> None:
        start, stop = np.searchsorted(kept_indices, [panel.start, panel.stop])
        panel_rows = kept_indices[start:stop] - panel.start
        kept_correlations[start:stop] = correlations.compute_panel(panel, kept_indices)[panel_rows]

    list(correlations.map_panels(copy_kept_rows))
    # Pivoted Cholesky factorization omits the kept columns that the other kept ones explain.
    factor, pivots, rank, _ = lapack.dpstrf(
        kept_correlations.T, tol=DEPENDENCE_TOLERANCE, lower=1, overwrite_a=1
    )
    factor = np.asfortranarray(factor[:rank, :rank])
    basis_indices = kept_indices[pivots[:rank] - 1]
    r_squared = np.ones(correlations.column_count)
    is_dropped = np.ones(correlations.column_count, bool)
    is_dropped[kept_indices] = False

    def regress_dropped_columns(panel: slice) -> None:
        targets = correlations.compute_panel(panel, basis_indices)[is_dropped[panel]].T
        coordinates = solve_triangular(factor, targets, lower=True, check_finite=False)
        r_squared[panel][is_dropped[panel]] = sum_squares(coordinates, 0)

    list(correlations.map_panels(regress_dropped_columns))
    return r_squared.clip(0, 1)


def estimate_explained_variance(
    scatter: CovarianceOperator, kept_indices: Array, row_count: int
) -> float:
    """Estimate how much of the dropped columns' total variance the kept columns explain.

    This is Hutchinson's trace estimator: it regresses random signed sums of the dropped columns.
    """
    column_count = len(scatter.diagonal)
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (column_count, PROBE_COUNT))
    probes[kept_indices] = 0

    def multiply_kept_scatter(vectors: Array) -> Array:
        padded_vectors = np.zeros((column_count, PROBE_COUNT))
        padded_vectors[kept_indices] = vectors
        return scatter.matmat(padded_vectors)[kept_indices]

    products = scatter.matmat(probes)
    targets = products[kept_indices]
    coefficients = solve_conjugate_gradient(
        multiply_kept_scatter,
        scatter.diagonal[kept_indices],
        targets,
        PROBE_TOLERANCE,
        10 * column_count,
    )
    # Both sums have the same sampling error, so their ratio is more accurate than either.
    explained_fraction = np.sum(coefficients * targets) / np.sum(probes * products)
    dropped_scatter = np.delete(scatter.diagonal, kept_indices).sum()
    return float(min(explained_fraction, 1) * dropped_scatter / (row_count - 1))
