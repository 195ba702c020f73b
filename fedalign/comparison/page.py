"""The comparison's HTML page."""

import shlex

from fedalign.comparison.answer import answer
from fedalign.comparison.charts import MAX_ARMS_DRAWN, curve_charts, difference_chart, score_charts
from fedalign.comparison.columns import gains, models_note
from fedalign.comparison.results import ComparisonResults
from fedalign.comparison.sweep_charts import sweep_charts
from fedalign.comparison.tables import make_tables
from fedalign.report.chart import Chart
from fedalign.report.page import Page
from fedalign.report.settings import add_settings, experiment_line
from fedalign.report.text import counted
from fedalign.report.words import capitalised, in_words

MAX_GROUPS_DRAWN = 12
_MORE_SEEDS = 2


def build_page(comparison: ComparisonResults) -> tuple[Page, dict[str, Chart]]:
    """The page, and by file name the charts that are also written as PDFs."""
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
    tables, sweep = make_tables(comparison), comparison.sweep
    first = len(gains(comparison))
    page.section("Results")
    for table in tables[:first]:
        page.text_table(table)
    charts = sweep_charts(comparison, sweep) if sweep else {}
    if not sweep and (differences := difference_chart(comparison)):
        charts["differences"] = differences
    for chart in charts.values():
        page.chart(chart)
    seeds = len(plan.seeds) + _MORE_SEEDS
    if plan.can_carry_on:
        page.text("More seeds narrow the intervals. This carries the comparison on, and trains only the new seeds:")
        page.command(f"fedalign compare {shlex.quote(str(comparison.path))} --seeds {seeds}")
    else:
        page.text(f"More seeds narrow the intervals. To train only the new ones, repeat the call with seeds={seeds}.")
    charts |= _add_curves(page, comparison)
    page.section(
        "Details",
        "Under one seed, arms with the same data and model share their partition, initialisation, cohorts and "
        "batches, so each is compared with the baseline seed by seed. A difference is called clear only when its "
        "interval leaves out zero. The intervals of a measure are widened to hold together, with a chance of 95%.",
    )
    for table in tables[first:]:
        page.text_table(table, folded=bool(sweep))
    if finished:
        add_settings(page, [arm.label for arm in finished], configs)
    folders = [
        [arm.label, f"cells/{outcome.path.name}", seed, outcome.status]
        for arm in comparison.arms
        for seed, outcome in zip(plan.seeds, arm.outcomes, strict=False)
    ]
    caption = "Each is a run folder; “fedalign report” draws one in full."
    page.table(["Arm", "Folder", "Seed", "Status"], folders, caption, title="Runs", text_columns=4, folded=True)
    return page, charts


def _add_curves(page: Page, comparison: ComparisonResults) -> dict[str, Chart]:
    """Add each setting's curves, and return those that become PDFs. A sweep shows the score alone, on its page."""
    groups, guide = comparison.groups(), models_note(comparison)
    files: dict[str, Chart] = {}
    if len(comparison.plan.seeds) > 1:
        guide += " Lines are means over the seeds, and bands or bars reach from the lowest seed to the highest."
    if is_sweep := comparison.sweep is not None:
        page.section("Curves")
    for number, (group, arms) in enumerate(list(groups.items())[:MAX_GROUPS_DRAWN], start=1):
        charts = (score_charts if is_sweep else curve_charts)(comparison, arms[:MAX_ARMS_DRAWN])
        if not is_sweep:
            page.section(f"Curves: {in_words(group)}" if group else "Curves")
            files |= {f"{name}-{number}" if group else name: chart for name, chart in charts.items()}
        if charts and guide:
            page.text(guide.strip())
            guide = ""
        for chart in charts.values():
            if is_sweep:
                chart.title = capitalised(in_words(group))
            page.chart(chart)
    if len(groups) > MAX_GROUPS_DRAWN or any(len(arms) > MAX_ARMS_DRAWN for arms in groups.values()):
        page.text(f"Curves show the first {MAX_GROUPS_DRAWN} settings and {MAX_ARMS_DRAWN} arms; the tables hold all.")
    return files
