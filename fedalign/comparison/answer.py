"""What a comparison found, in a few sentences."""

from collections.abc import Sequence

from fedalign.comparison.arms import ArmResult
from fedalign.comparison.columns import (
    Gain,
    gains,
    models_note,
    rounds_to_target,
    stopping_note,
    time_to_target,
    untuned_note,
    work_note,
)
from fedalign.comparison.measures import TIME
from fedalign.comparison.results import ComparisonResults
from fedalign.report.guessing import Guess, rival_guess
from fedalign.report.text import counted, listed
from fedalign.report.unseen import unseen_words
from fedalign.report.words import capitalised, in_words
from fedalign.util.formats import MISSING, duration

_MOST_LISTED = 6
_ONE_SEED = "One seed cannot tell a difference from chance."


def answer(comparison: ComparisonResults) -> list[str]:
    """Paragraphs on the best arm, and on how the others compare with the baseline. No clear verdict is left out.

    Last come the reasons for doubt: scores no better than a guess, and arms that were not tuned.
    """
    if comparison.sweep:
        paragraphs = [
            *(_across(comparison, gain) for gain in gains(comparison)),
            _left_out(comparison.arms, across=True),
        ]
    else:
        paragraphs = [
            f"At {in_words(group)}: {text}" if group else text
            for group, arms in comparison.groups().items()
            for text in _within(comparison, arms)
        ]
    if not any(paragraphs):
        return []
    notes = stopping_note(comparison), models_note(comparison), work_note(comparison.arms), untuned_note(comparison)
    return list(filter(None, [*paragraphs, _guesses(comparison), "".join(notes).strip()]))


def _within(comparison: ComparisonResults, arms: Sequence[ArmResult]) -> list[str]:
    """The paragraphs on one setting's `arms`."""
    paragraphs = []
    for gain in gains(comparison):
        opening = _soonest(arms) if gain.measure == TIME else _best(comparison, arms)
        paragraphs.append([opening, *_verdicts(arms, gain)])
    paragraphs[0].append(_left_out(arms))
    joined = [" ".join(filter(None, texts)) for texts in paragraphs]
    return list(filter(None, [*joined, _rounds(comparison, arms), _unseen(comparison, arms)]))


def _best(comparison: ComparisonResults, arms: Sequence[ArmResult], *, across: bool = False) -> str:
    score = comparison.score
    leaders, mean = _leaders(arms, score.name)
    if not leaders or any(arm.has_other_work for arm in arms):
        return ""
    extreme = "highest" if score.better == "higher" else "lowest"
    among = " of the federated arms" if any(arm.is_centralised for arm in arms) else ""
    verb = "share" if len(leaders) > 1 else "has"
    lead = f"{verb} the {extreme} {score.noun}{among}," if len(_rivals(arms)) > 1 else f"ends with {score.noun}"
    return f"{_subject(leaders, across=across)} {lead} {score.format.text(mean)}."


def _soonest(arms: Sequence[ArmResult]) -> str:
    """Sentences on the arm that reaches the target first, on the baseline's time, and on the arms that miss it."""
    timed = [arm for arm in arms if time_to_target(arm) != MISSING]
    if not timed:
        return ""
    leaders, time = _leaders(timed, TIME)
    if not leaders:
        return f"No arm reaches {_target(arms)} on every seed."
    verb, rank = "reach" if len(leaders) > 1 else "reaches", " soonest," if len(_rivals(timed)) > 1 else ""
    text = f"{_subject(leaders)} {verb} {_target(arms)}{rank} in {duration(time)} of simulated time"
    for arm in timed:
        if arm.baseline is None and arm not in leaders and arm.estimate(TIME):
            text += f"; {arm.name} takes {time_to_target(arm)}"
    missed = [arm.name for arm in timed if not arm.estimate(TIME)]
    return f"{text}. Not reached on every seed: {listed(missed, _MOST_LISTED)}." if missed else f"{text}."


def _rounds(comparison: ComparisonResults, arms: Sequence[ArmResult]) -> str:
    """A sentence on the rounds to a target that the user gave, unless a clock times it."""
    if comparison.plan.target is None or comparison.is_timed:
        return ""
    texts = [f"{arm.name} ({rounds})" for arm in arms if (rounds := rounds_to_target(arm)) != MISSING]
    return f"Rounds to {_target(arms)}: {', '.join(texts)}." if texts else ""


def _target(arms: Sequence[ArmResult]) -> str:
    return f"{arms[0].score.noun} {arms[0].score.format.text(arms[0].target)}"


def _rivals(arms: Sequence[ArmResult]) -> list[ArmResult]:
    """The federated arms that have a score on every seed."""
    return [arm for arm in arms if not arm.problem and not arm.is_centralised and arm.estimate()]


def _leaders(arms: Sequence[ArmResult], name: str) -> tuple[list[ArmResult], float | None]:
    """The `_rivals` that have the best mean of the measure `name`, and that mean."""
    means = [(estimate.mean, arm) for arm in _rivals(arms) if (estimate := arm.estimate(name))]
    best, _ = max(means, key=lambda pair: pair[1].measures[name].sign * pair[0], default=(None, None))
    return [arm for mean, arm in means if mean == best], best


def _subject(arms: Sequence[ArmResult], *, across: bool = False) -> str:
    """The names of `arms`, as they begin a sentence. A label that the user wrote keeps its case."""
    names = listed([arm.label if across else arm.name for arm in arms], _MOST_LISTED)
    return names if arms[0].name == arms[0].row.arm else capitalised(names)


def _verdicts(arms: Sequence[ArmResult], gain: Gain) -> list[str]:
    others = [arm for arm in arms if gain.cell(arm) != MISSING]
    if not others or others[0].baseline is None:
        return []
    if len(others[0].outcomes) == 1:
        return [_ONE_SEED]
    baseline = others[0].baseline.name
    kinds = {1: f"Clearly {gain.better} than", -1: f"Clearly {gain.worse} than", 0: "No clear difference from"}
    found = {
        words: [f"{arm.name} ({gain.cell(arm)})" for arm in others if arm.lead(gain.measure) == lead]
        for lead, words in kinds.items()
    }
    return [f"{words} {baseline}: {', '.join(texts)}." for words, texts in found.items() if texts]


def _across(comparison: ComparisonResults, gain: Gain) -> str:
    """A paragraph on all the settings of a sweep."""
    others = [arm for arm in comparison.arms if gain.cell(arm) != MISSING]
    if not others or others[0].baseline is None:
        is_alone = gain.measure != TIME and not any(arm.baseline for arm in comparison.arms)
        return _best(comparison, comparison.arms, across=True) if is_alone else ""
    if len(comparison.plan.seeds) == 1:
        return _ONE_SEED
    clear = [arm for arm in others if arm.lead(gain.measure)]
    subject = "time to the target" if gain.measure == TIME else comparison.score.noun
    sentences = [
        f"Of {counted(len(others), 'difference')} from {others[0].baseline.name} in {subject}, "
        f"{len(clear) or 'none'} {'are' if len(clear) > 1 else 'is'} clear."
    ]
    for lead, word in ((1, gain.better), (-1, gain.worse)):
        by_name: dict[str, list[ArmResult]] = {}
        for arm in clear:
            if arm.lead(gain.measure) == lead:
                by_name.setdefault(arm.name, []).append(arm)
        sentences += [f"Clearly {word}: {name} {_where(comparison, arms, gain)}." for name, arms in by_name.items()]
    return " ".join(sentences)


def _where(comparison: ComparisonResults, arms: Sequence[ArmResult], gain: Gain) -> str:
    """The settings of `arms`, each with its gain, or their number if a list would be long."""
    settings = len(comparison.groups())
    if len(arms) == settings:
        return f"at all {settings} settings"
    if len(arms) > _MOST_LISTED:
        return f"at {len(arms)} of the {settings} settings, which the table marks"
    return "; ".join(f"at {in_words(arm.row.group)} ({gain.cell(arm)})" for arm in arms)


def _left_out(arms: Sequence[ArmResult], *, across: bool = False) -> str:
    """A sentence on the arms that lack some seed's result, and so are not ranked."""
    texts = [
        f"{arm.label if across else arm.name}{'' if arm.baseline else ', the baseline'} ({arm.problem})"
        for arm in arms
        if arm.problem
    ]
    if across and len(texts) > _MOST_LISTED:
        return f"Not ranked, for lack of some seed's result: {len(texts)} of the table's {len(arms)} cells."
    return f"Not ranked: {'; '.join(texts)}." if texts else ""


def _unseen(comparison: ComparisonResults, arms: Sequence[ArmResult]) -> str:
    score = comparison.score
    name = f"unseen_{score.name}"
    means = [(arm, arm.estimate(name)) for arm in arms if name in arm.values and not arm.problem]
    texts = [f"{arm.name}, {score.format.text(estimate.mean)}" for arm, estimate in means if estimate]
    where = unseen_words(run for arm in arms for run in arm.runs)
    return f"{score.label} on {where} alone: {'; '.join(texts)}." if texts else ""


def _guesses(comparison: ComparisonResults) -> str:
    """Sentences on the arms that always guessing the commonest class would match."""
    finished = [arm for arm in comparison.arms if arm.runs]
    matched: dict[Guess, list[str]] = {}
    for arm in finished:
        if guess := rival_guess(arm.judged_runs, comparison.window, by_client=comparison.by_client):
            matched.setdefault(guess, []).append(arm.label)
    return " ".join(
        guess.sentence("every arm" if len(labels) == len(finished) > 1 else listed(labels, _MOST_LISTED))
        for guess, labels in list(matched.items())[:_MOST_LISTED]
    )
