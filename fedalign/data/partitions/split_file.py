"""Moved to `external`."""

from fedalign.data.partitions.external import with_split_digest

__all__ = ["with_split_digest"]
