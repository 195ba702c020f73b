"""The parts that a comparison's tables share: columns with a row for each arm, and sentences for captions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fedalign.comparison.results import ArmResult, ComparisonResults
from fedalign.report.text import TextTable, counted
from fedalign.runs.metrics import METRICS, Metric
from fedalign.util.formats import MISSING

PARTIAL = "†"


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[ArmResult], str]


def arm_table(comparison: ComparisonResults, title: str, columns: Sequence[Column], caption: str) -> TextTable:
    arms, sweep = comparison.arms, comparison.sweep
    if sweep:
        # Cells that diverged would fill a sweep's tables with rows of dashes.
        arms = [arm for arm in arms if any(column.cell(arm) != MISSING for column in columns)]
    cells = [(column.title, [column.cell(arm) for arm in arms]) for column in columns]
    cells = [(name, texts) for name, texts in cells if set(texts) != {MISSING}]
    caption += partial_note(text for _, texts in cells for text in texts)
    labels = [("Arm", [arm.row.arm for arm in arms])]
    if any(arm.row.group for arm in arms):
        groups = [sweep.values[arm.row.group] if sweep else arm.row.group for arm in arms]
        firsts = ["" if group == above else group for above, group in pairwise(["", *groups])]
        labels.insert(0, (sweep.key if sweep else "Setting", firsts))
    header, texts = zip(*labels, *cells, strict=True)
    return TextTable(title, list(header), [list(row) for row in zip(*texts, strict=True)], caption, len(labels))


def mean_column(metric: Metric | str, title: str = "", *, digits: int | None = None) -> Column:
    """The mean ± standard deviation of `metric` over the seeds. The title is the metric's label by default."""
    shown = METRICS[metric] if isinstance(metric, str) else metric
    number = (shown.format if digits is None else replace(shown.format, digits=digits)).number

    def cell(arm: ArmResult) -> str:
        if (estimate := arm.estimate(shown.name)) is None:
            return MISSING
        spread = "" if estimate.sd is None else f" ± {number(estimate.sd, like=estimate.mean)}"
        return number(estimate.mean) + spread + (PARTIAL if estimate.count < len(arm.outcomes) else "")

    title = title or shown.label
    return Column(f"{title} (%)" if shown.format.is_share else title, cell)


def difference_column(name: str) -> Column:
    """The paired difference from the baseline in the metric `name`, with its interval."""
    number = METRICS[name].format.number

    def cell(arm: ArmResult) -> str:
        difference, estimate = arm.difference(name), arm.estimate(name)
        if difference is None or estimate is None:
            return MISSING
        mean = number(difference.mean, like=estimate.mean, signed=True)
        # A bound that rounds to zero keeps its sign, which says whether the interval holds zero.
        bounds = [value for value in (difference.low, difference.high) if value is not None]
        interval = [("-" if value < 0 else "+") + number(abs(value), like=estimate.mean) for value in bounds]
        return f"{mean} [{', '.join(interval)}]" if interval else mean

    return Column("Difference", cell)


def epsilon_spent(arm: ArmResult) -> str:
    """The arm's ε after its last round, or "" for an arm without privacy."""
    spent = [value for value in arm.values.get("epsilon", []) if value is not None]
    return METRICS["epsilon"].format.text(max(spent)) if spent else ""


def partial_note(cells: Iterable[str]) -> str:
    if any(text.endswith(PARTIAL) for text in cells):
        return f" {PARTIAL} Some seeds have no figure; the mean of the rest may flatter."
    return ""


def interval_words(comparison: ComparisonResults, name: str = "") -> str:
    """What the intervals of the measure `name` are, as in "95% t-intervals, corrected for 3 comparisons"."""
    count = max((found.comparisons for arm in comparison.arms if (found := arm.difference(name))), default=1)
    if count == 1:
        return "95% t-intervals"
    return f"95% t-intervals, corrected for {counted(count, 'comparison')} by Bonferroni's method"


def by_client_note(comparison: ComparisonResults) -> str:
    if not comparison.by_client:
        return ""
    return (
        f" Since some clients keep layers local, every arm's {comparison.score.noun} is the mean over the clients, "
        "each with the model that it holds, on its own test examples."
    )


def untuned_note(comparison: ComparisonResults) -> str:
    """A sentence that names the arms which were not tuned, if there is anything to compare."""
    labels = dict.fromkeys(arm.row.arm for arm in comparison.arms)
    untuned = list(dict.fromkeys(arm.row.arm for arm in comparison.arms if len(arm.row.candidates) == 1))
    if len(labels) == 1 or not untuned:
        return ""
    if any(arm.tuning.trials for arm in comparison.arms):
        return f" Not tuned: {', '.join(untuned)}."
    return " No arm was tuned, so a difference may only show which arm these settings suit."


def privacy_note(comparison: ComparisonResults) -> str:
    """A sentence with the guarantee of each private arm."""
    having = defaultdict(list)
    for arm in filter(epsilon_spent, comparison.arms):
        having[f"({epsilon_spent(arm)}, {arm.runs[0].config.privacy.delta:g})"].append(arm)
    groups, parts = comparison.groups(), []
    for guarantee, arms in having.items():
        labels, group = ", ".join(arm.row.label for arm in arms), arms[0].row.group
        is_group = [arm.row.label for arm in arms] == [arm.row.label for arm in groups[group]]
        parts.append(f"{guarantee} for {(group or 'all') if is_group else labels}")
    return f" One run's differential privacy for clients is (ε, δ) = {'; '.join(parts)}." if parts else ""
