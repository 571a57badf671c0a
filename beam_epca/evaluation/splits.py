"""Seeded, stratified samples of labeled row blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.algorithms.labels import LABELS_REMEDY, get_class_names
from beam_epca.data.arrays import Array
from beam_epca.data.blocks import RejectedRecords, RowBlock
from beam_epca.data.store import ArrayStore
from beam_epca.errors import InputError, Message, Setting
from beam_epca.runtime.parallel import parallel_map
from beam_epca.statistics.accumulator import MAX_LABELS


@dataclass(frozen=True)
class LabeledRows:
    """Row blocks, with the class of each row.

    Attributes:
        blocks: The non-empty blocks, in input order.
        class_indices: Each row's index into `classes`, shape (rows,).
        classes: The distinct labels, sorted.
    """

    blocks: list[RowBlock]
    class_indices: Array
    classes: tuple[str, ...]

    @classmethod
    def from_blocks(
        cls, blocks: Sequence[RowBlock], train_classes: tuple[str, ...] = ()
    ) -> "LabeledRows":
        """Sort `blocks` into input order, and encode their labels.

        Args:
            blocks: The blocks, in any order.
            train_classes: For test rows, the classes of the training rows.

        Raises:
            InputError: If a row has no label, there are too few or too many classes, or no label
                is among `train_classes`.
        """
        sorted_blocks = sorted(
            (block for block in blocks if block.row_count), key=lambda block: block.sort_key
        )
        labels = pa.chunked_array([block.load().labels for block in sorted_blocks], pa.string())
        # One label beyond the limit is enough for `get_class_names` to reject them.
        distinct_labels = set(pc.unique(labels).drop_null()[: MAX_LABELS + 1].to_pylist())
        if train_classes and distinct_labels and distinct_labels.isdisjoint(train_classes):
            raise InputError(
                f"the test labels (such as {min(distinct_labels)!r}) and the training labels (such "
                f"as {train_classes[0]!r}) have no value in common; use the same labels in both"
            )
        classes = get_class_names(distinct_labels | set(train_classes), "evaluate")
        if labels.null_count:
            raise _create_unlabeled_error(labels.null_count, is_test=bool(train_classes))
        return cls(sorted_blocks, np.asarray(pc.index_in(labels, pa.array(classes))), classes)

    @property
    def row_count(self) -> int:
        return len(self.class_indices)

    @property
    def labels(self) -> Array:
        """Each row's label, shape (rows,)."""
        return np.array(self.classes).take(self.class_indices)

    def draw_stratified_mask(self, fraction: float, seed: int) -> Array:
        """Return a random row mask that selects `fraction` of each class, to within one row."""
        permutation = np.random.default_rng(seed).permutation(self.row_count)
        class_order = permutation[np.argsort(self.class_indices[permutation], kind="stable")]
        # Systematic sampling: select a row wherever the rounded cumulative quota increases.
        cumulative_quotas = np.floor(np.arange(self.row_count + 1) * fraction + 0.5)
        mask = np.zeros(self.row_count, bool)
        mask[class_order] = np.diff(cumulative_quotas) > 0
        return mask

    def select_rows(self, mask: Array, store: ArrayStore) -> "LabeledRows":
        """Return the rows where `mask` is true, as new blocks in `store`."""

        def filter_block(block_and_mask: tuple[RowBlock, Array]) -> RowBlock:
            block, block_mask = block_and_mask
            rows = block.load().take(np.flatnonzero(block_mask))
            filtered = RowBlock.from_rows(rows, RejectedRecords.create_empty(), block.schema, store)
            return replace(filtered, sort_key=block.sort_key)

        block_stops = np.cumsum([block.row_count for block in self.blocks])
        block_masks = np.split(mask, block_stops[:-1])
        nonempty_selections = (
            (block, block_mask)
            for block, block_mask in zip(self.blocks, block_masks, strict=True)
            if block_mask.any()
        )
        blocks = parallel_map(filter_block, nonempty_selections)
        return LabeledRows(blocks, self.class_indices[mask], self.classes)

    def sample_rows(self, max_rows: int, seed: int, store: ArrayStore) -> "LabeledRows":
        """Return a stratified sample of `max_rows` rows, or all rows if there are no more."""
        if self.row_count <= max_rows:
            return self
        return self.select_rows(self.draw_stratified_mask(max_rows / self.row_count, seed), store)


def _create_unlabeled_error(unlabeled_count: int, is_test: bool) -> InputError:
    remedy = LABELS_REMEDY
    if is_test:
        remedy = Message(
            remedy, " (the command takes a test label file as ", Setting("test_label_file"), ")"
        )
    return InputError(
        f"evaluate needs a label in every row, and {unlabeled_count:,} have none; ",
        remedy,
        ", or remove those rows",
    )
