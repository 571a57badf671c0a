"""Seeded data, and reference results that dense NumPy computes without the product's code."""

import lzma
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DATA_KINDS = ["visits", "counts", "measurements"]


def generate_visits(seed, rows=200, sites=60, length=6, prefix="s"):
    """Return lists of distinct ids with Zipf frequencies, from about `length` draws each."""
    random = np.random.default_rng(seed)
    weights = 1 / np.arange(1, sites + 1)
    visits = []
    for _ in range(rows):
        draws = random.choice(sites, random.integers(1, 2 * length), p=weights / weights.sum())
        visits.append([f"{prefix}{site}" for site in dict.fromkeys(draws)])
    return visits


def generate_table(seed, rows=60, columns=5):
    """Return correlated values with three decimals. The first column is in the thousands."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(rows, columns)) @ random.normal(size=(columns, columns))
    return np.round(values * np.r_[900, np.ones(columns - 1)], 3)


def generate_matrix(seed, data_kind, rows=90, columns=14):
    """Return an array of 0/1 "visits", sparse "counts", or "measurements" with missing values."""
    random = np.random.default_rng(seed)
    if data_kind == "measurements":
        data = generate_table(seed, rows, columns) / np.r_[300, np.ones(columns - 1)] + 7
        data[random.random(data.shape) < 0.02] = np.nan
        return data
    densities = 0.7 / np.arange(1, columns + 1) ** 1.5 + 0.02
    data = (random.random((rows, columns)) < densities).astype(float)
    # No column is all zero.
    data[np.arange(columns) % rows, np.arange(columns)] = 1
    if data_kind == "counts":
        return data * random.integers(1, 5, data.shape)
    return data


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines), newline="")
    return str(path)


def write_compressed(path, data):
    """Write the bytes `data`, compressed as the suffix of `path` requires, and return `path`."""
    with lzma.open(path, "wb") if path.endswith(".xz") else pa.output_stream(path) as file:
        file.write(data)
    return path


def write_visits(path, rows, delimiter=" "):
    return write_lines(path, map(delimiter.join, rows))


def read_scores(directory):
    """Return the Parquet table in `directory`, and its scores as an array."""
    table = pq.read_table(directory)
    return table, np.array(table["scores"].to_pylist())


def to_dense_matrix(rows, names):
    """Return the 0/1 matrix of lists of ids, over the columns `names`."""
    return np.array([[name in row for name in names] for row in map(set, rows)], float)


def list_varying_names(rows):
    """Return the sorted ids that occur in some rows but not in all."""
    id_sets = list(map(set, rows))
    return sorted(set.union(*id_sets) - set.intersection(*id_sets))


def fill_missing(data):
    """Return `data` with each NaN replaced by its column's mean."""
    return np.where(np.isnan(data), np.nanmean(data, axis=0), data)


def standardize(data):
    return (data - data.mean(axis=0)) / data.std(axis=0, ddof=1)


def assert_is_pca(eigenvalues, components, data, variance=None, max_components=None):
    """Assert that the eigenpairs have the documented count and accuracy for the dense `data`."""
    centered = data - data.mean(axis=0)
    # A second pass removes the rounding error of a large mean.
    centered -= centered.mean(axis=0)
    covariance = centered.T @ centered / (len(data) - 1)
    expected = np.linalg.eigvalsh(covariance)[::-1]
    k = int(np.sum(expected > 1e-12 * expected[0]))
    if variance is not None:
        target = variance * expected.sum() * (1 - 1e-12)
        k = min(k, 1 + int(np.sum(expected.cumsum() < target)))
    assert len(eigenvalues) == min(k, max_components or k)

    rounding_error = 1e-13 * expected[0]
    np.testing.assert_allclose(
        eigenvalues, expected[: len(eigenvalues)], rtol=1e-6, atol=rounding_error
    )
    axes = components.T.astype(float)
    residuals = np.linalg.norm(covariance @ axes - axes * eigenvalues, axis=0)
    assert np.all(residuals <= 1e-4 * eigenvalues + rounding_error)
    # Together with the residuals, orthonormality determines the subspace of tied eigenvalues.
    np.testing.assert_allclose(axes.T @ axes, np.eye(len(eigenvalues)), atol=1e-5)


def assert_scores(scores, model, data):
    """Assert that `scores` are the projection of the dense `data` on the model's components."""
    expected = np.nan_to_num((data - model.mean) / model.scale) @ model.components.T.astype(float)
    if model.alignment:
        expected = expected @ model.alignment.rotation + model.alignment.offset
    np.testing.assert_allclose(scores, expected, atol=1e-5 * np.abs(expected).max())


def assert_fits_visits(model, rows, variance=0.95, max_components=None):
    """Assert that `model` is the PCA of lists of ids."""
    assert sorted(model.names) == list_varying_names(rows)
    data = to_dense_matrix(rows, model.names)
    np.testing.assert_allclose(model.mean, data.mean(axis=0), rtol=1e-12)
    assert_is_pca(model.eigenvalues, model.components, data, variance, max_components)


def assert_fits_table(model, data, names, variance=0.95, max_components=None):
    """Assert that `model` is the PCA of `data`, and return that in the model's column order."""
    data = fill_missing(data)[:, [names.index(name) for name in model.names]]
    assert len(model.names) == len(names)
    assert_is_pca(model.eigenvalues, model.components, data, variance, max_components)
    return data


def assert_same_up_to_sign(actual, expected, tolerance=1e-5):
    """Assert that the columns of the two arrays are equal or opposite."""
    assert actual.shape == expected.shape
    signs = np.sign(np.sum(actual * expected, axis=0))
    np.testing.assert_allclose(actual, expected * signs, atol=tolerance * np.abs(expected).max())
