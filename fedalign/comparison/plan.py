"""What a comparison consists of. It is saved as comparison.json, and results are read through it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from fedalign.config import Config
from fedalign.config.identity import OPERATING_PREFIXES, _canonical, changed_settings, digest, effective_settings
from fedalign.config.local import LOCAL_METHODS
from fedalign.config.plasticity import RESETS
from fedalign.config.training import HUBS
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
    holm: bool = False
    score: Annotated[str, Field(pattern=f"^({'|'.join(SCORES)})$")] = "accuracy"
    """The metric by which the arms are tuned and judged."""
    tune_rounds: int | None = None
    """The length of the tuning runs, if it is not that of the reported ones."""


@dataclass(frozen=True)
class Sweep:
    """A comparison whose groups are the `values` of one numeric `key`, here as text from the lowest to the highest."""

    key: str
    values: dict[str, str]


def find_sweep(groups: Iterable[str]) -> Sweep | None:
    """The sweep that these labels of `groups` spell, if there are at least two and they vary one number."""
    labels = set(groups)
    matches = [match for match in map(_SWEPT_LABEL.fullmatch, labels) if match]
    if len(matches) < max(2, len(labels)) or len({match[1] for match in matches}) > 1:
        return None
    matches.sort(key=lambda match: (float(match[2]), match[2]))
    return Sweep(matches[0][1], {match[0]: match[2] for match in matches})


def cell_name(config: Config, *, by_root: bool = False) -> str:
    """Equal for configs that give the same results. An arm's seeds share the first part.

    A data set may move, so its root counts only `by_root`, for a comparison that reads it from several.
    """
    settings = effective_settings(config) | ({"data.root": config.data.root} if by_root and config.data.root else {})
    return _name(config, settings)


def signature(config: Config) -> str:
    """What a cell's saved config must still give. A run saves `data.root` resolved, so that key is left out."""
    config = _canonical(config)
    return _name(config, changed_settings(config, without=_unsigned_prefixes(config)))


def fault_settings(config: Config) -> dict[str, Any]:
    """A resumed run may change these, but they decide whether a cell with a bad reply completes."""
    strategy = config.strategy
    # Older runs saved the 1 that an unset min_replies now stands for.
    least = {"strategy.min_replies": strategy.min_replies} if strategy.min_replies not in (None, 1) else {}
    return least | ({"strategy.timeout": strategy.timeout} if strategy.has_timeout else {})


def _name(config: Config, settings: dict[str, Any]) -> str:
    unseeded = {key: value for key, value in settings.items() if key != "seed"}
    return f"{digest(unseeded | fault_settings(config))[:12]}-seed{config.seed}"


def _unsigned_prefixes(config: Config) -> list[str]:
    """Part of format 1: saved signatures were made with this list, so it does not follow `config.usage`."""
    strategy, client, partition, is_own = (
        config.strategy,
        config.client,
        config.partition.name,
        ":" in config.strategy.name,
    )
    signed = {
        "data.pad_mode": "crop" in config.data.augment,
        "partition.alpha": partition in ("dirichlet", "quantity"),
        "partition.balanced": partition == "dirichlet",
        "partition.shards_per_client": partition == "shards",
        "partition.labels_per_client": partition == "labels",
        "partition.file": partition == "file",
        "model.args": ":" in config.model.name or config.model.name in HUBS,
        "strategy.args": is_own,
        "strategy.mask_": strategy.name in ("fedpfn", "fedpnu") or is_own,
        "strategy.prune": strategy.name == "fedpfn" or is_own,
        "strategy.prox_mu": strategy.chosen_correction == "prox",
        "strategy.feddyn_alpha": strategy.chosen_correction == "feddyn",
        "strategy.server_": strategy.aggregator in ("fedavgm", "fedadam", "fedyogi"),
        "strategy.trim": strategy.aggregator == "trimmed-mean",
        "client.epochs": client.steps is None,
        "client.momentum": client.optimizer not in ("adam", "adamw"),
        "client.optimizer_args": ":" in client.optimizer,
        "client.lr_decay": client.schedule == "exponential",
        "client.schedule_args": ":" in client.schedule,
        "client.regularizer_": client.regularizer != "none",
        "local.args": any(":" in name for name in config.local.name),
        "stream.": config.stream.name != "none",
        "reset.every": bool(config.reset.chosen),
        "reset.args": any(":" in name for name in config.reset.name),
    }
    for table, names, chosen in (("reset", RESETS, config.reset.name), ("local", LOCAL_METHODS, config.local_methods)):
        signed |= {f"{table}.{name.replace('-', '_')}.": name in chosen for name in names}
    return [*OPERATING_PREFIXES, "data.root", *(prefix for prefix, is_signed in signed.items() if not is_signed)]
