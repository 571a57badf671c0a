"""Grouping events by user. The shuffles move references to blocks, never individual events."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import TypeAlias

import apache_beam as beam
import numpy as np

from beam_epca.beam_compat import lightweight
from beam_epca.beam_io.temp_storage import FileArrayStore
from beam_epca.data.arrays import batch_by_size
from beam_epca.data.blocks import RowBlock, Rows
from beam_epca.data.grouping import (
    concatenate_rows,
    create_unnumbered_block,
    merge_by_id,
    split_by_id,
)
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import ArrayStore
from beam_epca.transforms.options import TuningOptions, get_bucket_events

# An event with more bytes of ids and names than this counts as several events.
EVENT_STRING_BYTES = 20
# A bucket over this multiple of the target size is split again, or else merged in such batches.
MAX_SIZE_FACTOR = 2
# The first is part of the state format of `update`, whose files are buckets of the first shuffle.
FIRST_SHUFFLE_SALT = 0
SECOND_SHUFFLE_SALT = 1
# A stored bucket has at most the target size divided by this, so that a month of daily partitions
# usually needs no second shuffle.
STORED_BUCKETS_PER_MERGE = 16
MAX_STORED_BUCKETS = 1_024

# The bucket indices of the first and of the second shuffle.
BucketKey: TypeAlias = tuple[int, int]
KeyedBlock: TypeAlias = tuple[BucketKey, RowBlock]
Bucket: TypeAlias = tuple[BucketKey, Iterable[RowBlock]]


class GroupEvents(beam.PTransform):
    """Convert `RowBlock`s with one row per event to `RowBlock`s with one row per user.

    Events are hashed by user into at most `epca_max_buckets` buckets. Large buckets are split
    again, to about `epca_bucket_events` events. Rejected lines are output in blocks without rows.
    """

    def expand(self, events: beam.PCollection) -> beam.PCollection:
        store = FileArrayStore.for_pipeline(events.pipeline)
        total_size = (
            events
            | "GetSizes" >> lightweight.Map(_get_size)
            | "SumSizes" >> lightweight.CombineGlobally(sum)
        )
        split_into_buckets = lightweight.FlatMap(
            _split_events,
            beam.pvalue.AsSingleton(total_size, 0),
            store,
            get_bucket_events(events.pipeline),
            events.pipeline.options.view_as(TuningOptions).epca_max_buckets,
        )
        users = _merge_buckets(events | "SplitIntoBuckets" >> split_into_buckets)
        rejected = events | "ExtractRejected" >> lightweight.FlatMap(extract_rejected, store)
        return (users, rejected) | beam.Flatten()


class MergeUserBlocks(beam.PTransform):
    """Convert one list of `RowBlock`s that share users to `RowBlock`s with one row per user.

    Each input block has a `bucket`, from a count that `choose_stored_bucket_count` returned. Most
    blocks are therefore within one bucket of the merge, and reach it without being read.
    """

    def expand(self, block_lists: beam.PCollection) -> beam.PCollection:
        store = FileArrayStore.for_pipeline(block_lists.pipeline)
        target_size = get_bucket_events(block_lists.pipeline)
        return _merge_buckets(
            block_lists
            | "ChooseBucketCount" >> lightweight.FlatMap(_pair_with_bucket_count, target_size)
            | "DistributeBlocks" >> lightweight.Reshuffle()
            | "SplitIntoBuckets" >> lightweight.FlatMap(_split_stored_block, store)
        )


def choose_stored_bucket_count(nnz: int, target_size: int) -> int:
    """Return the number of buckets in which to store rows with `nnz` entries, for later merging.

    It is a power of two, so that the buckets of any two counts are nested.
    """
    return min(
        _round_up_to_power_of_two(STORED_BUCKETS_PER_MERGE * nnz / target_size), MAX_STORED_BUCKETS
    )


def extract_rejected(block: RowBlock, store: ArrayStore) -> Iterator[RowBlock]:
    """Yield a copy of `block` without its rows, if it has rejected or unmatched records."""
    if block.rejected_count or block.unmatched_count:
        no_rows = block.load().take(np.zeros(0, int))
        rejected_block = RowBlock.from_rows(no_rows, block.load_rejected(), block.schema, store)
        yield replace(block, data=rejected_block.data, row_count=0)


def _get_size(block: RowBlock) -> int:
    """Return the block's memory footprint, as an equivalent number of events with short ids."""
    return max(block.row_count, block.nnz, block.string_bytes // EVENT_STRING_BYTES)


def _create_block(
    rows: Rows, schema: InputSchema, sort_key: tuple[int, ...], store: FileArrayStore
) -> RowBlock:
    # Regrouped rows do not correspond to input lines.
    return replace(create_unnumbered_block(rows, schema, store), sort_key=sort_key)


def _round_up_to_power_of_two(value: float) -> int:
    return 1 << math.ceil(math.log2(max(value, 1)))


def _split_events(
    block: RowBlock, total_size: int, store: FileArrayStore, target_size: int, max_buckets: int
) -> Iterator[KeyedBlock]:
    # An even bucket count balances the load. It must not depend on the worker, or the events of
    # one user would go to different buckets.
    even_count = 2 * math.ceil(total_size / (2 * target_size))
    return _split_into_buckets(block, max(min(even_count, max_buckets), 1), store)


def _pair_with_bucket_count(
    blocks: list[RowBlock], target_size: int
) -> Iterator[tuple[int, tuple[RowBlock, int]]]:
    """Yield each block with the bucket count of the merge, under a shuffle key."""
    total_size = sum(map(_get_size, blocks))
    bucket_count = _round_up_to_power_of_two(total_size / (MAX_SIZE_FACTOR * target_size))
    # More buckets would split every stored block, whereas the second shuffle splits batches.
    max_count = max(block.bucket.bucket_count for block in blocks if block.bucket)
    for index, block in enumerate(blocks):
        yield index, (block, min(max(bucket_count, 2), max_count))


def _split_stored_block(
    element: tuple[RowBlock, int], store: FileArrayStore
) -> Iterator[KeyedBlock]:
    block, bucket_count = element
    assert block.bucket
    stored_index, stored_count = block.bucket
    if stored_count < bucket_count:
        yield from _split_into_buckets(block, bucket_count, store)
    else:
        yield (stored_index * bucket_count // stored_count, 0), block


def _split_into_buckets(
    block: RowBlock, bucket_count: int, store: FileArrayStore
) -> Iterator[KeyedBlock]:
    for bucket_index, rows in split_by_id(block.load(), bucket_count, FIRST_SHUFFLE_SALT):
        yield (bucket_index, 0), _create_block(rows, block.schema, block.sort_key, store)


def _merge_buckets(keyed_blocks: beam.PCollection) -> beam.PCollection:
    """Add the steps that convert each bucket's `KeyedBlock`s to blocks with one row per user."""
    store = FileArrayStore.for_pipeline(keyed_blocks.pipeline)
    target_size = get_bucket_events(keyed_blocks.pipeline)
    return (
        keyed_blocks
        | "GroupBuckets" >> beam.GroupByKey()
        | "SplitLargeBuckets" >> lightweight.FlatMap(_split_large_bucket, store, target_size)
        | "GroupSplitBuckets" >> beam.GroupByKey()
        | "MergeByUser" >> lightweight.Map(_merge_bucket, store, target_size)
    )


def _split_large_bucket(
    bucket: Bucket, store: FileArrayStore, target_size: int
) -> Iterator[KeyedBlock]:
    key, blocks = bucket
    bucket_size = sum(_get_size(block) for block in blocks)
    if bucket_size <= MAX_SIZE_FACTOR * target_size:
        for block in blocks:
            yield key, block
        return
    split_count = math.ceil(bucket_size / target_size)
    for batch in batch_by_size(sorted(blocks, key=attrgetter("sort_key")), _get_size, target_size):
        batch_rows = concatenate_rows([block.load() for block in batch])
        for split_index, rows in split_by_id(batch_rows, split_count, SECOND_SHUFFLE_SALT):
            split_block = _create_block(rows, batch[0].schema, batch[0].sort_key, store)
            yield (key[0], split_index), split_block


def _merge_bucket(bucket: Bucket, store: FileArrayStore, target_size: int) -> RowBlock:
    key, unsorted_blocks = bucket
    blocks = sorted(unsorted_blocks, key=attrgetter("sort_key"))
    schema = blocks[0].schema
    # Hashing cannot split the events of one user, so a bucket may still be large.
    merged: list[Rows] = []
    for batch in batch_by_size(blocks, _get_size, MAX_SIZE_FACTOR * target_size):
        rows = concatenate_rows([*merged, *(block.load() for block in batch)])
        merged = [merge_by_id(rows, schema.sums_events)]
    return _create_block(merged[0], schema, key, store)
