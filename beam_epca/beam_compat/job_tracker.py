"""Recording whether a pipeline's remote jobs have completed.

Reason: needed. Temporary files hold input rows, and may be deleted only once no job needs them.
Beam has no callback for the end of a job, and a job's state cannot be queried at exit, because its
job server may have stopped by then.

Internals used: `Pipeline.__exit__` calls `run` and `wait_until_finish` on the instances.
"""

from typing import Any

import apache_beam as beam
from apache_beam.runners.runner import PipelineState


class JobTracker:
    """Records the final state of each job of `pipeline`, by wrapping its `run` method."""

    def __init__(self, pipeline: beam.Pipeline) -> None:
        self._states: list[str | None] = []
        run_pipeline = pipeline.run

        def run_and_track(*arguments: Any, **keywords: Any) -> Any:
            job_index = len(self._states)
            self._states.append(None)
            result = run_pipeline(*arguments, **keywords)
            # Building a Dataflow template starts no job, and reports the state DONE.
            if getattr(result, "has_job", True):
                self._track_result(result, job_index)
            return result

        pipeline.run = run_and_track

    def have_completed(self) -> bool:
        """Return whether at least one job was run, and every job processed all of its input."""
        completed_states = {PipelineState.DONE, PipelineState.DRAINED}
        return bool(self._states) and completed_states.issuperset(self._states)

    def _track_result(self, result: Any, job_index: int) -> None:
        wait_until_finish = result.wait_until_finish

        def wait_and_track(*arguments: Any, **keywords: Any) -> Any:
            self._states[job_index] = wait_until_finish(*arguments, **keywords)
            return self._states[job_index]

        result.wait_until_finish = wait_and_track
