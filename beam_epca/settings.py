"""Validated, immutable settings. `field_groups` declares and documents their fields."""

import codecs
from dataclasses import dataclass, fields, replace
from typing import Any

from beam_epca.errors import InputError, Message, MessagePart, Setting
from beam_epca.field_groups import FileFields, FitFields, RowFields, ScoreFields, WindowFields
from beam_epca.formats import get_format_names
from beam_epca.validation import (
    check_booleans,
    check_choice,
    check_fraction,
    check_integer,
    create_value_error,
    is_number,
    parse_duration,
    parse_size,
    to_string_list,
)

# Without `variance` or `components`, a fit stops at whichever of these it reaches first.
DEFAULT_VARIANCE = 0.95
DEFAULT_MAX_COMPONENTS = 256
MAX_REJECTED = RowFields.max_rejected
# The default limit on the fraction of nonzero entries whose column the model has not seen.
MAX_UNKNOWN = 0.5
# New ids are normal in a new partition, so `update` tolerates more of them.
MAX_UNKNOWN_IN_UPDATE = 0.95
# The default interval at which a stream checks for new files and for a newer model.
POLL_SECONDS = 1.0
# The default `allowed_lateness` with a `time_column`, since such rows arrive after their timestamp.
TIME_COLUMN_LATENESS = "1m"
# The default `allowed_lateness` for Kafka, whose producers set timestamps before they send records.
KAFKA_LATENESS_SECONDS = 5
# A window stays open this long after its first timestamp, for the other rows with that timestamp.
MIN_OPEN_SECONDS = 0.001
# The maximum number of sliding windows that contain the same row.
MAX_WINDOW_OVERLAP = 100
# Absorbs the rounding error of a duration such as "0.1h".
DURATION_TOLERANCE_SECONDS = 1e-6

ENTROPIES = ("values", "presence")
WEIGHTINGS = ("none", "binary", "log", "tfidf", "degree")
SOLVERS = ("auto", "covariance", "gram", "iterative", "distributed")
# This many passes make a job graph of 1.7 MB, and Dataflow's limit is 10 MB.
MAX_PASSES_LIMIT = 100
DECIMALS = {"point": ".", "comma": ","}
DELIMITERS = {"space": " ", "tab": "\t", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True, kw_only=True)
class ReadSettings(FileFields, RowFields):
    """How to parse the input.

    Values are normalized: delimiters and `decimal` become characters, column references become
    strings, `columns`, `passthrough` and `label_file` become tuples, and `encoding` becomes its
    canonical name.
    """

    def __post_init__(self) -> None:
        check_choice("format", self.format, get_format_names())
        check_booleans(
            has_id=self.has_id,
            has_label=self.has_label,
            multiline=self.multiline,
            spmf=self.spmf,
            counts=self.counts,
            header=self.header,
            zero_based=self.zero_based,
            transpose=self.transpose,
        )
        check_choice("decimal", self.decimal, (*DECIMALS, *DECIMALS.values()))
        _check_exclusive(self, "label_column", "label_file")
        _check_exclusive(self, "columns", "list_column", "vector_column", "item_column")
        _check_exclusive(self, "columns", "values_column", "vector_column", "item_column")
        if self.item_pattern is not None and not isinstance(self.item_pattern, str):
            raise create_value_error("item_pattern", "a string", self.item_pattern)
        check_integer("skip_fields", self.skip_fields, 0)
        check_integer("skip_lines", self.skip_lines, 0)
        check_fraction("max_rejected", self.max_rejected, allow_zero=True)
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None:
                object.__setattr__(self, field.name, _normalize_read_setting(field.name, value))

    def with_defaults(self, **defaults: Any) -> "ReadSettings":
        """Return a copy in which each field that is None takes its value from `defaults`."""
        changes = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class FitSettings(FitFields):
    """Which columns to keep, how many components to compute, and the memory budget."""

    def __post_init__(self) -> None:
        check_choice("entropy", self.entropy, ENTROPIES)
        if self.weighting not in WEIGHTINGS:
            raise create_value_error("weighting", f"one of {', '.join(WEIGHTINGS)}", self.weighting)
        check_booleans(standardize=self.standardize, whiten=self.whiten)
        _check_exclusive(self, "min_entropy", "entropy_share", "max_columns")
        _check_exclusive(self, "variance", "components")
        min_entropy = self.min_entropy
        if min_entropy is not None and not (is_number(min_entropy) and min_entropy >= 0):
            raise create_value_error("min_entropy", "0 or more bits", min_entropy)
        for name in ("entropy_share", "variance"):
            check_fraction(name, getattr(self, name))
        for name in ("max_columns", "min_count", "components", "max_restarts"):
            check_integer(name, getattr(self, name), 1)
        if self.memory is not None:
            parse_size(self.memory)
        self._check_solver()

    def _check_solver(self) -> None:
        if self.solver not in SOLVERS:
            raise create_value_error("solver", f"one of {', '.join(SOLVERS)}", self.solver)
        if self.max_passes not in range(1, MAX_PASSES_LIMIT + 1):
            raise create_value_error("max_passes", f"from 1 to {MAX_PASSES_LIMIT}", self.max_passes)
        check_integer("max_passes", self.max_passes, 1)
        if self.requests_distributed_passes and self.solver not in ("auto", "distributed"):
            raise InputError(
                Setting("max_passes"),
                " does not apply to ",
                Setting("solver", self.solver),
                "; remove it",
            )

    def check_single_worker(self, subject: str) -> None:
        """Raise `InputError` if a setting needs distributed passes, which `subject` lacks."""
        if self.requests_distributed_passes:
            is_solver = self.solver == "distributed"
            setting = Setting("solver", self.solver) if is_solver else Setting("max_passes")
            raise InputError(
                setting, f" does not apply to {subject}, where one worker does each fit; remove it"
            )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "FitSettings":
        """Return the settings that `to_json` stored."""
        return cls(
            min_entropy=stored["min_entropy"],
            entropy_share=stored["entropy_share"],
            max_columns=stored["max_columns"],
            min_count=stored["min_count"],
            variance=stored["variance"],
            components=stored["components"],
            entropy=stored["entropy"],
            # Model formats 1 and 2 have no weighting, solver or max_passes.
            weighting=stored.get("weighting", "none"),
            standardize=stored["standardize"],
            whiten=stored["whiten"],
            memory=stored["memory"],
            max_restarts=stored["max_restarts"],
            solver=stored.get("solver", cls.solver),
            max_passes=stored.get("max_passes", cls.max_passes),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the `settings` object of model.json and summary.json. Its keys are stored."""
        return {
            "min_entropy": self.min_entropy,
            "entropy_share": self.entropy_share,
            "max_columns": self.max_columns,
            "min_count": self.min_count,
            "variance": self.variance,
            "components": self.components,
            "entropy": self.entropy,
            "weighting": self.weighting,
            "standardize": self.standardize,
            "whiten": self.whiten,
            "memory": self.memory,
            "max_restarts": self.max_restarts,
            "solver": self.solver,
            "max_passes": self.max_passes,
        }

    def align_with(
        self, reference: "FitSettings", component_count: int, remedy: MessagePart
    ) -> "FitSettings":
        """Return the settings of a fit that is aligned to a reference model.

        Args:
            reference: The settings of the reference model.
            component_count: The number of components of the reference model.
            remedy: How the caller can turn alignment off, for error messages.

        Raises:
            InputError: If these settings would change the scale or the number of the scores.
        """
        self.check_same_weighting(reference, remedy)
        for name in ("standardize", "whiten"):
            if getattr(self, name) != getattr(reference, name):
                raise _create_scale_mismatch_error(name, getattr(reference, name), remedy)
        for name, equivalent_value in (("components", component_count), ("variance", None)):
            value = getattr(self, name)
            if value not in (None, equivalent_value, getattr(reference, name)):
                raise InputError(
                    f"aligned scores keep the {component_count:,} components of the reference "
                    "model, which ",
                    Setting(name, value),
                    " would change; remove that setting, or ",
                    remedy,
                )
        components = None
        if reference.components:
            # The reference fit may have found fewer components than it requested. A repeated
            # request is kept, so that the fit fails if the rank exceeds `component_count`.
            components = max(component_count, self.components or component_count)
        return replace(self, variance=reference.variance, components=components)

    def check_same_weighting(self, reference: "FitSettings", remedy: MessagePart) -> None:
        """Raise `InputError` if alignment to a model with the settings `reference` is invalid."""
        if self.weighting != reference.weighting:
            raise InputError(
                "the reference model was fitted with ",
                Setting("weighting", reference.weighting),
                ", so scores with ",
                Setting("weighting", self.weighting),
                " cannot be aligned to it; use the same weighting, or ",
                remedy,
            )

    @property
    def requests_distributed_passes(self) -> bool:
        """Whether `solver` is "distributed", or `max_passes` is not the default."""
        return self.solver == "distributed" or self.max_passes != FitFields.max_passes

    @property
    def is_weighted(self) -> bool:
        """Whether `weighting` is other than "none"."""
        return self.weighting != "none"

    @property
    def uses_presence_entropy(self) -> bool:
        """Whether entropy distinguishes only zero from nonzero."""
        return self.entropy == "presence"

    @property
    def variance_target(self) -> float | None:
        """The fraction of the variance at which to stop, or None if `components` is set."""
        if self.components:
            return None
        return self.variance or DEFAULT_VARIANCE

    @property
    def max_components(self) -> int | None:
        """The number of components at which to stop, or None if `variance` is set."""
        if self.variance:
            return None
        return self.components or DEFAULT_MAX_COMPONENTS


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(ScoreFields):
    """The columns of the score output."""

    def __post_init__(self) -> None:
        check_booleans(flat=self.flat, reconstruction_error=self.reconstruction_error)
        check_integer("top_n", self.top_n, 1)


@dataclass(frozen=True)
class WindowSettings(WindowFields):
    """Fixed or sliding event-time windows. `window` and `every` may be positional."""

    window: float | str = WindowFields.window
    every: float | str | None = WindowFields.every

    def __post_init__(self) -> None:
        if not self.step <= self.size <= MAX_WINDOW_OVERLAP * self.step:
            raise InputError(
                Setting("window"),
                f" must be from 1 to {MAX_WINDOW_OVERLAP} times ",
                Setting("every"),
                f", so that each row is in 1 to {MAX_WINDOW_OVERLAP} windows; they are "
                f"{self.window!r} and {self.every!r}",
            )
        parse_duration("allowed_lateness", self.allowed_lateness or 0, 0)

    @property
    def size(self) -> int:
        """The length of a window, in seconds."""
        return _parse_integer_seconds("window", self.window)

    @property
    def step(self) -> int:
        """The interval between the starts of consecutive windows, in seconds."""
        if self.every is None:
            return self.size
        return _parse_integer_seconds("every", self.every)

    @property
    def lateness(self) -> float:
        """The allowed lateness, in seconds."""
        return parse_duration("allowed_lateness", self.allowed_lateness or 0, 0)

    def with_default_lateness(
        self, read_settings: ReadSettings, source_lateness: float | None = None
    ) -> "WindowSettings":
        """Return these settings, with the default lateness of a `time_column` or of the source."""
        if self.allowed_lateness is not None:
            return self
        lateness = TIME_COLUMN_LATENESS if read_settings.time_column else source_lateness
        return replace(self, allowed_lateness=lateness)

    def get_close_time(self, window_start: int, min_timestamp: float) -> float:
        """Return the watermark at which a window closes, in Unix seconds.

        With a time column, a window may have ended before its first row arrives. Its allowed
        lateness is then measured from `min_timestamp`, the timestamp of that row's file or message.
        """
        return max(window_start + self.size, min_timestamp + MIN_OPEN_SECONDS) + self.lateness

    def get_window_starts(self, time: float) -> range:
        """Return the start times of the windows that contain `time`, in seconds."""
        last_ended_index = (int(time) - self.size) // self.step
        return range((last_ended_index + 1) * self.step, int(time) + 1, self.step)


@dataclass(frozen=True)
class SampleSettings:
    """The size of a generated sample file. The defaults are those of the E-PCA paper's data.

    Attributes:
        rows: The number of lines.
        sites: The number of ids to draw from.
        seed: The seed of the random generator.
    """

    rows: int = 5_000
    sites: int = 282_669
    seed: int = 0

    def __post_init__(self) -> None:
        check_integer("rows", self.rows, 1)
        check_integer("sites", self.sites, 1)
        check_integer("seed", self.seed, 0)


def _check_exclusive(settings: Any, *names: str) -> None:
    conflicting: list[MessagePart] = [
        Setting(name) for name in names if getattr(settings, name) is not None
    ]
    if len(conflicting) > 1:
        raise InputError(
            Message.join(" and ", conflicting), " exclude each other; pass only one of them"
        )


def _create_scale_mismatch_error(
    name: str, reference_value: bool, remedy: MessagePart
) -> InputError:
    preposition = "with" if reference_value else "without"
    action = "add" if reference_value else "remove"
    return InputError(
        f"the reference model was fitted {preposition} ",
        Setting(name, True),
        f", so its scores have a different scale; {action} that setting, or ",
        remedy,
    )


def _parse_integer_seconds(name: str, duration: float | str) -> int:
    seconds = parse_duration(name, duration, 1)
    if abs(seconds - round(seconds)) > DURATION_TOLERANCE_SECONDS:
        raise create_value_error(name, "an integer number of seconds", duration)
    return round(seconds)


def _normalize_read_setting(name: str, value: Any) -> Any:
    if name.endswith("_column"):
        return str(value)
    if name in ("columns", "label_file"):
        return tuple(to_string_list(value))
    if name == "passthrough":
        # An empty name gives no columns, which overrides those of a model.
        return tuple(dict.fromkeys(filter(None, to_string_list(value))))
    if name in ("delimiter", "lead_delimiter"):
        return _parse_delimiter(name, value)
    if name == "decimal":
        return DECIMALS.get(value, value)
    if name == "encoding":
        return _normalize_encoding(value)
    return value


def _parse_delimiter(name: str, text: str) -> str:
    delimiter = "\t" if text == r"\t" else DELIMITERS.get(text, text)
    is_valid = len(delimiter) == 1 and delimiter.isascii()
    expected = f"{', '.join(DELIMITERS)} or one ASCII character"
    if name == "delimiter":
        # A word, such as "pipe", is more likely an unknown alias than a delimiter.
        is_valid |= bool(delimiter) and not any(map(str.isalnum, delimiter))
        expected = f"{', '.join(DELIMITERS)}, one character, or several symbols such as ::"
    if not is_valid or set(delimiter) & set('\r\n"'):
        raise create_value_error(name, expected, text)
    return delimiter


def _normalize_encoding(encoding: str) -> str:
    try:
        # Unlike `codecs.lookup`, this also rejects codecs that are not text encodings.
        "".encode(encoding)
    except LookupError:
        raise InputError(
            Setting("encoding", encoding), " is not a known text encoding; try utf-16 or cp1252"
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")
