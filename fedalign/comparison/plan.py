"""What a comparison consists of. It is saved as comparison.json, and results are read through it."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from fedalign.config import Config
from fedalign.config.identity import digest, effective_settings, fault_settings
from fedalign.report.text import describe
from fedalign.runs.record import FORMAT
from fedalign.util.objects import PREFIX

CELL_NAME = r"^[0-9a-f]+-seed\d+$"
CellName = Annotated[str, Field(pattern=CELL_NAME)]


class Candidate(BaseModel):
    """One value of the tuned keys. An arm that is not tuned has one candidate, with no tuning cells."""

    values: dict[str, Any]
    tuning: list[CellName]
    reported: list[CellName]
    was_found: bool = False
    """Whether tuning stepped to these values, which the user did not give."""
    bounds: list[tuple[str, str]] = []
    """Each key whose value here is the "lowest" or the "highest" that the setting can take."""

    def rename(self, names: Mapping[str, str]) -> None:
        """Give each cell the name that `names` has for it."""
        self.tuning = [names[name] for name in self.tuning]
        self.reported = [names[name] for name in self.reported]


class Row(BaseModel):
    """One arm at one point of the grid. It is paired with the baseline row of the same group."""

    group: str
    arm: str
    baseline: bool
    candidates: list[Candidate]
    settings: dict[str, Any] = {}
    """What the arm and its group change in the plan's config."""
    grid: dict[str, list[Any]] = {}
    """The tuned keys, each with the values that were given, if any."""

    @property
    def label(self) -> str:
        return f"{self.arm} ({self.group})" if self.group else self.arm

    def candidate_label(self, candidate: Candidate) -> str:
        return f"{self.label}, {describe(candidate.values)}" if candidate.values else self.label


class Plan(BaseModel):
    """A comparison's seeds and rows. `signatures` has each cell's planned settings, and `failures` its last error."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    name: str
    config: dict[str, Any] = {}
    """The settings that the rows start from, by dotted key."""
    seeds: list[int]
    tune_seeds: list[int]
    target: float | None
    rows: list[Row]
    notes: list[str]
    failures: dict[CellName, str] = {}
    signatures: dict[CellName, str] = {}
    by_client: bool = False
    """Whether all arms are tuned by their clients' mean, because some arm is personalised."""
    by_root: bool = False
    """Whether one data set is read from several roots, which the cells' names must then tell apart."""
    score: str = "accuracy"
    """The name of the metric by which the arms are tuned and judged."""
    tune_rounds: int | None = None
    """The length of the tuning runs, if it is not that of the reported ones."""
    tune_steps: int | None = 0
    """How many steps tuning may take past the given values. None stands for the usual limits."""

    def candidate_of(self, cell: str) -> tuple[Row, Candidate]:
        """The first row and candidate that have the cell of this name."""
        return next((row, one) for row in self.rows for one in row.candidates if cell in one.tuning + one.reported)

    @property
    def can_carry_on(self) -> bool:
        """Whether the folder alone can carry the comparison on. It cannot hold Python objects."""
        return PREFIX not in str([self.config, *((row.settings, row.grid) for row in self.rows)])


def cell_name(config: Config, *, by_root: bool = False) -> str:
    """A name for the folder of a run of `config`. The names of an arm's seeds share their first part.

    A data set may move, so its root counts only `by_root`, for a comparison that reads it from several roots.
    """
    settings = effective_settings(config) | fault_settings(config)
    if by_root and config.data.root:
        settings["data.root"] = config.data.root
    settings.pop("seed", None)
    return f"{digest(settings)[:12]}-seed{config.seed}"
