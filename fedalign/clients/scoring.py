"""The measurements that the server hands out to nodes, so that they run in parallel."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedalign import fusion
from fedalign.clients.messages import EXAMPLES, State
from fedalign.clients.workbench import Workbench
from fedalign.data.batching import Examples, Passes
from fedalign.fusion import Score
from fedalign.fusion.calibration import CalibrationExamples, calibration_examples, raw_and_calibrated_scores
from fedalign.fusion.scoring import Batches, Scorer, evaluating, outputs_of
from fedalign.seeding import derive_seed
from fedalign.training import Objective, cpu, objective_of
from fedalign.training.hardware import true_float32
from fedalign.training.metric_choices import configured_metrics
from fedalign.training.metrics import Metrics, Texts


@true_float32()
def own_metrics(bench: Workbench, task: int) -> dict[str, float]:
    """What a client reports on a barrier round: the raw and calibrated scores of the model on `bench`, in `task`."""
    with cpu.using(bench.kernels, bench.model):
        scores = zip(("own", "own_calibrated"), _barrier_scores(bench, task, calibrated=True), strict=True)
    left_out = () if objective_of(bench.model).has_accuracy else ("accuracy",)
    figures = ((name, key, value) for name, score in scores if score for key, value in score.figures.items())
    return {f"{name}_{key}": value for name, key, value in figures if key not in left_out}


@true_float32()
def measure(bench: Workbench, job: dict[str, Any], state: State, path_end: State | None) -> dict[str, Any]:
    """Do a `job` on `bench` for the model `state`, or for the path from it to `path_end`."""
    bench.load(state)
    with cpu.using(bench.kernels, bench.model):
        return _measure(bench, job, state, path_end)


def _measure(bench: Workbench, job: dict[str, Any], state: State, path_end: State | None) -> dict[str, Any]:
    federation = bench.experiment.federation
    task = job["task"] if "task" in job else federation.task_of(job["round"])
    match job["kind"]:
        case "client":
            score = _scored_examples(bench, federation.client_test_examples(job["client"], task), Metrics())
            keys = ("loss", "rmse", "mae") if bench.experiment.data.is_regression else ("loss", "accuracy")
            # Flower averages every key over the clients, which an undefined metric would spoil.
            return {key: score.get(key, 0.0) for key in keys} | {EXAMPLES: score["examples"]}
        case "clients":
            metrics = _metrics(bench, task)
            own = (federation.client_test_examples(client, task, job["split"]) for client in job["clients"])
            return {"scores": [_scored_examples(bench, examples, metrics) for examples in own]}
        case "unseen-clients":
            test, owners, metrics = (
                federation.examples("test", task),
                federation.unseen_clients(task)[1],
                _metrics(bench, task),
            )
            return {"scores": [_scored_examples(bench, test[owners == client], metrics) for client in job["clients"]]}
        case "score":
            names, owners = federation.unseen_clients(task) if job["split"] == "test" else ([], np.empty(0))
            batches = bench.batches(job["split"], task, start=job["start"], stop=job["stop"])
            is_unseen = owners[job["start"] : job["stop"]] >= 0 if names else None
            return _scored(bench, batches, _metrics(bench, task), is_unseen)
        case "barrier-score":
            raw, calibrated = _barrier_scores(bench, task, calibrated=job.get("calibrated", False))
            return _record(raw) | ({"calibrated": _record(calibrated)} if calibrated else {})
        case "path" if path_end is not None:
            return _path(bench, job, _on_device(bench, state), _on_device(bench, path_end))
        case "diagnose":
            from fedalign.diagnostics import diagnose

            sample = bench.batches("train", task, limit=bench.config.diagnostics.examples)
            inputs, labels = (torch.cat(parts) for parts in zip(*sample, strict=True))
            return diagnose(bench.model, inputs, labels, bench.config.diagnostics)
    raise ValueError(f"unknown job {job!r}")


def _metrics(bench: Workbench, task: int) -> Metrics:
    experiment = bench.experiment
    return configured_metrics(bench.config, experiment.data, bench.model, experiment.federation.class_names(task))


def _scored_examples(bench: Workbench, examples: Examples, metrics: Metrics) -> dict[str, Any]:
    batcher = bench.experiment.data.batcher
    batches = batcher.in_order(examples, bench.batch_size, bench.device, bench.channels_last) if len(examples) else ()
    return _scored(bench, batches, metrics)


def _scored(
    bench: Workbench, batches: Batches, metrics: Metrics, is_unseen: np.ndarray | None = None
) -> dict[str, Any]:
    """Score the model on `batches`. If `is_unseen` marks each example, also on the "seen" and the "unseen" apart."""
    schema, objective = bench.experiment.data.schema, objective_of(bench.model)

    def new_scorer() -> Scorer:
        return (
            _ErrorScorer(objective, metrics, schema.target[1])
            if schema and schema.target
            else Scorer(objective, metrics)
        )

    whole, done = new_scorer(), 0
    groups = {} if is_unseen is None else {"seen": (new_scorer(), ~is_unseen), "unseen": (new_scorer(), is_unseen)}
    with evaluating(bench.model):
        for logits, labels, texts in outputs_of(bench.model, batches, metrics):
            whole.add(logits, labels, texts)
            for scorer, is_member in groups.values():
                if rows := np.flatnonzero(is_member[done : done + len(labels)]).tolist():
                    own_texts = texts and ([texts[0][row] for row in rows], [texts[1][row] for row in rows])
                    scorer.add(logits[rows], labels[rows], own_texts)
            done += len(labels)
    return _result(whole) | {name: _result(scorer) for name, (scorer, _) in groups.items()}


class _ErrorScorer(Scorer):
    """Adds a regression's RMSE and MAE, in the units of a label whose standard deviation is `scale`."""

    def __init__(self, objective: Objective, metrics: Metrics, scale: float) -> None:
        super().__init__(objective, metrics)
        self._scale = scale
        self._errors: list[Tensor] = []

    def add(self, logits: Tensor, labels: Tensor, texts: Texts | None = None) -> None:
        super().add(logits, labels, texts)
        self._errors.append(logits.flatten() - labels)

    def result(self) -> Score:
        score, errors = super().result(), torch.cat(self._errors).cpu().double() * self._scale
        found = {"rmse": float(errors.square().mean().sqrt()), "mae": float(errors.abs().mean())}
        return replace(score, metrics=score.metrics | found)


def _result(scorer: Scorer) -> dict[str, Any]:
    return _record(scorer.result()) if scorer.examples else {"examples": 0}


def _path(bench: Workbench, job: dict[str, Any], start: State, end: State) -> dict[str, Any]:
    """Measure the path from `start` to `end`, aligned, calibrated and with units moved as `job` asks."""
    settings, task = bench.config.barrier, job["task"]
    seed = derive_seed(bench.config.seed, "align", job["round"], *job["clients"])
    found: dict[str, Any] = {}
    if job["align"]:
        aligned = fusion.align(
            bench.model,
            start,
            end,
            method=settings.align,
            batches=_training_sample(bench, task),
            seed=seed,
            progress=False,
        )
        end, found["sweeps"] = aligned.state, aligned.sweeps
    calibration = _training_sample(bench, task) if fusion.has_batchnorm(bench.model) else None
    examples = _barrier_examples(bench, task)
    fitted = _calibration_examples(bench, task) if job.get("calibrated") else None
    curve = fusion.path_curve(
        bench.model,
        start,
        end,
        examples,
        points=settings.points,
        calibration=calibration,
        calibrate_on=fitted,
        metrics=_metrics(bench, task),
    )
    if curve.calibrated:
        found["calibrated"] = {"loss": curve.calibrated.loss, "accuracy": curve.calibrated.accuracy}
    if job.get("units-moved"):
        found["units_moved"] = asdict(fusion.units_moved(bench.model, start, end, batches=examples, seed=seed))
    return {"alphas": curve.alphas, **curve.figures, **found}


def _barrier_scores(bench: Workbench, task: int, *, calibrated: bool) -> tuple[Score, Score | None]:
    if fusion.has_batchnorm(bench.model):
        fusion.reestimate_batchnorm(bench.model, _training_sample(bench, task))
    fitted = _calibration_examples(bench, task) if calibrated else None
    return raw_and_calibrated_scores(bench.model, _barrier_examples(bench, task), fitted, _metrics(bench, task))


def _calibration_examples(bench: Workbench, task: int) -> CalibrationExamples:
    return calibration_examples(
        bench.config,
        lambda split: bench.experiment.federation.size(split, task),
        lambda split, start, stop: bench.batches(split, task, start=start, stop=stop),
    )


def _barrier_examples(bench: Workbench, task: int) -> Passes:
    return bench.batches(bench.config.barrier.split, task, limit=bench.config.barrier.examples)


def _training_sample(bench: Workbench, task: int) -> Passes:
    """Training examples for matching and for re-estimating BatchNorm."""
    return bench.batches("train", task, limit=bench.config.barrier.calibration_examples)


def _on_device(bench: Workbench, state: State) -> State:
    return {name: tensor.to(bench.device, copy=True) for name, tensor in bench.backbone.whole(state).items()}


def _record(score: Score) -> dict[str, Any]:
    return score.figures | {"examples": score.examples}
