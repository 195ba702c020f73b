"""Moved."""

from fedalign.data.images.published import SAMPLE, read_sample

__all__ = ["SAMPLE", "read_sample"]
