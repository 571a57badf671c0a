"""Statistics that indicate whether a column of lists holds ids or vectors."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.io.parsers.numbers import is_numeric_type, to_numbers

ListType: TypeAlias = Literal["ids", "vector", "ambiguous"]

# A few rows of another length do not turn vectors into lists of ids; they are rejected.
MIN_EQUAL_LENGTH_FRACTION = 0.9
# Lists of at least this length, with at least this fraction of zeros, resemble sparse vectors.
MIN_SPARSE_VECTOR_LENGTH = 5
MIN_SPARSE_ZERO_FRACTION = 0.5


@dataclass(frozen=True)
class ListSample:
    """Statistics of sampled lists. The value statistics are false for lists of strings.

    Attributes:
        value_type: The Arrow type of the list elements.
        row_count: The number of sampled lists, including nulls.
        length: The most frequent list length.
        length_fraction: The fraction of the lists that have that length.
        has_fractions: Whether a value is not an integer.
        has_repeats: Whether most lists of that length contain some value twice.
        zero_fraction: The fraction of zeros among the values of those lists.
    """

    value_type: pa.DataType
    row_count: int
    length: int
    length_fraction: float
    has_fractions: bool = False
    has_repeats: bool = False
    zero_fraction: float = 0

    @classmethod
    def from_lists(cls, lists: pa.Array) -> "ListSample":
        """Compute the statistics of an Arrow list array."""
        lengths = np.asarray(pc.list_value_length(lists).drop_null())
        length_counts = np.bincount(lengths, minlength=1)
        length = int(length_counts.argmax())
        length_fraction = length_counts.max() / max(len(lengths), 1)
        sample = cls(lists.type.value_type, len(lists), length, length_fraction)
        if not sample.is_numeric:
            return sample
        values = to_numbers(pc.list_flatten(lists))
        sample = replace(sample, has_fractions=bool(np.any(np.floor(values) < values)))
        if not length:
            return sample
        rows = np.sort(values[np.repeat(lengths == length, lengths)].reshape(-1, length), axis=1)
        has_repeats = np.mean(np.any(rows[:, 1:] == rows[:, :-1], axis=1)) > 0.5
        return replace(
            sample, has_repeats=bool(has_repeats), zero_fraction=float(np.mean(rows == 0))
        )

    @property
    def is_numeric(self) -> bool:
        """Whether the list elements are numbers."""
        return is_numeric_type(self.value_type)

    def infer_list_type(self) -> ListType:
        """Return what the lists hold, for input that has no model.

        Strings, and integer lists of varying length such as [3, 17] and [8], are "ids". Floats such
        as [0.5, 1.5] are a "vector". Integer lists of one length are "ambiguous".
        """
        if not self.is_numeric:
            return "ids"
        if not pa.types.is_integer(self.value_type):
            # Integers that are stored as floats may be ids, if the lengths vary.
            return "vector" if self._has_non_id_values or self._has_equal_lengths else "ambiguous"
        if self.row_count == 1:
            return "ambiguous" if self._is_mostly_zero else "ids"
        if self.length_fraction == 1 or (self._has_equal_lengths and self.has_repeats):
            return "ambiguous"
        return "ids"

    def resembles_vectors(self, column_counts: tuple[int, ...], is_non_binary: bool) -> bool:
        """Return whether the lists may be vectors for a model with one of these column counts.

        Args:
            column_counts: The vector lengths that the model could take.
            is_non_binary: Whether the model's input had values other than 0 and 1. If it had none,
                only lists with repeated values can be its vectors.
        """
        if self._has_non_id_values:
            return True
        if not self._has_equal_lengths:
            return False
        if self._is_mostly_zero:
            return True
        return self.length in column_counts and (is_non_binary or self.has_repeats)

    @property
    def _has_non_id_values(self) -> bool:
        return self.has_fractions or bool(pa.types.is_boolean(self.value_type))

    @property
    def _has_equal_lengths(self) -> bool:
        return self.length_fraction >= MIN_EQUAL_LENGTH_FRACTION

    @property
    def _is_mostly_zero(self) -> bool:
        is_long = self.length >= MIN_SPARSE_VECTOR_LENGTH
        return is_long and self.zero_fraction >= MIN_SPARSE_ZERO_FRACTION
