"""The daily DAG on a real Airflow installation. The Makefile sets AIRFLOW to its executable."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from beam_epca import Model
from beam_epca.jobs.update_state import UpdateState
from tests.support.events import generate_events, to_user_frame
from tests.support.reference import assert_fits_table

INITIAL_DIRECTORY = Path.cwd()
DAGS_DIRECTORY = Path(__file__).parents[2] / "pipelines"


def run_airflow(*argv):
    """Run an Airflow command that keeps its state and data in the working directory."""
    environment = os.environ | {
        "AIRFLOW_HOME": str(Path("airflow").resolve()),
        "AIRFLOW__CORE__DAGS_FOLDER": str(DAGS_DIRECTORY),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "BEAM_EPCA_ROOT": str(Path.cwd()),
        "BEAM_EPCA_PYTHON": sys.executable,
    }
    command = [INITIAL_DIRECTORY / os.environ["AIRFLOW"], *argv]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]


@pytest.mark.airflow
def test_daily_dag_merges_two_days_with_a_rerun():
    tables = [generate_events(day, 3000, user_count=500, item_count=100) for day in (1, 2)]
    for day, events in enumerate(tables, 1):
        Path(f"logs/2026-01-0{day}").mkdir(parents=True)
        events[["user", "item"]].to_csv(f"logs/2026-01-0{day}/events.csv", index=False)
    run_airflow("db", "migrate")
    # Each run has the last interval that ended before its time.
    for run_time in ("2026-01-02T03:00:00", "2026-01-03T03:00:00", "2026-01-03T15:30:00"):
        run_airflow("dags", "test", "beam_epca_daily", run_time)
    assert sorted(os.listdir("scores")) == ["2026-01-01", "2026-01-02"]
    users = to_user_frame(tables)
    model = Model.load("scores/2026-01-02/model")
    assert_fits_table(model, users.to_numpy(float), list(users.columns), None, 64)
    assert [commit.sequence_number for commit in UpdateState("state").list_commits()] == [1, 3]
