"""Merging, sharding and spilling column statistics, and their stored format."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.covariance import create_storage_analyzer
from beam_epca.beam_io.temp_storage import FileArrayStore
from beam_epca.covariance.accumulator import CovarianceAccumulator
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError
from beam_epca.jobs.partitions import Partition
from beam_epca.settings import FitSettings
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator, MergePolicy
from beam_epca.statistics.columns import rank_columns
from beam_epca.transforms.combiners import CountColumnsFn
from tests.support.blocks import build_visit_block, merge_randomly
from tests.support.memory import (
    MB,
    accumulate_statistics,
    build_binary_block,
    build_block,
    build_names,
    measure_numpy_peak,
)

SMALL_SHARDS = MergePolicy(
    min_merge_bytes=2_000, max_unsharded_bytes=2_000, shard_count=8, batch_bins=500
)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_wide_block_has_bounded_peak_memory(convert):
    block = build_block(convert(np.random.default_rng(0).integers(1, 10**4, (200, 8_000)) / 8))
    assert measure_numpy_peak(lambda: rank_columns(accumulate_statistics([block]))) < 90 * MB


def test_combiner_spills_histograms_that_exceed_budget(tmp_path):
    combiner = CountColumnsFn(FileArrayStore(str(tmp_path)), memory="401MB")
    accumulator = ColumnStatisticsAccumulator(merge_policy=MergePolicy(max_unsharded_bytes=MB // 4))
    for matrix in np.random.default_rng(0).normal(size=(2, 100, 2_000)):
        accumulator = combiner.add_input(accumulator, build_block(matrix))
    # The 400,000 bins take over 4 MB.
    assert len(pickle.dumps(accumulator)) < MB
    np.testing.assert_allclose(rank_columns(accumulator).entropies, np.log2(200))


def store_and_reload(accumulator, blocks, directory):
    """Write the partition of `blocks` to `directory`, and return its stored statistics."""
    covariance = CovarianceAccumulator()
    for block in blocks:
        covariance.add_block(block)
    # This budget is too small for X'X, so the partition is stored as rows.
    plan = create_storage_analyzer(accumulator, FitContext(FitSettings(memory=1))).plan
    return Partition.write_anonymous(covariance, accumulator, plan, str(directory)).load_statistics(
        InputSchema()
    )


@pytest.mark.parametrize("seed", range(3))
def test_sharded_statistics_equal_unsharded_statistics(seed, tmp_path):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(700, 30)) * (rng.random((700, 30)) < np.linspace(0.1, 1.2, 30))
    data[5:300:9, 3] = np.nan
    blocks = [
        build_block(data[:1]),
        build_block(data[1:300]),
        build_block(sp.csr_array(data[300:])),
        # Binary columns, ten of which occur in no numeric block.
        build_block(sp.csr_array(rng.random((50, 40)) < 0.5)),
    ]
    expected = rank_columns(accumulate_statistics(blocks)).table()

    accumulators = [accumulate_statistics([block], merge_policy=SMALL_SHARDS) for block in blocks]
    sharded = merge_randomly(accumulators, rng)
    assert sharded.is_sharded
    for accumulator in (sharded, store_and_reload(sharded, blocks, tmp_path)):
        actual = rank_columns(accumulator).table()
        exact_fields = ["name", "count", "entropy", "missing"]
        assert actual.select(exact_fields) == expected.select(exact_fields)
        np.testing.assert_allclose(actual["variance"], expected["variance"], rtol=1e-12)
    dtypes = [sharded.to_arrays()[key].dtype for key in ("owners", "edges", "sizes", "levels")]
    assert dtypes == [np.int32, np.float64, np.int64, np.int32]


def test_binary_shards_are_ranked_with_numeric_shards():
    blocks = [
        build_binary_block(build_names(40)),
        build_block(np.array([[2.0], [3.0]]), pa.array(["numeric"])),
    ]
    accumulator = accumulate_statistics(blocks, merge_policy=SMALL_SHARDS)
    assert accumulator.is_sharded
    columns = rank_columns(accumulator)
    assert not columns.is_binary
    assert columns.entropies[:3] == pytest.approx([1.5, 0.811278, 0.811278])


def get_stored_lists(matrix):
    arrays = accumulate_statistics([build_block(matrix)]).to_arrays()
    return {key: array.tolist() for key, array in arrays.items()}


def test_stored_keys_of_binary_statistics_are_stable():
    assert get_stored_lists(np.array([[1.0], [0.0], [1.0]])) == {"names": ["c0"], "counts": [2]}


def test_stored_keys_of_numeric_statistics_are_stable():
    assert get_stored_lists(np.array([[0.0], [6.0], [6.0], [np.nan]])) == {
        "names": ["c0"],
        "counts": [2],
        "missing": [1],
        "cells": [3],
        "anchors": [4],
        "sums": [0],
        "squares": [24],
        "owners": [0, 0],
        "edges": [0, 6],
        "sizes": [1, 2],
        "levels": [-2_000],
    }


def test_stored_keys_of_ranked_columns_are_stable():
    columns = rank_columns(accumulate_statistics([build_block(np.array([[2.0], [3.0]]))]))
    expected_keys = ["counts", "entropies", "means", "missing", "names", "variances"]
    assert sorted(columns.data.load()) == expected_keys


def test_accumulator_rejects_too_many_distinct_columns():
    block = build_visit_block([[f"id{index}" for index in range(21)]])
    ColumnStatisticsAccumulator(merge_policy=MergePolicy(max_columns=21)).add_block(block)
    with pytest.raises(InputError, match="over 20 distinct columns"):
        ColumnStatisticsAccumulator(merge_policy=MergePolicy(max_columns=20)).add_block(block)
