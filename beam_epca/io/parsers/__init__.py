"""Parsers that convert text, Parquet and Python objects to rows."""
