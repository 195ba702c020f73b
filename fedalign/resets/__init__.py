"""Resets that the server applies to the global model, so that a federation keeps learning."""

from fedalign.resets.server import Outcome, Resets
from fedalign.resets.step import ResetStep

__all__ = ["Outcome", "ResetStep", "Resets"]
