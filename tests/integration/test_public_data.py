"""Reference results on public data sets, which are not in the repository.

Set BEAM_EPCA_DATA to a directory with the files and an expected.json, and optionally more files
named expected*.json. Each lists, for each data set, its `file`, the `flags` of `fit`, and the
results of a float64 reference implementation.
"""

import json
import os
from pathlib import Path

import pytest

DATA_SETTING = os.environ.get("BEAM_EPCA_DATA")
DATA_DIRECTORY = Path(DATA_SETTING or ".").resolve()
EXPECTED_PATH = DATA_DIRECTORY / "expected.json"
SHARDING_FLAGS = {
    "default": [],
    "small-blocks": ["--epca_block_bytes=30011", "--direct_num_workers=3"],
    "one-worker": ["--epca_block_bytes=400009", "--direct_num_workers=1"],
}

pytestmark = pytest.mark.skipif(not DATA_SETTING, reason="BEAM_EPCA_DATA is not set")


def load_cases():
    if not DATA_SETTING or not EXPECTED_PATH.is_file():
        return []
    paths = sorted(DATA_DIRECTORY.glob("expected*.json"))
    return [case for path in paths for case in json.loads(path.read_text())]


CASES = load_cases()


def test_data_directory_has_cases():
    # Without cases, pytest would skip the parametrized test.
    assert CASES, f"BEAM_EPCA_DATA={DATA_SETTING!r}, but {EXPECTED_PATH} is missing or has no cases"


@pytest.mark.parametrize("case", CASES, ids=[case["file"] for case in CASES])
@pytest.mark.parametrize("sharding_flags", SHARDING_FLAGS.values(), ids=SHARDING_FLAGS)
def test_fit_matches_reference_results(cli, case, sharding_flags):
    flags = [*case["flags"], *sharding_flags, "--no-scores"]
    summary = cli("fit", DATA_DIRECTORY / case["file"], *flags).summary
    for key in ("rows", "columns_kept", "components"):
        assert summary[key] == case[key]
    eigenvalues = summary["eigenvalues"]
    actual = [summary["variance_share"], *eigenvalues[:5], eigenvalues[-1]]
    expected = [case["variance_share"], *case["first_eigenvalues"], case["last_eigenvalue"]]
    assert actual == pytest.approx(expected, rel=1e-6)
