"""`create_runner_with_worker_options`."""

from pathlib import Path

import apache_beam as beam
import pytest

from beam_epca import local_options
from beam_epca.beam_compat.worker_options import create_runner_with_worker_options
from beam_epca.cli.pipeline import WORKER_PLUGIN
from beam_epca.errors import Setting


@pytest.mark.slow
@pytest.mark.parametrize("plugins, expected", [([], "min_count"), ([WORKER_PLUGIN], "--min-count")])
def test_worker_process_imports_plugins_in_worker_options(plugins, expected):
    runner = create_runner_with_worker_options({"beam_plugins": plugins})
    options = local_options(direct_running_mode="multi_processing", direct_num_workers=1)
    with beam.Pipeline(runner, options=options) as pipeline:
        texts = pipeline | beam.Create([Setting("min_count")]) | beam.Map(str)
        _ = texts | "Write" >> beam.Map(Path("setting.txt").absolute().write_text)
    assert Path("setting.txt").read_text() == expected
