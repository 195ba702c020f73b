"""Train the built-in models faster on a CPU: with C kernels that skip a gradient's zeros, and without autograd."""

from fedalign.training.cpu.backprop import backprop_for
from fedalign.training.cpu.choice import kernels_for
from fedalign.training.cpu.stages import using

__all__ = ["backprop_for", "kernels_for", "using"]
