"""Inferring the input schema once per job, from a bounded sample.

The entry points are `inference.infer_schema` for files and `typed_input.infer_table_schema` for
rows in memory. Each `*_format` module has the functions that `beam_epca.formats` registers, and
each `*_input` module infers the schema of a container other than plain text.

The rules are heuristics. If a sample has two plausible interpretations, they raise `InputError`
and name the setting that selects each one.
"""
