"""Which settings of `update` carry over from the previous run."""

import pytest

from beam_epca.cli.arguments import get_keywords, parse_command_line
from beam_epca.jobs.update_settings import PERSISTENT_DEFAULTS, ResolvedSettings, UpdateSettings
from beam_epca.settings import FitSettings, ScoreSettings

PREVIOUS = PERSISTENT_DEFAULTS | {
    "max_columns": 50,
    "min_count": 2,
    "variance": 0.8,
    "weighting": "tfidf",
    "whiten": True,
    "flat": True,
    "keep_last": 30,
}


def resolve_flags(*flags, previous=PREVIOUS):
    arguments, _ = parse_command_line(
        ["update", "--state=s", "--partition=p", "--output=o", *flags]
    )
    return ResolvedSettings(
        get_keywords(arguments, UpdateSettings, FitSettings, ScoreSettings), previous
    )


def test_omitted_settings_carry_over():
    resolved = resolve_flags("--prune", "--memory=1GB")
    assert resolved.persistent == PREVIOUS
    assert resolved.changes == {}
    assert resolved.create_fit_settings(is_aligned=False) == FitSettings(
        max_columns=50, min_count=2, variance=0.8, weighting="tfidf", whiten=True, memory="1GB"
    )
    assert resolved.create_fit_settings(is_aligned=True).variance is None
    assert resolved.create_score_settings() == ScoreSettings(flat=True)
    assert resolved.create_update_settings().keep_last == 30


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--min-count=2", "--whiten"], {}),
        (["--min-entropy=0"], {"min_entropy": 0, "max_columns": None}),
        (["--components=4"], {"components": 4, "variance": None}),
        (["--no-whiten", "--standardize"], {"whiten": False, "standardize": True}),
        (["--flat=false", "--top-n=5"], {"flat": False, "top_n": 5}),
        (["--weighting=none", "--keep-last=7"], {"weighting": "none", "keep_last": 7}),
    ],
)
def test_given_setting_replaces_its_stored_value(flags, expected):
    resolved = resolve_flags(*flags)
    assert resolved.persistent == PREVIOUS | expected
    assert resolved.changes == {
        name: {"previous": PREVIOUS[name], "current": value} for name, value in expected.items()
    }


def test_reset_settings_restores_the_defaults_and_reports_the_changes():
    resolved = resolve_flags("--reset-settings", "--min-count=2")
    assert resolved.create_fit_settings(is_aligned=False) == FitSettings(min_count=2)
    changed_names = {"max_columns", "variance", "weighting", "whiten", "flat", "keep_last"}
    assert resolved.changes.keys() == changed_names


def test_settings_of_one_run_are_not_inherited_from_a_model():
    previous = FitSettings(memory="1GB", solver="gram", min_count=3).to_json()
    resolved = resolve_flags("--keep-last=2", previous=previous)
    assert resolved.create_fit_settings(is_aligned=False) == FitSettings(min_count=3)
    assert resolved.changes == {}
