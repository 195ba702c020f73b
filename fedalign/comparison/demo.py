"""The demo: two small comparisons, and one page with a picture of each."""

from pathlib import Path

import numpy as np

from fedalign.comparison.launch import compare
from fedalign.comparison.results import ArmResult, Comparison
from fedalign.config import Overrides, ready_configs
from fedalign.errors import RunError
from fedalign.report.chart import Chart, colour, dash
from fedalign.report.page import Page
from fedalign.report.series import by_round, judged_path
from fedalign.report.text import counted
from fedalign.runs.record import REPORT_FILE, Run

_BARRIER, _SKEW = "Two models train apart, and are averaged", "Skewed clients train together"
_BANDS = "Lines are means, and bands reach from the lowest seed to the highest."


def run_demo(folder: Path, overrides: Overrides, seeds: int) -> tuple[dict[str, list[str]], Path]:
    """Run both comparisons in `folder`, under `overrides`, over so many `seeds`. Returns the findings and the page."""
    # By path, so that a file of the same name in the working directory does not stand in.
    skew, barrier = (
        compare(ready_configs()[name], overrides, seeds=seeds, out=out, progress=True)
        for name, out in (("demo-skew", folder), ("demo-barrier", folder / "barrier"))
    )
    if failures := [*skew.plan.failures, *barrier.plan.failures]:
        raise RunError(f"{counted(len(failures), 'run')} failed; the same command tries again")
    findings = {_BARRIER: list(map(_barrier_line, barrier.arms)), _SKEW: list(map(_skew_line, skew.arms))}
    charts = {"barrier": _barrier_chart(barrier), "skew": _skew_chart(skew)}
    page = Page("fedalign demo", f"The Fashion-MNIST sample · {counted(seeds, 'seed')}")
    for name, chart in charts.items():
        page.chart(chart)
        chart.write_png(skew.path / f"demo-{name}.png")
    for (title, lines), comparison in zip(findings.items(), (barrier, skew), strict=True):
        page.section(title)
        for line in [*lines, *comparison.warnings(), f"The full comparison is {comparison.path / REPORT_FILE}."]:
            page.text(line)
    page.write(skew.path / "demo.html")
    return findings, skew.path / "demo.html"


def _barrier_line(arm: ArmResult) -> str:
    figures = [arm.estimate(name) for name in ("pair_end_accuracy", "pair_midpoint_accuracy", "pair_loss_barrier")]
    known = [figure.mean for figure in [*figures, arm.estimate("units_moved")] if figure]
    if arm.problem or len(known) < 4:
        return f"{arm.row.label}: {arm.problem or 'no barrier was measured'}."
    text = "the models score {:.1%} and their average {:.1%}; loss barrier {:.3f}; {:.1%} of the units moved"
    return f"{arm.row.label}: {text.format(*known)}."


def _skew_line(arm: ArmResult) -> str:
    accuracy, difference = arm.estimate(), arm.difference()
    if arm.problem or accuracy is None:
        return f"{arm.row.label}: {arm.problem}."
    text = f"{arm.row.label}: {accuracy.mean:.1%}"
    if difference and arm.baseline:
        text += f", {100 * difference.mean:+.1f} points against {arm.baseline.row.label}"
        if difference.low is not None and difference.high is not None:
            text += f" (95% interval {100 * difference.low:+.1f} to {100 * difference.high:+.1f})"
    return f"{text}."


def _barrier_chart(comparison: Comparison) -> Chart:
    def path(run: Run) -> dict[float, float]:
        curves = (run.metrics[-1].get("barrier") or {}).get("curves", [])
        pairs = [dict(zip(one["alphas"], one["accuracy"], strict=True)) for one in curves if one["kind"] == "pair"]
        return pairs[0] if pairs else {}

    caption = f"A dip is a barrier. A mask also shrinks the step, so a lower rate is its control. {_BANDS}"
    chart = Chart(_BARRIER, caption, "Place on the line from one model to the other", "Accuracy", percent=True)
    for index, arm in enumerate(comparison.arms):
        _draw(chart, index, arm, list(map(path, arm.runs)))
    return chart


def _skew_chart(comparison: Comparison) -> Chart:
    caption = f"The combination is logit adjustment, centred weights and server momentum. {_BANDS}"
    chart = Chart(_SKEW, caption, "Round", "Accuracy", percent=True, whole_x=True)
    for index, arm in enumerate(comparison.arms):
        _draw(chart, index, arm, [dict(by_round(run, judged_path(run)).items()) for run in arm.runs])
    return chart


def _draw(chart: Chart, index: int, arm: ArmResult, seeds: list[dict[float, float]]) -> None:
    if places := [place for place in next(iter(seeds), {}) if all(place in seed for seed in seeds)]:
        values = np.array([[seed[place] for place in places] for seed in seeds], dtype=float)
        band = values.min(0), values.max(0)
        chart.line(places, values.mean(0), arm.row.label, colour=colour(index), dash=dash(index), band=band)
