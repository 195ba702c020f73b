"""What a comparison's tables say of differential privacy."""

from collections import defaultdict

from fedalign.comparison.columns import Column, arm_table, mean_column
from fedalign.comparison.results import ArmResult, Comparison
from fedalign.report.series import final
from fedalign.report.text import MISSING, Table, show
from fedalign.runs.metrics import METRICS

_EPSILON = METRICS["epsilon"]


def epsilon_column(comparison: Comparison) -> Column:
    """Each arm's ε after its last round. Beside a private arm, one that is not has ∞."""
    is_compared = any(map(_spent, comparison.arms))
    return Column(_EPSILON.label, lambda arm: _spent(arm) or ("∞" if is_compared and arm.runs else MISSING))


def privacy_table(comparison: Comparison) -> Table:
    columns = [
        epsilon_column(comparison),
        Column("δ", _delta),
        Column(
            "Noise multiplier", lambda arm: show(final(arm.runs[0], "noise_multiplier")) if _spent(arm) else MISSING
        ),
        mean_column("clip"),
        mean_column("clipped"),
    ]
    caption = (
        "In the last round. ε bounds what one run's global models reveal of any one client; tuning, and the runs "
        "of other seeds, are not counted in it."
    )
    return arm_table(comparison, "Privacy", columns, caption)


def privacy_note(comparison: Comparison) -> str:
    """For a caption: the guarantee that each arm has, if any arm has one."""
    having = defaultdict(list)
    for arm in filter(_spent, comparison.arms):
        having[f"({_spent(arm)}, {_delta(arm)})"].append(arm)
    groups, parts = comparison.groups(), []
    for guarantee, arms in having.items():
        labels, group = ", ".join(arm.row.label for arm in arms), arms[0].row.group
        is_group = [arm.row.label for arm in arms] == [arm.row.label for arm in groups[group]]
        parts.append(f"{guarantee} for {(group or 'all') if is_group else labels}")
    return f" One run's differential privacy for clients is (ε, δ) = {'; '.join(parts)}." * bool(parts)


def _spent(arm: ArmResult) -> str:
    spent = [value for value in arm.values.get(_EPSILON.name, []) if value is not None]
    return _EPSILON.format.text(max(spent)) if spent else ""


def _delta(arm: ArmResult) -> str:
    return f"{arm.runs[0].config.privacy.delta:g}" if _spent(arm) else MISSING
