"""The entries of summary.json that come from the metrics."""

import json
import math
from collections import deque
from statistics import fmean
from typing import Any

from fedalign.runs.metrics import SCORES, lookup


class Totals:
    """Keeps what the summary needs, so that memory does not grow with the rounds. `score` is the main one."""

    def __init__(self, score: str = "accuracy") -> None:
        self._paths = [split + metric.path for metric in SCORES[score] for split in ("", "validation_")]
        self._last: deque[dict[str, Any]] = deque(maxlen=5)
        self._seconds = 0.0

    def add(self, line: dict[str, Any]) -> None:
        self._last.append(line)
        self._seconds += line["seconds"]

    def figures(self) -> dict[str, Any]:
        figures = {"rounds": self._last[-1]["round"] if self._last else 0, "seconds": round(self._seconds, 4)}
        averaged = [f"ema_{path}" for path in self._paths if any(f"ema_{path}" in line for line in self._last)]
        for key in (*self._paths, *averaged):
            values = [value for line in self._last if (value := lookup(line, key)) is not None]
            figures[key] = self._last[-1].get(key) if self._last else None
            figures[f"{key}_last5"] = fmean(values) if len(values) == 5 else None
        if self._last and "epsilon" in self._last[-1]:
            figures["epsilon"] = self._last[-1]["epsilon"]
        return figures


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON: a value that is not finite becomes null."""
    return json.dumps(_finite(content), indent=indent, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
