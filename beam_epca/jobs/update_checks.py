"""Checks that a new partition belongs with the stored ones."""

import numpy as np

from beam_epca.data.arrays import find_indices
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.jobs.partitions import Partition
from beam_epca.jobs.update_plan import UpdatePlan
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.transforms.model_io import read_input_spec


def check_compatible_schema(schema: InputSchema, model_path: str) -> None:
    """Raise `InputError` unless rows of `schema` can share a matrix with the stored model's."""
    input_spec = read_input_spec(model_path)
    expected = input_spec.schema.value_semantics
    actual = schema.value_semantics
    if expected == actual and schema.columns:
        expected = f"{len(input_spec.column_names):,} columns"
        actual = f"{len(schema.columns):,} columns"
    if expected != actual:
        raise InputError(
            f"the state holds {expected}, and this input has {actual}; read it with the settings "
            "of the stored partitions, or start another ",
            Setting("state"),
        )


def resolve_merge_users(plan: UpdatePlan, schema: InputSchema) -> bool:
    """Return whether the run merges each user's rows over all retained partitions.

    Raises:
        InputError: If the setting or the input, which has `schema`, conflicts with the state.
    """
    requested = plan.settings.merge_users
    stored = plan.state_merges_users
    if schema.format != "events":
        if stored:
            raise InputError(
                f"the state merges event logs by user, and this input is {schema.describe()}; "
                "pass an event log, or start another ",
                Setting("state"),
            )
        if requested is not None:
            raise InputError(
                Setting("merge_users", requested),
                f" applies only to event logs, and this input is {schema.describe()}; remove it",
            )
        return False
    if stored is None:
        return requested is not False
    if requested not in (None, stored):
        raise InputError(
            "the state merges users" if stored else "the state has no user ids",
            ", so it cannot continue with ",
            Setting("merge_users", requested),
            "; remove that setting, or add the partitions to another ",
            Setting("state"),
        )
    return stored


def check_same_merging(new_partition: Partition, stored_partition: Partition) -> None:
    """Raise `InputError` if only one partition has user ids, as after two concurrent first runs."""
    if new_partition.has_user_ids != stored_partition.has_user_ids:
        raise InputError(
            f"{stored_partition.directory} was stored with ",
            Setting("merge_users", stored_partition.has_user_ids),
            ", and this run has ",
            Setting("merge_users", new_partition.has_user_ids),
            "; delete that partition's directory, or start another ",
            Setting("state"),
        )


def check_unknown_ids(
    statistics: ColumnStatisticsAccumulator, plan: UpdatePlan
) -> ColumnStatisticsAccumulator:
    """Return the new partition's `statistics`, so that later steps wait for this check.

    Raises:
        InputError: If over `max_unknown` of its visits are to ids in none of `plan.commits`.
    """
    assert statistics.schema
    max_unknown = plan.settings.max_unknown
    totals = statistics.get_counts()
    names = totals["names"]
    visit_count = int(totals["counts"].sum())
    is_unknown = np.ones(len(names), bool)
    # The newest partition nearly always has enough of the ids, so the others are rarely read.
    for commit in reversed(plan.commits):
        stored_statistics = plan.state.read_partition(commit).load_statistics(statistics.schema)
        for shard in stored_statistics.iter_shards():
            is_unknown &= find_indices(names, shard["names"]) < 0
            known_examples = shard["names"][:3].to_pylist()
        unknown_count = int(totals["counts"][is_unknown].sum())
        if unknown_count <= max_unknown * visit_count:
            return statistics
    unknown_example = names[int(is_unknown.argmax())].as_py()[:60]
    raise InputError(
        f"{unknown_count:,} of {visit_count:,} visits ({unknown_count / visit_count:.0%}) in "
        f"partition {plan.settings.partition} are to ids that the state has never seen, such as "
        f"{unknown_example!r}; the state has ids such as {known_examples}. Check the input and the "
        "spelling of its ids. If they really are new, raise ",
        Setting("max_unknown"),
        f" from {max_unknown:g} to 1",
    )
