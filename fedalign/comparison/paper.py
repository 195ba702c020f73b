"""The table that papers print: methods down, settings across, and the best of each column in bold."""

import re

from fedalign.comparison.columns import by_client_note, partial_note, share_column
from fedalign.comparison.results import Comparison
from fedalign.report.text import MISSING, Table

_FIGURES = {
    "accuracy": ("{split} accuracy", "Accuracy"),
    "by_client_mean": ("The clients' mean accuracy on their own test examples", "Mean client"),
    "by_client_worst": ("The worst client's accuracy on its own test examples", "Worst client"),
}


def paper_tables(comparison: Comparison) -> list[Table]:
    """With several settings, a table for each figure. With one, the figures are the columns of a single table."""
    names = [name for name in _FIGURES if any(name in arm.values for arm in comparison.arms)]
    groups = list(comparison.groups())
    split = " or ".join("training" if one else "test" for one in _scores_training_set(comparison)).capitalize()
    if len(groups) == 1:
        subject = f"{split} accuracy" + ", overall and on each client's own examples" * (len(names) > 1)
        columns = {_FIGURES[name][1]: (groups[0], name) for name in names}
        return [_table(comparison, subject, "", columns)] if names else []
    return [
        _table(
            comparison,
            _FIGURES[name][0].format(split=split),
            name.removeprefix("accuracy"),
            {one: (one, name) for one in groups},
        )
        for name in names
    ]


def _scores_training_set(comparison: Comparison) -> list[bool]:
    return sorted({run.config.scores_training_set for arm in comparison.arms for run in arm.runs})


def _table(comparison: Comparison, subject: str, suffix: str, columns: dict[str, tuple[str, str]]) -> Table:
    arms = {(arm.row.arm, arm.row.group): arm for arm in comparison.arms}
    labels = list(dict.fromkeys(label for label, _ in arms))
    rows, bold = [[label] for label in labels], set()
    for column, (group, name) in enumerate(columns.values(), start=1):
        cell, means = share_column("", name).cell, {}
        for row, label in enumerate(labels):
            arm = arms.get((label, group))
            rows[row].append(MISSING if arm is None else "diverged" if arm.diverged and not arm.runs else cell(arm))
            # A mean over only the seeds that survived cannot win.
            if arm and (estimate := arm.estimate(name)) and estimate.count == len(comparison.plan.seeds):
                means[row] = round(100 * estimate.mean, 1)
        bold |= {(row, column) for row, mean in means.items() if mean == max(means.values()) and len(labels) > 1}
    seeds = len(comparison.plan.seeds)
    caption = f"In %, in the {comparison.window.name()}"
    caption += f", as mean ± standard deviation over {seeds} seeds." if seeds > 1 else ", on one seed."
    caption += " The highest mean of each column is in bold, whether or not its lead is clear." * bool(bold)
    if tuned := sorted({key for arm in comparison.arms if arm.tuning.chosen for key in arm.tuning.chosen.values}):
        where = "other seeds" if any(_scores_training_set(comparison)) else "a validation split"
        caption += f" Tuned on {where}: {', '.join(tuned)}."
    if any(name == "accuracy" for _, name in columns.values()):
        caption += accuracy_notes(comparison)
    if any(name.startswith("by_client") for _, name in columns.values()):
        caption += by_client_note(comparison)
    caption += partial_note(text for row in rows for text in row[1:])
    label = "-".join(re.findall(r"[A-Za-z0-9]+", f"{comparison.plan.name} {suffix}")) or "results"
    return Table(subject, ["Method", *columns], rows, caption, bold=frozenset(bold), label=f"tab:{label}")


def accuracy_notes(comparison: Comparison) -> str:
    """Sentences on the arms whose accuracy is not simply that of a global model."""
    kinds = {
        "the moving average of the global model": [arm for arm in comparison.arms if arm.by_moving_average],
        "the clients' weighted mean of the layers that they keep": [arm for arm in comparison.arms if arm.keeps_local],
    }
    return "".join(
        f" For {', '.join(dict.fromkeys(arm.row.arm for arm in arms))}, accuracy is that of {kind}."
        for kind, arms in kinds.items()
        if arms
    )
