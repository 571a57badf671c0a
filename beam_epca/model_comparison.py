"""The drift of a model from a reference model, and its alignment to that model's coordinates."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from beam_epca.data.arrays import Array
from beam_epca.data.store import ArrayStore
from beam_epca.data.strings import is_in
from beam_epca.errors import InputError, Message, Setting
from beam_epca.preprocessing.weighting import ELEMENTWISE_WEIGHTINGS
from beam_epca.projections.alignment import (
    Alignment,
    compute_drift,
    compute_overlap,
    solve_procrustes,
)
from beam_epca.statistics.columns import ColumnStatistics

if TYPE_CHECKING:
    from beam_epca.model import Model

REMOVE_ALIGN_TO = Message("remove ", Setting("align_to"))


def compare_models(
    model: "Model", reference_model: "Model", aligned: bool, store: ArrayStore, remedy: Message
) -> "Model":
    """Return `model` with `drift` and, if `aligned`, `alignment`. See `Model.compare_to`."""
    if aligned:
        model.settings.check_same_weighting(reference_model.settings, remedy)
    if aligned and reference_model.schema.vector_length and is_in(model.columns.names, ["0"]).any():
        raise InputError(
            "the reference model numbers its columns from 1, and this input has a column 0; "
            "renumber the input, or ",
            remedy,
        )
    # These include the columns that `model` dropped, whose means contribute to the offset.
    reference_indices = reference_model.preprocessor.find_column_indices(model.columns.names)
    selected_reference_indices = reference_indices[: model.columns.selected_count]
    overlap = compute_overlap(
        model.components.T, reference_model.components.T, selected_reference_indices
    )
    drift: dict[str, Any] = {"since": reference_model.model_id}
    drift |= compute_drift(
        overlap,
        reference_model.eigenvalues,
        model.preprocessor.names,
        reference_model.preprocessor.names,
    )
    if not aligned:
        return replace(model, drift=drift)

    if np.all(selected_reference_indices < 0):
        raise InputError(
            "no selected column is in the reference model, so this is probably the wrong input; "
            "to start new coordinates instead, ",
            remedy,
        )
    if reference_model.alignment:
        overlap = overlap @ reference_model.alignment.rotation
    # The least-squares offset gives the mean row the same scores in both models.
    mean_row = _compute_mean_row(model.columns)[None]
    mean_scores, _ = _remove_weighting(reference_model).score_matrix(mean_row, reference_indices)
    arrays = {"rotation": solve_procrustes(overlap), "offset": mean_scores[0].astype(float)}
    alignment = Alignment(reference_model.coordinates, store.put(arrays))
    return replace(model, drift=drift, alignment=alignment)


def _compute_mean_row(columns: ColumnStatistics) -> Array:
    """Return the mean of each column after weighting.

    The fit weights only the selected columns. For the others, "binary" and "log" assume that all
    nonzero values are equal, and "tfidf" and "degree", which have no weight for them, give 0.
    """
    means = columns.to_weighted().means
    if columns.weighting not in ELEMENTWISE_WEIGHTINGS:
        return means
    dropped = slice(columns.selected_count, None)
    counts = columns.counts[dropped]
    dropped_means = counts / columns.row_count
    if columns.weighting == "log":
        nonzero_means = columns.means[dropped] * columns.row_count / counts.clip(1)
        dropped_means *= np.log1p(nonzero_means.clip(0))
    return np.concatenate([means[: columns.selected_count], dropped_means])


def _remove_weighting(model: "Model") -> "Model":
    """Return a copy of `model` that scores rows to which its weighting has been applied."""
    projection = replace(model.projection, preprocessor=model.preprocessor.remove_weighting())
    return replace(model, projection=projection)
