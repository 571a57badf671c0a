"""The experiment for unlabeled rows: recommend ids to each row, and look for its held-out ids."""

import numpy as np
import pyarrow as pa

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.local_executor import count_columns
from beam_epca.data.arrays import Array, Sparse, reindex_columns
from beam_epca.data.ids import find_column_indices
from beam_epca.evaluation.entries import contains_entries, count_entries
from beam_epca.evaluation.holdout import Holdout
from beam_epca.evaluation.results import RECOMMENDATION_METRICS, TOP_N, Result
from beam_epca.evaluation.trials import Task, measure_fit
from beam_epca.model import Model
from beam_epca.projections.ranking import ColumnRanker


class RecommendationTask(Task):
    """Recall and NDCG of the top `TOP_N` ids. The baseline recommends the most popular ids.

    A held-out id that a model has no column for counts as a miss. `split_summary` has
    `Holdout.counts` and these keys:

    - `rows_train`: the number of rows that each model is fitted on.
    - `rows_test`: the number of rows that the metrics are averaged over.
    - `ids_held_out`: the number of held-out ids of those rows.
    - `ids_unknown`: how many of those occur in no training row.

    Args:
        holdout: The training rows and the held-out ids.
        context: The memory budget and the store for counting the columns.
    """

    name = "recommendation"
    ranking_metrics = RECOMMENDATION_METRICS

    def __init__(self, holdout: Holdout, context: FitContext) -> None:
        self.train_blocks = holdout.train_blocks
        self._inputs = holdout.inputs
        self._targets = holdout.targets
        self._statistics, self._count_cost = measure_fit(
            lambda: count_columns(holdout.train_blocks, context).to_arrays()
        )
        is_unknown = find_column_indices(self._targets.names, self._statistics["names"]) < 0
        target_counts = self._targets.count_nonzero()
        self.split_summary = holdout.counts | {
            "rows_train": sum(block.row_count for block in holdout.train_blocks),
            "rows_test": len(self._targets.ids),
            "ids_held_out": int(target_counts.sum()),
            "ids_unknown": int(target_counts[is_unknown].sum()),
        }

    def run_baseline(self) -> Result:
        names = self._statistics["names"]
        # The ranker treats close values as tied, which large counts may be and their ranks are not.
        _, count_ranks = np.unique(self._statistics["counts"], return_inverse=True)
        ranker = ColumnRanker(np.zeros((len(names), 0)), count_ranks + 1.0, names)
        column_indices = find_column_indices(self._inputs.names, names)
        excluded: Sparse = reindex_columns(self._inputs.matrix, column_indices, len(names))
        top_indices = ranker.find_top_columns(np.zeros((excluded.shape[0], 0)), excluded, TOP_N)
        return {
            "method": "popular",
            "weighting": "none",
            "columns": len(names),
            **self._count_cost,
            **self._compute_metrics(top_indices, names),
        }

    def evaluate_model(self, model: Model) -> dict[str, float]:
        column_indices = model.preprocessor.find_column_indices(self._inputs.names)
        top_indices = model.recommend_indices(self._inputs.matrix, column_indices, TOP_N)
        return self._compute_metrics(top_indices, model.preprocessor.names)

    def _compute_metrics(self, top_indices: Array, names: pa.Array) -> dict[str, float]:
        """Return the mean recall and NDCG of `top_indices`, which index `names` or are -1."""
        column_indices = find_column_indices(self._targets.names, names)
        targets: Sparse = reindex_columns(self._targets.matrix, column_indices, len(names))
        is_hit = contains_entries(targets, np.arange(len(top_indices))[:, None], top_indices)
        target_counts = count_entries(self._targets)
        discounts = 1 / np.log2(np.arange(TOP_N) + 2)
        gains = is_hit @ discounts[: is_hit.shape[1]]
        ideal_gains = discounts.cumsum()[np.minimum(target_counts, TOP_N) - 1]
        return {
            "recall_at_20": float(np.mean(is_hit.sum(axis=1) / target_counts)),
            "ndcg_at_20": float(np.mean(gains / ideal_gains)),
        }
