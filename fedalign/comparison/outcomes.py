"""Moved to `fedalign.comparison.folder`."""

from fedalign.comparison.folder import Outcome as Outcome
from fedalign.comparison.folder import Outcomes as Outcomes
