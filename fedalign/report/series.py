"""Read values out of a run's metrics, any of which may be missing or null."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal

from fedalign.report.text import printable
from fedalign.runs.metrics import METRICS, Metric, lookup, main_score, metrics_of, scores_of
from fedalign.runs.record import RunRecord
from fedalign.runs.summary import closing_length

PerTask = Literal["end", "mean", "sum"]
_MOST_CLOSING_TASKS = 10
_SPLITS = ("", "validation_", "earlier_", "seen_")


def main_scores(runs: Sequence[RunRecord]) -> list[Metric]:
    """The distinct metrics by which `runs` are judged. Only an overlay can have more than one."""
    return list(dict.fromkeys(main_score(run.config) for run in runs))


def all_scores(runs: Sequence[RunRecord]) -> list[Metric]:
    """The distinct scores of `runs`, with the `main_scores` first."""
    return list(dict.fromkeys([*main_scores(runs), *(score for run in runs for score in scores_of(run.config))]))


def barrier_scores(runs: Sequence[RunRecord]) -> list[Metric]:
    """The scores in which the barriers of `runs` were measured: a main score first if it is one, and the loss last."""
    measured = [(last_row_with(run, "barrier").get("barrier") or {}).get("clients") or {} for run in runs]
    scores = [score for score in all_scores(runs) if any(lookup(one, score.name) is not None for one in measured)]
    return scores if any(score.name == "loss" for score in scores) else [*scores, METRICS["loss"]]


def all_metrics(runs: Sequence[RunRecord]) -> dict[str, Metric]:
    """By name, every metric that one of `runs` may log or be summed up by."""
    table: dict[str, Metric] = {}
    for run in runs:
        table |= metrics_of(run.config)
    return table or METRICS


def is_gossip(run: RunRecord) -> bool:
    """Whether `run` had no server, so that its scores are means over the nodes' own models."""
    return final(run, "node_distance") is not None


def as_judged(run: RunRecord, *, by_client: bool) -> RunRecord:
    """A copy of `run` whose lines hold the scores by which a comparison judges the run.

    Under `eval.ema` those are the moving average's. With `by_client`, the main score is the mean over the clients on
    their own examples, and a global model's other scores are left out, since they would not compare. Its scores on
    unseen clients stay, since every arm scores those with its global model.
    """
    score = main_score(run.config).path
    names = ["loss", "perplexity", *(one.name for one in scores_of(run.config))]
    left_out = set() if run.config.is_personalised else {split + name for split in _SPLITS for name in names}

    def judged(line: dict[str, Any]) -> dict[str, Any]:
        line = line | {key.removeprefix("ema_"): value for key, value in line.items() if key.startswith("ema_")}
        if not by_client:
            return line
        means = {split + score: lookup(line, f"client_{split}{score}.mean") for split in ("", "validation_")}
        return {key: value for key, value in line.items() if key not in left_out} | means

    return replace(run, metrics=list(map(judged, run.metrics)))


def by_round(run: RunRecord, path: str) -> dict[int, float]:
    """The value at `path` for each round that has one."""
    return {row["round"]: value for row in run.metrics if (value := lookup(row, path)) is not None}


def by_task(run: RunRecord, path: str, combine: PerTask = "end") -> dict[int, float]:
    """The value at `path` for each task, counted from 1: at the task's end, or as its rounds' mean or sum."""
    tasks = defaultdict(list)
    for row in run.metrics:
        value = lookup(row, path)
        if value is not None and "task" in row and (combine != "end" or row.get("task_end")):
            tasks[row["task"] + 1].append(value)
    return {task: sum(values) if combine == "sum" else fmean(values) for task, values in tasks.items()}


def finished_tasks(run: RunRecord) -> int:
    return sum(bool(row.get("task_end")) for row in run.metrics)


def last_row_with(run: RunRecord, key: str) -> dict[str, Any]:
    return next((row for row in reversed(run.metrics) if row.get(key) is not None), {})


def latest(run: RunRecord, path: str) -> float | None:
    """The value at `path` in the last round that measured it. If that is null, no earlier round stands in."""
    return lookup(last_row_with(run, path.partition(".")[0]), path)


def final(run: RunRecord, path: str) -> float | None:
    """The value in the run's last round."""
    return lookup(run.metrics[-1], path) if run.metrics else None


def guarantee(run: RunRecord) -> str:
    """The privacy that `run` has spent, as in "ε = 2 at δ = 1e-05". Empty for a run without privacy."""
    spent = final(run, "epsilon")
    return "" if spent is None else f"ε = {METRICS['epsilon'].format.text(spent)} at δ = {run.config.privacy.delta:g}"


def withheld_note(runs: Sequence[RunRecord]) -> str:
    """A sentence on what privacy keeps out of the folders of `runs`, or "" if it keeps nothing out."""
    hidden = [run for run in runs if run.config.privacy.hides_clients]
    if not hidden:
        return ""
    is_scored = all(by_round(run, main_score(run.config).path) for run in hidden if run.metrics)
    withheld = "the clients' figures" if is_scored else "the clients' figures, and scores on the clients' examples"
    return f"[privacy] withholds {withheld}; on public data, privacy.public_data = true logs them."


def best(run: RunRecord, metric: Metric) -> float | None:
    """The best value of `metric` in any round."""
    return max(by_round(run, metric.path).values(), key=lambda value: metric.sign * value, default=None)


def last_moved(run: RunRecord) -> dict[str, Any]:
    """The `units_moved` of the last barrier of `run`, or nothing."""
    return (last_row_with(run, "barrier").get("barrier") or {}).get("units_moved") or {}


def moved_notes(runs: Sequence[RunRecord]) -> str:
    """A sentence on what units moved leaves out in `runs`, or "" if it counts every unit."""
    notes = dict.fromkeys(note for run in runs for note in last_moved(run).get("notes") or [])
    return f"Not counted in units moved: {printable('; '.join(notes))}." if notes else ""


def bytes_by_round(run: RunRecord) -> dict[int, float]:
    """All that travelled in each round. Under gossip one node's upload is another's download, and counts once."""
    up, down = by_round(run, "bytes_up"), {} if is_gossip(run) else by_round(run, "bytes_down")
    return {number: up.get(number, 0) + down.get(number, 0) for number in sorted(up.keys() | down.keys())}


def bytes_sent(run: RunRecord) -> float | None:
    return sum(counts.values()) if (counts := bytes_by_round(run)) else None


@dataclass(frozen=True)
class Window:
    """The last rounds, or the last tasks' ends, over which a score is averaged.

    With `best` it is the one round in which a run did best on its validation data. Without a `path`, the methods read
    the run's main score.
    """

    length: int
    tasks: bool
    best: bool = False

    @classmethod
    def common_to(cls, runs: Sequence[RunRecord]) -> "Window":
        """The longest window that covers at most a fifth of each of `runs`, and that all of them scored whole.

        Runs that may stop early end in different rounds and past their best, so they go by their best round.
        """
        if tasks := min(map(finished_tasks, runs), default=0):
            return cls(closing_length(tasks, _MOST_CLOSING_TASKS), tasks=True)
        if any(run.config.eval.patience for run in runs):
            return cls(1, tasks=False, best=True)
        rounds = cls(closing_length(min((len(run.metrics) for run in runs), default=0)), tasks=False)
        return rounds if all(rounds.last(run) is not None for run in runs) else cls(1, tasks=False)

    def name(self, side: str = "last") -> str:
        if self.best:
            return "best validation round"
        unit = "task" if self.tasks else "round"
        return f"{side} {unit}" if self.length == 1 else f"{side} {self.length} {unit}s"

    def last(self, run: RunRecord, path: str = "") -> float | None:
        end = finished_tasks(run) if self.tasks else (run.metrics[-1]["round"] if run.metrics else 0)
        return self._mean(run, path, (self.best and run.summary.get("best_round")) or end)

    def first(self, run: RunRecord, path: str = "") -> float | None:
        return self._mean(run, path, self.length)

    def _mean(self, run: RunRecord, path: str, end: int) -> float | None:
        path = path or main_score(run.config).path
        values = by_task(run, path) if self.tasks else by_round(run, path)
        steps = range(end - self.length + 1, end + 1)
        return fmean(values[step] for step in steps) if all(step in values for step in steps) else None
