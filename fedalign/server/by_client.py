"""Score each client on its own examples, with the model that it would hold."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fedalign.experiment import Experiment
from fedalign.server.exchange import Exchange, Job

# So many clients share a job, or have their own values in memory at once.
_CLIENTS = 64


def score_clients(
    exchange: Exchange,
    experiment: Experiment,
    arrays: ArrayRecord,
    round_number: int,
    kept: Callable[[int], ArrayRecord] | None,
) -> dict[str, Any]:
    """The entries for a round's line of metrics. `kept` gives what a client lays over the global model `arrays`."""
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
