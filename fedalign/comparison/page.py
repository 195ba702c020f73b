"""The comparison's HTML page."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from fedalign.comparison.answer import answer
from fedalign.comparison.results import ArmResult, Comparison
from fedalign.comparison.sweep_charts import sweep_charts
from fedalign.comparison.tables import make_tables, sweep_tables
from fedalign.comparison.uploads import upload_chart
from fedalign.report.by_client import spread_chart
from fedalign.report.chart import GREY, Chart, colour, dash
from fedalign.report.page import Page
from fedalign.report.panels import MAX_POINTS, PANELS, Series, draw_panel, drawn_by_task
from fedalign.report.privacy import epsilon_chart
from fedalign.report.series import by_round, judged_path
from fedalign.report.settings import add_settings, experiment_line
from fedalign.report.text import Table, counted, printable
from fedalign.runs.metrics import Metric
from fedalign.runs.record import Run

MAX_GROUPS_DRAWN = 12
MAX_ARMS_DRAWN = 40
_LONGEST_TICK = 48


def build_page(comparison: Comparison) -> tuple[Page, dict[str, Chart]]:
    """The page, and its charts by file name."""
    plan = comparison.plan
    finished = [arm for arm in comparison.arms if arm.runs]
    # The first seed may have diverged in one arm and not in another; that is no difference in settings.
    configs = [arm.runs[0].config.model_copy(update={"seed": plan.seeds[0]}) for arm in finished]
    subtitle = " · ".join(filter(None, (experiment_line(configs), counted(len(plan.seeds), "seed"))))
    page = Page(f"Comparison: {plan.name}", subtitle)
    for paragraph in answer(comparison):
        page.text(paragraph)
    if warnings := comparison.warnings():
        page.warning("\n".join(warnings))
    overview = sweep_tables(comparison)
    main, *details = make_tables(comparison)[len(overview) :]
    page.section("Results")
    _add_table(page, main)
    sweep = comparison.sweep
    charts = sweep_charts(comparison, sweep, MAX_ARMS_DRAWN) if sweep else {}
    # Two values make no curve, and the table has them.
    if sweep and len(sweep.values) > 2:
        page.section("Sweep")
        for swept in charts.values():
            page.chart(swept)
        for table in overview:
            _add_table(page, table)
    groups = comparison.groups()
    for number, (group, arms) in enumerate(list(groups.items())[:MAX_GROUPS_DRAWN], start=1):
        bands = "Lines are means over the seeds, and bands or bars reach from the lowest seed to the highest."
        page.section(f"Curves: {group}" if group else "Curves", bands if len(plan.seeds) > 1 else "")
        for name, chart in _curves(arms[:MAX_ARMS_DRAWN], comparison.score).items():
            charts[f"{name}-{number}" if group else name] = chart
            page.chart(chart)
    if len(groups) > MAX_GROUPS_DRAWN or any(len(arms) > MAX_ARMS_DRAWN for arms in groups.values()):
        page.text(f"Curves show the first {MAX_GROUPS_DRAWN} settings and {MAX_ARMS_DRAWN} arms; the tables hold all.")
    page.section(
        "Details",
        "Under one seed, arms with the same data and model share their partition, initialisation, cohorts and "
        "batches, so each is compared with the baseline seed by seed. A difference is called clear only when its "
        "95% interval leaves out zero" + (", and its Holm-adjusted p is under 0.05." if plan.holm else "."),
    )
    if differences := _differences(comparison):
        charts["differences"] = differences
        page.chart(differences)
    for table in details:
        _add_table(page, table)
    if finished:
        add_settings(page, [arm.row.label for arm in finished], configs)
    folders = [
        [arm.row.label, f"cells/{outcome.path.name}", seed, outcome.status]
        for arm in comparison.arms
        for seed, outcome in zip(plan.seeds, arm.outcomes, strict=False)
    ]
    caption = "Each is a run folder; “fedalign report” draws one in full."
    page.table(["Arm", "Folder", "Seed", "Status"], folders, caption, title="Runs", text_columns=4, folded=True)
    return page, charts


def _add_table(page: Page, table: Table) -> None:
    page.table(
        table.header, table.rows, table.caption, title=table.title, text_columns=table.text_columns, bold=table.bold
    )


def _curves(arms: Sequence[ArmResult], score: Metric) -> dict[str, Chart]:
    series = [Series(f"{arm.row.arm} ({arm.problem})" if arm.problem else arm.row.arm, arm.runs) for arm in arms]
    panels = [panel for panel in PANELS if panel.compared and (panel.section != "Tasks" or drawn_by_task(series))]
    drawn = {panel.name: draw_panel(panel, series, first_line_only=True) for panel in panels}
    first = {
        score.name: drawn[score.name],
        "uploads": upload_chart(arms, score),
        "bytes": _by_bytes(series, score),
        "epsilon": epsilon_chart(series, score),
        "each-client": spread_chart(series, score),
    }
    return {name: chart for name, chart in (first | drawn).items() if chart}


def _by_bytes(series: Sequence[Series], score: Metric) -> Chart | None:
    caption = (
        "Sent is all that has travelled so far, down and up. A line further to the left learns more from each byte."
    )
    chart = Chart(f"{score.label} against bytes", caption, "Sent (MB)", score.label, percent=score.format.is_share)
    for index, entry in enumerate(series):
        curves = [_bytes_and_score(run) for run in entry.runs]
        if curves and len(steps := sorted(set.intersection(*map(set, curves)))) > 1:
            steps = steps[::-1][:: -(-len(steps) // MAX_POINTS)][::-1]
            sent, scores = np.array([[curve[step] for step in steps] for curve in curves]).transpose(2, 0, 1)
            band = (scores.min(0), scores.max(0)) if len(curves) > 1 else None
            if sent.any():
                style: dict[str, Any] = {"colour": colour(index), "dash": dash(index), "band": band}
                chart.line(sent.mean(0) / 1e6, scores.mean(0), entry.label, **style)
    return chart if chart.keys else None


def _bytes_and_score(run: Run) -> dict[int, tuple[float, float]]:
    scores = by_round(run, judged_path(run))
    totals = accumulate(line.get("bytes_down", 0) + line.get("bytes_up", 0) for line in run.metrics)
    rounds = (line["round"] for line in run.metrics)
    return {step: (total, scores[step]) for step, total in zip(rounds, totals, strict=True) if step in scores}


def _differences(comparison: Comparison) -> Chart | None:
    paired = [
        (arm, difference, colour(index))
        for group in comparison.groups().values()
        for index, arm in enumerate(group)
        if (difference := arm.difference())
    ][:MAX_ARMS_DRAWN]
    if not paired or len(comparison.plan.seeds) == 1:
        return None
    score, scale = comparison.score, comparison.score.format.scale
    chart = Chart(
        "Differences from the baseline",
        "Dots are means, bars 95% intervals and ticks single seeds. A bar that crosses zero shows no clear difference."
        + " Left of zero is better." * (score.better == "lower"),
        f"{score.label}, {comparison.window.name()}, minus the baseline's ({score.format.difference_unit})",
        wide=True,
        height=1.0 + 0.32 * len(paired),
        grid=False,
    )
    for position, (arm, difference, shade) in enumerate(paired):
        assert arm.baseline is not None
        seeds = zip(arm.values[score.name], arm.baseline.values[score.name], strict=True)
        points = [scale * (own - base) for own, base in seeds if own is not None and base is not None]
        chart.axes.plot(points, [position] * len(points), "|", color=shade, markersize=11, alpha=0.6)
        chart.axes.plot(scale * difference.mean, position, "o", color=shade)
        if difference.low is not None and difference.high is not None:
            chart.axes.hlines(position, scale * difference.low, scale * difference.high, color=shade, linewidth=2)
    labels = [printable(arm.row.label) for arm, _, _ in paired]
    labels = [label if len(label) <= _LONGEST_TICK else f"{label[:30]}…{label[-17:]}" for label in labels]
    chart.axes.set_yticks(range(len(paired)), labels, color="#1f2937")
    chart.axes.set_ylim(len(paired) - 0.5, -0.5)
    chart.axes.axvline(0, color=GREY, linewidth=0.8)
    chart.figure.subplots_adjust(left=0.03 + 0.0072 * max(map(len, labels)))
    return chart
