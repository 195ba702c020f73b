"""What the commands measure, and the tables that both the terminal and the report show."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fedalign.cli.merging.model_set import Member
from fedalign.fusion import Curve, EnsembleScore, Plane, UnitsMoved
from fedalign.fusion.moved import mean_moved
from fedalign.fusion.states import State
from fedalign.report.text import Table, decimal, percent, printable

AS_GIVEN, ALIGNED, REPAIRED = "as given", "aligned", "repaired"
_PATH_HEADER = ("Pair", "Path", "Loss barrier", "Midpoint gap", "Accuracy barrier", "Ends", "Midpoint")
_MOST_PAIRS_ABREAST = 10


@dataclass(frozen=True)
class Pair:
    """The paths between two members, by stage: as given, then aligned and repaired if those were asked for."""

    first: int
    second: int
    curves: dict[str, Curve]
    sweeps: int
    moved: UnitsMoved | None = None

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
    def moved(self) -> UnitsMoved | None:
        """The mean over the pairs, as they were given."""
        pairs = [pair.moved for pair in self.pairs if pair.moved]
        return mean_moved(pairs) if pairs else None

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
    ensemble_examples: int | None = None
    """If they are fewer than the study's."""


def number(value: float, *, signed: bool = False) -> str:
    return decimal(value if math.isfinite(value) else None, signed=signed)


def members_table(members: Sequence[Member], title: str = "Models", *, numbered: bool = True) -> Table:
    rows = [
        [f"{index}. " * numbered + member.name, percent(member.score.accuracy, 2), number(member.score.loss)]
        for index, member in enumerate(members, start=1)
    ]
    caption = f"On all {members[0].score.examples:,} test {members[0].scored}."
    return Table(title, ["Model", "Accuracy", "Loss"], rows, caption)


def pairs_table(study: Study) -> Table:
    rows = [
        [pair.label, stage, *_curve_cells(curve), str(pair.sweeps) if stage == ALIGNED else ""]
        for pair in study.pairs
        for stage, curve in pair.curves.items()
    ]
    return Table("Barriers", [*_PATH_HEADER, "Sweeps"], rows, study.conditions, text_columns=2)


def alignment_tables(study: Study) -> list[Table]:
    """The calibrated barriers and the units moved, where `study` measured them."""
    rows = [
        [pair.label, stage, *_curve_cells(curve.calibrated)]
        for pair in study.pairs
        for stage, curve in pair.curves.items()
        if curve.calibrated
    ]
    caption = "A temperature and class biases are fitted at every point, on examples that are not scored."
    tables = [Table("Calibrated barriers", list(_PATH_HEADER), rows, caption, text_columns=2)] if rows else []
    return tables + ([_moved_table(study, moved)] if (moved := study.moved) else [])


def _moved_table(study: Study, mean: UnitsMoved) -> Table:
    columns = {pair.label: pair.moved for pair in study.pairs if pair.moved}
    if len(columns) > 1:
        columns = {"Mean": mean} | (columns if len(columns) <= _MOST_PAIRS_ABREAST else {})
    rows = [["All", *(percent(moved.share) for moved in columns.values())]]
    rows += [
        [printable(layer), *(percent(moved.by_layer.get(layer)) for moved in columns.values())]
        for layer in mean.by_layer
    ]
    caption = "The share of hidden units that weight matching moves between the models as given."
    if mean.notes:
        caption += f" Not {'measured' if mean.share is None else 'counted'}: {printable('; '.join(mean.notes))}."
    return Table("Units moved", ["Layer", *columns], rows, caption)


def _curve_cells(curve: Curve) -> list[str]:
    shares = curve.accuracy_barrier, curve.end_accuracy, curve.midpoint_accuracy
    return [number(curve.loss_barrier), number(curve.midpoint_loss_gap, signed=True), *map(percent, shares)]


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
            "units_moved": pair.moved and asdict(pair.moved),
            **{stage.replace(" ", "_"): _with_calibrated([curve]) for stage, curve in pair.curves.items()},
        }
        for pair in study.pairs
    ]
    conditions = {"align": study.method, "repair": study.repair, "split": study.split, "examples": study.examples}
    batchnorm = "re-estimated" if study.batchnorm else "none"
    moved = study.moved
    summary = _with_calibrated([pair.last for pair in study.pairs]) | {"units_moved": moved and asdict(moved)}
    return _finite(summary | conditions | {"batchnorm": batchnorm, "models": models, "pairs": pairs})


def _with_calibrated(curves: Sequence[Curve]) -> dict[str, Any]:
    calibrated = [curve.calibrated for curve in curves if curve.calibrated]
    return _figures(curves) | {"calibrated": _figures(calibrated) if calibrated else None}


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
