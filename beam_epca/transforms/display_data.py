"""The settings that a runner's UI shows for a transform."""

from typing import Any

from beam_epca.method_settings import get_non_default_values

# Runners limit the size of a job graph, and a list of paths can be arbitrarily long.
MAX_DISPLAY_VALUE_LENGTH = 500


def build_display_data(*settings_objects: Any, **extra_values: Any) -> dict[str, str]:
    """Return the `display_data` of a transform.

    Args:
        *settings_objects: Dataclasses, whose non-default fields are included.
        **extra_values: Further items, which are included unless they are None.
    """
    values: dict[str, Any] = {}
    for settings in settings_objects:
        values |= get_non_default_values(settings)
    values |= extra_values
    return {
        name: str(value)[:MAX_DISPLAY_VALUE_LENGTH]
        for name, value in values.items()
        if value is not None
    }
