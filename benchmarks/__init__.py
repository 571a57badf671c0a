"""Whole-process benchmarks against other tools: python -m benchmarks.run"""
