"""Kernel PCA, against scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.decomposition import PCA, KernelPCA
from sklearn.kernel_approximation import Nystroem

from beam_epca import InputError, Model
from tests.support.blocks import fit_method, get_block_builder, get_selected_indices
from tests.support.reference import (
    DATA_KINDS,
    assert_same_up_to_sign,
    fill_missing,
    generate_matrix,
)


def get_reference_parameters(model, kernel):
    """Return scikit-learn's parameters for the kernel of `model`."""
    name = "poly" if kernel == "polynomial" else kernel
    return {"kernel": name, "gamma": model.facts["gamma"], "degree": 3, "coef0": 1}


@pytest.mark.parametrize("data_kind", DATA_KINDS)
@pytest.mark.parametrize("seed, is_standardized", [(0, False), (1, False), (2, True)])
@pytest.mark.parametrize("kernel", ["rbf", "cosine", "polynomial"])
def test_kernel_pca_is_exact_when_every_row_is_a_landmark(data_kind, seed, is_standardized, kernel):
    data = generate_matrix(seed, data_kind)
    new_data = generate_matrix(seed + 9, data_kind, 20)
    build_block = get_block_builder(data_kind, seed)
    model, scores = fit_method(
        "kernel", data, seed, build_block, kernel=kernel, components=4, standardize=is_standardized
    )
    # Score the new rows in several chunks, against dense landmarks for seed 1 and else sparse ones.
    projection = replace(
        model.projection, chunk_entries=1_000, max_dense_landmark_entries=2**20 * (seed % 2)
    )
    new_rows = build_block(list(map(tuple, new_data))).load()
    new_scores = replace(model, projection=projection).transform_rows(new_rows)

    points = np.vstack([data, new_data])
    points = np.where(np.isnan(points), np.nanmean(data, axis=0), points)
    if is_standardized:
        points /= points[: len(data)].std(axis=0, ddof=1)
    reference = KernelPCA(eigen_solver="dense", **get_reference_parameters(model, kernel))
    reference.fit(points[: len(data)])
    expected_eigenvalues = reference.eigenvalues_[:4]
    np.testing.assert_allclose(model.eigenvalues, expected_eigenvalues / (len(data) - 1), rtol=1e-6)
    assert_same_up_to_sign(np.vstack([scores, new_scores]), reference.transform(points)[:, :4])
    expected_fraction = expected_eigenvalues.sum() / reference.eigenvalues_.sum()
    assert model.variance_share == pytest.approx(expected_fraction, rel=1e-5)
    assert model.facts["landmark_share"] == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("data_kind", DATA_KINDS)
def test_sampled_landmarks_give_nystrom_approximation_for_any_sharding(data_kind):
    data = generate_matrix(0, data_kind, 300)
    settings = {"landmarks": 25, "components": 3}
    model, scores = fit_method("kernel", data, 0, get_block_builder(data_kind), **settings)
    landmarks = np.zeros((25, 14))
    landmarks[:, get_selected_indices(model)] = model.projection.landmarks.toarray()
    landmarks = np.where(np.isnan(landmarks), np.nanmean(data, axis=0), landmarks)
    assert len(np.unique(landmarks, axis=0)) == 25
    assert set(map(tuple, landmarks)) <= set(map(tuple, fill_missing(data)))
    reference = Nystroem(n_components=25, **get_reference_parameters(model, "rbf")).fit(landmarks)
    assert_same_up_to_sign(scores, PCA(3).fit_transform(reference.transform(fill_missing(data))))
    assert 0.3 < model.facts["landmark_share"] < 0.99
    _, resharded_scores = fit_method("kernel", data, 5, **settings)
    np.testing.assert_allclose(resharded_scores, scores, atol=1e-6)


def test_kernel_pca_returns_no_null_components():
    data = fill_missing(generate_matrix(0, "measurements", 30, 4))
    assert fit_method("kernel", data, kernel="cosine", variance=1)[0].dimensions == 4
    assert fit_method("kernel", data, gamma=1.0, components=99)[0].dimensions == 29


def test_rbf_scores_are_invariant_to_offset():
    data = fill_missing(generate_matrix(0, "measurements", 30, 4))
    _, expected = fit_method("kernel", data, components=3)
    _, actual = fit_method("kernel", data + 1e9, components=3)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_kernel_pca_rejects_degenerate_kernels_and_too_many_landmarks():
    collinear_rows = np.arange(1.0, 21)[:, None] * [1, 2]
    with pytest.raises(InputError, match=r"zero variance \(kernel='cosine'"):
        fit_method("kernel", collinear_rows, kernel="cosine")
    with pytest.raises(InputError, match="overflows"):
        fit_method("kernel", collinear_rows, kernel="polynomial", gamma=1e9, degree=50)
    with pytest.raises(InputError, match=r"pass landmarks=\d+"):
        fit_method("kernel", generate_matrix(0, "visits", 3_000), landmarks=3_000, memory="600MB")


@pytest.mark.parametrize(
    "data_kind, kernel, expected_dtype",
    [
        ("visits", "rbf", np.float32),
        ("counts", "rbf", np.float32),
        ("measurements", "rbf", np.float32),
        ("measurements", "cosine", np.float32),
        # The landmarks' kernel matrix is too ill-conditioned for float32.
        ("visits", "cosine", np.float64),
        ("counts", "cosine", np.float64),
    ],
)
@pytest.mark.slow
def test_large_kernel_fit_agrees_with_float64(data_kind, kernel, expected_dtype):
    data = generate_matrix(0, data_kind, 3_000, 200)
    arguments = "kernel", data, 0, get_block_builder(data_kind)
    settings = {"kernel": kernel, "landmarks": 40, "components": 3}
    model, scores = fit_method(*arguments, **settings)
    float64_only = {"min_float32_rows_per_landmark": np.inf}
    reference, expected = fit_method(*arguments, analyzer_fields=float64_only, **settings)
    assert model.projection.dtype == expected_dtype
    assert reference.projection.dtype == np.float64
    np.testing.assert_allclose(model.eigenvalues, reference.eigenvalues, rtol=1e-5)
    np.testing.assert_allclose(scores, expected, atol=1e-4 * np.abs(expected).max())
    model.save("model")
    assert Model.load("model").projection.dtype == expected_dtype
