"""Eigensolvers, and the matrix-free operators that they work on."""
