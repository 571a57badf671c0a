"""The fitted mappings from rows to scores that a `Model` holds."""
