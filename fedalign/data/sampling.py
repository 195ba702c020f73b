"""An order of examples in which every prefix is a representative sample."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def ranks_in_group(groups: Indices) -> Indices:
    """For each entry, how many earlier entries are in its group."""
    counts = np.bincount(groups)
    narrow = groups.astype(np.min_scalar_type(len(counts)))  # NumPy sorts narrow integers in linear time
    ranks = np.empty(len(groups), np.int64)
    ranks[np.argsort(narrow, kind="stable")] = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


def stratified_order(labels: Indices, rng: np.random.Generator) -> Indices:
    """A random permutation that spreads each class evenly along it."""
    shuffled = rng.permutation(len(labels))
    groups = labels[shuffled]
    progress = (ranks_in_group(groups) + 0.5) / np.bincount(groups)[groups]
    return shuffled[np.argsort(progress, kind="stable")]
