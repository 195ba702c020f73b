"""Moved to `fedalign.comparison.reuse`."""

from fedalign.comparison.reuse import find_outdated as find_outdated
from fedalign.comparison.reuse import set_aside as set_aside
