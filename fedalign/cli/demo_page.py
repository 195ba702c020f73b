"""The demo: three small comparisons, and one page with a picture of each."""

from functools import partial
from pathlib import Path

import numpy as np

from fedalign.comparison.arms import ArmResult
from fedalign.comparison.columns import untuned_note
from fedalign.comparison.launch import compare
from fedalign.comparison.results import ComparisonResults
from fedalign.config import Overrides, ready_configs
from fedalign.errors import RunError
from fedalign.report.chart import Chart, colour, dash
from fedalign.report.page import Page
from fedalign.report.series import by_round
from fedalign.report.text import counted
from fedalign.runs.metrics import METRICS
from fedalign.runs.record import REPORT_FILE, RunRecord

_BARRIER, _SKEW = "Two models train apart, and are averaged", "Skewed clients train together"
_ANCHORS = "Nodes start apart, and gossip on a ring"
_BANDS = "Lines are means, and bands reach from the lowest seed to the highest."


def run_demo(folder: Path, overrides: Overrides, seeds: int) -> tuple[dict[str, list[str]], Path]:
    """Run the comparisons in `folder`, under `overrides`, over so many `seeds`. Returns the findings and the page."""
    folders = {"demo-skew": folder, "demo-barrier": folder / "barrier", "demo-anchors": folder / "anchors"}
    # By path, so that a file of the same name in the working directory does not stand in.
    skew, barrier, anchors = (
        compare(ready_configs()[name], overrides, seeds=seeds, out=out, progress=True) for name, out in folders.items()
    )
    if failures := [*skew.plan.failures, *barrier.plan.failures, *anchors.plan.failures]:
        raise RunError(f"{counted(len(failures), 'run')} failed; the same command tries again")
    findings = {
        _ANCHORS: list(map(_score_line, anchors.arms)),
        _BARRIER: list(map(_barrier_line, barrier.arms)),
        _SKEW: list(map(_score_line, skew.arms)),
    }
    anchoring = "Anchors align the nodes' neurons from the start. Rescaling aligns nothing, and is their control."
    combination = "The combination is logit adjustment, centred weights and server momentum."
    charts = {
        "anchors": _chart_by_round(anchors, _ANCHORS, anchoring),
        "barrier": _barrier_chart(barrier),
        "skew": _chart_by_round(skew, _SKEW, combination),
    }
    page = Page("fedalign demo", f"The Fashion-MNIST sample · {counted(seeds, 'seed')}")
    for name, chart in charts.items():
        page.chart(chart)
        chart.write_png(skew.path / f"demo-{name}.png")
    for (title, lines), comparison in zip(findings.items(), (anchors, barrier, skew), strict=True):
        page.section(title)
        notes = [*filter(None, [untuned_note(comparison).strip()]), *comparison.warnings()]
        for line in [*lines, *notes, f"The full comparison is {comparison.path / REPORT_FILE}."]:
            page.text(line)
    page.write(skew.path / "demo.html")
    return findings, skew.path / "demo.html"


def _barrier_line(arm: ArmResult) -> str:
    names = ("pair_end_accuracy", "pair_midpoint_accuracy", "pair_loss_barrier", "units_moved")
    known = [METRICS[name].format.text(one.mean) for name in names if (one := arm.estimate(name))]
    if arm.problem or len(known) < len(names):
        return f"{arm.row.label}: {arm.problem or 'no barrier was measured'}."
    text = "the models score {} and their average {}; loss barrier {}; {} of the units moved"
    return f"{arm.row.label}: {text.format(*known)}."


def _score_line(arm: ArmResult) -> str:
    estimate, difference, written = arm.estimate(), arm.difference(), arm.score.format
    if arm.problem or estimate is None:
        return f"{arm.row.label}: {arm.problem}."
    text, signed = (
        f"{arm.row.label}: {written.text(estimate.mean)}",
        partial(written.number, like=estimate.mean, signed=True),
    )
    if difference and arm.baseline:
        unit = " points" if written.is_share else ""
        text += f", {signed(difference.mean)}{unit} against {arm.baseline.row.label}"
        if difference.low is not None and difference.high is not None:
            text += f" (95% interval {signed(difference.low)} to {signed(difference.high)})"
    return f"{text}."


def _barrier_chart(comparison: ComparisonResults) -> Chart:
    def path(run: RunRecord) -> dict[float, float]:
        curves = (run.metrics[-1].get("barrier") or {}).get("curves", [])
        pairs = [dict(zip(one["alphas"], one["accuracy"], strict=True)) for one in curves if one["kind"] == "pair"]
        return pairs[0] if pairs else {}

    caption = f"A dip is a barrier. A mask also shrinks the step, so a lower rate is its control. {_BANDS}"
    chart = Chart(_BARRIER, caption, "Place on the line from one model to the other", "Accuracy", percent=True)
    for index, arm in enumerate(comparison.arms):
        _draw(chart, index, arm, list(map(path, arm.runs)))
    return chart


def _chart_by_round(comparison: ComparisonResults, title: str, caption: str) -> Chart:
    score = comparison.score
    chart = Chart(title, f"{caption} {_BANDS}", "Round", score.label, percent=score.format.is_share, whole_x=True)
    for index, arm in enumerate(comparison.arms):
        _draw(chart, index, arm, [dict(by_round(run, arm.score.path).items()) for run in arm.judged_runs])
    return chart


def _draw(chart: Chart, index: int, arm: ArmResult, seeds: list[dict[float, float]]) -> None:
    if places := [place for place in next(iter(seeds), {}) if all(place in seed for seed in seeds)]:
        values = np.array([[seed[place] for place in places] for seed in seeds], dtype=float)
        band = values.min(0), values.max(0)
        chart.line(places, values.mean(0), arm.row.label, colour=colour(index), dash=dash(index), band=band)
