"""Tolerances and acceptance tests that the eigensolvers share."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from beam_epca.data.arrays import Array

# The residual norm and the error of an eigenvalue, both relative to that eigenvalue. Each is half
# of the documented accuracy, which leaves the other half to rounding in storage.
RESIDUAL_TOLERANCE = 5e-5
EIGENVALUE_TOLERANCE = 5e-7
# The additional error that float64 rounding may cause, relative to the largest eigenvalue.
ROUNDING_TOLERANCE = 5e-14
# float32 cannot meet the tolerances if the ratio of the largest eigenvalue to the k-th is higher.
MAX_FLOAT32_CONDITION = 1e4
# Below this fraction of the largest eigenvalue, the variance outside the components is so small
# that float32 rounding of the eigenvectors would show in reconstruction errors.
MIN_FLOAT32_RESIDUAL_VARIANCE = 1e-6
# Added to a denominator that may be zero. It is negligible, and representable in float32.
ZERO_DIVISION_GUARD = 1e-30

# Maps descending eigenvalues to k, the number of components to return.
ComponentCounter: TypeAlias = Callable[[Array], int]


def is_rank_limited(values: Array, count_components: ComponentCounter) -> bool:
    """Return whether k is set by the next eigenvalue being null or absent from `values`."""
    k = count_components(values)
    return count_components(np.append(values[:k], values[k - 1])) > k


def has_small_residual_variance(values: Array, trace: float) -> bool:
    """Return whether the descending `values` sum to almost all of `trace`."""
    return bool(trace - values.sum() < MIN_FLOAT32_RESIDUAL_VARIANCE * values[0])
