"""An argument parser for all of Beam's pipeline options.

Reason: needed. `PipelineOptions` accepts abbreviations and discards unknown flags, so a mistyped
flag would be ignored or read as another one. Beam has no public list of its flags.

Internals used: `_BeamArgumentParser`, and calling each options class's `_add_argparse_args`.
"""

import argparse
from typing import Any, TypeVar

from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

ParserT = TypeVar("ParserT", bound=argparse.ArgumentParser)


def create_option_parser(parser_class: type[ParserT], **parser_options: Any) -> ParserT:
    """Return a `parser_class` with the flags of every imported subclass of `PipelineOptions`.

    Its result has attributes only for the flags that were given.
    """
    beam_parser_class = type("BeamOptionParser", (parser_class, _BeamArgumentParser), {})
    parser = beam_parser_class(add_help=False, conflict_handler="resolve", **parser_options)
    for options_class in PipelineOptions.__subclasses__():
        options_class._add_argparse_args(parser)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    return parser
