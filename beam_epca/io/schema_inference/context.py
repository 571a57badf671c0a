"""The argument of every format's detection and inference functions."""

from dataclasses import dataclass

from beam_epca.data.schema import InputSchema
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.io.schema_inference.sampling import FileSample
from beam_epca.settings import ReadSettings


@dataclass(frozen=True)
class InferenceContext:
    """A sample of text files, and what is known about them in advance.

    Attributes:
        samples: The sample of each selected file.
        lines: The lines of all samples, without the first `settings.skip_lines` of each.
        settings: The user's read settings, with `encoding` resolved.
        model_spec: The input spec of the model that the rows are read for, if any.
        stated_format: The format that the settings or the model specify, or None to detect it.
    """

    samples: list[FileSample]
    lines: list[str]
    settings: ReadSettings
    model_spec: ModelInputSpec | None
    stated_format: str | None

    @property
    def model_text_schema(self) -> InputSchema | None:
        """The model's input schema, if the model was fitted on text."""
        return get_text_schema(self.model_spec)

    @property
    def has_quoted_line_breaks(self) -> bool:
        """Whether a quoted field of some sample spans several lines."""
        return any(sample.has_quoted_line_breaks for sample in self.samples)

    def resolve_settings(self, is_spmf: bool = False) -> ReadSettings:
        """Return the settings with inferred defaults for `multiline`, `spmf` and `counts`."""
        return self.settings.with_defaults(
            multiline=self.has_quoted_line_breaks,
            spmf=is_spmf,
            counts=bool(self.model_spec and self.model_spec.schema.counts),
        )


def get_text_schema(model_spec: ModelInputSpec | None) -> InputSchema | None:
    """Return the model's input schema, or None unless there is a model that was fitted on text."""
    if model_spec and model_spec.schema.container == "text":
        return model_spec.schema
    return None
