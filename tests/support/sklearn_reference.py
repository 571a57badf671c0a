"""scikit-learn's `PCA` as the reference for `EPCA`."""

import numpy as np
from sklearn.decomposition import PCA

from tests.support.reference import assert_same_up_to_sign, fill_missing


def assert_matches_sklearn_pca(estimator, data, scores):
    """Assert that `estimator` and its `scores` match `PCA` on the mean-imputed dense `data`."""
    imputed = fill_missing(data)
    reference = PCA(estimator.n_components_).fit(imputed)
    expected_scores = reference.transform(imputed)
    assert_same_up_to_sign(scores, expected_scores)
    assert_same_up_to_sign(estimator.components_.T, reference.components_.T)
    for name in ("explained_variance_", "explained_variance_ratio_", "mean_"):
        np.testing.assert_allclose(getattr(estimator, name), getattr(reference, name), rtol=1e-6)
    expected_rows = reference.inverse_transform(expected_scores)
    np.testing.assert_allclose(estimator.inverse_transform(scores), expected_rows, atol=1e-4)
