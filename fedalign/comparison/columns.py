"""The parts that a comparison's tables share: columns with a row for each arm, and sentences for captions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fedalign.comparison.arms import ArmResult
from fedalign.comparison.measures import ROUNDS, TIME
from fedalign.comparison.results import ComparisonResults
from fedalign.report.series import is_gossip
from fedalign.report.text import TextTable, counted, listed
from fedalign.report.words import capitalised, in_words
from fedalign.runs.metrics import METRICS
from fedalign.util.formats import MISSING, duration

PARTIAL = "†"
_BOUNDS = {"": "", "at least": "≥ ", "at most": "≤ "}


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[ArmResult], str]


def arm_table(comparison: ComparisonResults, title: str, columns: Sequence[Column], caption: str) -> TextTable:
    arms = comparison.arms
    if comparison.sweep:
        # Cells that diverged would fill a sweep's tables with rows of dashes.
        arms = [arm for arm in arms if any(column.cell(arm) != MISSING for column in columns)]
    cells = [(column.title, [column.cell(arm) for arm in arms]) for column in columns]
    cells = [(name, texts) for name, texts in cells if set(texts) != {MISSING}]
    caption += partial_note(text for _, texts in cells for text in texts)
    labels = [("Arm", [arm.name for arm in arms])]
    if any(arm.row.group for arm in arms):
        labels.insert(0, ("Setting", without_repeats([capitalised(in_words(arm.row.group)) for arm in arms])))
    header, texts = zip(*labels, *cells, strict=True)
    return TextTable(title, list(header), [list(row) for row in zip(*texts, strict=True)], caption, len(labels))


def without_repeats(cells: Sequence[str]) -> list[str]:
    """A column's `cells`, with each that repeats the cell above it left empty."""
    return ["" if cell == above else cell for above, cell in pairwise(["", *cells])]


def mean_column(comparison: ComparisonResults, name: str, title: str = "", *, digits: int | None = None) -> Column:
    """The mean ± standard deviation of the measure `name` over the seeds. The title is its label by default."""
    if (metric := comparison.measures.get(name)) is None:
        return Column(title, lambda arm: MISSING)
    number = (metric.format if digits is None else replace(metric.format, digits=digits)).number

    def cell(arm: ArmResult) -> str:
        if (estimate := arm.estimate(name)) is None:
            return MISSING
        spread = "" if estimate.sd is None else f" ± {number(estimate.sd, like=estimate.mean)}"
        return number(estimate.mean) + spread + (PARTIAL if estimate.count < len(arm.outcomes) else "")

    title = title or metric.label
    return Column(f"{title} (%)" if metric.format.is_share else title, cell)


def difference_column(name: str) -> Column:
    """The paired difference from the baseline in the measure `name`, with its interval."""

    def cell(arm: ArmResult) -> str:
        if (difference := arm.differences.get(name)) is None or (estimate := arm.estimate(name)) is None:
            return MISSING
        number = arm.measures[name].format.number
        mean = number(difference.mean, like=estimate.mean, signed=True)
        # A bound that rounds to zero keeps its sign, which says whether the interval holds zero.
        bounds = [value for value in (difference.low, difference.high) if value is not None]
        interval = [("-" if value < 0 else "+") + number(abs(value), like=estimate.mean) for value in bounds]
        return f"{mean} [{', '.join(interval)}]" if interval else mean

    return Column("Difference", cell)


def time_to_target(arm: ArmResult) -> str:
    if arm.target is None or not arm.has_clock or arm.problem:
        return MISSING
    return duration(time.mean) if (time := arm.estimate(TIME)) else _misses(arm, TIME)


def rounds_to_target(arm: ArmResult) -> str:
    if arm.target is None or arm.problem:
        return MISSING
    if (rounds := arm.estimate(ROUNDS)) is None:
        return _misses(arm, ROUNDS)
    return " ± ".join(f"{figure:.1f}".removesuffix(".0") for figure in (rounds.mean, rounds.sd) if figure is not None)


def _misses(arm: ArmResult, name: str) -> str:
    reached, seeds = arm.seeds_with(name), len(arm.outcomes)
    return f"{seeds - reached} of {seeds} missed" if reached else "not reached"


def speedup(arm: ArmResult) -> str:
    def times(ratio: float) -> str:
        return "∞" if ratio > 1e6 else f"{ratio:,.{2 if ratio < 10 else 1}f}"

    if (found := arm.speedup) is None:
        return MISSING
    interval = "" if found.low is None or found.high is None else f" [{times(found.low)}, {times(found.high)}]"
    return f"{_BOUNDS[found.bound]}{times(found.ratio)}×{interval}"


def time_columns(comparison: ComparisonResults) -> list[Column]:
    """The time to the target and the speed-up, if there is a clock."""
    if not comparison.is_timed:
        return []
    written = comparison.score.format.text
    target, *others = {arm.target for arm in comparison.arms}
    columns = [
        Column(f"Time to {'target' if others else written(target)}", time_to_target),
        Column("Speed-up", speedup),
    ]
    return [Column("Target", lambda arm: written(arm.target)), *columns] if others else columns


def time_note(comparison: ComparisonResults) -> str:
    """Sentences that define the `time_columns`."""
    if not comparison.is_timed:
        return ""
    is_paired = len(comparison.plan.seeds) > 1
    note = " Time is simulated, to the first scored round that reaches the target"
    note += ", as the seeds' geometric mean." if is_paired else "."
    if comparison.plan.target is None:
        note += " The target is what every seed of the baseline ends at."
    if found := [arm.speedup for arm in comparison.arms if arm.speedup]:
        note += " The speed-up is the baseline's time over the arm's"
        note += f", paired by seed, with {interval_words(comparison, TIME)}." if is_paired else "."
    if any(one.bound for one in found):
        note += " ≥ and ≤ mark a bound: a run that missed the target is counted as reaching it when the run ended."
    return note


@dataclass(frozen=True)
class Gain:
    """One way in which arms are set against their baseline: by the score, or by the time to the target.

    `level` writes an arm's own figure, and `cell` its gain with the interval. `better` and `worse` are adjectives.
    """

    measure: str
    level: Callable[[ArmResult], str]
    cell: Callable[[ArmResult], str]
    better: str
    worse: str


def gains(comparison: ComparisonResults) -> list[Gain]:
    """The gain in the score and, with a clock, the gain in time.

    Time comes first if the user gave a target, or if some scores get no verdict.
    """
    name = comparison.score.name
    found = [Gain(name, mean_column(comparison, name).cell, difference_column(name).cell, "better", "worse")]
    if comparison.is_timed:
        found.append(Gain(TIME, time_to_target, speedup, "sooner", "later"))
    time_leads = comparison.plan.target is not None or any(arm.has_other_work for arm in comparison.arms)
    return found[::-1] if time_leads else found


def in_unit(unit: str) -> str:
    return f" in {unit}" if unit else ""


def epsilon_spent(arm: ArmResult) -> str:
    """The arm's ε after its last round, or "" for an arm without privacy."""
    spent = [value for value in arm.values.get("epsilon", []) if value is not None]
    return METRICS["epsilon"].format.text(max(spent)) if spent else ""


def epsilon_column(comparison: ComparisonResults) -> Column:
    """Each arm's ε after its last round. Beside a private arm, an arm without privacy has ∞."""
    is_compared = any(map(epsilon_spent, comparison.arms))
    return Column("ε", lambda arm: epsilon_spent(arm) or ("∞" if is_compared and arm.runs else MISSING))


def partial_note(cells: Iterable[str]) -> str:
    if any(text.endswith(PARTIAL) for text in cells):
        return f" {PARTIAL} Some seeds have no figure; the mean of the rest may flatter."
    return ""


def interval_words(comparison: ComparisonResults, name: str = "") -> str:
    """What the intervals of the measure `name` are, as in "95% t-intervals, corrected for 3 comparisons"."""
    found = [arm.speedup if name == TIME else arm.difference(name) for arm in comparison.arms]
    count = max((one.comparisons for one in found if one), default=1)
    if count == 1:
        return "95% t-intervals"
    return f"95% t-intervals, corrected for {counted(count, 'comparison')} by Bonferroni's method"


def models_note(comparison: ComparisonResults) -> str:
    """A sentence on whose models are scored, unless every arm has a global model."""
    noun = comparison.score.noun
    if comparison.by_client:
        return (
            f" Since some arms are personalised, every arm's {noun} is the mean over the clients, "
            "each with the model that it holds, on its own test examples."
        )
    return (
        f" Under gossip, {noun} is the mean over the nodes' own models." if any(map(is_gossip, comparison.runs)) else ""
    )


def work_note(arms: Sequence[ArmResult]) -> str:
    """A sentence on those of `arms` whose last rounds get no verdict, since they did other work than the baseline."""
    if not (unequal := [arm for arm in arms if arm.has_other_work]):
        return ""
    assert unequal[0].baseline
    counts = dict.fromkeys(f"{arm.updates():,.0f} in {arm.name}" for arm in (unequal[0].baseline, *unequal))
    return (
        f" The final {arms[0].score.noun} gets no verdict where the rounds add up to unequal work: the clients' "
        f"updates number {listed(list(counts))}."
    )


def stopping_note(comparison: ComparisonResults) -> str:
    """Sentences on runs that go by their best validation round."""
    if not comparison.window.best:
        return ""
    runs = list({run.path: run for run in comparison.runs}.values())
    stopped = sum(run.summary.get("stopped_by") == "patience" for run in runs)
    note = f" Each run counts at its best validation round; {stopped} of {len(runs)} stopped early."
    if any("best_round" not in run.summary for run in runs):
        note += " A run with no validation data counts at its last round."
    return note


def untuned_note(comparison: ComparisonResults) -> str:
    """A sentence that names the arms which were not tuned, if there is anything to compare."""
    labels = dict.fromkeys(arm.name for arm in comparison.arms)
    untuned = list(dict.fromkeys(arm.name for arm in comparison.arms if len(arm.row.candidates) == 1))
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
        labels, group = ", ".join(arm.label for arm in arms), arms[0].row.group
        is_group = [arm.row.label for arm in arms] == [arm.row.label for arm in groups[group]]
        parts.append(f"{guarantee} for {(in_words(group) or 'all') if is_group else labels}")
    return f" One run's differential privacy for clients is (ε, δ) = {'; '.join(parts)}." if parts else ""
