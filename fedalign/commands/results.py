"""What the commands measure, and the tables that both the terminal and the report show."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fedalign.commands.model_set import Member
from fedalign.fusion import Curve, EnsembleScore, Plane
from fedalign.fusion.states import State
from fedalign.report.text import Table, decimal, percent

AS_GIVEN, ALIGNED, REPAIRED = "as given", "aligned", "repaired"


@dataclass(frozen=True)
class Pair:
    """The paths between two members, by stage: as given, then aligned and repaired if those were asked for."""

    first: int
    second: int
    curves: dict[str, Curve]
    sweeps: int

    @property
    def label(self) -> str:
        return f"{self.first + 1}–{self.second + 1}"

    @property
    def last(self) -> Curve:
        return list(self.curves.values())[-1]


@dataclass
class Study:
    """Barriers between every pair of `members`, which tables and charts number from 1."""

    members: Sequence[Member]
    method: str
    repair: bool
    split: str
    examples: int
    batchnorm: bool
    pairs: list[Pair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    aligned: list[State] = field(default_factory=list)
    """The first three members at most, in the first one's order of units."""

    @property
    def conditions(self) -> str:
        text = f"On {self.examples:,} {self.split} examples. Alignment: {self.method}."
        if self.batchnorm:
            text += " BatchNorm statistics are re-estimated on training data at every point, the ends included."
        return text


@dataclass(frozen=True)
class Details:
    """What only the report shows. All but the plane are of the first two members."""

    examples: int
    layers: dict[str, dict[str, float]]
    plane: Plane | None
    corner_labels: list[str]
    ensembles: dict[str, EnsembleScore]


def number(value: float, *, signed: bool = False) -> str:
    return decimal(value if math.isfinite(value) else None, signed=signed)


def members_table(members: Sequence[Member], title: str = "Models", *, numbered: bool = True) -> Table:
    rows = [
        [f"{index}. " * numbered + member.name, percent(member.score.accuracy, 2), number(member.score.loss)]
        for index, member in enumerate(members, start=1)
    ]
    return Table(title, ["Model", "Accuracy", "Loss"], rows, f"On all {members[0].score.examples:,} test examples.")


def pairs_table(study: Study) -> Table:
    header = ["Pair", "Path", "Loss barrier", "Midpoint gap", "Accuracy barrier", "Ends", "Midpoint", "Sweeps"]
    rows = [
        [
            pair.label,
            stage,
            number(curve.loss_barrier),
            number(curve.midpoint_loss_gap, signed=True),
            *map(percent, (curve.accuracy_barrier, curve.end_accuracy, curve.midpoint_accuracy)),
            str(pair.sweeps) if stage == ALIGNED else "",
        ]
        for pair in study.pairs
        for stage, curve in pair.curves.items()
    ]
    return Table("Barriers", header, rows, study.conditions, text_columns=2)


def ensembles_table(title: str, scores: Mapping[str, EnsembleScore], caption: str) -> Table:
    header = ["Predictor", "Members", "Accuracy", "Loss", "Calibration error", "AUROC"]
    rows = [
        [
            label,
            str(each.members),
            percent(each.accuracy, 2),
            number(each.loss),
            percent(each.calibration_error, 2),
            number(each.auroc),
        ]
        for label, each in scores.items()
    ]
    return Table(title, header, rows, caption)


def as_json(study: Study) -> dict[str, Any]:
    """The top-level figures are of the last stage, and means if there are several pairs."""
    models = [{"path": member.name, **asdict(member.score)} for member in study.members]
    pairs = [
        {
            "models": [pair.first, pair.second],
            "sweeps": pair.sweeps,
            **{stage.replace(" ", "_"): _figures([curve]) for stage, curve in pair.curves.items()},
        }
        for pair in study.pairs
    ]
    conditions = {"align": study.method, "repair": study.repair, "split": study.split, "examples": study.examples}
    batchnorm = "re-estimated" if study.batchnorm else "none"
    summary = _figures([pair.last for pair in study.pairs])
    return _finite(summary | conditions | {"batchnorm": batchnorm, "models": models, "pairs": pairs})


def _figures(curves: Sequence[Curve]) -> dict[str, Any]:
    names = ("loss_barrier", "accuracy_barrier", "midpoint_loss_gap", "midpoint_accuracy", "end_accuracy")
    means = {
        name: [statistics.fmean(point) for point in zip(*(getattr(curve, name) for curve in curves), strict=True)]
        for name in ("loss", "accuracy")
    }
    figures = {name: statistics.fmean(getattr(curve, name) for curve in curves) for name in names}
    return figures | {"curve": {"alphas": curves[0].alphas, **means}}


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
