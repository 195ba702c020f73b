"""The measurements that the server hands out to nodes, so that they run in parallel."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import Tensor

from fedalign.clients.barriers import BarrierScorer, as_record
from fedalign.clients.messages import EXAMPLES, State
from fedalign.clients.workbench import Workbench
from fedalign.data.batching import Examples
from fedalign.fusion import Score
from fedalign.fusion.calibration import calibration_examples
from fedalign.fusion.scoring import Batches, Scorer, evaluating, outputs_of
from fedalign.training import Objective, cpu, objective_of
from fedalign.training.hardware import true_float32
from fedalign.training.metric_choices import configured_metrics
from fedalign.training.metrics import Metrics, Texts


@dataclass(frozen=True)
class Measurement:
    """A measurement for some node to make; `measure` reads `details`."""

    details: dict[str, Any]
    arrays: ArrayRecord
    path_end: ArrayRecord | None = None
    kept: ArrayRecord | None = None


@true_float32()
def own_metrics(bench: Workbench, task: int) -> dict[str, float]:
    """What a client reports on a barrier round: the raw and calibrated scores of the model on `bench`, in `task`."""
    with cpu.using(bench.kernels, bench.model):
        return _barrier_scorer(bench, task).own_metrics()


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
            masks = federation.seen_and_unseen(task) if job["split"] == "test" else {}
            batches = bench.batches(job["split"], task, start=job["start"], stop=job["stop"])
            groups = {name: mask[job["start"] : job["stop"]] for name, mask in masks.items()}
            return _scored(bench, batches, _metrics(bench, task), groups)
        case "barrier-score":
            return _barrier_scorer(bench, task).score(calibrated=job.get("calibrated", False))
        case "path" if path_end is not None:
            return _barrier_scorer(bench, task).path(job, _on_device(bench, state), _on_device(bench, path_end))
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
    return _scored(bench, batches, metrics, {})


def _scored(bench: Workbench, batches: Batches, metrics: Metrics, masks: dict[str, np.ndarray]) -> dict[str, Any]:
    """Score the model on `batches`, and under each name in `masks` on the examples that its mask marks."""
    schema, objective = bench.experiment.data.schema, objective_of(bench.model)

    def new_scorer() -> Scorer:
        return (
            _ErrorScorer(objective, metrics, schema.target[1])
            if schema and schema.target
            else Scorer(objective, metrics)
        )

    whole, done = new_scorer(), 0
    groups = {name: (new_scorer(), mask) for name, mask in masks.items()}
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
    return as_record(scorer.result()) if scorer.examples else {"examples": 0}


def _barrier_scorer(bench: Workbench, task: int) -> BarrierScorer:
    config, settings = bench.config, bench.config.barrier
    examples = bench.batches(settings.split, task, limit=settings.examples)
    sample = bench.batches("train", task, limit=settings.calibration_examples)
    calibration = calibration_examples(
        config,
        lambda split: bench.experiment.federation.size(split, task),
        lambda split, start, stop: bench.batches(split, task, start=start, stop=stop),
    )
    return BarrierScorer(bench.model, settings, config.seed, examples, sample, calibration, _metrics(bench, task))


def _on_device(bench: Workbench, state: State) -> State:
    return {name: tensor.to(bench.device, copy=True) for name, tensor in bench.backbone.whole(state).items()}
