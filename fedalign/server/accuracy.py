"""Score the global model, in pieces that nodes work on in parallel."""

import math
from typing import Any

from flwr.app import ArrayRecord

from fedalign.experiment import Experiment
from fedalign.server.exchange import Exchange, Job

# Fixed, so that sums do not depend on the number of workers.
_PIECE = 2_500
_HUGE_LOSS = 700


def score_splits(
    exchange: Exchange, experiment: Experiment, arrays: ArrayRecord, splits: list[tuple[str, int]]
) -> list[tuple[float, float]]:
    """Loss and accuracy on each (split, task)."""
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
    return [_pooled(results) for results in pieces]


def score_round(exchange: Exchange, experiment: Experiment, arrays: ArrayRecord, round_number: int) -> dict[str, float]:
    federation, stream = experiment.federation, experiment.config.stream
    task = federation.task_of(round_number)
    prefixes = {"test": ""} | ({"validation": "validation_"} if federation.size("validation", task) else {})
    earlier = range(max(0, task - stream.earlier_tasks), task) if federation.ends_task(round_number) else range(0)
    splits = [(split, task) for split in prefixes] + [("test", old) for old in earlier]
    scores = score_splits(exchange, experiment, arrays, splits)
    metrics: dict[str, float] = {}
    for prefix, (loss, accuracy) in zip(prefixes.values(), scores, strict=False):
        metrics |= {f"{prefix}accuracy": accuracy, f"{prefix}loss": loss}
        if experiment.data.predicts_tokens:
            metrics[f"{prefix}perplexity"] = math.exp(loss) if loss < _HUGE_LOSS else math.inf
    if earlier:
        metrics["earlier_accuracy"] = sum(accuracy for _, accuracy in scores[len(prefixes) :]) / len(earlier)
    return metrics


def _pooled(results: list[dict[str, Any]]) -> tuple[float, float]:
    examples = sum(result["examples"] for result in results)
    correct = sum(round(result["accuracy"] * result["examples"]) for result in results)
    return sum(result["loss"] * result["examples"] for result in results) / examples, correct / examples
