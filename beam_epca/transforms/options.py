"""Pipeline options: the tuning flags, and the options of an in-process run."""

from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from beam_epca.beam_compat.log_filter import suppress_parallelism_warning
from beam_epca.covariance.plans import CovarianceStrategy
from beam_epca.io.text_files import BLOCK_BYTES
from beam_epca.runtime.budget import get_thread_count
from beam_epca.runtime.resources import limit_thread_pools


class TuningOptions(PipelineOptions):
    """Pipeline options that change how a job divides its work, and never its result."""

    @classmethod
    def _add_argparse_args(cls, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--epca_block_bytes",
            type=_parse_positive_integer,
            default=BLOCK_BYTES,
            help="Bytes of input in each row block.",
        )
        parser.add_argument(
            "--epca_bucket_events",
            type=_parse_positive_integer,
            default=1_000_000,
            help="Events in each bucket that one worker groups by user.",
        )
        parser.add_argument(
            "--epca_max_buckets",
            type=_parse_positive_integer,
            default=32,
            help="Buckets in the first shuffle of events. More would give very small files.",
        )
        parser.add_argument(
            "--epca_covariance_strategy",
            choices=[strategy.name.lower() for strategy in CovarianceStrategy],
            help="Use this strategy with an iterative solver, instead of the planner's choice. "
            "The job may then exceed its memory budget.",
        )


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def local_options(memory: int | str | None = None, **options: Any) -> PipelineOptions:
    """Return options that run a batch pipeline in this process, on all cores, with no network.

    Beam's default runner would first download Prism. Threads are sufficient to use all cores,
    because Arrow, NumPy and SciPy release the GIL.

    Args:
        memory: The memory budget, such as "4GB". It may allow fewer threads than there are cores.
        **options: Other pipeline options, as for `PipelineOptions`.

    Returns:
        The options, for `beam.Pipeline(options=...)`.

    Raises:
        InputError: If `memory` is not a size.
    """
    suppress_parallelism_warning()
    limit_thread_pools()
    defaults = {"runner": "FnApiRunner", "direct_num_workers": get_thread_count(memory)}
    return PipelineOptions([], **(defaults | options))


def get_bucket_events(pipeline: beam.Pipeline) -> int:
    """Return the pipeline option `epca_bucket_events`."""
    return int(pipeline.options.view_as(TuningOptions).epca_bucket_events)


def get_block_bytes(pipeline: beam.Pipeline) -> int:
    """Return the pipeline option `epca_block_bytes`."""
    return int(pipeline.options.view_as(TuningOptions).epca_block_bytes)
