"""The fusion measurements in docs/results.md. Run one as `python -m benchmarks.fusion.NAME`."""
