"""Print a comparison's results, and write its tables, page and plots into its folder."""

import re
from collections.abc import Iterator

import rich.console

from fedalign.comparison.answer import answer
from fedalign.comparison.folder import TABLE_FILE
from fedalign.comparison.measures import TIME
from fedalign.comparison.paper import paper_tables
from fedalign.comparison.results import ComparisonResults
from fedalign.comparison.tables import make_tables
from fedalign.report.formats import comma_separated, latex, markdown
from fedalign.report.terminal import print_table
from fedalign.report.text import describe, printable
from fedalign.runs.record import PLOTS_FOLDER, REPORT_FILE
from fedalign.util.files import write_text

_PLOTS = ("differences", "gain", "speed-up", "time", "bytes", "uploads", "epsilon", "each-client")


def print_comparison(comparison: ComparisonResults) -> None:
    """Print the answer, the first table and the warnings."""
    console = rich.console.Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print()
    for paragraph in answer(comparison):
        console.print(printable(paragraph))
    console.print()
    print_table(make_tables(comparison)[0])
    for warning in comparison.warnings():
        console.print(f"warning: {printable(warning)}", style="yellow")


def write_results(comparison: ComparisonResults) -> None:
    # Imported late, since Matplotlib takes a second.
    from fedalign.comparison.page import build_page
    from fedalign.report.panels import panels_for

    folder, tables = comparison.path, make_tables(comparison)
    paper = paper_tables(comparison)
    for stem, chosen in (("table", paper + tables), ("paper", paper)):
        write_text(folder / f"{stem}.md", markdown(chosen, comparison.warnings()))
        write_text(folder / f"{stem}.tex", latex(chosen, comparison.warnings()))
    write_text(folder / TABLE_FILE, comma_separated(list(_arm_records(comparison))))
    write_text(folder / "seeds.csv", comma_separated(list(comparison.seed_records())))
    page, charts = build_page(comparison)
    page.write(folder / REPORT_FILE)
    (folder / PLOTS_FOLDER).mkdir(exist_ok=True)
    # Plots from before the comparison was carried on would pass for current ones.
    ours = {*_PLOTS, *(panel.name for panel in panels_for(comparison.runs))}
    for plot in (folder / PLOTS_FOLDER).glob("*.pdf"):
        if plot.stem not in charts and (
            plot.stem.startswith("sweep-") or {plot.stem, re.sub(r"-\d+$", "", plot.stem)} & ours
        ):
            plot.unlink()
    for name, chart in charts.items():
        chart.write_pdf(folder / PLOTS_FOLDER / f"{name}.pdf")


def _arm_records(comparison: ComparisonResults) -> Iterator[dict[str, object]]:
    names = dict.fromkeys(name for arm in comparison.arms for name in arm.values)
    for arm in comparison.arms:
        record: dict[str, object] = {
            "setting": arm.row.group,
            "arm": arm.row.arm,
            "tuned": describe(arm.tuning.chosen.values) if arm.tuning.chosen else "",
            "at_grid_edge": " ".join(key for key, _ in arm.tuning.edges()),
            "rejected_replies": arm.rejected_replies,
            "seeds": len(comparison.plan.seeds),
            "completed": len(arm.runs),
            "verdict": arm.verdict(),
            "window": comparison.window.name(),
            "target": arm.target,
            "moving_average": arm.by_moving_average,
            "by_client": comparison.by_client,
            "comparisons": main.comparisons if (main := arm.difference()) else None,
        }
        if comparison.is_timed:
            parts = ("ratio", "low", "high", "bound")
            record |= {f"speedup_{part}": arm.speedup and getattr(arm.speedup, part) for part in parts}
            record["speedup_verdict"] = arm.verdict(TIME)
        for name in names:
            estimate, difference = arm.estimate(name), arm.difference(name)
            record[name] = estimate and estimate.mean
            if name == TIME:
                record[f"{name}_seeds"] = arm.seeds_with(name)
                continue
            record |= {
                f"{name}_sd": estimate and estimate.sd,
                f"{name}_seeds": arm.seeds_with(name),
                f"{name}_difference": difference and difference.mean,
                f"{name}_difference_low": difference and difference.low,
                f"{name}_difference_high": difference and difference.high,
            }
        yield record
