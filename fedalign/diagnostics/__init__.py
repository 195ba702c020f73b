"""Dead units, norms and ranks: the figures that explain a loss of plasticity."""

from fedalign.diagnostics.measuring import diagnose

__all__ = ["diagnose"]
