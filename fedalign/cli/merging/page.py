"""The page of `fedalign barrier`, `fuse` and `star`."""

import math
import statistics
from collections.abc import Mapping, Sequence

from fedalign.cli.merging.charts import layers_chart, matrix_chart, path_chart, plane_chart, search_chart
from fedalign.cli.merging.results import (
    Details,
    Study,
    alignment_tables,
    ensembles_table,
    members_table,
    number,
    pairs_table,
)
from fedalign.cli.merging.search import Search
from fedalign.config import Config
from fedalign.report.page import Page
from fedalign.report.text import Table, flat_settings, percent, show


def fusion_page(
    title: str,
    config: Config,
    study: Study,
    details: Details,
    tables: Sequence[Table],
    warnings: Sequence[str],
    headline: Mapping[str, float] | None = None,
    *,
    first: Mapping[str, str] | None = None,
) -> Page:
    """`tables` are the command's own results, which come first. `headline` replaces the means over all pairs.

    `first` are further figures for the top of the page.
    """
    page = Page(title, f"{config.model.name} · {config.data.name} · alignment: {study.method}")
    stages = list(study.pairs[0].curves)
    name = "Loss barrier" if len(study.pairs) == 1 else "Mean loss barrier"
    headline = headline or {
        f"{name}, {stage}": statistics.fmean(pair.curves[stage].loss_barrier for pair in study.pairs)
        for stage in stages
    }
    facts, moved = {label: number(value) for label, value in headline.items()}, study.moved
    if calibrated := [pair.last.calibrated.loss_barrier for pair in study.pairs if pair.last.calibrated]:
        facts[f"Calibrated, {stages[-1]}"] = number(statistics.fmean(calibrated))
    page.facts({**(first or {})} | facts | ({"Units moved": percent(moved.share)} if moved else {}))
    for warning in warnings:
        page.warning(f"Warning: {warning}.")
    for table in (*tables, members_table(study.members, "Models on the paths below")):
        _add_table(page, table)

    page.section(
        "Paths between the models",
        "A path mixes two models' weights, from one (α = 0) to the other (α = 1). Its loss barrier is the most that "
        "the loss rises above the straight line between its ends, and its accuracy barrier is the largest share of "
        "that line's accuracy that is lost. The midpoint gap is the rise at α = ½: below zero, the mean of the two "
        "models beats them.",
    )
    page.chart(path_chart(study, "loss"))
    if not math.isnan(study.members[0].score.accuracy):
        page.chart(path_chart(study, "accuracy"))
    _add_table(page, pairs_table(study))

    page.section("Alignment")
    if calibrated:
        page.text(
            "Models that favour different classes, or are overconfident, gain from averaging whether or not their "
            "neurons are aligned. Calibration takes both out, and units moved reads the weights alone."
        )
        page.chart(path_chart(study, "loss", calibrated=True))
        page.chart(path_chart(study, "accuracy", calibrated=True))
    for table in alignment_tables(study):
        _add_table(page, table)

    page.section("Barrier matrix")
    for stage in stages:
        page.chart(matrix_chart(study, stage))

    page.section("Where the barrier lies", f"On {details.examples:,} {study.split} examples, without REPAIR.")
    page.chart(layers_chart(details.layers))
    if details.plane is None:
        page.text(
            "There is no loss plane: it takes three models that are not on one line, "
            "such as two models and an aligned copy of the second that differs from it."
        )
    else:
        page.chart(plane_chart(details.plane, details.corner_labels))

    page.section("Ensembles of models 1 and 2")
    examples = details.ensemble_examples or study.examples
    caption = (
        f"Each averages its members' softmax outputs, on {examples:,} {study.split} examples. Calibration error "
        "is the mean gap between confidence and accuracy. AUROC is the chance that a right answer is more confident "
        "than a wrong one."
    )
    if math.isnan(study.members[0].score.accuracy):
        caption = f"Each averages its members' predictions, on {examples:,} {study.split} examples."
    _add_table(page, ensembles_table("", details.ensembles, caption))
    _add_settings(page, config)
    return page


def merge_page(
    config: Config,
    recipe: str,
    facts: Mapping[str, str],
    tables: Sequence[Table],
    search: Search | None,
    warnings: Sequence[str],
) -> Page:
    """The page of a merge that no straight path between its models explains."""
    page = Page("A fused model", f"{config.model.name} · {recipe} · alignment: {config.barrier.align}")
    page.facts(facts)
    for warning in warnings:
        page.warning(f"Warning: {warning}.")
    for table in tables:
        _add_table(page, table)
    if search:
        page.section("The search", search.conditions)
        for metric in ["accuracy"] * search.has_accuracy + ["loss"]:
            page.chart(search_chart(search, metric))
        _add_table(page, search.table())
    _add_settings(page, config)
    return page


def _add_table(page: Page, table: Table) -> None:
    page.table(
        table.header, table.rows, table.caption, title=table.title, text_columns=table.text_columns, bold=table.bold
    )


def _add_settings(page: Page, config: Config) -> None:
    paths = ("barrier.points", "barrier.examples", "barrier.calibration_")
    rows = [
        [key, show(value)]
        for key, value in flat_settings(config).items()
        if key.startswith(("seed", "data.", "model.", "stream.name", *paths)) and value not in (None, [])
    ]
    page.table(["Key", "Value"], rows, title="Settings", text_columns=2, folded=True)
