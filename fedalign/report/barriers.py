"""The words and tables that open the Barriers and Alignment sections of a run's page."""

from collections.abc import Callable, Sequence
from typing import Any

from fedalign.report.page import Page
from fedalign.report.series import last_row_with, latest, moved_notes
from fedalign.report.text import MISSING, decimal, percent
from fedalign.runs.record import Run

# For each heading, a path within `barrier` and how to write its figure.
_Columns = dict[str, tuple[str, Callable[[Any], str]]]


def add_barriers(page: Page, runs: Sequence[Run], labels: Sequence[str]) -> None:
    page.section(
        "Barriers",
        "The fusion barrier is what averaging the clients' models costs, against those models on their own. It is "
        "signed, and among skewed clients it is usually negative: the average beats each client. Worse clients make "
        "it more negative too, so lower is not better by itself. Read it beside the local models' accuracy and their "
        "distance from the global model.",
    )
    columns: _Columns = {
        "Fusion loss barrier": ("fusion.loss", decimal),
        "Fusion accuracy barrier": ("fusion.accuracy", percent),
        "Local models' accuracy": ("clients.accuracy", percent),
        "Their average's": ("mean_model.accuracy", percent),
        "Global model's": ("global_model.accuracy", percent),
        "Clients' distance": ("clients.distance", decimal),
        "Pair loss barrier": ("pairs.loss", decimal),
        "After alignment": ("aligned.loss", decimal),
        "Sweeps": ("aligned.sweeps", lambda value: decimal(value, 1)),
    }
    rows = [last_row_with(run, "barrier") for run in runs]
    methods = " ".join(dict.fromkeys(_method(row["barrier"]) for row in rows if row))
    _add_last_measured(page, runs, labels, columns, methods)


def add_alignment(page: Page, runs: Sequence[Run], labels: Sequence[str]) -> None:
    barriers = [last_row_with(run, "barrier").get("barrier") or {} for run in runs]
    if not any(barrier.get(key) for barrier in barriers for key in ("calibrated_fusion", "calibrated", "units_moved")):
        return
    page.section(
        "Alignment",
        "A skewed client favours its own classes and is overconfident. Averaging cancels both, which hides what "
        "misalignment costs. So calibrated figures first fit a temperature and a bias for each class to every model, "
        "on training examples that are not scored. Units moved reads the weights alone: it is the share of hidden "
        "units that change place when one client is matched to another.",
    )
    columns: _Columns = {
        "Units moved": ("units_moved.share", percent),
        "Calibrated pair loss barrier": ("calibrated.loss", decimal),
        "Calibrated midpoint gap": ("calibrated.midpoint_loss_gap", decimal),
        "Calibrated fusion loss barrier": ("calibrated_fusion.loss", decimal),
        "Local models' calibrated accuracy": ("calibrated_fusion.clients.accuracy", percent),
        "Their average's": ("calibrated_fusion.mean_model.accuracy", percent),
    }
    _add_last_measured(page, runs, labels, columns, moved_notes(runs))


def _add_last_measured(page: Page, runs: Sequence[Run], labels: Sequence[str], columns: _Columns, caption: str) -> None:
    cells = {name: [form(latest(run, f"barrier.{path}")) for run in runs] for name, (path, form) in columns.items()}
    cells = {name: texts for name, texts in cells.items() if set(texts) != {MISSING}}
    rounds = [last_row_with(run, "barrier").get("round") for run in runs]
    table = zip(labels, rounds, *cells.values(), strict=True)
    page.table(["Run", "Round", *cells], table, caption, title="As last measured")


def _method(barrier: dict[str, object]) -> str:
    text = f"Scored on {barrier.get('examples', 'fixed')} {barrier.get('split', '')} examples."
    if barrier.get("batchnorm") == "re-estimated":
        return f"{text} BatchNorm statistics were re-estimated on training data at every point, the ends included."
    return f"{text} The model has no BatchNorm statistics to re-estimate."
