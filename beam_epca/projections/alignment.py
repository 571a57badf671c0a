"""Alignment and drift between fits. A refit can negate, reorder and rotate the components."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array, find_indices, iter_slices, sum_squares
from beam_epca.data.store import ArrayRef

# A drift report lists at most this many added columns, and this many removed columns.
MAX_LISTED_COLUMNS = 1_000
# The size of a temporary float64 copy of the loadings.
CHUNK_ENTRIES = 1_000_000


@dataclass(frozen=True, eq=False)
class Alignment:
    """The map `scores @ rotation + offset` into the coordinates of a reference model.

    Attributes:
        origin: The `model_id` of the model that defined the coordinates.
        data: The arrays `rotation` and `offset`.
    """

    origin: str
    data: ArrayRef

    @property
    def rotation(self) -> Array:
        """The matrix with orthonormal rows, shape (components, aligned dimensions)."""
        return self.data.load()["rotation"]

    @property
    def offset(self) -> Array:
        """The aligned scores of the mean row, shape (aligned dimensions,)."""
        return self.data.load()["offset"]

    def apply(self, scores: Array) -> Array:
        """Return the aligned scores, in the dtype of `scores`."""
        aligned_scores = scores @ self.rotation.astype(scores.dtype)
        aligned_scores += self.offset.astype(scores.dtype)
        return aligned_scores

    def invert(self, aligned_scores: Array) -> Array:
        """Return the scores on the model's components; the inverse of `apply`."""
        return (aligned_scores - self.offset) @ self.rotation.T


def compute_overlap(loadings: Array, reference_loadings: Array, reference_indices: Array) -> Array:
    """Return `loadings.T @ reference_loadings` over the columns that both models selected.

    Args:
        loadings: Shape (d, k).
        reference_loadings: Shape (reference d, reference k).
        reference_indices: For each row of `loadings`, its row in `reference_loadings`, or -1.
    """
    common_indices = np.flatnonzero(reference_indices >= 0)
    overlap = np.zeros((loadings.shape[1], reference_loadings.shape[1]))
    for chunk in iter_slices(len(common_indices), CHUNK_ENTRIES // max(overlap.shape)):
        indices = common_indices[chunk]
        overlap += (
            loadings[indices].astype(float).T @ reference_loadings[reference_indices[indices]]
        )
    return overlap


def solve_procrustes(overlap: Array) -> Array:
    """Return the orthogonal R that minimizes the norm of W R - V, where `overlap` is W'V."""
    left_vectors, _, right_vectors = np.linalg.svd(overlap, full_matrices=False)
    return left_vectors @ right_vectors


def compute_drift(
    overlap: Array, reference_eigenvalues: Array, names: pa.Array, reference_names: pa.Array
) -> dict[str, Any]:
    """Return the `drift` object of model.json and summary.json. Its keys are stored.

    Args:
        overlap: The result of `compute_overlap`.
        reference_eigenvalues: The variance of each of the reference model's components.
        names: The model's selected columns.
        reference_names: The reference model's selected columns.

    Returns:
        `variance_retained`, the fraction of the variance of the reference model's components that
        lies in the new subspace; the principal `angles` between the two subspaces, in degrees and
        ascending; the names of the added columns (`entered`) and of the removed ones (`left`); and
        the count of each.
    """
    retained_fraction = np.average(sum_squares(overlap, 0), weights=reference_eigenvalues)
    cosines = np.linalg.svd(overlap, compute_uv=False)
    angles = np.degrees(np.arccos(cosines.clip(0, 1)))
    added_names = names.filter(find_indices(names, reference_names) < 0)
    removed_names = reference_names.filter(find_indices(reference_names, names) < 0)
    return {
        "variance_retained": round(min(float(retained_fraction), 1), 6),
        "angles": angles.round(2).tolist(),
        "columns_entered": len(added_names),
        "entered": added_names[:MAX_LISTED_COLUMNS].to_pylist(),
        "columns_left": len(removed_names),
        "left": removed_names[:MAX_LISTED_COLUMNS].to_pylist(),
    }
