"""Scoring or fitting unbounded input in event-time windows."""
