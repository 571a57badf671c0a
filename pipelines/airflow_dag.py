"""An Airflow 3 DAG for the daily update, through the Beam provider. Copy it, and set the options.

The task is idempotent: a retry, a cleared task or a backfill replaces that day's partition.
"""

import os
from datetime import UTC, datetime
from pathlib import Path

from airflow.providers.apache.beam.operators.beam import BeamRunPythonPipelineOperator
from airflow.sdk import DAG
from airflow.timetables.interval import CronDataIntervalTimetable

# The task reads event logs from logs/DATE/ here, and writes state/ and scores/DATE/.
ROOT_DIRECTORY = os.environ.get("BEAM_EPCA_ROOT", "/data/epca")
# An interpreter that has beam-epca installed.
PYTHON_INTERPRETER = os.environ.get("BEAM_EPCA_PYTHON", "python3")
PIPELINE_PATH = Path(__file__).with_name("daily.py")
DAY = "{{ data_interval_start | ds }}"

with DAG(
    "beam_epca_daily",
    # The run at 03:00 UTC has the interval that started on the previous day. With a plain cron
    # string, Airflow 3 would give it an empty interval that starts at the time of the run.
    schedule=CronDataIntervalTimetable("0 3 * * *", timezone="UTC"),
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    catchup=False,
    # Sequential runs ensure that each day's model includes the preceding days' partitions.
    max_active_runs=1,
):
    BeamRunPythonPipelineOperator(
        task_id="update",
        py_file=str(PIPELINE_PATH),
        py_interpreter=PYTHON_INTERPRETER,
        # Runs in one process on all cores. The provider's default runner would download Prism.
        runner="FnApiRunner",
        pipeline_options={
            "input": f"{ROOT_DIRECTORY}/logs/{DAY}",
            "partition": DAY,
            "state": f"{ROOT_DIRECTORY}/state",
            "output": f"{ROOT_DIRECTORY}/scores",
            "user_column": "user",
            "item_column": "item",
            "components": 64,
            "keep_last": 30,
            "prune": True,
        },
        retries=2,
    )
