"""Accumulating the covariance matrix, and planning how it reaches a solver."""
