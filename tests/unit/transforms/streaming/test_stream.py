"""The constructor arguments of `StreamEPCA` and `EPCAHandler`."""

import pytest

from beam_epca import EPCAHandler, InputError, StreamEPCA
from beam_epca.keywords import UnknownKeywordError


def test_stream_accepts_five_positional_arguments():
    transform = StreamEPCA("out", "models/*", "in", None, "2m")
    assert transform.output == "out"
    assert transform.model == "models/*"
    assert transform.watch == "in"
    assert transform.align_to is None
    assert transform.poll == 120


def test_stream_suggests_keyword_for_typo():
    with pytest.raises(UnknownKeywordError, match=r"StreamEPCA .* mean 'allowed_lateness'"):
        StreamEPCA("out", alowed_lateness=5)


def test_handler_suggests_keyword_for_typo():
    with pytest.raises(UnknownKeywordError, match=r"EPCAHandler .* mean 'poll'"):
        EPCAHandler("model", pol=5)


@pytest.mark.parametrize(
    ("name", "value"), [("components", 2), ("every", "30s"), ("align_to", "reference")]
)
def test_stream_rejects_fit_setting_together_with_model(name, value):
    with pytest.raises(InputError, match=f"^{name} applies only to fitting .* remove model$"):
        StreamEPCA("out", "model", **{name: value})


def test_stream_rejects_label_file():
    with pytest.raises(InputError, match=r"^label_file requires bounded input"):
        StreamEPCA("out", watch="in", label_file="labels.txt")
