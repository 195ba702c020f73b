"""Measurements of fedalign. benchmarks/README.md has their commands and results."""
