"""Comparing reductions by classification or by recommendation. No module here imports Beam."""
