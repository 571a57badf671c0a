"""Building the model of a feature selection from its decision on each column."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.algorithms.context import FitContext
from beam_epca.data.arrays import Array
from beam_epca.errors import InputError, Setting
from beam_epca.model import Model
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.projections.column_selection import ColumnSelection
from beam_epca.statistics.columns import ColumnStatistics

# Scores are compared at this many decimals, so that rounding errors do not break ties.
SCORE_DECIMALS = 12


def build_selection_model(
    context: FitContext,
    columns: ColumnStatistics,
    scores: Array,
    reason_codes: Array,
    reasons: list[str],
    substitute_indices: Array | None = None,
    **facts: Any,
) -> Model:
    """Return a model that keeps the columns whose reason code is 0.

    Args:
        context: The fit.
        columns: All columns. The method has decided on the d that passed the entropy filter.
        scores: The method's score of those d columns, or of all columns.
        reason_codes: For each of the d columns, an index into `reasons`.
        reasons: Why a column is kept, followed by the reasons why one is dropped.
        substitute_indices: For each of the d columns, the kept column that replaces it, or -1.
        **facts: The method's additional entries in `Model.facts`.
    """
    column_count = len(columns.names)
    filter_codes, filter_reasons = _explain_filtered_columns(columns, context.settings.min_count)
    all_codes = np.concatenate([reason_codes, len(reasons) + filter_codes])
    kept_first = np.argsort(all_codes > 0, kind="stable")
    missing_scores = pa.nulls(column_count - len(scores), pa.float64())
    all_scores = pa.concat_arrays([pa.array(scores.astype(float)), missing_scores])
    substitutes = np.full(column_count, -1)
    if substitute_indices is not None:
        substitutes[: columns.selected_count] = substitute_indices
    substitutes = substitutes[kept_first]
    arrays = {
        "score": all_scores.take(kept_first),
        "reason": pa.array([*reasons, *filter_reasons]).take(all_codes[kept_first]),
        "like": columns.names.take(pa.array(substitutes, mask=substitutes < 0)),
    }
    store = context.shared_store
    selected_columns = columns.reorder(kept_first, int(np.sum(reason_codes == 0)), store)
    projection = ColumnSelection(Preprocessor(selected_columns), store.put(arrays))
    return context.build_model(projection, "none", **facts)


def _explain_filtered_columns(columns: ColumnStatistics, min_count: int) -> tuple[Array, list[str]]:
    """Return a reason code for each column that the entropy filter dropped, and the reasons."""
    dropped = slice(columns.selected_count, None)
    # The first reason that applies is reported.
    masks_by_reason = {
        "has no value": columns.missing_counts[dropped] == columns.row_count,
        "constant": columns.variances[dropped] == 0,
        f"in fewer than {min_count:,} rows": columns.counts[dropped] < min_count,
        "too little entropy": np.ones(len(columns.names) - columns.selected_count, bool),
    }
    return np.argmax(list(masks_by_reason.values()), axis=0), list(masks_by_reason)


def select_by_score(
    context: FitContext,
    columns: ColumnStatistics,
    scores: Array,
    threshold_setting: str,
    score_name: str,
) -> Model:
    """Keep the columns whose absolute score reaches a threshold or, with `top`, the best ones.

    Args:
        context: The fit.
        columns: All columns.
        scores: The score of each column that passed the entropy filter.
        threshold_setting: The field of `MethodSettings` that holds the threshold.
        score_name: What the scores are, for the reasons in the selection table.

    Raises:
        InputError: If no column reaches the threshold.
    """
    magnitudes = np.abs(scores).round(SCORE_DECIMALS)
    top = context.method_settings.top
    if top:
        table = pa.table({"magnitude": magnitudes, "name": columns.selected_names})
        sort_keys = [("magnitude", "descending"), ("name", "ascending")]
        ranking = np.asarray(pc.sort_indices(table, sort_keys))
        reason_codes = np.ones(len(magnitudes), int)
        reason_codes[ranking[:top]] = 0
        criterion = f"the top {top:,} by {score_name}"
        reasons = [f"among {criterion}", f"not among {criterion}"]
    else:
        threshold = getattr(context.method_settings, threshold_setting)
        reason_codes = (magnitudes < threshold).astype(int)
        reasons = [f"{score_name} of at least {threshold:g}", f"{score_name} below {threshold:g}"]
    if reason_codes.all():
        raise InputError(
            f"no column is left: the highest {score_name} is {magnitudes.max():.4g}; lower ",
            Setting(threshold_setting),
            ", or pass ",
            Setting("top"),
        )
    return build_selection_model(context, columns, scores, reason_codes, reasons)
