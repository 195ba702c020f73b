"""The fusion measurements in benchmarks/README.md. Run one as `python -m benchmarks.fusion.NAME`."""
