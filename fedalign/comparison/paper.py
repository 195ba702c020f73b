"""The table that papers print: methods down, settings across, and the best of each column in bold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedalign.comparison.columns import (
    arm_table,
    difference_column,
    in_unit,
    interval_words,
    mean_column,
    models_note,
    partial_note,
    privacy_note,
    time_columns,
    time_note,
    untuned_note,
    without_repeats,
    work_note,
)
from fedalign.comparison.results import ComparisonResults
from fedalign.comparison.sweep import find_sweep
from fedalign.report.text import TextTable, counted
from fedalign.report.words import capitalised, in_words, key_words
from fedalign.runs.metrics import client_metrics
from fedalign.util.formats import MISSING

_DIFFERENCE = "Δ"
_MOST_ACROSS = 4


def paper_tables(comparison: ComparisonResults) -> list[TextTable]:
    """The tables of scores and, with a clock, that of the time to the target."""
    title, columns = f"Time to a target {comparison.score.noun}", time_columns(comparison)
    timed = arm_table(comparison, title, columns, (time_note(comparison) + untuned_note(comparison)).strip())
    header = ["Method" if name == "Arm" else name for name in timed.header]
    timed = replace(timed, header=header, label=_label(comparison, "time"))
    return _score_tables(comparison) + ([timed] if columns else [])


def _score_tables(comparison: ComparisonResults) -> list[TextTable]:
    """With several settings, a table for each metric. With one, the metrics are the columns of a single table."""
    score, groups = comparison.score, list(comparison.groups())
    mean, worst, *_ = client_metrics(score)
    split = " or ".join("training" if one else "test" for one in _scores_training_set(comparison)).capitalize()
    # For each metric's name, the title of its own table and the heading of its column.
    words = {
        score.name: (f"{split} {score.noun}", score.label),
        mean.name: (f"The clients' mean {score.noun} on their own test examples", "Mean client"),
        f"unseen_{score.name}": (f"{score.label} on unseen clients", "Unseen clients"),
        worst.name: (f"The worst client's {score.noun} on its own test examples", "Worst client"),
    }
    if comparison.by_client:
        words[score.name] = words[mean.name]
        del words[mean.name]
    names = [name for name in words if any(name in arm.values for arm in comparison.arms)]
    if (sweep := find_sweep(groups)) is None:
        subject = words[score.name][0]
        if mean.name in names:
            subject += ", overall and on each client's own examples"
        columns = {words[name][1]: name for name in names}
        return [_table(comparison, subject, "", columns, {"": groups * len(names)})] if names else []
    tables = []
    for name in names:
        subject, suffix = words[name][0], name.removeprefix(score.name)
        if len(sweep.values) <= _MOST_ACROSS:
            tables.append(_table(comparison, subject, suffix, dict.fromkeys(sweep.headings, name), sweep.rows))
        else:
            blocks = {in_words(group): [group] for row in sweep.rows.values() for group in row}
            tables.append(_table(comparison, subject, suffix, {words[name][1]: name}, blocks))
    return tables


def _label(comparison: ComparisonResults, suffix: str) -> str:
    return f"tab:{'-'.join(re.findall(r'[A-Za-z0-9]+', f'{comparison.plan.name} {suffix}')) or 'results'}"


def _scores_training_set(comparison: ComparisonResults) -> list[bool]:
    return sorted({run.config.scores_training_set for arm in comparison.arms for run in arm.runs})


def _table(
    comparison: ComparisonResults,
    subject: str,
    suffix: str,
    columns: Mapping[str, str],
    blocks: Mapping[str, Sequence[str]],
) -> TextTable:
    """`columns` maps each heading to a measure. `blocks` maps each block of rows to its setting in each column."""
    score, groups, seeds = comparison.score, comparison.groups(), len(comparison.plan.seeds)
    labels = [(capitalised(block), arm.name) for block, settings in blocks.items() for arm in groups[settings[0]]]
    texts = [("Method", [name for _, name in labels])]
    if any(blocks):
        texts.insert(0, ("Setting", without_repeats([block for block, _ in labels])))
    text_columns, bold = len(texts), set()
    for place, (title, name) in enumerate(columns.items()):
        cell = mean_column(comparison, name).cell
        cells: list[str] = []
        differences: list[str] = []
        for arms in (groups[settings[place]] for settings in blocks.values()):
            # A mean over only the seeds that survived cannot win, and nor can one after more work than the others'.
            means = {
                row: score.sign * float(score.format.number(estimate.mean))
                for row, arm in enumerate(arms, start=len(cells))
                if not arm.is_centralised and (estimate := arm.estimate(name)) and estimate.count == seeds
            }
            if len(arms) > 1 and not any(arm.has_other_work for arm in arms):
                bold |= {(row, len(texts)) for row, mean in means.items() if mean == max(means.values())}
            cells += ["diverged" if arm.diverged and not arm.runs else cell(arm) for arm in arms]
            differences += map(difference_column(name).cell, arms)
        texts += [(title, cells), (_DIFFERENCE, differences)] if set(differences) != {MISSING} else [(title, cells)]
    header, rows = [title for title, _ in texts], list(map(list, zip(*(cells for _, cells in texts), strict=True)))
    caption = _caption(comparison, header, list(dict.fromkeys(columns.values())), has_bold=bool(bold))
    caption += partial_note(text for row in rows for text in row[text_columns:])
    return TextTable(subject, header, rows, caption, text_columns, frozenset(bold), _label(comparison, suffix))


def _caption(comparison: ComparisonResults, header: Sequence[str], names: Sequence[str], *, has_bold: bool) -> str:
    score, seeds = comparison.score, len(comparison.plan.seeds)
    caption = f"Scores{in_unit(score.format.unit)}, in the {comparison.window.name()}"
    caption += f", as mean ± standard deviation over {seeds} seeds." if seeds > 1 else ", on one seed."
    if has_bold:
        best, among = (
            "highest" if score.better == "higher" else "lowest",
            "setting" if "Setting" in header else "column",
        )
        caption += f" The {best} mean of each {among} is in bold, whether or not its lead is clear."
    if bounds := dict.fromkeys(arm.name for arm in comparison.arms if arm.is_centralised):
        caption += f" {', '.join(bounds)} trains on the pooled data; it is a bound, and never in bold."
    if _DIFFERENCE in header:
        baseline = next(arm.baseline.name for arm in comparison.arms if arm.baseline)
        caption += f" {_DIFFERENCE} is the paired difference from {baseline}"
        caption += f", with {interval_words(comparison, names[0])}" if seeds > 1 else ""
        caption += ", column by column." if seeds > 1 and len(names) > 1 else "."
    if tuned := sorted({key for arm in comparison.arms if arm.tuning.chosen for key in arm.tuning.chosen.values}):
        where = "other seeds" if any(_scores_training_set(comparison)) else "a validation split"
        if rounds := comparison.plan.tune_rounds:
            where += f", in runs of {counted(rounds, 'round')}"
        caption += f" Tuned on {where}: {', '.join(map(key_words, tuned))}."
    if averaged := dict.fromkeys(arm.name for arm in comparison.arms if arm.by_moving_average):
        caption += f" For {', '.join(averaged)}, {score.noun} is that of the moving average of the global model."
    notes = untuned_note(comparison), models_note(comparison), work_note(comparison.arms), privacy_note(comparison)
    return caption + "".join(notes)
