"""Take the Python objects out of a call to `run` or `compare`, and leave paths that a config can hold."""
