"""Assigning line numbers to row blocks, and enforcing the limit on rejected lines."""

import logging
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import apache_beam as beam

from beam_epca.beam_compat import lightweight
from beam_epca.data.blocks import RowBlock, SourceRange
from beam_epca.errors import InputError, Setting
from beam_epca.io.score_files import iter_rejected_tables

# How many rejected lines an error message shows, and how many characters of each.
MAX_EXAMPLE_COUNT = 3
MAX_EXAMPLE_LENGTH = 60

# The number of the first line of a `SourceRange`, by its source and offset. A range that starts at
# line 1 is omitted, to keep the side input small.
FirstLineNumbers: TypeAlias = dict[tuple[str, int], int]

logger = logging.getLogger("beam_epca")


class _BlockSummary(NamedTuple):
    row_count: int
    rejected_count: int
    unmatched_count: int
    source_ranges: tuple[SourceRange, ...]
    sort_key: tuple[int, ...]
    # The block itself if it has rejected lines, so that an error can show them.
    rejected_block: RowBlock | None


class NumberLines(beam.PTransform):
    """Wait for all `RowBlock`s of a batch, and output them with their line numbers set.

    Args:
        max_rejected: The job fails if more than this fraction of the lines was rejected. It also
            fails if there are no rows.
    """

    def __init__(self, max_rejected: float) -> None:
        super().__init__()
        self.max_rejected = max_rejected

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        summaries = blocks | "SummarizeBlocks" >> lightweight.Map(_summarize_block)
        merge = lightweight.Map(_merge_summaries, beam.pvalue.AsList(summaries), self.max_rejected)
        first_line_numbers = blocks.pipeline | beam.Impulse() | "MergeSummaries" >> merge
        return blocks | "SetLineNumbers" >> lightweight.Map(
            _set_line_numbers, beam.pvalue.AsSingleton(first_line_numbers)
        )


def _summarize_block(block: RowBlock) -> _BlockSummary:
    rejected_block = block if block.rejected_count else None
    return _BlockSummary(
        block.row_count,
        block.rejected_count,
        block.unmatched_count,
        block.source_ranges,
        block.sort_key,
        rejected_block,
    )


def _merge_summaries(
    _: bytes, summaries: list[_BlockSummary], max_rejected: float
) -> FirstLineNumbers:
    """Return the first line numbers. Raise `InputError` for no rows or too many rejected lines."""
    summaries = sorted(summaries, key=lambda summary: summary.sort_key)
    first_line_numbers = _compute_first_line_numbers(summaries)
    row_count = sum(summary.row_count for summary in summaries)
    rejected_count = sum(summary.rejected_count for summary in summaries)
    unmatched_count = sum(summary.unmatched_count for summary in summaries)
    line_count = row_count + rejected_count + unmatched_count
    if rejected_count > max_rejected * line_count:
        block = next(summary.rejected_block for summary in summaries if summary.rejected_block)
        examples = _format_rejected_lines(_set_line_numbers(block, first_line_numbers))
        raise InputError(
            f"{rejected_count:,} of {line_count:,} lines cannot be read, which is more than ",
            Setting("max_rejected", max_rejected),
            " allows. Correct them, or increase that fraction; or, if they are not "
            f"{block.schema.describe()}, pass ",
            Setting("format"),
            f". The first:{examples}",
        )
    if unmatched_count and not row_count:
        raise InputError(
            f"all {unmatched_count:,} events were skipped, because none has a user and a matching "
            "item; check ",
            Setting("item_pattern"),
            ", ",
            Setting("item_column"),
            " and ",
            Setting("user_column"),
        )
    if not row_count:
        raise InputError("the input has no rows: it is empty or blank, or no line could be read")
    logger.info("Read %s rows", f"{row_count:,}")
    return first_line_numbers


def _compute_first_line_numbers(sorted_summaries: list[_BlockSummary]) -> FirstLineNumbers:
    line_counts: dict[str, int] = defaultdict(int)
    first_line_numbers = {}
    for summary in sorted_summaries:
        for source_range in summary.source_ranges:
            source = source_range.source
            if line_counts[source]:
                first_line_numbers[source, source_range.offset] = line_counts[source] + 1
            line_counts[source] += source_range.line_count
    return first_line_numbers


def _format_rejected_lines(block: RowBlock) -> str:
    """Return the first rejected lines of `block`, each on a new, indented line."""
    text = ""
    for record in next(iter_rejected_tables(block))[:MAX_EXAMPLE_COUNT].to_pylist():
        location = f"{record['source'] or 'a row'}:{record['line'] or ''}"
        text += f"\n  {location} {record['text'][:MAX_EXAMPLE_LENGTH]!r} {record['reason']}"
    return text


def _set_line_numbers(block: RowBlock, first_line_numbers: FirstLineNumbers) -> RowBlock:
    source_ranges = []
    for source_range in block.source_ranges:
        first_line = first_line_numbers.get((source_range.source, source_range.offset), 1)
        source_ranges.append(source_range._replace(first_line=first_line))
    return replace(block, source_ranges=tuple(source_ranges))
