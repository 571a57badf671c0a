"""Run `StreamEPCA(watch=...)` in this process, for a fixed number of polls."""

import time
from unittest import mock

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream
from apache_beam.transforms.periodicsequence import PeriodicImpulse

from beam_epca import StreamEPCA

POLL_SECONDS = 0.1
# A file is read once it is unchanged between two polls. The third must find nothing new.
POLL_COUNT = 3


def run_watched_stream(output_directory, options=None, **settings):
    """Poll `POLL_COUNT` times, then close every window.

    `options` are pipeline options, and `settings` are keywords of `StreamEPCA`.
    """

    def expand_finite_impulse(_transform, pipeline):
        impulses = TestStream()
        for index in range(POLL_COUNT):
            impulses.add_elements([index])
        impulses.advance_watermark_to_infinity()
        return pipeline | impulses | beam.Map(lambda _: time.sleep(POLL_SECONDS))

    pipeline_options = PipelineOptions(
        [], runner="BundleBasedDirectRunner", streaming=True, **(options or {})
    )
    with (
        mock.patch.object(PeriodicImpulse, "expand", expand_finite_impulse),
        beam.Pipeline(options=pipeline_options) as pipeline,
    ):
        pipeline | StreamEPCA(output_directory, poll=POLL_SECONDS, **settings)
