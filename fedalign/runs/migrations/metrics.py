"""Metrics and summaries of format 1, some of whose keys meant something else."""

import re
from pathlib import Path
from typing import Any

from fedalign.runs.migrations.settings import recorded_kernels, saved_settings
from fedalign.runs.summary import Totals
from fedalign.util.secrets import redacted

Line = dict[str, Any]

_SCORE = re.compile(r"(ema_|earlier_)?(validation_)?(accuracy|loss|rmse|mae|r2|perplexity)")
_AVERAGED = "averaged_model_"


def migrated_metrics(lines: list[Line], folder: Path) -> list[Line]:
    """The `lines` of the run in `folder`. Where clients kept layers local, its scores were their averaged model's."""
    saved = saved_settings(folder)
    if saved and (saved.get("strategy.keep_local") or saved["strategy.name"] in ("fedbn", "fedper", "local")):
        return list(map(_scored_by_client, lines))
    return lines


def migrated_summary(summary: Line, lines: list[Line], score: str) -> Line:
    """`summary`, with its scores worked out from the migrated `lines`. `score` names the run's main score."""
    totals = Totals(score)
    for line in lines[: summary.get("rounds", 0)]:
        totals.add(line)
    error = summary.get("error") and redacted(summary["error"])
    return summary | totals.scores() | {"error": error, "kernels": recorded_kernels(summary)}


def beside_new_metrics(lines: list[Line], folder: Path) -> list[Line]:
    """`lines`, to stand beside new lines: figures that were calibrated on training examples are renamed."""
    saved = saved_settings(folder)
    if saved and saved.get("barrier.calibration_split", "train") == "train" != saved["barrier.split"]:
        return [line | {"barrier": _renamed(line["barrier"])} if line.get("barrier") else line for line in lines]
    return lines


def _scored_by_client(line: Line) -> Line:
    if any(key.startswith(_AVERAGED) for key in line):
        return line
    migrated = {_AVERAGED + key if _SCORE.fullmatch(key) else key: value for key, value in line.items()}
    for key, spread in line.items():
        if spread and _SCORE.fullmatch(score := key.removeprefix("client_")) and score != key:
            migrated[score] = spread["mean"]
    return migrated


def _renamed(figures: Line) -> Line:
    names = {"calibrated": "calibrated_on_training", "calibrated_fusion": "calibrated_fusion_on_training"}
    renamed = {names.get(key, key): value for key, value in figures.items()}
    return renamed | {"curves": list(map(_renamed, renamed["curves"]))} if renamed.get("curves") else renamed
