"""Each Python entry point as a user's script, from a file of visit lines to an output directory.

python -m benchmarks.entry_points NAME INPUT_PATH FIT_DIRECTORY OUTPUT_DIRECTORY

Each function imports what only it needs, since imports count toward the measured time.
"""

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import NamedTuple

import beam_epca as epca

COMPONENT_COUNT = 32
PARTIAL_FIT_BATCH_ROWS = 25_000
# Any event time serves: all rows are to fall into one window.
EVENT_TIME = 1_700_000_000


class Paths(NamedTuple):
    """The input file, the output directory of a previous fit, and this run's output directory."""

    input: str
    fit: str
    output: str

    @property
    def model(self) -> str:
        return f"{self.fit}/model"


def with_pipeline(build_graph: Callable[..., None]) -> Callable[[Paths], None]:
    """Turn `build_graph(pipeline, paths)` into a function of `paths` that runs the pipeline."""

    @wraps(build_graph)
    def run_pipeline(paths: Paths) -> None:
        import apache_beam as beam

        with beam.Pipeline(options=epca.local_options()) as pipeline:
            build_graph(pipeline, paths)

    return run_pipeline


def read_lines(pipeline, path: str):
    import apache_beam as beam

    return pipeline | beam.io.ReadFromText(path)


def read_records(pipeline, path: str):
    import apache_beam as beam

    return read_lines(pipeline, path) | beam.Map(lambda line: {"sites": line.split()})


def fit_and_write_scores(rows, output_directory: str) -> None:
    model = rows | epca.FitEPCA(components=COMPONENT_COUNT)
    rows | epca.Project(model) | epca.WriteScores(output_directory)


@with_pipeline
def run_beam_baseline(pipeline, paths: Paths) -> None:
    """Create one element per row, which measures Beam's overhead without any beam-epca stage."""
    read_records(pipeline, paths.input)


@with_pipeline
def run_read_visits(pipeline, paths: Paths) -> None:
    fit_and_write_scores(pipeline | epca.ReadVisits(paths.input), paths.output)


@with_pipeline
def run_parse_visits(pipeline, paths: Paths) -> None:
    fit_and_write_scores(read_lines(pipeline, paths.input) | epca.ParseVisits(), paths.output)


@with_pipeline
def run_parse_rows(pipeline, paths: Paths) -> None:
    fit_and_write_scores(read_records(pipeline, paths.input) | epca.ParseRows(), paths.output)


@with_pipeline
def run_statistics(pipeline, paths: Paths) -> None:
    import apache_beam as beam

    rows = pipeline | epca.ReadVisits(paths.input)
    rows | epca.ColumnEntropy()
    rows | epca.RejectedLines()
    rows | beam.CombineGlobally(epca.CovarianceFn())


@with_pipeline
def run_ml_transform(pipeline, paths: Paths) -> None:
    from apache_beam.ml.transforms.base import MLTransform

    add_scores = epca.EPCAScores("sites", components=COMPONENT_COUNT)
    transform = MLTransform(write_artifact_location=paths.output).with_transform(add_scores)
    read_records(pipeline, paths.input) | transform


@with_pipeline
def run_inference(pipeline, paths: Paths) -> None:
    import apache_beam as beam
    from apache_beam.ml.inference.base import RunInference

    rows = read_lines(pipeline, paths.input) | beam.Map(str.split)
    rows | RunInference(epca.EPCAHandler(paths.model))


@with_pipeline
def run_stream(pipeline, paths: Paths) -> None:
    import apache_beam as beam

    lines = read_lines(pipeline, paths.input) | beam.Map(beam.window.TimestampedValue, EVENT_TIME)
    lines | epca.StreamEPCA(paths.output, paths.model)


def run_estimator(paths: Paths) -> None:
    from benchmarks.peer import read_visit_matrix, write_scores

    estimator = epca.EPCA(COMPONENT_COUNT)
    scores = estimator.fit_transform(read_visit_matrix(paths.input))
    write_scores(Path(paths.output), scores, estimator.explained_variance_)


def run_partial_fit(paths: Paths) -> None:
    from benchmarks.peer import read_visit_matrix, write_scores

    estimator = epca.EPCA(COMPONENT_COUNT)
    matrix = read_visit_matrix(paths.input)
    for start in range(0, matrix.shape[0], PARTIAL_FIT_BATCH_ROWS):
        estimator.partial_fit(matrix[start : start + PARTIAL_FIT_BATCH_ROWS])
    write_scores(Path(paths.output), estimator.transform(matrix), estimator.explained_variance_)


def run_model_transform(paths: Paths) -> None:
    from benchmarks.peer import write_scores

    model = epca.Model.load(paths.model)
    rows = list(map(str.split, Path(paths.input).read_text().splitlines()))
    write_scores(Path(paths.output), model.transform(rows), model.eigenvalues)


def run_load_scores(paths: Paths) -> None:
    epca.load_scores(paths.fit)


ENTRY_POINTS = {
    "beam_alone": run_beam_baseline,
    "read_visits": run_read_visits,
    "parse_visits": run_parse_visits,
    "parse_rows": run_parse_rows,
    "statistics": run_statistics,
    "ml_transform": run_ml_transform,
    "run_inference": run_inference,
    "stream": run_stream,
    "estimator": run_estimator,
    "partial_fit": run_partial_fit,
    "model_transform": run_model_transform,
    "load_scores": run_load_scores,
}

if __name__ == "__main__":
    ENTRY_POINTS[sys.argv[1]](Paths(*sys.argv[2:]))
