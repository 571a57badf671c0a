"""Running the batch commands: `fit`, `select`, `project`, `update` and `evaluate`."""

import errno
import os
import sys
from argparse import Namespace
from typing import Any

import apache_beam as beam

from beam_epca.beam_compat.worker_errors import raise_expected_cause
from beam_epca.cli.arguments import create_settings, get_keywords
from beam_epca.cli.job import create_job
from beam_epca.cli.pipeline import create_pipeline
from beam_epca.cli.progress_bars import show_progress
from beam_epca.cli.summary import format_summary
from beam_epca.errors import InputError, Setting
from beam_epca.evaluation.settings import EvaluateSettings
from beam_epca.io.filesystem import join_path
from beam_epca.jobs.evaluate import build_evaluate_job
from beam_epca.jobs.fit import build_fit_job
from beam_epca.jobs.output import JobOutput
from beam_epca.jobs.project import build_project_job
from beam_epca.jobs.update import build_update_job
from beam_epca.jobs.update_settings import UpdateSettings
from beam_epca.jobs.update_state import UpdateState
from beam_epca.method_settings import MethodSettings, get_non_default_fields
from beam_epca.settings import FitSettings, ReadSettings, ScoreSettings


def run_batch_command(arguments: Namespace, beam_options: dict[str, Any], start_time: float) -> str:
    """Run the command's job, and return the summary to print."""
    inputs = arguments.inputs + arguments.input
    pipeline = create_pipeline(arguments, beam_options, inputs)
    output = _build_job(pipeline, arguments, inputs, start_time)
    job = create_job(pipeline, beam_options)
    try:
        with show_progress(sys.stderr):
            is_started = job.run()
        if not is_started:
            return f"The job is ready to run, and will write to {arguments.output}"
    except BaseException as error:
        if not job.may_be_running:
            is_disk_full = os.strerror(errno.ENOSPC) in str(error)
            output.abort_run(delete_other_runs=is_disk_full)
            if arguments.command == "update":
                UpdateState(arguments.state).abort_run(arguments.partition, output.committer.run_id)
        raise_expected_cause(error)
        raise
    return format_summary(output.read_summary(), output.committer.directory)


def _build_job(
    pipeline: beam.Pipeline, arguments: Namespace, inputs: list[str], start_time: float
) -> JobOutput:
    """Add the command's steps to `pipeline`, and return the output that they will commit."""
    output_directory = arguments.output
    if arguments.command == "update":
        # This validates the partition name before it becomes part of a path.
        update_settings = create_settings(arguments, UpdateSettings)
        if output_directory:
            output_directory = join_path(output_directory, update_settings.partition)
    output = JobOutput.create(
        output_directory, pipeline, _get_score_settings(arguments), start_time
    )
    job_arguments = pipeline, inputs, output, create_settings(arguments, ReadSettings)
    if arguments.command == "project":
        build_project_job(*job_arguments, arguments.model, arguments.max_unknown, arguments.memory)
    elif arguments.command == "evaluate":
        keywords = get_keywords(arguments, EvaluateSettings, MethodSettings, FitSettings)
        build_evaluate_job(*job_arguments, arguments.test, arguments.test_label_file, keywords)
    elif arguments.command == "update":
        keywords = get_keywords(arguments, UpdateSettings, FitSettings, ScoreSettings)
        try:
            build_update_job(*job_arguments, keywords, not arguments.no_scores)
        except BaseException:
            UpdateState(arguments.state).abort_run(arguments.partition, output.committer.run_id)
            raise
    else:
        build_fit_job(
            *job_arguments,
            create_settings(arguments, FitSettings),
            create_settings(arguments, MethodSettings),
            not arguments.no_scores,
            vars(arguments).get("align_to"),
        )
    return output


def _get_score_settings(arguments: Namespace) -> ScoreSettings:
    score_settings = create_settings(arguments, ScoreSettings)
    non_default_names = get_non_default_fields(score_settings)
    if vars(arguments).get("no_scores") and non_default_names:
        raise InputError(
            Setting(min(non_default_names)),
            " and --no-scores exclude each other; pass only one of them",
        )
    return score_settings
