"""Moved to `fedalign.comparison.plan`."""

from fedalign.comparison.plan import Sweep as Sweep
from fedalign.comparison.plan import find_sweep as find_sweep
