"""Fallback from a fast solver to a safer one."""

import logging
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import scipy.linalg

from beam_epca.data.arrays import Array
from beam_epca.errors import ConvergenceError

logger = logging.getLogger("beam_epca")

T = TypeVar("T")


def run_with_fallback(fast_solver: Callable[[], T | None], safe_solver: Callable[[], T]) -> T:
    """Return the result of `fast_solver`, or that of `safe_solver` if it fails.

    `fast_solver` fails by raising `LinAlgError` or `ConvergenceError`, or by returning None, which
    means that it does not apply to the input or that its result failed an accuracy check.
    """
    try:
        result = fast_solver()
    except (np.linalg.LinAlgError, ConvergenceError) as error:
        logger.info("Falling back to a safer solver after: %s", str(error))
        result = None
    # Outside the handler, so that the traceback no longer holds the failed solver's arrays.
    if result is None:
        return safe_solver()
    return result


def decompose_symmetric(matrix: Array) -> tuple[Array, Array]:
    """Return all eigenvalues, ascending, and the eigenvectors, from the lower triangle.

    LAPACK's divide-and-conquer driver falls back to QR iteration.
    """
    return run_with_fallback(
        lambda: np.linalg.eigh(matrix),
        lambda: scipy.linalg.eigh(matrix, driver="ev", check_finite=False),
    )
