"""The measurements that the server hands out to nodes, so that they run in parallel."""

from dataclasses import asdict
from typing import Any

import torch

from fedalign import fusion
from fedalign.clients.messages import EXAMPLES, State
from fedalign.clients.workbench import Workbench
from fedalign.data.batching import Passes
from fedalign.fusion import Score
from fedalign.fusion.calibration import CalibrationExamples, calibration_examples, raw_and_calibrated_scores
from fedalign.fusion.scoring import Batches, evaluating, logits_of, score_logits
from fedalign.seeding import derive_seed
from fedalign.training import objective_of
from fedalign.training.hardware import true_float32


@true_float32()
def own_metrics(bench: Workbench, task: int) -> dict[str, float]:
    """What a client reports on a barrier round: the raw and calibrated scores of the model on `bench`, in `task`."""
    scores = zip(("own", "own_calibrated"), _barrier_scores(bench, task, calibrated=True), strict=True)
    keys = ("loss", "accuracy") if objective_of(bench.model).has_accuracy else ("loss",)
    return {f"{name}_{key}": getattr(score, key) for name, score in scores if score for key in keys}


@true_float32()
def measure(bench: Workbench, job: dict[str, Any], state: State, path_end: State | None) -> dict[str, Any]:
    """Do a `job` on `bench` for the model `state`, or for the path from it to `path_end`."""
    bench.load(state)
    task = job["task"] if "task" in job else bench.experiment.federation.task_of(job["round"])
    match job["kind"]:
        case "client":
            return _client_score(bench, job["client"], task)
        case "clients":
            scores = [_client_score(bench, client, task, job["split"]) for client in job["clients"]]
            return {key: [score[key] for score in scores] for key in scores[0]}
        case "score":
            batches = bench.batches(job["split"], task, start=job["start"], stop=job["stop"])
            return _scored(bench, batches)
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


def _client_score(bench: Workbench, client: int, task: int, split: str = "test") -> dict[str, Any]:
    keys = ("loss", "rmse", "mae") if bench.experiment.data.is_regression else ("loss", "accuracy")
    examples = bench.experiment.federation.client_test_examples(client, task, split)
    if not len(examples):
        return dict.fromkeys(keys, 0.0) | {EXAMPLES: 0}
    batches = bench.experiment.data.batcher.in_order(examples, bench.batch_size, bench.device, bench.channels_last)
    score = _scored(bench, batches)
    return {key: score[key] for key in keys} | {EXAMPLES: score["examples"]}


def _scored(bench: Workbench, batches: Batches) -> dict[str, Any]:
    """Score the model on `batches`. A regression also gets its RMSE and MAE, in the label's units."""
    schema = bench.experiment.data.schema
    if schema is None or schema.target is None:
        return _record(fusion.score(bench.model, batches))
    with evaluating(bench.model):
        pairs = list(logits_of(bench.model, batches))
    errors = torch.cat([logits.flatten() - labels for logits, labels in pairs]).cpu().double() * schema.target[1]
    found = {"rmse": float(errors.square().mean().sqrt()), "mae": float(errors.abs().mean())}
    return _record(score_logits(objective_of(bench.model), pairs)) | found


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
        bench.model, start, end, examples, points=settings.points, calibration=calibration, calibrate_on=fitted
    )
    if curve.calibrated:
        found["calibrated"] = {"loss": curve.calibrated.loss, "accuracy": curve.calibrated.accuracy}
    if job.get("units-moved"):
        found["units_moved"] = asdict(fusion.units_moved(bench.model, start, end, batches=examples, seed=seed))
    return {"alphas": curve.alphas, "loss": curve.loss, "accuracy": curve.accuracy, **found}


def _barrier_scores(bench: Workbench, task: int, *, calibrated: bool) -> tuple[Score, Score | None]:
    if fusion.has_batchnorm(bench.model):
        fusion.reestimate_batchnorm(bench.model, _training_sample(bench, task))
    fitted = _calibration_examples(bench, task) if calibrated else None
    return raw_and_calibrated_scores(bench.model, _barrier_examples(bench, task), fitted)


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
