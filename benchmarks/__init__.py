"""Measurements of fedalign: `python -m benchmarks.speed` and `python -m benchmarks.scale`."""
