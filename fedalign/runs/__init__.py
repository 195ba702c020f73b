"""Read a run's folder and checkpoint, and decide whether the run may be resumed."""
