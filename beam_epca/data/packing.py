"""Lossless compression of floats as scaled integers. Most parsed values are short decimals."""

import numpy as np

from beam_epca.data.arrays import CACHE_ENTRIES, Array, iter_slices
from beam_epca.data.store import Arrays

MAX_DECIMALS = 9
# The divisor and the integer dtype are chosen from at most this many evenly spaced values.
MAX_SAMPLE_SIZE = 500
# The dtype allows for values up to this multiple of the largest one in the sample.
MAGNITUDE_MARGIN = 4


def pack_floats(values: Array) -> dict[str, Array]:
    """Encode float64 `values` as integers and a power of ten, if that is exactly reversible.

    Returns:
        Integer "values" of the same shape, and the "divisor" that restores them, shape (1,). If
        there is no exact encoding, only the unchanged "values".
    """
    flat_values = values.ravel()
    if values.dtype != np.float64 or not len(flat_values):
        return {"values": values}
    sample = flat_values[:: 1 + len(flat_values) // MAX_SAMPLE_SIZE]
    divisor = _find_divisor(sample)
    if divisor is None:
        return {"values": values}
    max_magnitude = MAGNITUDE_MARGIN * divisor * np.abs(sample).max()
    integers: Array = np.empty(len(flat_values), np.int16 if max_magnitude < 2**15 else np.int32)
    # A value that overflows or is NaN decodes to a different value, so the comparison detects it.
    with np.errstate(invalid="ignore"):
        for batch in iter_slices(len(flat_values), CACHE_ENTRIES):
            integers[batch] = np.rint(flat_values[batch] * divisor)
            if not np.array_equal(integers[batch] / divisor, flat_values[batch]):
                return {"values": values}
    return {"values": integers.reshape(values.shape), "divisor": np.array([divisor])}


def unpack_floats(arrays: Arrays) -> Array:
    """Return the values that `pack_floats` put in `arrays`, as float64."""
    if "divisor" in arrays:
        return arrays["values"] / arrays["divisor"]
    return arrays["values"].astype(float, copy=False)


def _find_divisor(sample: Array) -> float | None:
    """Return the smallest power of ten that encodes all of `sample` exactly, or None."""
    divisors = 10.0 ** np.arange(MAX_DECIMALS + 1)[:, None]
    is_exact = np.all(np.rint(sample * divisors) / divisors == sample, axis=1)
    if not is_exact.any():
        return None
    return float(divisors[is_exact.argmax(), 0])
