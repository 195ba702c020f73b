"""The words and tables that open the Barriers and Alignment sections of a run's page."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedalign.report.page import Page
from fedalign.report.series import all_metrics, barrier_scores, is_gossip, last_row_with, latest, moved_notes
from fedalign.runs.record import RunRecord
from fedalign.util.formats import MISSING

# A barrier counts what it scores, and an example of these tasks has several.
_TARGETS = {"multi-label": "labels", "segmentation": "pixels", "generation": "tokens"}


def add_barriers(page: Page, runs: Sequence[RunRecord], labels: Sequence[str]) -> None:
    scores = barrier_scores(runs)
    score = scores[0]
    page.section(
        "Barriers",
        "The fusion barrier is what averaging the clients' models costs, against those models on their own. It is "
        "signed, and among skewed clients it is usually negative: the average beats each client. Worse clients make "
        f"it more negative too, so lower is not better by itself. Read it beside the local models' {score.noun} and "
        "their distance from the global model.",
    )
    if any(map(is_gossip, runs)):
        page.text(
            "Under gossip a client is a node, and a pair is two neighbours after they train and before they mix. "
            "The fusion barrier averages all the nodes, as no step of gossip does, and “global model” means the "
            "nodes' average."
        )
    if any(last_row_with(run, "staleness") for run in runs):
        page.text(
            "Under an asynchronous protocol, barriers are between the clients that started in that round, from one "
            "model. They are not the stale updates that the server then combined."
        )
    if any(not run.config.data.has_classes or last_row_with(run, "perplexity") for run in runs):
        page.text("Calibrated barriers are left out, since they need one class for each example.")
    columns = {
        "fusion_loss_barrier": "",
        **{f"fusion_{one.name}_barrier": "" for one in scores},
        f"client_{score.name}": "",
        f"mean_model_{score.name}": "Their average's",
        f"global_model_{score.name}": "Global model's",
        "client_distance": "",
        "pair_loss_barrier": "",
        **({} if score.name == "accuracy" else {f"pair_{score.name}_barrier": ""}),
        "aligned_loss_barrier": "After alignment",
        "aligned_sweeps": "",
    }
    rows = [last_row_with(run, "barrier") for run in runs]
    methods = " ".join(dict.fromkeys(_method(run, row) for run, row in zip(runs, rows, strict=True) if row))
    _add_last_measured(page, runs, labels, columns, methods)


def add_alignment(page: Page, runs: Sequence[RunRecord], labels: Sequence[str]) -> None:
    barriers = [last_row_with(run, "barrier").get("barrier") or {} for run in runs]
    if not any(barrier.get(key) for barrier in barriers for key in ("calibrated_fusion", "calibrated", "units_moved")):
        return
    calibration = (
        "A skewed client favours its own classes and is overconfident. Averaging cancels both, which hides what "
        "misalignment costs. So calibrated figures first fit a temperature and a bias for each class to every model, "
        "on other examples than they then score. "
    )
    page.section(
        "Alignment",
        (calibration if any(barrier.get("calibrated_fusion") for barrier in barriers) else "")
        + "Units moved reads the weights alone: it is the share of hidden units that change place when one client is "
        "matched to another.",
    )
    columns = {
        "units_moved": "",
        "calibrated_loss_barrier": "Calibrated pair loss barrier",
        "calibrated_midpoint_loss_gap": "",
        "calibrated_fusion_loss_barrier": "",
        "calibrated_client_accuracy": "",
        "calibrated_mean_model_accuracy": "Their average's",
    }
    _add_last_measured(page, runs, labels, columns, moved_notes(runs))


def _add_last_measured(
    page: Page, runs: Sequence[RunRecord], labels: Sequence[str], columns: Mapping[str, str], caption: str
) -> None:
    """Add a table of each run's last barrier. `columns` maps a metric's name to a heading, or to "" for its label."""
    known = all_metrics(runs)
    metrics = {heading or known[name].label: known[name] for name, heading in columns.items() if name in known}
    cells = {heading: [one.format.text(latest(run, one.path)) for run in runs] for heading, one in metrics.items()}
    cells = {name: texts for name, texts in cells.items() if set(texts) != {MISSING}}
    rounds = [last_row_with(run, "barrier").get("round") for run in runs]
    table = zip(labels, rounds, *cells.values(), strict=True)
    page.table(["Run", "Round", *cells], table, caption, title="As last measured")


def _method(run: RunRecord, row: Mapping[str, Any]) -> str:
    barrier = row["barrier"]
    unit = "tokens" if last_row_with(run, "perplexity") else _TARGETS.get(run.config.data.task, "examples")
    count = f"{barrier['examples']:,}" if "examples" in barrier else "fixed"
    examples = f"{count} {barrier.get('split', '')} {unit}"
    text = f"Scored on {examples}, so these figures can differ from the run's result."
    if barrier.get("batchnorm") == "re-estimated":
        return f"{text} BatchNorm statistics were re-estimated on training data at every point, the ends included."
    return f"{text} The model has no BatchNorm statistics to re-estimate."
