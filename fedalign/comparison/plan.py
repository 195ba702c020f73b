"""What a comparison consists of. It is saved as comparison.json, and results are read through it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from fedalign.config import Config
from fedalign.config.identity import digest, effective_settings, fault_settings
from fedalign.report.text import describe
from fedalign.runs.metrics import SCORES
from fedalign.runs.record import FORMAT

CELL_NAME = r"^[0-9a-f]+-seed\d+$"
CellName = Annotated[str, Field(pattern=CELL_NAME)]
# A plan keeps only each group's label, in which a number is written in full.
_SWEPT_LABEL = re.compile(r"([\w.-]+)=(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")


class Candidate(BaseModel):
    """One value of the tuned keys. An arm that is not tuned has one candidate, with no tuning cells."""

    values: dict[str, Any]
    tuning: list[CellName]
    reported: list[CellName]


class Row(BaseModel):
    """One arm at one point of the grid. It is paired with the baseline row of the same group."""

    group: str
    arm: str
    baseline: bool
    candidates: list[Candidate] = Field(min_length=1)

    @property
    def label(self) -> str:
        return f"{self.arm} ({self.group})" if self.group else self.arm

    def candidate_label(self, candidate: Candidate) -> str:
        return f"{self.label}, {describe(candidate.values)}" if candidate.values else self.label


class Plan(BaseModel):
    """A comparison's seeds and rows. `signatures` has each cell's planned settings, and `failures` its last error."""

    format: int = FORMAT
    name: str
    seeds: list[int]
    tune_seeds: list[int]
    target: float | None
    rows: list[Row]
    notes: list[str]
    failures: dict[CellName, str] = {}
    signatures: dict[CellName, str] = {}
    by_client: bool = False
    """Whether all arms are tuned by their clients' mean, because some arm keeps layers local."""
    score: Annotated[str, Field(pattern=f"^({'|'.join(SCORES)})$")] = "accuracy"
    """The metric by which the arms are tuned and judged."""
    tune_rounds: int | None = None
    """The length of the tuning runs, if it is not that of the reported ones."""

    def renamed(self, names: Mapping[str, str]) -> "Plan":
        """A copy in which each cell has the name that `names` gives it."""
        plan = self.model_copy(deep=True)
        for candidate in (candidate for row in plan.rows for candidate in row.candidates):
            candidate.tuning = [names[name] for name in candidate.tuning]
            candidate.reported = [names[name] for name in candidate.reported]
        plan.signatures = {names[name]: value for name, value in plan.signatures.items()}
        return plan


@dataclass(frozen=True)
class Sweep:
    """A comparison whose groups vary one numeric `key`. `values` maps each group to its number, in rising order."""

    key: str
    values: dict[str, str]


def find_sweep(groups: Iterable[str]) -> Sweep | None:
    """The sweep over the labels in `groups`, if there are at least two labels and they vary one number."""
    labels = set(groups)
    matches = [match for match in map(_SWEPT_LABEL.fullmatch, labels) if match]
    if len(matches) < max(2, len(labels)) or len({match[1] for match in matches}) > 1:
        return None
    matches.sort(key=lambda match: (float(match[2]), match[2]))
    return Sweep(matches[0][1], {match[0]: match[2] for match in matches})


def cell_name(config: Config, *, by_root: bool = False) -> str:
    """A name for the folder of a run of `config`. The names of an arm's seeds share their first part.

    A data set may move, so its root counts only `by_root`, for a comparison that reads it from several roots.
    """
    settings = effective_settings(config) | fault_settings(config)
    if by_root and config.data.root:
        settings["data.root"] = config.data.root
    settings.pop("seed", None)
    return f"{digest(settings)[:12]}-seed{config.seed}"
