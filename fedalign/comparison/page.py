"""The comparison's HTML page."""

from fedalign.comparison.answer import answer
from fedalign.comparison.charts import MAX_ARMS_DRAWN, curve_charts, difference_chart, sweep_charts
from fedalign.comparison.columns import by_client_note
from fedalign.comparison.results import ComparisonResults
from fedalign.comparison.tables import make_tables, sweep_tables
from fedalign.report.chart import Chart
from fedalign.report.page import Page
from fedalign.report.settings import add_settings, experiment_line
from fedalign.report.text import counted

MAX_GROUPS_DRAWN = 12


def build_page(comparison: ComparisonResults) -> tuple[Page, dict[str, Chart]]:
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
    page.text_table(main)
    sweep = comparison.sweep
    charts = sweep_charts(comparison, sweep) if sweep else {}
    # Two values make no curve, and the table has them.
    if sweep and len(sweep.values) > 2:
        page.section("Sweep")
        for swept in charts.values():
            page.chart(swept)
        for table in overview:
            page.text_table(table)
    groups, guide = comparison.groups(), by_client_note(comparison)
    if len(plan.seeds) > 1:
        guide += " Lines are means over the seeds, and bands or bars reach from the lowest seed to the highest."
    for number, (group, arms) in enumerate(list(groups.items())[:MAX_GROUPS_DRAWN], start=1):
        page.section(f"Curves: {group}" if group else "Curves", guide.strip())
        for name, chart in curve_charts(comparison, arms[:MAX_ARMS_DRAWN]).items():
            charts[f"{name}-{number}" if group else name] = chart
            page.chart(chart)
    if len(groups) > MAX_GROUPS_DRAWN or any(len(arms) > MAX_ARMS_DRAWN for arms in groups.values()):
        page.text(f"Curves show the first {MAX_GROUPS_DRAWN} settings and {MAX_ARMS_DRAWN} arms; the tables hold all.")
    page.section(
        "Details",
        "Under one seed, arms with the same data and model share their partition, initialisation, cohorts and "
        "batches, so each is compared with the baseline seed by seed. A difference is called clear only when its "
        "interval leaves out zero. The intervals of a measure are widened to hold together, with a chance of 95%.",
    )
    if differences := difference_chart(comparison):
        charts["differences"] = differences
        page.chart(differences)
    for table in details:
        page.text_table(table)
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
