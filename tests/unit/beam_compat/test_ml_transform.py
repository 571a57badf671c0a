"""The private attributes of `MLTransform` that `get_artifact_location` depends on."""

from pathlib import Path

import apache_beam as beam
from apache_beam.ml.transforms.base import MLTransform, MLTransformProvider

from beam_epca.beam_compat.ml_transform import get_artifact_location
from tests.support.reading import collect_elements


class OutputLocation(beam.PTransform):
    def expand(self, rows):
        location = get_artifact_location(rows.pipeline)
        return rows | beam.Map(lambda _: location)


class OutputLocationProvider(MLTransformProvider):
    def get_ptransform_for_processing(self, **_):
        return OutputLocation()


def test_artifact_location_follows_moved_artifacts():
    write = MLTransform(write_artifact_location="original", transforms=[OutputLocationProvider()])
    assert collect_elements(lambda p: p | beam.Create([{}]) | write) == ["original"]
    Path("original").rename("moved")
    read = MLTransform(read_artifact_location="moved")
    assert collect_elements(lambda p: p | beam.Create([{}]) | read) == ["moved"]
