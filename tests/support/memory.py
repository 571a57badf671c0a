"""Measuring peak memory, and building inputs that are wide or have long names."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.data.blocks import RejectedRecords, RowBlock, Rows
from beam_epca.data.schema import InputSchema
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator

MB = 2**20
URL_PREFIX = "https://example.com/" + "path/" * 60
# Arrow buffers must not outlive their pool.
_PROXY_POOLS = []


@contextmanager
def track_arrow_memory():
    """Yield a pool whose `max_memory` is the peak of Arrow's allocations in the context."""
    default_pool = pa.default_memory_pool()
    proxy_pool = pa.proxy_memory_pool(default_pool)
    _PROXY_POOLS.append(proxy_pool)
    pa.set_memory_pool(proxy_pool)
    try:
        yield proxy_pool
    finally:
        pa.set_memory_pool(default_pool)


def measure_numpy_peak(function):
    """Return the peak bytes that Python and NumPy allocate during `function()`."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def build_names(count, prefix=URL_PREFIX):
    """Return `count` distinct strings: `prefix`, followed by an index."""
    return pa.array([f"{prefix}{index}" for index in range(count)])


def build_block(matrix, names=None, ids=None):
    """Return a block of a table. By default it has no ids, and the columns c0, c1 and so on."""
    row_count, column_count = matrix.shape
    nulls = pa.nulls(row_count, pa.string())
    if names is None:
        names = build_names(column_count, "c")
    if ids is None:
        ids = nulls
    rows = Rows(names, matrix, ids, nulls, np.arange(row_count))
    return RowBlock.from_rows(rows, RejectedRecords.create_empty(), InputSchema("table"))


def build_binary_block(names):
    """Return a block of two rows, in which only the first two columns have an entry."""
    return build_block(sp.csr_array(np.eye(2, len(names), dtype=bool)), names)


def accumulate_statistics(blocks, **fields):
    """Return the `ColumnStatisticsAccumulator(**fields)` of `blocks`."""
    accumulator = ColumnStatisticsAccumulator(**fields)
    for block in blocks:
        accumulator.add_block(block)
    return accumulator
