"""Access to the artifact location of an `MLTransform`, from one of its steps."""

import apache_beam as beam


def get_artifact_location(pipeline: beam.Pipeline) -> str:
    """Return the artifact location of the `MLTransform` that is expanding the calling step.

    Beam passes a step only the location that its artifacts were first written to, which is wrong
    once they are moved or copied. The current location is a private attribute of the `MLTransform`.
    Call this from the step's `expand`, where the step is last in the stack and its parent precedes.
    """
    return str(pipeline.transforms_stack[-2].transform._parent_artifact_location)
