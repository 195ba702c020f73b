"""Turn a request, or the plan that a folder stores, into rows and the distinct cells that they need."""

from fedalign.comparison.planning.arms import make_plan
from fedalign.comparison.planning.grids import GridSource, read_grid

__all__ = ["GridSource", "make_plan", "read_grid"]
