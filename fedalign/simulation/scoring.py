"""Score the global model and each client's, in pieces that nodes work on in parallel."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fedalign.runs.experiment import Experiment
from fedalign.simulation.exchange import Exchange, Job

# Fixed, so that sums do not depend on the number of workers.
_PIECE = 2_500
_HUGE_LOSS = 700
# So many clients share a job, or have their kept-local weights in memory at once.
_CLIENTS = 64


def score_splits(
    exchange: Exchange, experiment: Experiment, arrays: ArrayRecord, splits: list[tuple[str, int]]
) -> list[tuple[float, float]]:
    """Loss and accuracy on each (split, task)."""
    return [(one["loss"], one.get("accuracy", math.nan)) for one in _metrics(exchange, experiment, arrays, splits)]


def _metrics(
    exchange: Exchange, experiment: Experiment, arrays: ArrayRecord, splits: list[tuple[str, int]]
) -> list[dict[str, float]]:
    jobs, owners = [], []
    for owner, (split, task) in enumerate(splits):
        size = experiment.federation.size(split, task)
        for start in range(0, size, _PIECE):
            piece = {"kind": "score", "split": split, "task": task, "start": start, "stop": min(size, start + _PIECE)}
            jobs.append(Job(piece, arrays))
            owners.append(owner)
    pieces: list[list[dict[str, Any]]] = [[] for _ in splits]
    for owner, result in zip(owners, exchange.measure(jobs), strict=True):
        pieces[owner].append(result)
    return [_pooled(results, experiment, split) for results, (split, _) in zip(pieces, splits, strict=True)]


def score_round(exchange: Exchange, experiment: Experiment, arrays: ArrayRecord, round_number: int) -> dict[str, float]:
    federation, stream = experiment.federation, experiment.config.stream
    task = federation.task_of(round_number)
    prefixes = {"test": ""} | ({"validation": "validation_"} if federation.size("validation", task) else {})
    earlier = range(max(0, task - stream.earlier_tasks), task) if federation.ends_task(round_number) else range(0)
    splits = [(split, task) for split in prefixes] + [("test", old) for old in earlier]
    scores = _metrics(exchange, experiment, arrays, splits)
    metrics: dict[str, float] = {}
    for prefix, score in zip(prefixes.values(), scores, strict=False):
        metrics |= {f"{prefix}{key}": value for key, value in score.items()}
    if earlier:
        key = "rmse" if experiment.data.is_regression else "accuracy"
        metrics[f"earlier_{key}"] = sum(score[key] for score in scores[len(prefixes) :]) / len(earlier)
    return metrics


def _pooled(results: list[dict[str, Any]], experiment: Experiment, split: str) -> dict[str, float]:
    data, examples = experiment.data, sum(result["examples"] for result in results)

    def mean(key: str, power: int = 1) -> float:
        return sum(result[key] ** power * result["examples"] for result in results) / examples

    loss = mean("loss")
    if data.is_regression:
        variance, squared = data.target_variance(split), mean("rmse", power=2)
        r2 = 1 - squared / variance if variance else math.nan
        return {"rmse": math.sqrt(squared), "mae": mean("mae"), "r2": r2, "loss": loss}
    correct = sum(round(result["accuracy"] * result["examples"]) for result in results)
    perplexity = {"perplexity": math.exp(loss) if loss < _HUGE_LOSS else math.inf} if data.predicts_tokens else {}
    return {"accuracy": correct / examples, "loss": loss, **perplexity}


def score_clients(
    exchange: Exchange,
    experiment: Experiment,
    arrays: ArrayRecord,
    round_number: int,
    kept: Callable[[int], ArrayRecord] | None,
) -> dict[str, Any]:
    """Metrics of each client on its own examples, with the global model `arrays` and its `kept` local weights."""
    federation, line = experiment.federation, dict[str, Any]()
    task = federation.task_of(round_number)
    metric = "rmse" if experiment.data.is_regression else "accuracy"
    for split, key in (("test", f"client_{metric}"), ("validation", f"client_validation_{metric}")):
        if not federation.size(split, task):
            continue
        counts, scores = federation.held_out_sizes(split, task), []
        clients, job = np.flatnonzero(counts).tolist(), {"kind": "clients", "split": split, "task": task}
        groups = [clients[start : start + _CLIENTS] for start in range(0, len(clients), _CLIENTS)]
        waves = (
            ([Job(job | {"clients": [client]}, arrays, kept=kept(client)) for client in group] for group in groups)
            if kept
            else [[Job(job | {"clients": group}, arrays) for group in groups]]
        )
        for wave in waves:
            scores += [score for result in exchange.measure(wave) for score in result[metric]]
        line[key] = _spread(np.array(scores), are_errors=metric == "rmse") if scores else None
        if split == "test" and round_number == experiment.config.rounds:
            line["by_client"] = {"clients": clients, "examples": counts[clients].tolist(), metric: scores}
    return line


def _spread(scores: np.ndarray, *, are_errors: bool) -> dict[str, float]:
    """Every client counts the same, whatever its size."""
    worst, tail = (scores.max(), 90) if are_errors else (scores.min(), 10)
    spread = {"mean": scores.mean(), "worst": worst, f"p{tail}": np.percentile(scores, tail), "std": scores.std()}
    return {name: float(value) for name, value in spread.items()}
