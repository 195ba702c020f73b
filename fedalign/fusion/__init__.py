"""Measure, align and merge models of one architecture. Everything here works on plain PyTorch modules."""

from fedalign.fusion.barriers import Barrier, Curve, fusion_barrier, path_curve
from fedalign.fusion.batchnorm import has_batchnorm, reestimate_batchnorm
from fedalign.fusion.checkpoints import load_checkpoint
from fedalign.fusion.scoring import Score, score
from fedalign.fusion.states import average, interpolate

__all__ = [
    "Barrier",
    "Curve",
    "Score",
    "average",
    "fusion_barrier",
    "has_batchnorm",
    "interpolate",
    "load_checkpoint",
    "path_curve",
    "reestimate_batchnorm",
    "score",
]
