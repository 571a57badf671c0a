"""The pipeline of the `evaluate` command."""

from dataclasses import asdict, replace
from typing import Any

import apache_beam as beam
import pyarrow as pa

from beam_epca.beam_compat import lightweight
from beam_epca.beam_io.staging import stage_rejected, stage_table
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.evaluation.results import RESULT_TYPES
from beam_epca.io.commit import StagedFile
from beam_epca.io.output_names import RESULTS_DIRECTORY
from beam_epca.jobs.output import JobOutput, add_unmatched_count
from beam_epca.method_settings import get_non_default_values
from beam_epca.settings import ReadSettings
from beam_epca.transforms.evaluate import Evaluate, check_no_passthrough
from beam_epca.transforms.read import ReadRows


def build_evaluate_job(
    pipeline: beam.Pipeline,
    inputs: list[str],
    output: JobOutput,
    read_settings: ReadSettings,
    test_inputs: list[str],
    test_label_files: list[str] | None,
    settings: dict[str, Any],
) -> None:
    """Add the steps that evaluate the reductions and commit the results to `pipeline`.

    Args:
        pipeline: The pipeline to extend.
        inputs: The paths or globs of the input.
        output: The destination of the results, the rejected lines and the summary.
        read_settings: How to parse `inputs` and `test_inputs`.
        test_inputs: The paths or globs of the test set. If empty, part of `inputs` is held out.
        test_label_files: The files with the labels of `test_inputs`, if those are separate.
        settings: The keyword arguments of `Evaluate`.

    Raises:
        InputError: If the output directory contains a model or is not writable, a setting is
            invalid, or the test set has another format than `inputs`.
    """
    check_no_passthrough(read_settings)
    output.check_no_model()
    output.committer.check_writable(subdirectories=[RESULTS_DIRECTORY])
    if test_label_files and not test_inputs:
        raise InputError(Setting("test_label_file"), " needs ", Setting("test"))

    label_files = [*(read_settings.label_file or ()), *(test_label_files or ())]
    excluded_paths = [*output.excluded_paths, *label_files]
    memory = settings.get("memory")
    read_input = ReadRows(
        inputs, exclude=[*excluded_paths, *test_inputs], memory=memory, **asdict(read_settings)
    )
    blocks = pipeline | read_input
    test_blocks = None
    if test_inputs:
        test_settings = _derive_test_settings(read_settings, read_input.schema, test_label_files)
        read_test = ReadRows(
            test_inputs, exclude=excluded_paths, memory=memory, **asdict(test_settings)
        )
        test_blocks = pipeline | "ReadTest" >> read_test
        _check_same_format(read_input.schema, read_test.schema)

    evaluation = blocks | Evaluate(test_blocks, **settings)
    if test_blocks is not None:
        blocks = (blocks, test_blocks) | beam.Flatten()
    rejected_files = blocks | "StageRejected" >> lightweight.FlatMap(
        stage_rejected, output.committer
    )
    result_files = evaluation | "StageResults" >> lightweight.Map(_stage_results, output)
    evaluation | "Publish" >> lightweight.Map(
        _commit_output,
        read_input.schema.drop_field_lists(),
        read_settings,
        output,
        add_unmatched_count(blocks, read_input.schema),
        beam.pvalue.AsList(result_files),
        beam.pvalue.AsList(rejected_files),
    )


def _derive_test_settings(
    read_settings: ReadSettings, train_schema: InputSchema, test_label_files: list[str] | None
) -> ReadSettings:
    """Return the read settings of the test set.

    A small test set may have too few lines to infer its id and label fields from, so those of
    `train_schema` are the defaults.
    """
    test_settings = replace(read_settings, label_file=test_label_files)
    if train_schema.container == "text" and train_schema.format == "visits":
        return test_settings.with_defaults(
            format="visits", has_id=train_schema.has_id, has_label=train_schema.has_label
        )
    return test_settings


def _check_same_format(train_schema: InputSchema, test_schema: InputSchema) -> None:
    if test_schema.value_semantics != train_schema.value_semantics:
        raise InputError(
            f"the input has {train_schema.value_semantics}, and ",
            Setting("test"),
            f" has {test_schema.value_semantics}; both need the same format",
        )


def _stage_results(evaluation: dict[str, Any], output: JobOutput) -> StagedFile:
    table = pa.Table.from_pylist(evaluation["results"], pa.schema(RESULT_TYPES))
    return stage_table(table, output.committer, RESULTS_DIRECTORY, ())


def _commit_output(
    evaluation: dict[str, Any],
    schema: InputSchema,
    read_settings: ReadSettings,
    output: JobOutput,
    unmatched_counts: list[int],
    *staged_files: list[StagedFile],
) -> None:
    # summary.json stores the input schema under the key "layout".
    details = {
        "layout": schema.to_json(),
        "read_settings": get_non_default_values(read_settings),
        "events_unmatched": sum(unmatched_counts),
    }
    output.commit("evaluate", staged_files, lambda: evaluation | details)
