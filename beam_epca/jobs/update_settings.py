"""The settings of `update`, and how they carry over from one run to the next."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from beam_epca.beam_io.storage import check_scheme
from beam_epca.errors import InputError, Setting
from beam_epca.field_groups import EntropyFilterFields, ScoreFields
from beam_epca.io.output_names import get_natural_sort_key
from beam_epca.settings import MAX_UNKNOWN_IN_UPDATE, FitSettings, ScoreSettings
from beam_epca.validation import check_fraction, check_integer

# A name that is safe as one path component, such as "2027-01-31" or "day=5".
PARTITION_NAME = re.compile(r"[^\W_][\w.:=+-]{0,99}")
COMPONENT_COUNT_NAMES = ("variance", "components")
# A given setting replaces the stored values of its whole group.
EXCLUSIVE_GROUPS = (("min_entropy", "entropy_share", "max_columns"), COMPONENT_COUNT_NAMES)


@dataclass(frozen=True)
class UpdateSettings:
    """The flags of `update`.

    Attributes:
        state: The directory of the stored partitions.
        partition: The name of the input. It replaces a stored partition of that name.
        keep_last: Fit on only this many partitions: the last ones by name.
        prune: Delete the partitions that `keep_last` excludes.
        merge_users: For event logs, whether a user has one row for all partitions, or one for
            each. None continues a state as it is, and merges in a new one.
        rebase: Start new coordinates, instead of aligning to the previous model.
        align_to: The directory of a model to align to, instead of the previous one.
        reset_settings: Use the default of each setting that is not given, not its stored value.
        max_unknown: The allowed fraction of visits to ids that are in no stored partition.
    """

    state: str
    partition: str
    keep_last: int | None = None
    prune: bool = False
    merge_users: bool | None = None
    rebase: bool = False
    align_to: str | None = None
    reset_settings: bool = False
    max_unknown: float = MAX_UNKNOWN_IN_UPDATE

    def __post_init__(self) -> None:
        if not PARTITION_NAME.fullmatch(self.partition):
            raise InputError(
                Setting("partition", self.partition),
                " is not a valid directory name; use up to 100 letters, digits and . : = + _ -, "
                "starting with a letter or digit, as in 2027-01-31",
            )
        check_integer("keep_last", self.keep_last, 1)
        check_fraction("max_unknown", self.max_unknown, allow_zero=True)
        if not self.state:
            raise InputError(Setting("state"), " is empty; name a directory")
        check_scheme(self.state)
        if self.rebase and self.align_to:
            raise InputError(
                Setting("rebase"),
                " and ",
                Setting("align_to"),
                " exclude each other; pass only one of them",
            )


# The settings that determine the result, and therefore carry over. The names are stored keys.
# Those that only control how one run executes, or that relax a check, apply to that run alone.
PERSISTENT_DEFAULTS: dict[str, Any] = {
    **{field.name: field.default for field in fields(EntropyFilterFields)},
    "variance": FitSettings.variance,
    "components": FitSettings.components,
    "weighting": FitSettings.weighting,
    "standardize": FitSettings.standardize,
    "whiten": FitSettings.whiten,
    **{field.name: field.default for field in fields(ScoreFields)},
    "keep_last": UpdateSettings.keep_last,
}


@dataclass(frozen=True)
class ResolvedSettings:
    """The settings of one run: the given ones, and else those of the previous run.

    Attributes:
        given: The fields of `UpdateSettings`, `FitSettings` and `ScoreSettings` that were passed.
        previous: The persistent settings of the previous run, as far as they are known.
    """

    given: Mapping[str, Any]
    previous: Mapping[str, Any]

    @property
    def persistent(self) -> dict[str, Any]:
        """This run's value of each setting in `PERSISTENT_DEFAULTS`."""
        inherited = {} if self.given.get("reset_settings") else dict(self.previous)
        for group in EXCLUSIVE_GROUPS:
            if self.given.keys() & group:
                inherited |= dict.fromkeys(group)
        values = PERSISTENT_DEFAULTS | inherited | dict(self.given)
        return {name: values[name] for name in PERSISTENT_DEFAULTS}

    @property
    def changes(self) -> dict[str, dict[str, Any]]:
        """The "previous" and the "current" value of each persistent setting that has changed."""
        return {
            name: {"previous": self.previous[name], "current": value}
            for name, value in self.persistent.items()
            if self.previous.get(name, value) != value
        }

    def create_update_settings(self) -> UpdateSettings:
        """Return the `UpdateSettings`. Raise `InputError` if `prune` would do nothing."""
        settings = UpdateSettings(**self._get_keywords(UpdateSettings))
        if settings.prune and not settings.keep_last:
            raise InputError(
                Setting("prune"),
                " deletes the partitions that ",
                Setting("keep_last"),
                " excludes, and that is not set; pass both",
            )
        return settings

    def create_fit_settings(self, is_aligned: bool) -> FitSettings:
        """Return the `FitSettings`. An aligned fit inherits k from its reference model instead."""
        keywords = self._get_keywords(FitSettings)
        if is_aligned:
            keywords |= {name: self.given.get(name) for name in COMPONENT_COUNT_NAMES}
        return FitSettings(**keywords)

    def create_score_settings(self) -> ScoreSettings:
        """Return the `ScoreSettings`."""
        return ScoreSettings(**self._get_keywords(ScoreSettings))

    def _get_keywords(self, settings_class: Any) -> dict[str, Any]:
        values = {**self.given, **self.persistent}
        names = [field.name for field in fields(settings_class)]
        return {name: values[name] for name in names if name in values}


def select_retained_names(names: Iterable[str], keep_last: int | None) -> list[str]:
    """Return the last `keep_last` of the distinct partition `names`, or all, in natural order."""
    sorted_names = sorted(set(names), key=get_natural_sort_key)
    return sorted_names[-keep_last:] if keep_last else sorted_names
