"""Stopping criteria of the block Lanczos method, from the Ritz values and their residual norms."""

import math

import numpy as np

from beam_epca.data.arrays import Array
from beam_epca.linalg.krylov import KrylovSubspace, RitzPairs, compute_overlaps
from beam_epca.linalg.tolerances import (
    EIGENVALUE_TOLERANCE,
    RESIDUAL_TOLERANCE,
    ROUNDING_TOLERANCE,
    ComponentCounter,
    is_rank_limited,
)
from beam_epca.runtime import progress

# A full block of Ritz values within this relative distance may be part of a larger cluster.
CLUSTER_WIDTH = 1e-3
# The smallest residual estimate that is required, relative to the largest eigenvalue.
MIN_RESIDUAL = 1e-16
# An eigenvector counts as found unless it could have this fraction of its expected weight in at
# least this many random vectors. A lower weight has a probability of about 1e-4.
MIN_START_WEIGHT_RATIO = 0.25
MIN_PROBE_COUNT = 8
# A Ritz vector is distinct from any eigenvector with which its overlap is at most this.
MAX_DISTINCT_OVERLAP = 0.1


def has_converged(
    subspace: KrylovSubspace, pairs: RitzPairs, count_components: ComponentCounter
) -> bool:
    """Return whether k and the first k of the Ritz `pairs` of `subspace` meet the tolerances."""
    dimension = subspace.basis.dimension
    if not _meets_tolerances(
        pairs.values, pairs.residuals, count_components, subspace.block_size, dimension
    ):
        return False
    k = count_components(pairs.values)
    if subspace.is_guessed and _may_omit_eigenvector(subspace, pairs, k):
        return False
    return _has_stable_values(subspace, pairs.values[:k])


def report_converged_count(ritz_values: Array, residuals: Array, k: int) -> None:
    """Report how many of the first k Ritz pairs meet the residual tolerance, as progress."""
    is_converged = residuals[:k] <= RESIDUAL_TOLERANCE * ritz_values[:k]
    progress.SOLVING.set_completed(int(np.count_nonzero(is_converged)), k)


def get_threshold(ritz_values: Array, k: int) -> float:
    """Return the value above which an eigenvalue that was not found would change the result."""
    return (1 + EIGENVALUE_TOLERANCE) * ritz_values[k - 1] + ROUNDING_TOLERANCE * ritz_values[0]


def _meets_tolerances(
    ritz_values: Array,
    residuals: Array,
    count_components: ComponentCounter,
    block_size: int,
    dimension: int,
) -> bool:
    """Return whether k and the first k Ritz pairs of a block Krylov space meet the tolerances.

    Args:
        ritz_values: All Ritz values, shape (basis_size,), descending.
        residuals: Their residual norms, shape (basis_size,).
        count_components: Returns k for eigenvalue estimates.
        block_size: The number of random start vectors.
        dimension: The number of rows of the matrix.
    """
    k = count_components(ritz_values)
    if k < 1 or k + block_size > len(ritz_values):
        return False
    rounding_error = ROUNDING_TOLERANCE * ritz_values[0]
    if np.any(residuals[:k] > RESIDUAL_TOLERANCE * ritz_values[:k] + rounding_error):
        return False
    # A Ritz value is a lower bound, so it shows a null eigenvalue only once it has converged.
    if is_rank_limited(ritz_values, count_components) and residuals[k] > rounding_error:
        return False

    tolerances = EIGENVALUE_TOLERANCE * ritz_values[:k] + rounding_error
    # If the variance fraction is met within the tolerances, only exact eigenvalues determine k.
    if count_components(ritz_values[:k] + tolerances) != k:
        return bool(np.all(residuals[:k] <= rounding_error / 10))

    is_resolved = _find_resolved_values(ritz_values[:k], residuals[:k], dimension)
    upper_bounds = _estimate_upper_bounds(ritz_values, residuals, k)
    is_bounded = upper_bounds - ritz_values[:k] <= tolerances
    is_clustered = _find_clustered_values(ritz_values, residuals, block_size)[:k]
    return bool(np.all(is_resolved | (is_bounded & ~is_clustered)))


def _find_resolved_values(ritz_values: Array, residuals: Array, dimension: int) -> Array:
    """Return a mask of the leading Ritz values that are accurate even without a gap.

    An eigenvector has a weight of about 1 / sqrt(dimension) in a random start vector, so one whose
    eigenvalue is higher by the tolerance would leave a larger residual.
    """
    tolerances = EIGENVALUE_TOLERANCE * ritz_values + ROUNDING_TOLERANCE * ritz_values[0]
    limits = np.maximum(tolerances / (4 * math.sqrt(dimension)), MIN_RESIDUAL * ritz_values[0])
    return residuals <= limits


def _has_stable_values(subspace: KrylovSubspace, ritz_values: Array) -> bool:
    """Return whether the basis without its last block approximates these leading Ritz values.

    In a spectrum with wide gaps, some Ritz values of a cluster converge within one step, and the
    others appear only in the next. Until then the cluster's size is underestimated.
    """
    previous_size = subspace.size - subspace.block_size
    previous_values = np.linalg.eigvalsh(subspace.projected_matrix[:previous_size, :previous_size])
    lower_limits = (1 - CLUSTER_WIDTH) * ritz_values - ROUNDING_TOLERANCE * ritz_values[0]
    return bool(np.all(previous_values[::-1][: len(ritz_values)] >= lower_limits))


def _may_omit_eigenvector(subspace: KrylovSubspace, pairs: RitzPairs, k: int) -> bool:
    """Return whether the guessed eigenvectors may have converged before a larger one appeared.

    Such an eigenvector u is only in the random part of the start vectors S. The Lanczos recurrence
    gives S'u as a known matrix times a vector of norm at most 1. The combinations of S that are
    orthogonal to the leading Ritz vectors serve as probes: if that matrix allows u much less weight
    in them than random vectors have, there is no u.
    """
    dimension = subspace.basis.dimension
    residuals = pairs.residuals
    if _find_resolved_values(pairs.values[:k], residuals[:k], dimension).all():
        return False
    overlaps = compute_overlaps(pairs, get_threshold(pairs.values, k))
    # A Ritz vector that could be on its way to u must remain among the probed ones.
    is_distinct = np.linalg.norm(overlaps, axis=1) <= MAX_DISTINCT_OVERLAP
    is_distinct |= residuals <= RESIDUAL_TOLERANCE * pairs.values
    is_distinct[subspace.block_size - MIN_PROBE_COUNT :] = False
    leading_count = k + int(np.argmin(is_distinct[k:]))

    weights = subspace.compute_start_weights(pairs)
    probes = np.linalg.qr(weights[:, :leading_count], mode="complete")[0][:, leading_count:]
    max_weight = np.linalg.norm(probes.T @ weights[:, leading_count:] @ overlaps[leading_count:], 2)
    expected_weight = math.sqrt(probes.shape[1] / dimension)
    return bool(max_weight > MIN_START_WEIGHT_RATIO * expected_weight)


def _estimate_upper_bounds(ritz_values: Array, residuals: Array, k: int) -> Array:
    """Return upper bounds on the first k eigenvalues, if each cluster has all its Ritz values.

    The error of a Ritz value is at most its residual, and at most its squared residual over the
    gap to the first unconverged pair. A smaller value may exceed a larger one by its error.
    """
    is_unconverged = residuals[k:] > RESIDUAL_TOLERANCE * ritz_values[k:]
    is_unconverged[-1] = True
    pair_count = k + int(np.argmax(is_unconverged)) + 1
    ritz_values = ritz_values[:pair_count]
    residuals = residuals[:pair_count]
    gaps = ritz_values - (ritz_values[-1] + residuals[-1])
    errors = np.divide(residuals**2, gaps, out=residuals.copy(), where=gaps > residuals)
    return np.maximum.accumulate((ritz_values + errors)[::-1])[::-1][:k]


def _find_clustered_values(ritz_values: Array, residuals: Array, block_size: int) -> Array:
    """Return a mask of the Ritz values that may belong to a cluster of `block_size` or more.

    Until such a cluster is resolved it has only `block_size` Ritz values, each an average of its
    eigenvalues. The gap below them then does not bound their errors.
    """
    last_bounds = (ritz_values + residuals)[block_size - 1 :]
    starts_cluster = last_bounds >= (1 - CLUSTER_WIDTH) * ritz_values[: len(last_bounds)]
    return np.convolve(starts_cluster, np.ones(block_size)) > 0


def may_omit_ties(ritz_values: Array, block_size: int, count_components: ComponentCounter) -> bool:
    """Return whether more copies of a tied eigenvalue could exist and would change the result.

    A block Krylov space contains at most `block_size` eigenvectors of one eigenvalue.
    """
    k = count_components(ritz_values)
    tolerances = EIGENVALUE_TOLERANCE * ritz_values + ROUNDING_TOLERANCE * ritz_values[0]
    for first_index in range(k - block_size + 1):
        last_index = first_index + block_size - 1
        if ritz_values[first_index] - ritz_values[last_index] > tolerances[first_index]:
            continue
        values_with_copies = np.append(
            ritz_values[:last_index],
            np.full(len(ritz_values) - last_index, ritz_values[last_index]),
        )
        if count_components(values_with_copies) != k:
            return True
        if ritz_values[last_index] - ritz_values[k - 1] > tolerances[k - 1]:
            return True
    return False
