"""The text that a batch command prints when it ends, from the contents of summary.json."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from beam_epca.cli.evaluation_table import format_evaluation
from beam_epca.cli.flags import format_flag
from beam_epca.data.schema import InputSchema
from beam_epca.evaluation.results import is_recommendation, list_holdout_notes

Summary: TypeAlias = dict[str, Any]

MAX_LISTED_VALUES = 8
# What `variance_share` is a fraction of, where that is not the kept columns' variance.
VARIANCE_DESCRIPTIONS = {"lda": "class separation", "kernel": "variance that the landmarks span"}


def format_summary(summary: Summary, output_directory: str) -> str:
    """Return one labeled line for each main result, followed by the table of an evaluation."""
    command_describers = {
        "project": _describe_projection,
        "select": _describe_selection,
        "evaluate": _describe_split,
    }
    describe_command = command_describers.get(summary["command"], _describe_fit)
    lines = _describe_input(summary) | describe_command(summary)
    subdirectories = dict.fromkeys(name.split("/")[0] + "/" for name in summary["files"])
    lines["Output"] = f"{output_directory}: {', '.join([*subdirectories, 'summary.json'])}"
    lines["Time"] = f"{summary['seconds']:.1f} s"
    text = "\n".join(f"{label:<12}{value}" for label, value in lines.items())
    if "results" in summary:
        text += "\n\n" + format_evaluation(summary)
    return text


def _describe_input(summary: Summary) -> dict[str, str]:
    schema = InputSchema.from_json(summary["layout"])
    lines = {"Schema": schema.describe(), "Rows": f"{summary['rows']:,}"}
    if summary["rows_rejected"]:
        lines["Rows"] += f" read, {summary['rows_rejected']:,} rejected (see rejected/)"
    if summary["events_unmatched"]:
        lines["Skipped"] = f"{summary['events_unmatched']:,} events without a matching item"
        if schema.container == "log":
            lines["Skipped"] += " or a user"
    if summary["command"] == "update":
        lines |= _describe_update(summary)
    if schema.ignored_fields:
        lines["Ignored"] = _format_list(schema.ignored_fields)
        # With a saved model, a numeric field is also ignored if the model does not have it.
        has_no_saved_model = summary["command"] in ("fit", "select", "evaluate")
        if has_no_saved_model and schema.format == "table" and not schema.list_column:
            lines["Ignored"] += " (text)"
    if summary["cells_missing"]:
        lines["Missing"] = f"{summary['cells_missing']:,} values, imputed with the column mean"
    return lines


def _describe_update(summary: Summary) -> dict[str, str]:
    partitions = summary["partitions"]
    description = f"{len(partitions):,} in the model, {partitions[0]} to {partitions[-1]}"
    if summary["layout"]["format"] == "events":
        description += ", merged by user" if summary["merge_users"] else ", not merged by user"
    description += f"; {summary['partition']} has {summary['partition_rows']:,} rows"
    lines = {"Partitions": description}
    if summary["partitions_pruned"]:
        lines["Pruned"] = _format_list(summary["partitions_pruned"])
    changes = [
        f"{format_flag(name)} from {_format_setting_value(change['previous'])} to "
        f"{_format_setting_value(change['current'])}"
        for name, change in summary["settings_changed"].items()
    ]
    if changes:
        lines["Changed"] = ", ".join(changes)
    return lines


def _format_setting_value(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)


def _describe_fit(summary: Summary) -> dict[str, str]:
    method = summary["method"]
    weighting_line = _describe_weighting(summary)
    lines = {"Columns": _format_column_counts(summary)}
    if method != "block":
        discarded = summary["variance_filtered_share"]
        variance_name = "unweighted variance" if weighting_line else "variance"
        lines["Columns"] += f"; the filter discarded {discarded:.1%} of the {variance_name}"
    lines |= weighting_line
    lines["Components"] = (
        f"{summary['components']:,}, explaining {summary['variance_share']:.1%} of the "
        f"{VARIANCE_DESCRIPTIONS.get(method, 'kept variance')} ({_explain_k(summary)})"
    )
    lines |= _describe_method(summary)
    lines["Solver"] = _describe_solver(summary)
    drift = summary["drift"]
    if drift:
        lines["Drift"] = (
            f"{drift['variance_retained']:.1%} of the reference model's variance is retained; "
            f"{drift['columns_entered']:,} columns added, {drift['columns_left']:,} removed"
        )
    if summary["coordinates"] != summary["model_id"]:
        lines["Aligned"] = f"to the {summary['dimensions']:,} scores of {summary['coordinates']}"
    return lines


def _describe_weighting(summary: Summary) -> dict[str, str]:
    weighting = summary["settings"]["weighting"]
    return {} if weighting == "none" else {"Weighting": weighting}


def _describe_solver(summary: dict[str, Any]) -> str:
    if "passes" not in summary:
        return str(summary["solver"])
    pass_count = summary["passes"]
    single_worker_count = summary["single_worker_passes"]
    description = f"{summary['solver']}, {pass_count:,} {'pass' if pass_count == 1 else 'passes'}"
    if 0 < single_worker_count < pass_count:
        description += (
            f"; --max-passes ran out, and one worker made the last {single_worker_count:,}"
        )
    return description


def _describe_method(summary: Summary) -> dict[str, str]:
    method = summary["method"]
    if method == "block":
        return {"Blocks": f"{_format_list(summary['block_components'])} components"}
    if method == "lda":
        classes = _format_list(summary["classes"])
        return {"Classes": f"{classes}; shrinkage {summary['shrinkage']:.3g}"}
    if method == "kernel":
        kernel = summary["method_settings"]["kernel"]
        if kernel != "cosine":
            kernel += f" with gamma {summary['gamma']:.3g}"
        landmarks = f"{summary['landmarks']:,} landmarks span {summary['landmark_share']:.1%}"
        return {"Kernel": f"{kernel}; {landmarks} of its variance"}
    return {}


def _explain_k(summary: Summary) -> str:
    """Return what determined the number of components."""
    requested_count = summary["settings"]["components"]
    has_request = bool(requested_count or summary["settings"]["variance"])
    stopped_by = summary["stopped_by"]
    if stopped_by == "alignment":
        return "as many as the model that it is aligned to"
    if summary["method"] == "lda" and not has_request:
        return "all that the classes allow"
    if stopped_by == "rank" and requested_count:
        return f"{requested_count:,} were requested, but this is the rank of the data"
    if stopped_by == "rank":
        return "this is the rank of the data"
    if has_request and summary["method"] == "block":
        return "as requested, in each block"
    if has_request:
        return "as requested"
    if stopped_by == "variance":
        return "the default variance target was reached"
    return "the default limit; --variance or --components overrides it"


def _describe_selection(summary: Summary) -> dict[str, str]:
    discarded = summary["variance_filtered_share"]
    lines = {
        "Columns": f"{_format_column_counts(summary)}; the others had {discarded:.1%} of the "
        "variance",
        "Selected": _format_list(summary["selected"]),
    }
    if summary["method"] != "window":
        return lines
    explained = f"{summary['variance_explained']:.1%}"
    if summary["estimated"]:
        explained = f"about {explained}"
    lines["Explained"] = f"{explained} of the total variance, by regression on the kept columns"
    if discarded > 0.5 and summary["layout"]["format"] != "table":
        lines["Note"] = "this method tends to keep the rarest ids; try --method correlation"
    return lines


def _describe_projection(summary: Summary) -> dict[str, str]:
    unknown_count = summary["visits_unknown"]
    visit_count = summary["visits_known"] + unknown_count
    unknown_fraction = unknown_count / max(visit_count, 1)
    unit = "columns" if "selected" in summary else "components"
    return {
        "Unknown ids": f"{unknown_count:,} of {visit_count:,} visits ({unknown_fraction:.1%})",
        "Model": f"{summary['model_id']}, {summary['dimensions']:,} {unit}",
        **_describe_weighting(summary),
    }


def _describe_split(summary: Summary) -> dict[str, str]:
    if is_recommendation(summary):
        return _describe_holdout(summary)
    training = f"{summary['rows_train']:,} training rows"
    if summary["rows_taught"] < summary["rows_train"]:
        training += f" ({summary['rows_taught']:,} for the classifiers; see --max-rows)"
    return {
        "Classes": _format_list(summary["classes"]),
        "Split": f"{training}, {summary['rows_test']:,} test rows",
    }


def _describe_holdout(summary: Summary) -> dict[str, str]:
    held_out = (
        f"{summary['ids_held_out']:,} ids of {summary['rows_test']:,} of the "
        f"{summary['rows_train']:,} training rows"
    )
    if summary["rows_sampled"] < summary["rows_available"]:
        held_out += f" (a sample of {summary['rows_available']:,} rows; see --max-rows)"
    lines = {"Task": "recommendation, since the rows have no labels", "Held out": held_out}
    return lines | list_holdout_notes(summary)


def _format_column_counts(summary: Summary) -> str:
    return f"{summary['columns_kept']:,} kept of {summary['columns_seen']:,}"


def _format_list(values: Sequence[Any]) -> str:
    text = ", ".join(map(str, values[:MAX_LISTED_VALUES]))
    if len(values) > MAX_LISTED_VALUES:
        text += f" and {len(values) - MAX_LISTED_VALUES:,} more"
    return text
