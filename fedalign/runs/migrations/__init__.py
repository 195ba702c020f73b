"""Bring what an earlier release stored up to date, as it is read. No other code knows of earlier releases.

Releases 3b8e727, fd8f702 and 4f246c3 wrote format 1, and format 2 for a checkpoint with files in `state/`.
"""
