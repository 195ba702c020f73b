"""Run arms over seeds, tune them on validation data, and report paired differences."""

from fedalign.comparison.launch import compare
from fedalign.comparison.results import ArmResult, Comparison, load_comparison

__all__ = ["ArmResult", "Comparison", "compare", "load_comparison"]
