"""C kernels for the built-in models on a CPU, which skip the zeros that pooling and ReLU leave in a gradient."""

from fedalign.training.cpu.choice import kernels_for
from fedalign.training.cpu.models import using

__all__ = ["kernels_for", "using"]
