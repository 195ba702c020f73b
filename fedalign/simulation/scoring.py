"""Score the global model and each client's, in pieces that nodes work on in parallel."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from fedalign.runs.metrics import main_score
from fedalign.simulation.exchange import Exchange, Measurement

KeptWeights = Callable[[int], ArrayRecord]
"""Returns the weights that a client keeps local."""

# Fixed, so that sums do not depend on the number of workers.
_PIECE = 2_500
# The exponential of a larger loss overflows.
_HUGE_LOSS = 700
# So many clients share a job, or have their kept-local weights in memory at once.
_CLIENTS = 64


def score_model(
    exchange: Exchange, experiment: Experiment, arrays: ArrayRecord, round_number: int, kept: KeptWeights | None
) -> dict[str, Any]:
    """The scores for a round's line of metrics, with `arrays` as the global model.

    Where clients have `kept` weights, nobody uses the global model. Every score is then a mean over the clients, each
    with its own model on its own examples.
    """
    config, federation = experiment.config, experiment.federation
    task, name = federation.task_of(round_number), main_score(config).name
    prefixes = {"test": ""} | ({"validation": "validation_"} if federation.size("validation", task) else {})
    earlier = range(max(0, task - config.stream.earlier_tasks), task) if federation.ends_task(round_number) else ()
    splits = [(split, task) for split in prefixes] + [("test", old) for old in earlier]
    by_client = {
        place: _client_scores(exchange, experiment, arrays, *place, kept)
        for place in (splits if kept else splits[: len(prefixes)] if config.eval.clients else ())
    }
    if kept:
        scores = [_mean_over_clients(by_client[place], experiment, place[0]) for place in splits]
    else:
        scores = _global_scores(exchange, experiment, arrays, splits)

    line: dict[str, Any] = {}
    for prefix, score in zip(prefixes.values(), scores, strict=False):
        line |= {prefix + key: value for key, value in score.items()}
    if earlier:
        line[f"earlier_{name}"] = sum(score[name] for score in scores[len(prefixes) :]) / len(earlier)
    for split, prefix in prefixes.items() if by_client else ():
        values = by_client[split, task].get(name, [])
        line[f"client_{prefix}{name}"] = _spread(np.array(values), are_errors=name == "rmse") if values else None
        if split == "test" and round_number == config.rounds:
            counts = federation.held_out_sizes(split, task)
            clients = np.flatnonzero(counts).tolist()
            line["by_client"] = {"clients": clients, "examples": counts[clients].tolist(), name: values}
    return line


def score_loss(
    exchange: Exchange, experiment: Experiment, arrays: ArrayRecord, task: int, kept: KeptWeights | None
) -> float:
    """The test loss on `task`, as `score_model` gives it."""
    if kept:
        scores = _client_scores(exchange, experiment, arrays, "test", task, kept)
        return _mean_over_clients(scores, experiment, "test")["loss"]
    return _global_scores(exchange, experiment, arrays, [("test", task)])[0]["loss"]


def _global_scores(
    exchange: Exchange, experiment: Experiment, arrays: ArrayRecord, splits: Sequence[tuple[str, int]]
) -> list[dict[str, float]]:
    """The scores of the model `arrays` on each (split, task)."""
    jobs, owners = [], []
    for owner, (split, task) in enumerate(splits):
        size = experiment.federation.size(split, task)
        for start in range(0, size, _PIECE):
            piece = {"kind": "score", "split": split, "task": task, "start": start, "stop": min(size, start + _PIECE)}
            jobs.append(Measurement(piece, arrays))
            owners.append(owner)
    pieces: list[list[dict[str, Any]]] = [[] for _ in splits]
    for owner, result in zip(owners, exchange.measure(jobs), strict=True):
        pieces[owner].append(result)
    return [_pooled(results, experiment, split) for results, (split, _) in zip(pieces, splits, strict=True)]


def _pooled(results: list[dict[str, Any]], experiment: Experiment, split: str) -> dict[str, float]:
    """Join the scores of a split's pieces. Every example counts the same."""
    examples = sum(result["examples"] for result in results)

    def mean(key: str, power: int = 1) -> float:
        return sum(result[key] ** power * result["examples"] for result in results) / examples

    if experiment.data.is_regression:
        squared = mean("rmse", power=2)
        r2 = _r2(squared, experiment, split)
        return {"rmse": math.sqrt(squared), "mae": mean("mae"), "r2": r2, "loss": mean("loss")}
    correct = sum(round(result["accuracy"] * result["examples"]) for result in results)
    return {"accuracy": correct / examples, "loss": mean("loss"), **_perplexity(mean("loss"), experiment)}


def _client_scores(
    exchange: Exchange, experiment: Experiment, arrays: ArrayRecord, split: str, task: int, kept: KeptWeights | None
) -> dict[str, list[float]]:
    """For each figure, a value for every client that has examples in `split`."""
    clients = np.flatnonzero(experiment.federation.held_out_sizes(split, task)).tolist()
    groups = [clients[start : start + _CLIENTS] for start in range(0, len(clients), _CLIENTS)]
    job = {"kind": "clients", "split": split, "task": task}
    waves = (
        ([Measurement(job | {"clients": [client]}, arrays, kept=kept(client)) for client in group] for group in groups)
        if kept
        else [[Measurement(job | {"clients": group}, arrays) for group in groups]]
    )
    scores: dict[str, list[float]] = {}
    for wave in waves:
        for result in exchange.measure(wave):
            for key in result.keys() & {"loss", "accuracy", "rmse", "mae"}:
                scores.setdefault(key, []).extend(result[key])
    return scores


def _mean_over_clients(scores: Mapping[str, list[float]], experiment: Experiment, split: str) -> dict[str, float]:
    """Every client counts the same, whatever its size."""
    if not scores:
        raise InputError(f"the clients keep layers local, but none has {split} examples to score its own model on")
    means = {key: float(np.mean(values)) for key, values in scores.items()}
    if experiment.data.is_regression:
        r2 = _r2(fmean(error * error for error in scores["rmse"]), experiment, split)
        return {"rmse": means["rmse"], "mae": means["mae"], "r2": r2, "loss": means["loss"]}
    return {"accuracy": means["accuracy"], "loss": means["loss"], **_perplexity(means["loss"], experiment)}


def _r2(squared_error: float, experiment: Experiment, split: str) -> float:
    variance = experiment.data.target_variance(split)
    return 1 - squared_error / variance if variance else math.nan


def _perplexity(loss: float, experiment: Experiment) -> dict[str, float]:
    if not experiment.data.predicts_tokens:
        return {}
    return {"perplexity": math.exp(loss) if loss < _HUGE_LOSS else math.inf}


def _spread(scores: np.ndarray, *, are_errors: bool) -> dict[str, float]:
    worst, tail = (scores.max(), 90) if are_errors else (scores.min(), 10)
    spread = {"mean": scores.mean(), "worst": worst, f"p{tail}": np.percentile(scores, tail), "std": scores.std()}
    return {name: float(value) for name, value in spread.items()}
