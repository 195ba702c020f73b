"""Moved."""

from fedalign.data.images.pictures import deep_pixels

__all__ = ["deep_pixels"]
