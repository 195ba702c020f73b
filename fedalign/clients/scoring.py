"""The measurements that the server hands out to nodes, so that they run in parallel."""

from typing import Any

import torch

from fedalign import fusion
from fedalign.clients.workbench import Workbench
from fedalign.data.batching import Passes
from fedalign.fusion import Score
from fedalign.hardware import true_float32
from fedalign.messages import EXAMPLES, State
from fedalign.seeding import derive_seed


@true_float32()
def barrier_score(bench: Workbench, task: int) -> Score:
    """Score the model on `bench`, in `task`, the way that every point of a path is scored."""
    if fusion.has_batchnorm(bench.model):
        fusion.reestimate_batchnorm(bench.model, _calibration(bench, task))
    return fusion.score(bench.model, _barrier_examples(bench, task))


@true_float32()
def measure(bench: Workbench, job: dict[str, Any], state: State, path_end: State | None) -> dict[str, Any]:
    """Do a `job` on `bench` for the model `state`, or for the path from it to `path_end`."""
    bench.load(state)
    task = job["task"] if "task" in job else bench.experiment.federation.task_of(job["round"])
    match job["kind"]:
        case "client":
            return _client_score(bench, job["client"], task)
        case "score":
            batches = bench.batches(job["split"], task, start=job["start"], stop=job["stop"])
            return _as_dict(fusion.score(bench.model, batches))
        case "barrier-score":
            return _as_dict(barrier_score(bench, task))
        case "path" if path_end is not None:
            return _path(bench, job, _on_device(bench, state), _on_device(bench, path_end))
        case "diagnose":
            from fedalign.diagnostics import diagnose

            sample = bench.batches("train", task, limit=bench.config.diagnostics.examples)
            inputs, labels = (torch.cat(parts) for parts in zip(*sample, strict=True))
            return diagnose(bench.model, inputs, labels, bench.config.diagnostics)
    raise ValueError(f"unknown job {job!r}")


def _client_score(bench: Workbench, client: int, task: int) -> dict[str, Any]:
    examples = bench.experiment.federation.client_test_examples(client, task)
    if not len(examples):
        return {"loss": 0.0, "accuracy": 0.0, EXAMPLES: 0}
    batches = bench.experiment.data.batcher.in_order(examples, bench.batch_size, bench.device, bench.channels_last)
    score = fusion.score(bench.model, batches)
    return {"loss": score.loss, "accuracy": score.accuracy, EXAMPLES: score.examples}


def _path(bench: Workbench, job: dict[str, Any], start: State, end: State) -> dict[str, Any]:
    settings, task = bench.config.barrier, job["task"]
    found = {}
    if job["align"]:
        seed = derive_seed(bench.config.seed, "align", job["round"], *job["clients"])
        aligned = fusion.align(
            bench.model, start, end, method=settings.align, batches=_calibration(bench, task), seed=seed
        )
        end, found["sweeps"] = aligned.state, aligned.sweeps
    calibration = _calibration(bench, task) if fusion.has_batchnorm(bench.model) else None
    examples = _barrier_examples(bench, task)
    curve = fusion.path_curve(bench.model, start, end, examples, points=settings.points, calibration=calibration)
    return {"alphas": curve.alphas, "loss": curve.loss, "accuracy": curve.accuracy, **found}


def _barrier_examples(bench: Workbench, task: int) -> Passes:
    return bench.batches(bench.config.barrier.split, task, limit=bench.config.barrier.examples)


def _calibration(bench: Workbench, task: int) -> Passes:
    return bench.batches("train", task, limit=bench.config.barrier.calibration_examples)


def _on_device(bench: Workbench, state: State) -> State:
    return {name: tensor.to(bench.device, copy=True) for name, tensor in state.items()}


def _as_dict(score: Score) -> dict[str, Any]:
    return {"loss": score.loss, "accuracy": score.accuracy, "examples": score.examples}
