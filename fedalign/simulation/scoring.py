"""Score the global model and each client's, in pieces that nodes work on in parallel."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fedalign.clients.scoring import Measurement
from fedalign.data.batching import Examples
from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from fedalign.runs.metrics import Metric, asked_scores, main_score
from fedalign.simulation.exchange import Exchange

Scores = dict[str, float]
Place = tuple[str, int]
"""A split and a task."""

# Fixed, so that sums do not depend on the number of workers.
_PIECE = 2_500
# The exponential of a larger loss overflows.
_HUGE_LOSS = 700
# So many clients share a job, or have their own weights in memory at once.
_CLIENTS = 64


@dataclass(frozen=True)
class Scoring:
    """The scoring of round `number`, whose global model is `arrays`.

    Attributes:
        kept: Gives what makes a client's model its own. Nobody then uses the global model, and every score is a mean
            over the clients, each with its own model on its own examples.
        node_model: Without a server, gives a node's whole model. Every score is then the mean over the nodes' models,
            each on the whole split. Nodes in a row that share a model are given the same record.
    """

    exchange: Exchange
    experiment: Experiment
    number: int
    arrays: ArrayRecord
    kept: Callable[[int], ArrayRecord] | None = None
    node_model: Callable[[int], ArrayRecord] | None = None

    def line(self, *, is_last: bool) -> dict[str, Any]:
        """The scores for the round's line of metrics. With `is_last`, they include each client's."""
        config, federation, task = self.experiment.config, self.experiment.federation, self._task
        prefixes = {"test": ""} | ({"validation": "validation_"} if federation.size("validation", task) else {})
        ends_task = federation.ends_task(self.number)
        earlier = range(max(0, task - config.stream.earlier_tasks), task) if ends_task else range(0)
        if config.eval.for_tuning and "validation" in prefixes and not config.scores_training_set:
            prefixes, earlier = {"validation": "validation_"}, range(0)
        own = [(split, task) for split in prefixes]
        places = own + [("test", old) for old in earlier]
        by_client = {one: self._by_client(one) for one in (places if self.kept else own if config.eval.clients else ())}
        scores = [self._mean_over_clients(by_client[one], one) for one in places] if self.kept else self._whole(places)

        line: dict[str, Any] = {}
        for prefix, score in zip(prefixes.values(), scores, strict=False):
            line |= {prefix + key: value for key, value in score.items()}
        if earlier:
            name = self._reported[0].name
            line[f"earlier_{name}"] = sum(score[name] for score in scores[len(own) :]) / len(earlier)
        for split, prefix in prefixes.items() if by_client else ():
            for metric in self._reported:
                values = [score[metric.name] for score in by_client[split, task].values()]
                line[f"client_{prefix}{metric.name}"] = _spread(self._defined(metric.name, values), metric)
        if "test" in prefixes:
            line |= self._of_the_global_model()
            line |= self._tables(by_client.get(("test", task))) if is_last else {}
        return line

    def loss(self) -> float:
        """The test loss, as `line` gives it."""
        place = "test", self._task
        return (self._mean_over_clients(self._by_client(place), place) if self.kept else self._whole([place])[0])[
            "loss"
        ]

    @property
    def _task(self) -> int:
        return self.experiment.federation.task_of(self.number)

    @cached_property
    def _asked(self) -> list[str]:
        return [score.name for score in asked_scores(self.experiment.config)]

    @cached_property
    def _reported(self) -> list[Metric]:
        """The scores that are given by client, with the main score first."""
        config = self.experiment.config
        return list(dict.fromkeys([main_score(config), *asked_scores(config)]))

    def _of_the_global_model(self) -> Scores:
        """What is logged of the global model where the clients have their own. It is all that an unseen client has."""
        place = "test", self._task
        if self.node_model:
            [scores] = Scoring(self.exchange, self.experiment, self.number, self.arrays)._whole([place])
            return {f"average_{key}": value for key, value in scores.items() if "seen_" not in key}
        if self.kept and self.experiment.federation.unseen_clients(self._task)[0]:
            return {key: value for key, value in self._whole([place])[0].items() if key.startswith("unseen_")}
        return {}

    def _tables(self, by_client: dict[int, Scores] | None) -> dict[str, Any]:
        """Each client's test scores, and each unseen client's."""
        federation, tables = self.experiment.federation, {}
        if by_client is not None:
            sizes = federation.held_out_sizes("test", self._task)
            tables["by_client"] = self._table(by_client, range(len(sizes)), sizes)
        names, owners = federation.unseen_clients(self._task)
        if names:
            sizes = np.bincount(owners[owners >= 0], minlength=len(names))
            tables["by_unseen_client"] = self._table(self._by_unseen_client(len(names)), names, sizes)
        return tables

    def _table(self, scores: dict[int, Scores], names: Sequence[int | str], sizes: np.ndarray) -> dict[str, Any]:
        table = {"clients": [names[client] for client in scores], "examples": sizes[list(scores)].tolist()}
        return table | {one.name: [score[one.name] for score in scores.values()] for one in self._reported}

    def _on_shared_models(self, jobs: Sequence[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
        """The results of `jobs` for the global model, or for each node's."""
        nodes = range(len(self.experiment.federation.client_sizes(self._task)))
        models = map(self.node_model, nodes) if self.node_model else iter([self.arrays])
        while wave := list(islice(models, _CLIENTS)):
            distinct = {id(model): model for model in wave}
            results = iter(self.exchange.measure([Measurement(job, one) for one in distinct.values() for job in jobs]))
            by_model = {key: list(islice(results, len(jobs))) for key in distinct}
            yield from (by_model[id(model)] for model in wave)

    def _whole(self, places: Sequence[Place]) -> list[Scores]:
        """The scores on the whole of each of `places`."""
        pieces = [self._pieces(*place) for place in places]
        scores: list[list[Scores]] = [[] for _ in places]
        for results in map(iter, self._on_shared_models([job for jobs in pieces for job in jobs])):
            for place, jobs, found in zip(places, pieces, scores, strict=True):
                found.append(self._joined(list(islice(results, len(jobs))), place))
        return list(map(_mean, scores))

    def _pieces(self, split: str, task: int) -> list[dict[str, Any]]:
        size = self.experiment.federation.size(split, task)
        # A metric such as AUROC does not add up over pieces, so one node streams the whole split through it.
        step = size if self._asked else _PIECE
        job = {"kind": "score", "split": split, "task": task}
        return [job | {"start": start, "stop": min(size, start + step)} for start in range(0, size, step)]

    def _joined(self, results: list[dict[str, Any]], place: Place) -> Scores:
        """A split's scores from its pieces', and those of its seen and unseen clients if it has any unseen."""
        federation = self.experiment.federation
        examples = federation.examples(*place)
        if not (scores := self._pooled(results, examples)):
            raise InputError(f"the {place[0]} split has no target to score the model on")
        for group, mask in federation.seen_and_unseen(place[1]).items() if place[0] == "test" else ():
            found = self._pooled([result[group] for result in results], examples[mask])
            scores |= {f"{group}_{key}": value for key, value in found.items()}
        return scores

    def _pooled(self, results: list[dict[str, Any]], examples: Examples) -> Scores:
        """Join the scores of the pieces of `examples`. Every target counts the same."""
        if not (results := [result for result in results if result["examples"]]):
            return {}
        count = sum(result["examples"] for result in results)

        def mean(key: str, power: int = 1) -> float:
            return sum(result[key] ** power * result["examples"] for result in results) / count

        asked = {name: results[0][name] for name in self._asked}
        if self.experiment.data.is_regression:
            squared = mean("rmse", power=2)
            r2 = self._r2(squared, examples)
            return {"rmse": math.sqrt(squared), "mae": mean("mae"), "r2": r2, "loss": mean("loss"), **asked}
        correct = sum(round(result["accuracy"] * result["examples"]) for result in results)
        return {"accuracy": correct / count, "loss": mean("loss"), **self._perplexity(mean("loss")), **asked}

    def _by_client(self, place: Place) -> dict[int, Scores]:
        """The scores of each client that has something to be scored on in `place`."""
        federation, (split, task) = self.experiment.federation, place
        clients = np.flatnonzero(federation.held_out_sizes(split, task)).tolist()
        job, groups = {"kind": "clients", "split": split, "task": task}, _groups(clients)
        waves: Any = [[Measurement(job | {"clients": group}, self.arrays) for group in groups]]
        if self.kept or self.node_model:
            waves = ([self._with_own_model(job, client) for client in group] for group in groups)
        results = [result for wave in waves for result in self.exchange.measure(wave)]
        return self._completed(clients, results, lambda client: federation.client_test_examples(client, task, split))

    def _with_own_model(self, job: dict[str, Any], client: int) -> Measurement:
        arrays = self.node_model(client) if self.node_model else self.arrays
        kept = self.kept(client) if self.kept else None
        return Measurement(job | {"clients": [client], "round": self.number}, arrays, kept=kept)

    def _by_unseen_client(self, count: int) -> dict[int, Scores]:
        federation, clients = self.experiment.federation, list(range(count))
        examples, owners = federation.examples("test", self._task), federation.unseen_clients(self._task)[1]
        jobs = [{"kind": "unseen-clients", "task": self._task, "clients": group} for group in _groups(clients)]
        found = [
            self._completed(clients, results, lambda client: examples[owners == client])
            for results in self._on_shared_models(jobs)
        ]
        return {client: _mean([scores[client] for scores in found]) for client in found[0]}

    def _completed(
        self, clients: list[int], results: list[dict[str, Any]], examples_of: Callable[[int], Examples]
    ) -> dict[int, Scores]:
        """The scores of `clients`, from the `results` of their jobs, with any that follow from those."""
        scores = dict(zip(clients, (score for result in results for score in result["scores"]), strict=True))
        scores = {
            client: score | self._perplexity(score["loss"]) for client, score in scores.items() if score["examples"]
        }
        if self._reported[0].name == "r2":
            return {
                client: one | {"r2": self._r2(one["rmse"] ** 2, examples_of(client))} for client, one in scores.items()
            }
        return scores

    def _mean_over_clients(self, by_client: dict[int, Scores], place: Place) -> Scores:
        """Every client counts the same, whatever its size."""
        if not (scores := list(by_client.values())):
            raise InputError(f"the clients have models of their own, but none has {place[0]} examples to be scored on")

        def mean(name: str) -> float:
            values = self._defined(name, [score[name] for score in scores])
            return float(np.mean(values)) if values else math.nan

        asked = {name: mean(name) for name in self._asked}
        if self.experiment.data.is_regression:
            squared = fmean(score["rmse"] * score["rmse"] for score in scores)
            r2 = self._r2(squared, self.experiment.federation.examples(*place))
            return {"rmse": mean("rmse"), "mae": mean("mae"), "r2": r2, "loss": mean("loss"), **asked}
        return {"accuracy": mean("accuracy"), "loss": mean("loss"), **self._perplexity(mean("loss")), **asked}

    def _defined(self, name: str, values: list[float]) -> list[float]:
        """The clients' `values` of a score, without any that are undefined, as AUROC is on a single class."""
        return [value for value in values if not math.isnan(value)] if name in (*self._asked, "r2") else values

    def _r2(self, squared_error: float, examples: Examples) -> float:
        schema = self.experiment.data.schema
        assert schema and schema.target
        variance = float(examples.answers.var(dtype=np.float64)) * schema.target[1] ** 2
        return 1 - squared_error / variance if variance else math.nan

    def _perplexity(self, loss: float) -> Scores:
        if not self.experiment.data.predicts_tokens:
            return {}
        return {"perplexity": math.exp(loss) if loss < _HUGE_LOSS else math.inf}


def _groups(clients: list[int]) -> list[list[int]]:
    return [clients[start : start + _CLIENTS] for start in range(0, len(clients), _CLIENTS)]


def _mean(scores: list[Scores]) -> Scores:
    return {key: sum(score[key] for score in scores) / len(scores) for key in scores[0]}


def _spread(values: list[float], metric: Metric) -> Scores | None:
    if not values:
        return None
    scores = np.array(values)
    worst, tail = (scores.max(), 90) if metric.better == "lower" else (scores.min(), 10)
    spread = {"mean": scores.mean(), "worst": worst, f"p{tail}": np.percentile(scores, tail), "std": scores.std()}
    return {name: float(value) for name, value in spread.items()}
