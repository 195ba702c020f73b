"""The page for one run, or for several overlaid."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fedalign.errors import InputError
from fedalign.report.barriers import add_alignment, add_barriers
from fedalign.report.by_client import add_by_client
from fedalign.report.details import layer_charts, moved_chart, path_charts, rank_charts
from fedalign.report.findings import findings
from fedalign.report.page import Page
from fedalign.report.panels import PANELS, Series, draw_panel, drawn_by_task
from fedalign.report.partition import add_partition
from fedalign.report.series import by_round, bytes_sent, keeps_local, last_row_with, latest, lookup
from fedalign.report.settings import add_settings, experiment_line, run_labels
from fedalign.report.text import MISSING, counted, decimal, duration, percent, show, size
from fedalign.report.window import Window
from fedalign.runs.record import PARTITION_FILE, Run

_LISTED = 12
_MAX_FAULTS = 50
_MAX_PARTITIONS = 4


def build_page(runs: Sequence[Run]) -> Page:
    if not runs:
        raise InputError("a report needs at least one run")
    labels = run_labels(runs)
    series = [Series(label, [run]) for label, run in zip(labels, runs, strict=True)]
    configs = [run.config for run in runs]
    page = Page(f"Run: {labels[0]}" if len(runs) == 1 else f"{len(runs)} runs", experiment_line(configs))
    _add_summary(page, runs, labels)
    page.section("Accuracy")
    if any(run.config.scores_training_set for run in runs):
        page.text("Under random labels and on permuted text, the test figures are of the task's training set.")
    if any(map(keeps_local, runs)):
        page.text("The global model has the clients' weighted mean of the layers that they keep. No client uses it.")
    _add_panels(page, "Accuracy", series)
    if drawn_by_task(series):
        _add_panels(page, "Tasks", series)
    if any(last_row_with(run, "client_accuracy") for run in runs):
        add_by_client(page, runs, labels)
        _add_panels(page, "By client", series)
    if any(last_row_with(run, "barrier") for run in runs):
        add_barriers(page, runs, labels)
        _add_panels(page, "Barriers", series)
        add_alignment(page, runs, labels)
        _add_panels(page, "Alignment", series)
        if chart := moved_chart(runs, labels):
            page.chart(chart)
        page.section("Paths")
        for chart in path_charts(runs, labels):
            page.chart(chart)
    if any(last_row_with(run, key) for run in runs for key in ("diagnostics", "units_reset", "task")):
        page.section("Diagnostics")
        _add_panels(page, "Diagnostics", series)
        layers = layer_charts(runs[0], drawn_by_task(series)) if len(runs) == 1 else ()
        for chart in (*layers, *rank_charts(runs, labels)):
            page.chart(chart)
    _add_faults(page, runs, labels)
    _add_partitions(page, runs, labels)
    add_settings(page, labels, configs)
    _add_machines(page, runs, labels)
    return page


def _add_panels(page: Page, section: str, series: Sequence[Series]) -> None:
    for panel in PANELS:
        if panel.section == section and (chart := draw_panel(panel, series)):
            page.chart(chart)


def _add_summary(page: Page, runs: Sequence[Run], labels: Sequence[str]) -> None:
    for run, label in zip(runs, labels, strict=True):
        if (status := run.summary.get("status")) != "completed":
            cause = f" {run.summary['error']}" if run.summary.get("error") else ""
            state = "is unfinished" if status == "running" else "was interrupted" if status == "interrupted" else status
            subject = "This run" if len(runs) == 1 else label
            page.warning(f"{subject} {state}, with {len(run.metrics):,} of {run.config.rounds:,} rounds done.{cause}")
    window = Window.common_to(runs)
    facts = [_facts(run, window) for run in runs]
    names = [name for name in facts[0] if any(entry[name] != MISSING for entry in facts)]
    if len(runs) == 1:
        for paragraph in findings(runs[0]):
            page.text(paragraph)
        page.facts({name: facts[0][name] for name in names})
        return
    rows = [[label, *(entry[name] for name in names)] for label, entry in zip(labels, facts, strict=True)]
    caption = "Single runs differ by chance too; “fedalign compare” repeats them over seeds and gives intervals."
    page.table(["Run", *names], rows, caption)


def _facts(run: Run, window: Window) -> dict[str, str]:
    if window.tasks:
        scores = {
            window.name("first").capitalize(): window.first(run),
            window.name().capitalize(): window.last(run),
            f"Moving average, {window.name()}": window.last(run, "ema_accuracy"),
            "Dead units": latest(run, "diagnostics.dead"),
        }
    else:
        scores = {
            "Accuracy": lookup(run.metrics[-1], "accuracy") if run.metrics else None,
            "Last 5 rounds": lookup(run.summary, "accuracy_last5"),
            "Best round": max(by_round(run, "accuracy").values(), default=None),
            "Moving average": lookup(run.metrics[-1], "ema_accuracy") if run.metrics else None,
        }
    scores["Worst client"] = latest(run, "client_accuracy.worst")
    parameters = lookup(run.summary, "parameters")
    return {name: percent(score) for name, score in scores.items()} | {
        "Perplexity": decimal(latest(run, "perplexity"), 2),
        "Parameters": MISSING if parameters is None else f"{parameters:,}",
        "Sent": size(bytes_sent(run)),
        "Time": duration(lookup(run.summary, "seconds")),
    }


def _add_faults(page: Page, runs: Sequence[Run], labels: Sequence[str]) -> None:
    rows = []
    for run, label in zip(runs, labels, strict=True):
        faults = defaultdict(list)
        for row in run.metrics:
            for client in row.get("dropped") or []:
                faults["dropped out"].append((row["round"], client))
            for reply in row.get("rejected") or []:
                faults[f"rejected: {reply['reason']}"].append((row["round"], reply["client"]))
        for cause, events in faults.items():
            rounds, clients = zip(*events, strict=True)
            rows.append([label, cause, _some(rounds), _some(clients), f"{len(events):,}"])
    if rows:
        page.section("Missing replies")
        caption = "These clients were sampled but left out of that round's average. Many rejections can bias it."
        if len(rows) > _MAX_FAULTS:
            caption += f" metrics.jsonl lists {counted(len(rows) - _MAX_FAULTS, 'more cause')}."
        page.table(["Run", "Cause", "Rounds", "Clients", "Replies"], rows[:_MAX_FAULTS], caption, text_columns=4)


def _some(numbers: Sequence[int]) -> str:
    distinct = sorted(set(numbers))
    rest = f" and {len(distinct) - _LISTED:,} more" if len(distinct) > _LISTED else ""
    return ", ".join(map(str, distinct[:_LISTED])) + rest


def _add_partitions(page: Page, runs: Sequence[Run], labels: Sequence[str]) -> None:
    splits = [
        (label, run.partition())
        for run, label in zip(runs, labels, strict=True)
        if (run.path / PARTITION_FILE).is_file()
    ]
    distinct = [split for index, (_, split) in enumerate(splits) if split not in [other for _, other in splits[:index]]]
    page.section("Partition")
    for split in distinct[:_MAX_PARTITIONS]:
        if len(runs) > 1:
            owners = [label for label, other in splits if other == split]
            page.text("All runs share this partition." if len(owners) == len(runs) else f"For {'; '.join(owners)}:")
        add_partition(page, np.array(split["counts"]), split["classes"])
    if len(distinct) > _MAX_PARTITIONS:
        page.text(f"The other runs' own reports show {counted(len(distinct) - _MAX_PARTITIONS, 'more partition')}.")


def _add_machines(page: Page, runs: Sequence[Run], labels: Sequence[str]) -> None:
    def listed(run: Run, key: str) -> str:
        return ", ".join(f"{name} {show(value)}" for name, value in (run.summary.get(key) or {}).items())

    rows = [
        [label, run.path, listed(run, "versions"), listed(run, "hardware")]
        for run, label in zip(runs, labels, strict=True)
    ]
    caption = "The same settings give the same model with the same versions on the same kind of processor."
    header = ["Run", "Folder", "Versions", "Hardware"]
    page.table(header, rows, caption, title="Versions and hardware", text_columns=4, folded=True)
