"""The earlier name of `cpu.backprop.Backprop`, until its caller has moved."""

from fedalign.training.cpu.backprop import Backprop as DenseBackprop

__all__ = ["DenseBackprop"]
