"""The test accuracy of scikit-learn's k-nearest-neighbors classifier and linear SVM."""

import numpy as np
import scipy.sparse as sp
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from beam_epca.data.arrays import Array, Matrix, cast_matrix, sum_columns, sum_squares


def compute_accuracies(
    train_features: Matrix,
    train_labels: Array,
    test_features: Matrix,
    test_labels: Array,
    neighbor_count: int,
) -> dict[str, float]:
    """Train both classifiers, and return their accuracies on the test rows.

    Args:
        train_features: Shape (train rows, features), dense or sparse.
        train_labels: Shape (train rows,).
        test_features: Shape (test rows, features).
        test_labels: Shape (test rows,).
        neighbor_count: The k of KNN. It is limited to the number of training rows.

    Returns:
        The accuracies `knn` and `svm`, and the balanced accuracies `knn_balanced` and
        `svm_balanced`: the mean recall over the classes that occur in `test_labels`.
    """
    train_features = _convert_for_liblinear(train_features)
    test_features = _convert_for_liblinear(test_features)
    knn = KNeighborsClassifier(min(neighbor_count, len(train_labels)), algorithm="brute")
    svm = LinearSVC(class_weight="balanced", dual=False)
    # One scale for all columns, so that the SVM's C means the same after every reduction.
    svm_scale = _compute_unit_variance_scale(train_features)
    _, class_indices, class_sizes = np.unique(test_labels, return_inverse=True, return_counts=True)
    accuracies = {}
    for name, classifier, scale in (("knn", knn, 1), ("svm", svm, svm_scale)):
        classifier.fit(train_features * scale, train_labels)
        is_correct = classifier.predict(test_features * scale) == test_labels
        recalls = np.bincount(class_indices, weights=is_correct) / class_sizes
        accuracies[name] = float(is_correct.mean())
        accuracies[f"{name}_balanced"] = float(recalls.mean())
    return accuracies


def _compute_unit_variance_scale(features: Matrix) -> float:
    """Return the factor that scales the total variance of `features` to 1, or 1 if it is zero."""
    row_count = features.shape[0]
    means = sum_columns(features) / row_count
    total_variance = sum_squares(features, 0).sum() / row_count - np.sum(means**2)
    return 1 / np.sqrt(total_variance) if total_variance > 0 else 1


def _convert_for_liblinear(features: Matrix) -> Matrix:
    """Return `features` as float64, with the 32-bit sparse indices that liblinear requires."""
    features = cast_matrix(features, float)
    if isinstance(features, np.ndarray):
        return features
    indices, indptr = sp.safely_cast_index_arrays(features)
    return sp.csr_array((features.data, indices, indptr), features.shape)
