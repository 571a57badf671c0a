"""The entropy filter, and the fitted transformation from rows to a matrix."""
