"""Rejecting read settings that would have no effect, or that contradict each other."""

from collections.abc import Iterable

from beam_epca.data.schema import CONTAINER_DESCRIPTIONS
from beam_epca.errors import InputError, Message, MessagePart, Setting
from beam_epca.formats import INPUT_FORMATS
from beam_epca.settings import MAX_REJECTED, ReadSettings

# The read settings that apply only to plain text.
TEXT_SETTINGS = (
    "delimiter",
    "lead_delimiter",
    "skip_lines",
    "multiline",
    "spmf",
    "header",
    "decimal",
)
# The read settings that apply to MatrixMarket files. `max_rejected` may only have its default.
MATRIX_SETTINGS = ("format", "encoding", "transpose", "label_file", "max_rejected")


def check_settings_apply(settings: ReadSettings, format_name: str, container: str) -> None:
    """Raise `InputError` for a setting that input of this format and container would ignore.

    Args:
        settings: The read settings to check.
        format_name: A key of `INPUT_FORMATS`.
        container: The value of `InputSchema.container`.
    """
    if container == "mtx":
        names = [name for name in vars(settings) if name not in MATRIX_SETTINGS]
        if settings.max_rejected != MAX_REJECTED:
            names.append("max_rejected")
        _check_unset(settings, names, "a MatrixMarket file; remove it")
        return
    _check_unset(settings, ["transpose"], "input other than a MatrixMarket file; remove it")
    _check_format_settings(settings, format_name, container)
    if container in CONTAINER_DESCRIPTIONS:
        names = [name for name in TEXT_SETTINGS if name != "skip_lines"]
        _check_unset(
            settings, names, f"this input ({CONTAINER_DESCRIPTIONS[container]}); remove it"
        )
    elif container != "text":
        _check_unset(settings, TEXT_SETTINGS, "input that is not text; remove it")
        # Label files are text, whatever the container of the rows is.
        if not settings.label_file:
            _check_unset(settings, ["encoding"], "input that is not text; remove it")
    if settings.weight_column:
        _check_unset(settings, ["counts"], "weighted events, which are always summed; remove it")
    for switch, role in (("has_id", "id_column"), ("has_label", "label_column")):
        if getattr(settings, switch) is False and getattr(settings, role):
            raise InputError(
                Setting(switch, False), " and ", Setting(role), " exclude each other; pass only one"
            )


def _check_format_settings(settings: ReadSettings, format_name: str, container: str) -> None:
    input_format = INPUT_FORMATS[format_name]
    unused_names = list(input_format.unused_settings)
    if container == "text":
        unused_names += input_format.unused_text_settings
    if input_format.delimiters is not None and settings.delimiter not in input_format.delimiters:
        unused_names.append("delimiter")
    explanation = Message(f"the format {format_name}; check ", Setting("format"))
    _check_unset(settings, unused_names, explanation)


def _check_unset(settings: ReadSettings, names: Iterable[str], explanation: MessagePart) -> None:
    for name in names:
        value = getattr(settings, name)
        if value:
            raise InputError(Setting(name), " does not apply to ", explanation)
        # Other negated switches describe such input correctly. This one requests 0/1 values.
        if name == "counts" and value is False:
            raise InputError(Setting(name, False), " does not apply to ", explanation)
