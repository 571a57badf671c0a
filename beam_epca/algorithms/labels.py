"""Checks on the labels that supervised methods and `evaluate` need."""

from beam_epca.data.blocks import Rows
from beam_epca.errors import InputError, Message, MessagePart, Setting
from beam_epca.statistics.accumulator import MAX_LABELS

LABELS_REMEDY = Message(
    "provide them with ",
    Setting("has_label", True),
    ", ",
    Setting("label_column"),
    " or ",
    Setting("label_file"),
)


def check_has_labels(labels: set[str], consumer: MessagePart) -> None:
    """Raise `InputError` if `labels` is empty. `consumer` is what needs them, for the message."""
    if not labels:
        raise InputError(consumer, " needs labels, and the rows have none; ", LABELS_REMEDY)


def check_all_labeled(rows: Rows, consumer: MessagePart) -> None:
    """Raise `InputError` if any of `rows` has no label."""
    if rows.labels.null_count:
        raise InputError(
            consumer,
            " needs a label in every row, and some have none; ",
            LABELS_REMEDY,
            ", or remove those rows",
        )


def get_class_names(labels: set[str], consumer: MessagePart) -> tuple[str, ...]:
    """Return the distinct `labels`, sorted.

    Raises:
        InputError: Unless there are from 2 to `MAX_LABELS` of them.
    """
    check_has_labels(labels, consumer)
    if len(labels) == 1:
        raise InputError(
            consumer, f" needs two classes or more, and every label is {min(labels)!r}"
        )
    if len(labels) > MAX_LABELS:
        raise InputError(
            consumer,
            f" supports up to {MAX_LABELS} classes, and the rows have more distinct labels; if "
            "those are ids or measurements, choose another label column",
        )
    return tuple(sorted(labels))
