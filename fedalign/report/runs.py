"""The page for one run, or for several overlaid."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fedalign.errors import InputError
from fedalign.report.barriers import add_alignment, add_barriers
from fedalign.report.chart import GREY, Chart
from fedalign.report.curves import Series, draw_panel, drawn_by_task, epsilon_chart, spread_chart
from fedalign.report.details import layer_charts, moved_chart, path_charts, rank_charts
from fedalign.report.findings import findings
from fedalign.report.page import Page
from fedalign.report.panels import panels_for, score_panel
from fedalign.report.partition import add_partition
from fedalign.report.result import result_line, result_paragraphs, whose
from fedalign.report.series import (
    Window,
    all_scores,
    bytes_sent,
    final,
    is_gossip,
    last_row_with,
    latest,
    main_scores,
    withheld_note,
)
from fedalign.report.settings import add_run_settings, run_labels, runs_line
from fedalign.report.text import counted, show
from fedalign.report.unseen import unseen_table
from fedalign.runs.metrics import METRICS, Metric, client_metrics, lookup, main_score, scores_of
from fedalign.runs.record import PARTITION_FILE, RunRecord
from fedalign.util.formats import MISSING

_TASK_NOTES = {
    "regression": "RMSE and MAE are in the label's own units. The loss is the standardised label's mean squared error.",
    "multi-label": "Accuracy is the share of single labels that are right, so rare labels hardly move it.",
    "segmentation": "Accuracy is the share of pixels that are right, so small objects hardly move it.",
    "generation": "Loss and accuracy are over the answers' tokens, each predicted from the true tokens before it.",
}
_LISTED = 12
_MAX_FAULTS = 50
_MAX_PARTITIONS = 4


def build_page(runs: Sequence[RunRecord]) -> Page:
    if not runs:
        raise InputError("a report needs at least one run")
    labels = run_labels(runs)
    series = [Series(label, [run]) for label, run in zip(labels, runs, strict=True)]
    configs = [run.config for run in runs]
    page = Page(f"Run: {labels[0]}" if len(runs) == 1 else f"{len(runs)} runs", runs_line(runs))
    _add_summary(page, runs, labels)
    scores = main_scores(runs)
    _add_scores(page, series)
    if any(last_row_with(run, f"unseen_{score.path}") for run in runs for score in scores):
        counting = "The result includes their examples."
        if any(config.is_personalised for config in configs):
            counting = "They are scored with the global model, and a mean over the clients leaves them out."
        page.section("Unseen clients", f"These clients appear only in the test data. {counting}")
        if (table := unseen_table(runs, labels)).rows:
            page.text_table(table)
        _add_panels(page, "Unseen clients", series)
    if any(last_row_with(run, "clock") for run in runs):
        _add_clock(page, series, scores)
    if any(map(is_gossip, runs)):
        page.section("Gossip", "There is no server: each node keeps its own model, and mixes it with its neighbours'.")
        _add_panels(page, "Gossip", series)
    if any(config.privacy.is_on for config in configs):
        _add_privacy(page, series, scores[0])
    if drawn_by_task(series):
        _add_panels(page, "Tasks", series)
    if any(last_row_with(run, f"client_{score.path}") for run in runs for score in scores):
        _add_by_client(page, runs, labels)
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
    add_run_settings(page, labels, runs)
    _add_machines(page, runs, labels)
    return page


def _add_panels(page: Page, section: str, series: Sequence[Series]) -> None:
    for panel in panels_for([run for entry in series for run in entry.runs]):
        if panel.section == section and (chart := draw_panel(panel, series)):
            if section == "Scores" and len(series) == 1:
                _mark_best_round(chart, series[0].runs[0])
            page.chart(chart)


def _mark_best_round(chart: Chart, run: RunRecord) -> None:
    if run.config.eval.patience and (number := run.summary.get("best_round")):
        chart.axes.axvline(number, color=GREY, linewidth=0.8, linestyle="dotted", zorder=1)
        chart.caption += " The upright line is the best validation round."


def _add_scores(page: Page, series: Sequence[Series]) -> None:
    runs = [run for entry in series for run in entry.runs]
    page.section("Scores")
    for task, note in _TASK_NOTES.items():
        if any(run.config.data.task == task for run in runs):
            page.text(note)
    for name in dict.fromkeys(run.summary["positive_class"] for run in runs if "positive_class" in run.summary):
        page.text(f"The positive class is “{name}”.")
    if any(run.config.scores_training_set for run in runs):
        page.text("Under random labels and on permuted text, the test figures are of the task's training set.")
    if any(run.config.is_personalised for run in runs):
        page.text(
            "Where clients have their own models, every score is a mean over the clients, each with its own model on "
            "its own examples. Such a score does not compare with a global model's score on the whole test set."
        )
    if any(map(is_gossip, runs)):
        page.text("Under gossip, a score is the mean over the nodes' own models.")
    _add_panels(page, "Scores", series)


def _add_clock(page: Page, series: Sequence[Series], scores: Sequence[Metric]) -> None:
    text = "The clock is simulated: a client's turn takes its download, its training and its upload, on its own device."
    if any(last_row_with(run, "staleness") for entry in series for run in entry.runs):
        text += " Under an asynchronous protocol a round is one step of the server, so compare runs by time."
    page.section("Clock", text)
    for score in scores:
        if chart := draw_panel(score_panel(score), series, by_time=True):
            page.chart(chart)
    _add_panels(page, "Clock", series)


def _add_privacy(page: Page, series: Sequence[Series], score: Metric) -> None:
    settings = [run.config.privacy for entry in series for run in entry.runs]
    page.section("Privacy", "ε bounds what the global models reveal of any one client.")
    if any(privacy.is_on and privacy.public_data for privacy in settings):
        page.text(
            "With privacy.public_data this is a simulation: the noise follows from the seed, and ε covers neither the "
            "clients' figures, nor the barriers, nor tuning."
        )
    if chart := epsilon_chart(series, score):
        page.chart(chart)
    _add_panels(page, "Privacy", series)
    if any(privacy.clip == "adaptive" for privacy in settings):
        _add_panels(page, "Adaptive clip", series)


def _add_by_client(page: Page, runs: Sequence[RunRecord], labels: Sequence[str]) -> None:
    page.section(
        "By client",
        "Each client is scored on its own test examples, with the model that it would hold. Every client counts the "
        "same, and a client with no test example is left out.",
    )
    rows, caption = [], ""
    for run, label in zip(runs, labels, strict=True):
        line, last = result_line(run), last_row_with(run, "by_client").get("by_client", {})
        for score in (score for score in scores_of(run.config) if f"client_{score.path}" in line):
            figures = [one.format.text(lookup(line, one.path)) for one in client_metrics(score)]
            rows.append([label, score.label, line["round"], *figures])
            if undefined := last.get(score.path, []).count(None):
                caption += f"In {label}, {score.noun} is not defined for {counted(undefined, 'client')}. "
    lines = [last_row_with(run, "by_client") for run in runs]
    if sizes := [size for line in lines for size in line.get("by_client", {}).get("examples", [])]:
        caption += f"The smallest client has {min(sizes):,} test examples, and few make a noisy score."
    shown = {row[1] for row in rows}
    tail = " or ".join(
        dict.fromkeys(client_metrics(score)[2].label for score in all_scores(runs) if score.label in shown)
    )
    header = ["Run", "Score", "Round", "Mean", "Worst", tail, "Standard deviation"]
    page.table(header, rows, caption, text_columns=2)
    for score in main_scores(runs):
        if chart := spread_chart([Series(label, [run]) for label, run in zip(labels, runs, strict=True)], score):
            page.chart(chart)


def _add_summary(page: Page, runs: Sequence[RunRecord], labels: Sequence[str]) -> None:
    for run, label in zip(runs, labels, strict=True):
        if (status := run.summary.get("status")) != "completed":
            cause = f" {run.summary['error']}" if run.summary.get("error") else ""
            state = "is unfinished" if status == "running" else "was interrupted" if status == "interrupted" else status
            subject = "This run" if len(runs) == 1 else label
            page.warning(f"{subject} {state}, with {len(run.metrics):,} of {run.config.rounds:,} rounds done.{cause}")
    if len(runs) == 1:
        for index, paragraph in enumerate(result_paragraphs(runs[0])):
            page.text(paragraph, stressed=index == 0)
    if note := withheld_note(runs):
        page.text(note)
    window = Window.common_to(runs)
    facts = [_facts(run, window) for run in runs]
    names = list(dict.fromkeys(name for entry in facts for name in entry))
    names = [name for name in names if any(entry.get(name, MISSING) != MISSING for entry in facts)]
    if len(runs) == 1:
        page.facts({name: facts[0][name] for name in names})
        for paragraph in findings(runs[0]):
            page.text(paragraph)
        return
    rows = [[label, *(entry.get(name) for name in names)] for label, entry in zip(labels, facts, strict=True)]
    caption = "Single runs differ by chance too; “fedalign compare” repeats them over seeds and gives intervals."
    page.table(["Run", *names], rows, caption)


def _facts(run: RunRecord, window: Window) -> dict[str, str]:
    """The headline figures of `run` by name, with its result first."""
    score, line = main_score(run.config), result_line(run)
    averaged = f"ema_{score.path}"
    if window.tasks:
        values = {
            f"{score.label}, {window.name()}": window.last(run),
            f"{score.label}, {window.name('first')}": window.first(run),
            f"Moving average, {window.name()}": window.last(run, averaged),
        }
    else:
        values = {
            score.label + whose(run): lookup(line, score.path),
            f"Mean of the {window.name()}": window.last(run) if window.length > 1 else None,
            "Moving average": lookup(line, averaged),
        }
    values |= {
        "The nodes' average": lookup(line, f"average_{score.path}"),
        "Unseen clients": lookup(line, f"unseen_{score.path}"),
        "Worst seen client" if f"unseen_{score.path}" in line else "Worst client": lookup(
            line, client_metrics(score)[1].path
        ),
    }
    figures = {
        one: lookup(line, one.path) for one in (*scores_of(run.config), METRICS["perplexity"]) if one.name != score.name
    }
    figures |= {METRICS["dead_share"]: latest(run, METRICS["dead_share"].path)} if window.tasks else {}
    costs = {
        "clock": final(run, "clock"),
        "bytes_sent": bytes_sent(run),
        "seconds": lookup(run.summary, "seconds"),
    }
    parameters = lookup(run.summary, "parameters")
    return (
        {name: score.format.text(value) for name, value in values.items()}
        | {metric.label: metric.format.text(value) for metric, value in figures.items()}
        | {"Chosen round": f"{line['round']:,}" if run.config.eval.patience and line else MISSING}
        | {f"ε at δ = {run.config.privacy.delta:g}": METRICS["epsilon"].format.text(final(run, "epsilon"))}
        | {"Parameters": MISSING if parameters is None else f"{parameters:,}"}
        | {METRICS[name].label: METRICS[name].format.text(value) for name, value in costs.items()}
    )


def _add_faults(page: Page, runs: Sequence[RunRecord], labels: Sequence[str]) -> None:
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
            rows.append([label, cause, _first_few(rounds), _first_few(clients), f"{len(events):,}"])
    if rows:
        page.section("Missing replies")
        caption = "These clients were sampled but left out of that round's average. Many rejections can bias it."
        if len(rows) > _MAX_FAULTS:
            caption += f" metrics.jsonl lists {counted(len(rows) - _MAX_FAULTS, 'more cause')}."
        page.table(["Run", "Cause", "Rounds", "Clients", "Replies"], rows[:_MAX_FAULTS], caption, text_columns=4)


def _first_few(numbers: Sequence[int]) -> str:
    distinct = sorted(set(numbers))
    rest = f" and {len(distinct) - _LISTED:,} more" if len(distinct) > _LISTED else ""
    return ", ".join(map(str, distinct[:_LISTED])) + rest


def _add_partitions(page: Page, runs: Sequence[RunRecord], labels: Sequence[str]) -> None:
    splits = [
        (label, run.partition())
        for run, label in zip(runs, labels, strict=True)
        if (run.path / PARTITION_FILE).is_file()
    ]
    distinct = [split for index, (_, split) in enumerate(splits) if split not in [other for _, other in splits[:index]]]
    meanings = dict.fromkeys(run.config.data.grouped_by for run in runs if distinct and run.config.data.grouped_by)
    page.section("Partition", " ".join(f"Here a class stands for {meaning}." for meaning in meanings))
    for split in distinct[:_MAX_PARTITIONS]:
        if len(runs) > 1:
            owners = [label for label, other in splits if other == split]
            page.text("All runs share this partition." if len(owners) == len(runs) else f"For {'; '.join(owners)}:")
        add_partition(page, np.array(split["counts"]), split["classes"])
    if len(distinct) > _MAX_PARTITIONS:
        page.text(f"The other runs' own reports show {counted(len(distinct) - _MAX_PARTITIONS, 'more partition')}.")


def _add_machines(page: Page, runs: Sequence[RunRecord], labels: Sequence[str]) -> None:
    def listed(run: RunRecord, key: str) -> str:
        return ", ".join(f"{name} {show(value)}" for name, value in (run.summary.get(key) or {}).items())

    rows = [
        [label, run.path, listed(run, "versions"), listed(run, "hardware")]
        for run, label in zip(runs, labels, strict=True)
    ]
    caption = "The same settings give the same model with the same versions on the same kind of processor."
    header = ["Run", "Folder", "Versions", "Hardware"]
    page.table(header, rows, caption, title="Versions and hardware", text_columns=4, folded=True)
