"""Vectorized hash functions, whose results are the same in every process and on every machine."""

import zlib
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array, iter_slices
from beam_epca.data.strings import get_bytes_and_offsets

# The vectorized loop hashes this many leading bytes of each string. Longer strings are few per
# block, so each also gets a CRC-32 call that covers all its bytes.
VECTORIZED_HASH_BYTES = 4_096
# Hashing copies the strings, so it takes about this many bytes of them at a time.
HASH_BATCH_BYTES = 4 * 2**20
# 2**64 divided by the golden ratio, as in Fibonacci hashing. It is odd, and so invertible.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
WORD_BYTES = 8
HALF_WORD_BITS = np.uint64(32)


def hash_uint64(values: Array) -> Array:
    """Return a bijective hash of each of the uint64 `values`. The hash of 0 is 0."""
    return _mix_bits(_mix_bits(values))


def partition_strings(
    strings: pa.Array, bucket_count: int, salt: int
) -> Iterator[tuple[int, Array]]:
    """Hash-partition `strings` into `bucket_count` buckets. Each `salt` gives another partition.

    Yields:
        The index of each nonempty bucket, and the ascending indices of its strings.
    """
    hashes = np.empty(len(strings), np.uint64)
    batch_length = len(strings) * HASH_BATCH_BYTES // max(strings.nbytes, 1)
    for batch in iter_slices(len(strings), batch_length):
        hashes[batch] = _hash_strings(strings[batch], salt) >> HALF_WORD_BITS
    # Scale the 32-bit hashes to the range [0, bucket_count).
    bucket_indices = (hashes * np.uint64(bucket_count)) >> HALF_WORD_BITS
    bucket_indices = bucket_indices.astype(np.min_scalar_type(bucket_count))
    order = np.argsort(bucket_indices, kind="stable")
    offsets = np.searchsorted(
        bucket_indices[order], np.arange(bucket_count + 1, dtype=bucket_indices.dtype)
    )
    for bucket_index, (start, stop) in enumerate(pairwise(offsets)):
        if start < stop:
            yield bucket_index, order[start:stop]


def _mix_bits(values: Array) -> Array:
    return (values ^ (values >> HALF_WORD_BITS)) * HASH_MULTIPLIER


def _hash_strings(strings: pa.Array, salt: int) -> Array:
    """Return a uint64 hash of each string. Each step consumes one 64-bit word of every string."""
    data, offsets = get_bytes_and_offsets(strings)
    padded_data = b"".join([data.data, bytes(WORD_BYTES)])
    # Overlapping words: element i is the little-endian word that starts at byte i.
    words = np.ndarray(len(data) + 1, "<u8", padded_data, strides=(1,))
    starts = offsets[:-1]
    lengths = np.diff(offsets)
    hashes = np.full(len(strings), salt, np.uint64)
    for index in np.flatnonzero(lengths > VECTORIZED_HASH_BYTES):
        hashes[index] += np.uint64(zlib.crc32(padded_data[starts[index] : offsets[index + 1]]))
    max_length = min(lengths.max(initial=0), VECTORIZED_HASH_BYTES)
    for position in range(0, max_length, WORD_BYTES):
        active = np.flatnonzero(lengths > position) if position else slice(None)
        # Shift out the bytes that lie past the end of the string.
        excess_bits = (8 * np.maximum(position + WORD_BYTES - lengths[active], 0)).astype(np.uint64)
        next_words = words[starts[active] + position] << excess_bits
        hashes[active] = _mix_bits((hashes[active] + next_words) * HASH_MULTIPLIER)
    return hashes
