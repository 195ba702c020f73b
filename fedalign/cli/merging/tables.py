"""The tables and the JSON that show the paths between models."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fedalign.cli.merging.model_set import Member
from fedalign.cli.merging.paths import ALIGNED, BarrierStudy
from fedalign.fusion import Curve, EnsembleScore, UnitsMoved
from fedalign.report.text import TextTable, printable
from fedalign.runs.metrics import Metric
from fedalign.util.formats import decimal, percent

_PATH_HEADER = ("Pair", "Path", "Loss barrier", "Midpoint gap", "Accuracy barrier", "Ends", "Midpoint")
_MOST_PAIRS_ABREAST = 10


def number(value: float, *, signed: bool = False) -> str:
    return decimal(value if math.isfinite(value) else None, signed=signed)


def shown(value: float, metric: Metric) -> str:
    """`value` as the tables of models write it, where a percentage has two decimals."""
    return metric.format.text(value if math.isfinite(value) else None, fine=True)


def members_table(
    members: Sequence[Member], asked: Sequence[Metric], title: str = "Models", *, numbered: bool = True
) -> TextTable:
    rows = [
        [
            f"{index}. {member.name}" if numbered else member.name,
            percent(member.score.accuracy, 2),
            number(member.score.loss),
            *(shown(member.score.metrics[one.name], one) for one in asked),
        ]
        for index, member in enumerate(members, start=1)
    ]
    caption = f"On all {members[0].score.examples:,} test {members[0].data.unit}."
    return TextTable(title, ["Model", "Accuracy", "Loss", *(one.label for one in asked)], rows, caption)


def pairs_table(study: BarrierStudy) -> TextTable:
    rows = [
        [pair.label, stage, *_curve_cells(curve), str(pair.sweeps) if stage == ALIGNED else ""]
        for pair in study.pairs
        for stage, curve in pair.curves.items()
    ]
    return TextTable("Barriers", [*_PATH_HEADER, "Sweeps"], rows, study.conditions, text_columns=2)


def metric_tables(study: BarrierStudy) -> list[TextTable]:
    """The barriers of the metrics that the config asks for, if there are any."""
    rows = [
        [pair.label, stage, one.label, *(shown(value, one) for value in curve.metric_figures(one.name, one.sign))]
        for one in study.asked
        for pair in study.pairs
        for stage, curve in pair.curves.items()
    ]
    caption = "A barrier is the most by which a metric is worse than the line between its ends, in its own units."
    header = ["Pair", "Path", "Metric", "Barrier", "Ends", "Midpoint"]
    return [TextTable("Barriers by metric", header, rows, caption, text_columns=3)] if rows else []


def alignment_tables(study: BarrierStudy) -> list[TextTable]:
    """The calibrated barriers and the units moved, where `study` measured them."""
    rows = [
        [pair.label, stage, *_curve_cells(curve.calibrated)]
        for pair in study.pairs
        for stage, curve in pair.curves.items()
        if curve.calibrated
    ]
    caption = "A temperature and class biases are fitted at every point, never on the examples that they score."
    tables = [TextTable("Calibrated barriers", list(_PATH_HEADER), rows, caption, text_columns=2)] if rows else []
    return tables + ([_moved_table(study, moved)] if (moved := study.moved) else [])


def _moved_table(study: BarrierStudy, mean: UnitsMoved) -> TextTable:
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
    return TextTable("Units moved", ["Layer", *columns], rows, caption)


def _curve_cells(curve: Curve) -> list[str]:
    shares = curve.accuracy_barrier, curve.end_accuracy, curve.midpoint_accuracy
    return [number(curve.loss_barrier), number(curve.midpoint_loss_gap, signed=True), *map(percent, shares)]


def ensembles_table(title: str, scores: Mapping[str, EnsembleScore], caption: str) -> TextTable:
    header = ["Predictor", "Members", "Accuracy", "Loss", "Calibration error", "Confidence AUROC"]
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
    return TextTable(title, header, rows, caption)


def as_json(study: BarrierStudy) -> dict[str, Any]:
    """`study` as JSON values. The top-level figures are those of the last stage, averaged over the pairs."""
    models = [
        {"path": member.name, **member.score.figures, "examples": member.score.examples} for member in study.members
    ]
    pairs = [
        {
            "models": [pair.first, pair.second],
            "sweeps": pair.sweeps,
            "units_moved": pair.moved and asdict(pair.moved),
            **{stage.replace(" ", "_"): _with_calibrated([curve], study.asked) for stage, curve in pair.curves.items()},
        }
        for pair in study.pairs
    ]
    conditions = {"align": study.method, "repair": study.repair, "split": study.split, "examples": study.examples}
    batchnorm = "re-estimated" if study.batchnorm else "none"
    moved = study.moved
    summary = _with_calibrated([pair.last for pair in study.pairs], study.asked) | {
        "units_moved": moved and asdict(moved)
    }
    return _finite(summary | conditions | {"batchnorm": batchnorm, "models": models, "pairs": pairs})


def _with_calibrated(curves: Sequence[Curve], asked: Sequence[Metric]) -> dict[str, Any]:
    calibrated = [curve.calibrated for curve in curves if curve.calibrated]
    figures = _figures(curves)
    for one in asked:
        keys = f"{one.name}_barrier", f"end_{one.name}", f"midpoint_{one.name}"
        values = zip(*(curve.metric_figures(one.name, one.sign) for curve in curves), strict=True)
        figures |= zip(keys, map(statistics.fmean, values), strict=True)
    return figures | {"calibrated": _figures(calibrated) if calibrated else None}


def _figures(curves: Sequence[Curve]) -> dict[str, Any]:
    names = ("loss_barrier", "accuracy_barrier", "midpoint_loss_gap", "midpoint_accuracy", "end_accuracy")
    means = {
        name: [statistics.fmean(point) for point in zip(*(curve.figures[name] for curve in curves), strict=True)]
        for name in curves[0].figures
    }
    figures = {name: statistics.fmean(getattr(curve, name) for curve in curves) for name in names}
    return figures | {"curve": {"alphas": curves[0].alphas, **means}}


def _finite(value: Any) -> Any:
    """`value` with None for each NaN or infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
