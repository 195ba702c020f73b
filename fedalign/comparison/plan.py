"""What a comparison consists of. It is saved as comparison.json, and results are read through it."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from fedalign.config import Config
from fedalign.config.identity import FAULT_KEYS, all_settings, digest, effective_settings
from fedalign.runs.record import FORMAT

CellName = Annotated[str, Field(pattern=r"^[0-9a-f]+-seed\d+$")]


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


class Plan(BaseModel):
    format: int = FORMAT
    name: str
    seeds: list[int]
    tune_seeds: list[int]
    target: float | None
    rows: list[Row]
    notes: list[str]
    failures: dict[CellName, str] = {}
    signatures: dict[CellName, str] = {}


def cell_name(config: Config, *, by_root: bool = False) -> str:
    """Equal for configs that give the same results. An arm's seeds share the first part.

    A data set may move, so its root counts only `by_root`, for a comparison that reads it from several.
    """
    settings = {key: value for key, value in effective_settings(config).items() if key != "seed"}
    # A resumed run may change these, but they decide whether a cell with a bad reply completes.
    own, defaults = all_settings(config), all_settings(Config())
    settings |= {key: own[key] for key in FAULT_KEYS if own[key] != defaults[key]}
    settings |= {"data.root": config.data.root} if by_root and config.data.root else {}
    return f"{digest(settings)[:12]}-seed{config.seed}"


def signature(config: Config) -> str:
    """What a cell's saved config must still give. A run saves `data.root` resolved, so that key is left out."""
    return cell_name(config.model_copy(update={"data": config.data.model_copy(update={"root": None})}))
