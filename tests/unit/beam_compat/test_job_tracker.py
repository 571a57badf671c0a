"""`JobTracker`, on Beam's in-process runner and on a mock of a remote one."""

import apache_beam as beam
import pytest
from apache_beam.runners.runner import PipelineResult, PipelineRunner, PipelineState

from beam_epca import local_options
from beam_epca.beam_compat.job_tracker import JobTracker


class MockResult(PipelineResult):
    def wait_until_finish(self, duration=None):
        return self.state


class MockRunner(PipelineRunner):
    """Runs nothing. Its jobs end in `states`, in order."""

    def __init__(self, *states, has_job=True):
        self._states = iter(states)
        self._has_job = has_job

    def run_pipeline(self, pipeline, options):
        result = MockResult(next(self._states))
        result.has_job = self._has_job
        return result


def create_tracked_pipeline(runner=None):
    pipeline = beam.Pipeline(runner, options=local_options(direct_num_workers=1))
    return pipeline, JobTracker(pipeline)


def test_with_statement_completes_the_job():
    pipeline, tracker = create_tracked_pipeline()
    with pipeline:
        pipeline | beam.Impulse()
        assert not tracker.have_completed()
    assert tracker.have_completed()


def test_job_that_raises_is_not_completed():
    pipeline, tracker = create_tracked_pipeline()
    with pytest.raises(Exception, match="division by zero"), pipeline:
        pipeline | beam.Impulse() | beam.Map(lambda _: 1 / 0)
    assert not tracker.have_completed()


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (PipelineState.DONE, True),
        (PipelineState.DRAINED, True),
        (PipelineState.RUNNING, False),
        (PipelineState.UPDATED, False),
        (PipelineState.CANCELLED, False),
        (PipelineState.FAILED, False),
    ],
)
def test_completion_depends_on_awaited_state(state, expected):
    pipeline, tracker = create_tracked_pipeline(MockRunner(state))
    result = pipeline.run(test_runner_api=False)
    assert not tracker.have_completed()
    assert result.wait_until_finish(duration=1) == state
    assert tracker.have_completed() is expected


def test_every_job_must_complete():
    pipeline, tracker = create_tracked_pipeline(MockRunner(PipelineState.DONE, PipelineState.DONE))
    first_result = pipeline.run(test_runner_api=False)
    pipeline.run(test_runner_api=False).wait_until_finish()
    assert not tracker.have_completed()
    first_result.wait_until_finish()
    assert tracker.have_completed()


def test_template_is_not_a_completed_job():
    pipeline, tracker = create_tracked_pipeline(MockRunner(PipelineState.DONE, has_job=False))
    pipeline.run(test_runner_api=False).wait_until_finish()
    assert not tracker.have_completed()
