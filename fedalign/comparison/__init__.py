"""Run arms over seeds, tune them on validation data, and report paired differences."""

from fedalign.comparison.launch import Comparison, compare, load_comparison
from fedalign.comparison.results import ArmResult

__all__ = ["ArmResult", "Comparison", "compare", "load_comparison"]
