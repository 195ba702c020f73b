"""Run arms over seeds, tune them on validation data, and report paired differences."""

from fedalign.comparison.launch import compare
from fedalign.comparison.results import Comparison, load_comparison

__all__ = ["Comparison", "compare", "load_comparison"]
