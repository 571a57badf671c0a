"""Test data with known or difficult spectra, and checks of the eigenpairs computed from it."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from beam_epca.linalg.dense import solve_dense_eigenpairs
from tests.support.reference import generate_visits

# The dense solver, trying float32 first even for a small matrix.
solve_float32_first = partial(solve_dense_eigenpairs, min_float32_dimension=2)


def generate_skewed_visits(seed):
    return generate_visits(seed, 500, 400)


def generate_duplicate_and_empty_visits(seed):
    rows = generate_visits(seed, 400, 400)
    return rows + rows[:50] * 3 + [[]] * 20


def generate_fully_tied_visits(seed):
    return [[f"s{site}"] for site in range(300 + seed)]


def generate_tied_group_visits(seed):
    """Return 20 copies of one data set on disjoint columns, and 150 single-visitor columns."""
    copies = [
        [f"g{copy_index}-{site}" for site in row]
        for copy_index in range(20)
        for row in generate_visits(seed, 12, 8, 4)
    ]
    return copies + [[f"rare{site}"] for site in range(150)]


def generate_low_rank_visits(seed):
    distinct_rows = generate_visits(seed, 7, 4000, 120)
    return [distinct_rows[index] for index in np.random.default_rng(seed).integers(7, size=300)]


def generate_nearly_constant_visits(seed):
    """Return rows with one constant column, and 30 columns that are each absent from one row."""
    rows = []
    for row_index, row in enumerate(generate_visits(seed, 400, 400)):
        frequent_sites = [f"u{index}" for index in range(30) if index != row_index]
        rows.append([*row, "always", *frequent_sites])
    return rows


VISIT_GENERATORS = [
    generate_skewed_visits,
    generate_duplicate_and_empty_visits,
    generate_fully_tied_visits,
    generate_tied_group_visits,
    generate_low_rank_visits,
    generate_nearly_constant_visits,
]


def generate_spectrum(rng, size):
    """Return descending eigenvalues: outliers, two ties or clusters, and a bulk or zeros."""
    outliers = 1 + 10 ** rng.uniform(-6, 2, rng.integers(5))
    clusters = []
    for level, max_count in ((1, 14), (1 - 10 ** rng.uniform(-5, -0.5), size // 2)):
        width = rng.choice([0, 10 ** rng.uniform(-7, -3)])
        clusters.append(level * (1 + width * rng.random(rng.integers(2, max_count))))
    bulk = rng.choice([0, 0.1, 0.6]) * rng.random(size)
    return -np.sort(-np.concatenate([outliers, *clusters, bulk])[:size])


def generate_symmetric_matrix(spectrum, seed=0):
    """Return a matrix with the eigenvalues `spectrum`, and its random eigenvectors."""
    size = len(spectrum)
    eigenvectors = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]
    return eigenvectors * spectrum @ eigenvectors.T, eigenvectors


def generate_dense_rows(rng, spectrum):
    """Return dense rows whose scatter matrix has the eigenvalues `spectrum`."""
    size = len(spectrum)
    noise = rng.normal(size=(size + 1, size))
    left = np.linalg.qr(noise - noise.mean(axis=0))[0]
    right = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return left * np.sqrt(spectrum) @ right.T


def compute_scatter(matrix):
    """Return the dense scatter matrix of the sparse rows `matrix`."""
    matrix = sp.csr_array(matrix, dtype=float)
    column_sums = matrix.sum(axis=0)
    return (matrix.T @ matrix).toarray() - np.outer(column_sums, column_sums) / matrix.shape[0]


def assert_eigenpairs(matrix, values, vectors, expected_values):
    """Check the eigenvalues, residuals and orthonormality against the documented accuracy."""
    rounding_error = 1e-13 * expected_values[0]
    np.testing.assert_allclose(values, expected_values, rtol=1e-6, atol=rounding_error)
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)
    assert np.all(residuals <= 1e-4 * values + rounding_error)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-5)


def raise_lapack_error(*_, **__):
    raise np.linalg.LinAlgError("injected failure")
