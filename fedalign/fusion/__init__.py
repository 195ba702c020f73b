"""Measure, align and merge models of one architecture. Everything here works on plain PyTorch modules."""

from fedalign.fusion.alignment import Alignment, align, align_many
from fedalign.fusion.barriers import Barrier, Curve, fusion_barrier, path_curve
from fedalign.fusion.batchnorm import has_batchnorm, reestimate_batchnorm
from fedalign.fusion.calibration import Calibrator, calibrated_score, fit_calibrator
from fedalign.fusion.dare import dare
from fedalign.fusion.deltas import merge_deltas
from fedalign.fusion.ensembles import EnsembleScore, ensemble, path_ensemble
from fedalign.fusion.landscape import Plane, layer_barriers, loss_plane
from fedalign.fusion.mixing import merge
from fedalign.fusion.moments import input_moments
from fedalign.fusion.moved import UnitsMoved, units_moved
from fedalign.fusion.regmean import regmean
from fedalign.fusion.scoring import Score, score
from fedalign.fusion.soups import Soup, greedy_soup
from fedalign.fusion.starlight import star_ensemble, train_star
from fedalign.fusion.states import average, interpolate
from fedalign.fusion.stored import StoredState
from fedalign.fusion.task_arithmetic import task_arithmetic
from fedalign.fusion.ties import ties
from fedalign.models.checkpoints.loading import load_checkpoint

__all__ = [
    "Alignment",
    "Barrier",
    "Calibrator",
    "Curve",
    "EnsembleScore",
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
