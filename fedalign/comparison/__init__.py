"""Run arms over seeds, tune them on validation data, and report paired differences."""

from fedalign.comparison.arms import ArmResult
from fedalign.comparison.launch import Comparison, compare, load_comparison

__all__ = ["ArmResult", "Comparison", "compare", "load_comparison"]
