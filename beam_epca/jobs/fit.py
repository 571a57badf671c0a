"""The pipeline of the `fit` and `select` commands."""

from dataclasses import asdict

import apache_beam as beam

from beam_epca.io.output_names import ROWS_DIRECTORY, SELECTION_DIRECTORY
from beam_epca.jobs.output import JobOutput, add_commit_step, add_model_staging, add_score_staging
from beam_epca.method_settings import SELECT_METHODS, MethodSettings, check_score_settings
from beam_epca.settings import FitSettings, ReadSettings
from beam_epca.transforms.methods import fit_transform_for
from beam_epca.transforms.read import ReadRows


def build_fit_job(
    pipeline: beam.Pipeline,
    inputs: list[str],
    output: JobOutput,
    read_settings: ReadSettings,
    fit_settings: FitSettings,
    method_settings: MethodSettings,
    write_scores: bool = True,
    align_to: str | None = None,
) -> None:
    """Add the steps that fit a model to `inputs` and commit it to `output`.

    Args:
        inputs: Input paths, directories and globs.
        write_scores: Also commit the scores of the input rows.
        align_to: The directory of a reference model, whose coordinates the new model keeps.
    """
    check_score_settings(method_settings.method, output.score_settings)
    if method_settings.is_selection:
        output.check_no_model(replaceable_methods=SELECT_METHODS)
        output.committer.check_writable(subdirectories=[ROWS_DIRECTORY, SELECTION_DIRECTORY])
    fit = fit_transform_for(align_to=align_to, **asdict(method_settings), **asdict(fit_settings))
    read = ReadRows(
        inputs, exclude=output.excluded_paths, memory=fit_settings.memory, **asdict(read_settings)
    )
    blocks = pipeline | read
    model = blocks | fit
    staged_files = [add_model_staging(model, output)]
    if write_scores:
        staged_files.append(add_score_staging(blocks, model, output))
    command = "select" if method_settings.is_selection else "fit"
    add_commit_step(command, blocks, model, staged_files, read.schema.drop_field_lists(), output)
