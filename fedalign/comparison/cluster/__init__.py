"""Run a comparison's cells on a Ray cluster."""
