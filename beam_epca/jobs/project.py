"""The pipeline of the `project` command."""

from dataclasses import asdict

import apache_beam as beam

from beam_epca.io.model_files import COLUMNS_FILE, COMPONENTS_FILE, ModelReader
from beam_epca.jobs.output import JobOutput, add_commit_step, add_score_staging
from beam_epca.method_settings import check_score_settings
from beam_epca.runtime.budget import check_budget
from beam_epca.settings import MAX_UNKNOWN, ReadSettings
from beam_epca.transforms.model_io import LoadModel, open_model, read_model_metadata
from beam_epca.transforms.read import ReadRows


def build_project_job(
    pipeline: beam.Pipeline,
    inputs: list[str],
    output: JobOutput,
    read_settings: ReadSettings,
    model_path: str,
    max_unknown: float = MAX_UNKNOWN,
    memory: int | str | None = None,
) -> None:
    """Add the steps that score `inputs` with a saved model and commit the scores to `output`.

    Args:
        inputs: Input paths, directories and globs.
        model_path: The directory of the model.
        max_unknown: The largest allowed fraction of entries in columns unknown to the model.
        memory: The memory budget, or None to detect it.
    """
    output.check_no_model()
    check_score_settings(read_model_metadata(model_path)["method"], output.score_settings)
    check_model_fits(model_path, memory, recommends=bool(output.score_settings.top_n))
    model = pipeline | LoadModel(model_path)
    read = ReadRows(
        inputs,
        like=model_path,
        exclude=[*output.excluded_paths, model_path],
        memory=memory,
        **asdict(read_settings),
    )
    blocks = pipeline | read
    staged_files = [add_score_staging(blocks, model, output, max_unknown)]
    add_commit_step("project", blocks, model, staged_files, read.schema.drop_field_lists(), output)


def check_model_fits(model_path: str, memory: int | str | None, recommends: bool = False) -> None:
    """Raise `InputError` if loading the model at `model_path` would exceed the `memory` budget.

    With `recommends`, that includes the ranker's copy of the components, and a temporary one.
    """
    with open_model(model_path) as reader:
        column_bytes = _read_uncompressed_size(reader, COLUMNS_FILE)
        component_bytes = _read_uncompressed_size(reader, COMPONENTS_FILE)
    # The columns are read in batches and then concatenated, which takes two copies.
    required_bytes = 2 * column_bytes + (3 if recommends else 1) * component_bytes
    remedy = "fit a model with fewer columns or shorter ids"
    check_budget(memory, required_bytes, f"loading the model at {model_path}", remedy)


def _read_uncompressed_size(reader: ModelReader, file_name: str) -> int:
    with reader.open_parquet(file_name) as parquet_file:
        metadata = parquet_file.metadata
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    return sum(row_group.total_byte_size for row_group in row_groups)
