"""Measure one round's barriers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any, Protocol

from flwr.app import ArrayRecord

from fedalign.clients.messages import State, decode
from fedalign.clients.scoring import Measurement
from fedalign.config import Config
from fedalign.fusion import Curve, Score, UnitsMoved, fusion_barrier
from fedalign.fusion.alignment import mean_moved
from fedalign.fusion.barriers import metric_fusion_barrier
from fedalign.runs.metrics import asked_scores
from fedalign.seeding import numpy_rng
from fedalign.strategies.updates import Round, Update


class Measurer(Protocol):
    """Whatever makes the measurements: a run's nodes, or the server itself in a Flower app of the user's."""

    pack: Callable[[State], ArrayRecord]

    def measure(self, jobs: Sequence[Measurement]) -> list[dict[str, Any]]: ...


class FusionEvaluator:
    """Samples the paths of the `current` round, and keeps only the client models that those paths need."""

    def __init__(self, config: Config, current: Round, task: int) -> None:
        self._settings, self._round, self._task = config.barrier, current, task
        rng, clients = numpy_rng(config.seed, "paths", current.number), sorted(current.cohort)
        self._to_global: list[int] = rng.permutation(clients)[: self._settings.to_global].tolist()
        if current.edges is None:
            count = math.comb(len(clients), 2)
            numbers = rng.choice(count, min(count, self._settings.pairs), replace=False).tolist() if count else []
            self._pairs = [[clients[index] for index in _nth_pair(number)] for number in numbers]
        else:
            # Without a server, only neighbours' models are ever mixed.
            chosen = rng.permutation(len(current.edges))[: self._settings.pairs]
            self._pairs = [list(current.edges[index]) for index in chosen]
        self._signs = {score.name: score.sign for score in asked_scores(config)}
        self._needed = {*self._to_global, *(client for pair in self._pairs for client in pair)}
        self._models: dict[int, State] = {}
        self._scores: list[Score] = []
        self._calibrated: list[Score] = []
        self._weights: list[float] = []

    def add(self, update: Update) -> None:
        """Note the scores that a client sent with its `update`."""
        metrics = update.metrics
        asked = {name: metrics[f"own_{name}"] for name in self._signs if f"own_{name}" in metrics}
        self._scores.append(Score(metrics["own_loss"], metrics.get("own_accuracy", math.nan), 0, asked))
        if "own_calibrated_loss" in metrics:
            self._calibrated.append(Score(metrics["own_calibrated_loss"], metrics["own_calibrated_accuracy"], 0))
        self._weights.append(update.examples)
        if update.client in self._needed:
            self._models[update.client] = update.state

    def measure(self, measurer: Measurer, arrays: ArrayRecord, *, batchnorm: bool) -> dict[str, Any]:
        """The round's `barrier` entry for the metrics. `arrays` is the new global model."""
        paths = self._paths(measurer, arrays)
        scoring = {"kind": "barrier-score", "task": self._task}
        mean = Measurement(scoring | {"calibrated": True}, measurer.pack(self._round.mean_state()))
        jobs = [*(job for _, job in paths), mean, Measurement(scoring, arrays)]
        *results, mean_model, global_model = measurer.measure(jobs)
        curves = [
            {"kind": kind, "clients": job.details["clients"], **result}
            for (kind, job), result in zip(paths, results, strict=True)
        ]
        moved = [curve.pop("units_moved") for curve in curves if "units_moved" in curve]
        calibrated_mean = mean_model.pop("calibrated", None)
        fused = _score(mean_model)
        fusion = asdict(fusion_barrier(fused, self._scores, self._weights))
        for name in fused.metrics:
            fusion[name] = metric_fusion_barrier(name, self._signs[name], fused, self._scores, self._weights)
        barrier: dict[str, Any] = {
            "fusion": fusion,
            "pairs": _means(curves, "pair", self._signs),
            "to_global": _means(curves, "to_global", self._signs),
            "calibrated": _means(
                [curve | curve["calibrated"] for curve in curves if "calibrated" in curve], "pair", {}
            ),
            "calibrated_fusion": self._calibrated_fusion(calibrated_mean),
            "units_moved": asdict(mean_moved([UnitsMoved(**pair) for pair in moved])) if moved else None,
            "mean_model": fused.figures,
            "global_model": _score(global_model).figures,
            "clients": self._weighted(self._scores) | {"distance": self._round.client_distance(decode(arrays))},
            "split": self._settings.split,
            "examples": mean_model["examples"],
            "batchnorm": "re-estimated" if batchnorm else "none",
        }
        if self._settings.align != "none":
            aligned = _means(curves, "aligned", self._signs)
            sweeps = [curve["sweeps"] for curve in curves if curve.get("sweeps") is not None]
            found = {"method": self._settings.align, "sweeps": fmean(sweeps) if sweeps else None}
            barrier["aligned"] = aligned and aligned | found
        return barrier | {"curves": curves}

    def _weighted(self, scores: list[Score]) -> dict[str, float]:
        return {key: fmean([score.figures[key] for score in scores], self._weights) for key in scores[0].figures}

    def _calibrated_fusion(self, mean_model: dict[str, Any] | None) -> dict[str, Any] | None:
        """The calibrated fusion barrier, or None unless the mean model and every client could be calibrated."""
        if mean_model is None or len(self._calibrated) < len(self._scores):
            return None
        return asdict(fusion_barrier(Score(**mean_model), self._calibrated, self._weights)) | {
            "mean_model": {key: mean_model[key] for key in ("loss", "accuracy")},
            "clients": self._weighted(self._calibrated),
        }

    def _paths(self, measurer: Measurer, arrays: ArrayRecord) -> list[tuple[str, Measurement]]:
        """The sampled paths whose clients all replied, slowest kind first."""
        kinds = [("aligned", self._pairs if self._settings.align != "none" else []), ("pair", self._pairs)]
        paths, models = [], {client: measurer.pack(self._models.pop(client)) for client in list(self._models)}
        for kind, groups in [*kinds, ("to_global", [[client] for client in self._to_global])]:
            for clients in (group for group in groups if set(group) <= models.keys()):
                start, end, *_ = [*(models[client] for client in clients), arrays]
                details = {"kind": "path", "task": self._task, "round": self._round.number, "clients": clients}
                asked = {"align": kind == "aligned", "calibrated": kind == "pair", "units-moved": kind == "pair"}
                paths.append((kind, Measurement(details | asked, start, end)))
        return paths


def _nth_pair(number: int) -> tuple[int, int]:
    """The pair at place `number` in the order (0, 1), (0, 2), (1, 2), (0, 3)..."""
    second = (1 + math.isqrt(1 + 8 * number)) // 2
    return number - math.comb(second, 2), second


def _score(result: dict[str, Any]) -> Score:
    others = {key: value for key, value in result.items() if key not in ("loss", "accuracy", "examples")}
    return Score(result["loss"], result["accuracy"], result["examples"], others)


def _means(curves: list[dict[str, Any]], kind: str, signs: dict[str, int]) -> dict[str, Any] | None:
    """The mean figures of the `curves` of this `kind`. `signs` has the direction of each metric that they may hold."""
    chosen = [
        Curve(one["alphas"], one["loss"], one["accuracy"], metrics={name: one[name] for name in signs if name in one})
        for one in curves
        if one["kind"] == kind
    ]
    if not chosen:
        return None
    usual = {"loss": "loss_barrier", "accuracy": "accuracy_barrier"}
    usual |= {name: name for name in ("midpoint_loss_gap", "midpoint_accuracy", "end_accuracy")}
    means = {key: fmean(getattr(curve, name) for curve in chosen) for key, name in usual.items()}
    for name in chosen[0].metrics:
        figures = zip(*(curve.metric_figures(name, signs[name]) for curve in chosen), strict=True)
        means |= zip((name, f"end_{name}", f"midpoint_{name}"), map(fmean, figures), strict=True)
    return means
