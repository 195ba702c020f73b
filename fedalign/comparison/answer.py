"""What a comparison found, in a few sentences."""

from fedalign.comparison.columns import by_client_note, difference_column, untuned_note
from fedalign.comparison.results import ArmResult, ComparisonResults
from fedalign.report.text import counted

_MOST_GROUPS = 4


def answer(comparison: ComparisonResults) -> list[str]:
    """A paragraph for each of the first few settings: the best arm, and how the others compare with the baseline.

    A last paragraph says if the arms were judged by client, or were not tuned.
    """
    groups = comparison.groups()
    found = [
        (group, " ".join(_sentences(comparison, arms) + _left_out(arms)))
        for group, arms in list(groups.items())[:_MOST_GROUPS]
    ]
    paragraphs = [f"At {group}: {text}" if group else text for group, text in found if text]
    if len(groups) > _MOST_GROUPS:
        paragraphs.append(f"The table has {counted(len(groups) - _MOST_GROUPS, 'more setting')}.")
    if paragraphs and (notes := by_client_note(comparison) + untuned_note(comparison)):
        paragraphs.append(notes.strip())
    return paragraphs


def _sentences(comparison: ComparisonResults, arms: list[ArmResult]) -> list[str]:
    score = comparison.score
    rivals = [arm for arm in arms if not arm.problem and not arm.is_centralised]
    means = [(estimate.mean, arm) for arm in rivals if (estimate := arm.estimate())]
    if not means:
        return []
    mean, _ = max(means, key=lambda pair: score.sign * pair[0])
    extreme = "highest" if score.better == "higher" else "lowest"
    among = " of the federated arms" if any(arm.is_centralised for arm in arms) else ""
    tied = [arm.row.arm for one, arm in means if one == mean]
    verb = "share" if len(tied) > 1 else "has"
    lead = f"{verb} the {extreme} {score.noun}{among}," if len(means) > 1 else f"ends with {score.noun}"
    sentences = [f"{' and '.join(tied)} {lead} {score.format.text(mean)}."]
    others = [arm for arm in arms if arm.baseline and arm.difference() and not arm.problem]
    if not others or others[0].baseline is None:
        return sentences
    if len(comparison.plan.seeds) == 1:
        return [*sentences, "One seed cannot tell a difference from chance."]
    baseline, cell = others[0].baseline.row.arm, difference_column(score.name).cell
    kinds: dict[str, list[str]] = {}
    for arm in others:
        difference = arm.difference()
        assert difference
        if arm.verdict().startswith(("higher", "lower")):
            kind = f"Clearly {'better' if score.sign * difference.mean > 0 else 'worse'} than {baseline}"
        else:
            kind = f"No clear difference from {baseline}"
        kinds.setdefault(kind, []).append(f"{arm.row.arm} ({cell(arm)})")
    return sentences + [f"{kind}: {', '.join(kinds[kind])}." for kind in sorted(kinds)]


def _left_out(arms: list[ArmResult]) -> list[str]:
    """A sentence on the arms that lack some seed's result, and so are not ranked."""
    listed = [f"{arm.row.arm}{'' if arm.baseline else ', the baseline'} ({arm.problem})" for arm in arms if arm.problem]
    return [f"Not ranked: {'; '.join(listed)}."] if listed else []
