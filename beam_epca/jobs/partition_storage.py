"""The steps that write the files of a new `Partition`: with its user ids, or without row ids."""

from collections.abc import Iterator

import apache_beam as beam

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.covariance import CovarianceAnalyzer, create_storage_analyzer
from beam_epca.beam_compat import lightweight
from beam_epca.covariance.plans import FitPlan
from beam_epca.data.blocks import HashBucket, RowBlock
from beam_epca.data.grouping import split_by_id
from beam_epca.jobs.partitions import FileEntry, Partition, write_user_rows
from beam_epca.method_settings import Pass
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.transforms.beam_executor import bind_context, run_pass
from beam_epca.transforms.group_events import FIRST_SHUFFLE_SALT, choose_stored_bucket_count
from beam_epca.transforms.options import get_bucket_events

STORAGE_PASS = Pass("PartitionCovariance", "FinishPartition")


def store_anonymous_partition(
    blocks: beam.PCollection, statistics: beam.PCollection, context: FitContext, directory: str
) -> beam.PCollection:
    """Write the rows of `blocks` or their X'X to `directory`, and return the `Partition`."""
    analyzer = statistics | "PlanStorage" >> lightweight.Map(
        create_storage_analyzer, bind_context(context, blocks.pipeline)
    )
    plan = analyzer | lightweight.Map(_get_plan)
    covariance = run_pass(blocks, analyzer, STORAGE_PASS)
    return covariance | "StorePartition" >> lightweight.Map(
        Partition.write_anonymous,
        beam.pvalue.AsSingleton(statistics),
        beam.pvalue.AsSingleton(plan),
        directory,
    )


def store_user_partition(
    blocks: beam.PCollection, statistics: beam.PCollection, directory: str
) -> beam.PCollection:
    """Write the users of `blocks` to `directory` in hash buckets, and return the `Partition`.

    Later runs then merge each bucket of the retained partitions without shuffling any rows.
    """
    bucket_count = statistics | "PlanStorage" >> lightweight.Map(
        _choose_bucket_count, get_bucket_events(blocks.pipeline)
    )
    entries = blocks | "StoreUsers" >> lightweight.FlatMap(
        _write_buckets, beam.pvalue.AsSingleton(bucket_count), directory
    )
    return statistics | "StorePartition" >> lightweight.Map(
        Partition.write_with_users, beam.pvalue.AsList(entries), directory
    )


def _get_plan(analyzer: CovarianceAnalyzer) -> FitPlan:
    return analyzer.plan


def _choose_bucket_count(statistics: ColumnStatisticsAccumulator, bucket_events: int) -> int:
    nnz = int(statistics.get_counts()["counts"].sum())
    return choose_stored_bucket_count(nnz, bucket_events)


def _write_buckets(block: RowBlock, bucket_count: int, directory: str) -> Iterator[FileEntry]:
    for index, rows in split_by_id(block.load(), bucket_count, FIRST_SHUFFLE_SALT):
        yield write_user_rows(directory, rows, HashBucket(index, bucket_count))
