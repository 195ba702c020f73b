"""The built-in architectures, and a user's own by import path."""

from fedalign.models.build import build_model
from fedalign.models.layers import CReLU

__all__ = ["CReLU", "build_model"]
