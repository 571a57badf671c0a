"""Validation and parsing of individual setting values.

Each function takes the setting's keyword as `name`, and raises `InputError` for an invalid value.
The `check_` functions accept None, which means that the setting is not set.
"""

import os
import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from beam_epca.errors import InputError, Setting

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
BYTES_PER_UNIT = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# Ten years.
MAX_DURATION_SECONDS = 3660 * SECONDS_PER_UNIT["d"]


def is_number(value: Any, number_type: type = Real) -> bool:
    """Return whether `value` is a `number_type` and not a bool, which Python counts as an int."""
    return isinstance(value, number_type) and not isinstance(value, bool)


def create_value_error(name: str, requirement: str, value: Any) -> InputError:
    """Return the error "`name` must be `requirement`, not `value`"."""
    return InputError(Setting(name), f" must be {requirement}, not {value!r}")


def check_booleans(**values: Any) -> None:
    """Raise `InputError` for a value such as "false", which Python would treat as true."""
    for name, value in values.items():
        if value not in (None, True, False):
            raise create_value_error(name, "True or False", value)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Raise `InputError` unless `value` is in `choices`."""
    if value is not None and value not in choices:
        raise create_value_error(name, f"one of {', '.join(choices)}", value)


def check_fraction(name: str, value: Any, allow_zero: bool = False) -> None:
    """Raise `InputError` unless `value` is in (0, 1], or in [0, 1] if `zero` is true."""
    if value is None:
        return
    if is_number(value) and (0 < value <= 1 or (allow_zero and value == 0)):
        return
    valid_range = "from 0 to 1" if allow_zero else "above 0 and at most 1"
    raise create_value_error(name, f"a fraction {valid_range} (0.95 is 95%)", value)


def check_integer(name: str, value: Any, min_value: int) -> None:
    """Raise `InputError` unless `value` is an integer of at least `min_value`."""
    if value is not None and not (is_number(value, Integral) and value >= min_value):
        raise create_value_error(name, f"an integer of at least {min_value}", value)


def parse_size(size: int | str) -> int:
    """Return the setting `memory` in bytes. Units, as in 512MB or 1.5GB, are powers of 1024."""
    if is_number(size, Integral) and int(size) > 0:
        return int(size)
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([KMGT])(?:I?B)?", str(size).strip().upper())
    if not match:
        raise create_value_error("memory", "a size with a unit, such as 512MB or 4GB", size)
    number, unit = match.groups()
    return int(float(number) * BYTES_PER_UNIT[unit])


def parse_duration(name: str, duration: float | str, min_value: float) -> float:
    """Return `duration` in seconds, the default unit. It must be at least `min_value` seconds."""
    match = re.fullmatch(r"(\d+\.?\d*) *([smhd]?)", str(duration).strip())
    if match:
        number, unit = match.groups()
        seconds = float(number) * SECONDS_PER_UNIT[unit or "s"]
        if min_value <= seconds <= MAX_DURATION_SECONDS:
            return seconds
    requirement = f"a duration such as 30s, 5m, 1h or 1d, from {min_value}s to ten years"
    raise create_value_error(name, requirement, duration)


def format_size(size: float) -> str:
    """Return a byte count as text in GB or MB, such as 1.5GB."""
    if size >= BYTES_PER_UNIT["G"]:
        return f"{size / BYTES_PER_UNIT['G']:.1f}GB"
    return f"{size / BYTES_PER_UNIT['M']:.0f}MB"


def to_string_list(values: Any) -> list[str]:
    """Return one name or path, or an iterable of them, as a list of strings."""
    if isinstance(values, str | os.PathLike):
        return [str(values)]
    return [str(value) for value in values]
