"""Measure, align and merge models of one architecture. Everything here works on plain PyTorch modules."""

from fedalign.fusion.alignment import Alignment, UnitsMoved, align, align_many, units_moved
from fedalign.fusion.barriers import Barrier, Curve, Plane, fusion_barrier, layer_barriers, loss_plane, path_curve
from fedalign.fusion.batchnorm import has_batchnorm, reestimate_batchnorm
from fedalign.fusion.calibration import Calibrator, calibrated_score, fit_calibrator
from fedalign.fusion.deltas import dare, merge_deltas, task_arithmetic, ties
from fedalign.fusion.ensembles import EnsembleScore, ensemble, path_ensemble
from fedalign.fusion.mixing import Soup, greedy_soup, merge
from fedalign.fusion.moments import input_moments
from fedalign.fusion.regmean import regmean
from fedalign.fusion.scoring import Score, score
from fedalign.fusion.starlight import star_ensemble, train_star
from fedalign.fusion.states import StoredState, average, interpolate
from fedalign.models.checkpoints.loading import load_checkpoint
from fedalign.training.metrics import Metrics

__all__ = [
    "Alignment",
    "Barrier",
    "Calibrator",
    "Curve",
    "EnsembleScore",
    "Metrics",
    "Plane",
    "Score",
    "Soup",
    "StoredState",
    "UnitsMoved",
    "align",
    "align_many",
    "average",
    "calibrated_score",
    "dare",
    "ensemble",
    "fit_calibrator",
    "fusion_barrier",
    "greedy_soup",
    "has_batchnorm",
    "input_moments",
    "interpolate",
    "layer_barriers",
    "load_checkpoint",
    "loss_plane",
    "merge",
    "merge_deltas",
    "path_curve",
    "path_ensemble",
    "reestimate_batchnorm",
    "regmean",
    "score",
    "star_ensemble",
    "task_arithmetic",
    "ties",
    "train_star",
    "units_moved",
]
