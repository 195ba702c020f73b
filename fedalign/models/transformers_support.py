"""Moved."""

from fedalign.models.libraries import is_transformers

__all__ = ["is_transformers"]
