"""The table that papers print: methods down, settings across, and the best of each column in bold."""

import re

from fedalign.comparison.columns import (
    by_client_note,
    difference_column,
    interval_words,
    mean_column,
    partial_note,
    privacy_note,
    untuned_note,
)
from fedalign.comparison.results import ComparisonResults
from fedalign.report.text import TextTable, counted
from fedalign.runs.metrics import client_metrics
from fedalign.util.formats import MISSING

_DIFFERENCE = "Δ"
_SYMBOLS = {"partition.alpha": "α", "strategy.mask_ratio": "ρ", "privacy.epsilon": "ε"}
_WORDS = {
    "client.batch_size": "Batch size",
    "client.epochs": "Local epochs",
    "client.lr": "Learning rate",
    "partition.clients": "Clients",
    "rounds": "Rounds",
    "strategy.fraction": "Participation",
}


def paper_tables(comparison: ComparisonResults) -> list[TextTable]:
    """With several settings, a table for each metric. With one, the metrics are the columns of a single table."""
    score, groups = comparison.score, list(comparison.groups())
    mean, worst, *_ = client_metrics(score)
    split = " or ".join("training" if one else "test" for one in _scores_training_set(comparison)).capitalize()
    # For each metric's name, the title of its own table and the heading of its column.
    words = {
        score.name: (f"{split} {score.noun}", score.label),
        mean.name: (f"The clients' mean {score.noun} on their own test examples", "Mean client"),
        worst.name: (f"The worst client's {score.noun} on its own test examples", "Worst client"),
    }
    if comparison.by_client:
        words[score.name] = words[mean.name]
        del words[mean.name]
    names = [name for name in words if any(name in arm.values for arm in comparison.arms)]
    if len(groups) == 1:
        subject = words[score.name][0]
        if len(names) > 1 and not comparison.by_client:
            subject += ", overall and on each client's own examples"
        return [_table(comparison, subject, "", {words[name][1]: (groups[0], name) for name in names})] if names else []
    columns = {name: {_heading(group): (group, name) for group in groups} for name in names}
    return [_table(comparison, words[name][0], name.removeprefix(score.name), columns[name]) for name in names]


def _heading(group: str) -> str:
    """A setting as a paper would print it: "α = 0.1" for "partition.alpha=0.1"."""

    def worded(key: str, value: str) -> str:
        return f"{(_SYMBOLS | _WORDS).get(key) or key.rpartition('.')[2].replace('_', ' ').capitalize()} = {value}"

    return ", ".join(worded(*part.split("=", 1)) if "=" in part else part for part in group.split(", "))


def _scores_training_set(comparison: ComparisonResults) -> list[bool]:
    return sorted({run.config.scores_training_set for arm in comparison.arms for run in arm.runs})


def _table(comparison: ComparisonResults, subject: str, suffix: str, columns: dict[str, tuple[str, str]]) -> TextTable:
    score, arms = comparison.score, {(arm.row.arm, arm.row.group): arm for arm in comparison.arms}
    labels, seeds = list(dict.fromkeys(label for label, _ in arms)), len(comparison.plan.seeds)
    header, rows, bold = ["Method"], [[label] for label in labels], set()
    for title, (group, name) in columns.items():
        cell, means = mean_column(name).cell, {}
        for row, label in enumerate(labels):
            arm = arms.get((label, group))
            rows[row].append(MISSING if arm is None else "diverged" if arm.diverged and not arm.runs else cell(arm))
            # A mean over only the seeds that survived cannot win.
            if arm and not arm.is_centralised and (estimate := arm.estimate(name)) and estimate.count == seeds:
                means[row] = score.sign * float(score.format.number(estimate.mean))
        bold |= {(row, len(header)) for row, mean in means.items() if mean == max(means.values()) and len(labels) > 1}
        header.append(title)
        in_group = [arms.get((label, group)) for label in labels]
        differences = [difference_column(name).cell(arm) if arm else MISSING for arm in in_group]
        if set(differences) != {MISSING}:
            header.append(_DIFFERENCE)
            rows = [[*row, difference] for row, difference in zip(rows, differences, strict=True)]
    caption = f"In {score.format.unit}, in the {comparison.window.name()}"
    caption += f", as mean ± standard deviation over {seeds} seeds." if seeds > 1 else ", on one seed."
    best = "highest" if score.better == "higher" else "lowest"
    if bold:
        caption += f" The {best} mean of each column is in bold, whether or not its lead is clear."
    if bounds := dict.fromkeys(arm.row.arm for arm in arms.values() if arm.is_centralised):
        caption += f" {', '.join(bounds)} trains on the pooled data; it is a bound, and never in bold."
    if _DIFFERENCE in header:
        baseline = next(arm.baseline.row.arm for arm in arms.values() if arm.baseline)
        caption += f" {_DIFFERENCE} is the paired difference from {baseline}"
        names = list(dict.fromkeys(name for _, name in columns.values()))
        caption += f", with {interval_words(comparison, names[0])}" if seeds > 1 else ""
        caption += ", column by column." if seeds > 1 and len(names) > 1 else "."
    if tuned := sorted({key for arm in comparison.arms if arm.tuning.chosen for key in arm.tuning.chosen.values}):
        where = "other seeds" if any(_scores_training_set(comparison)) else "a validation split"
        if rounds := comparison.plan.tune_rounds:
            where += f", in runs of {counted(rounds, 'round')}"
        caption += f" Tuned on {where}: {', '.join(tuned)}."
    if averaged := dict.fromkeys(arm.row.arm for arm in comparison.arms if arm.by_moving_average):
        caption += f" For {', '.join(averaged)}, {score.noun} is that of the moving average of the global model."
    caption += untuned_note(comparison) + by_client_note(comparison) + privacy_note(comparison)
    caption += partial_note(text for row in rows for text in row[1:])
    label = "-".join(re.findall(r"[A-Za-z0-9]+", f"{comparison.plan.name} {suffix}")) or "results"
    return TextTable(subject, header, rows, caption, bold=frozenset(bold), label=f"tab:{label}")
