"""A simulated clock with unequal devices and bandwidth (after FedScale, Lai et al., arXiv 2105.11367)."""

import csv
import math
from functools import partial
from typing import Any

import numpy as np
import torch

from fedalign.clients.messages import State
from fedalign.config.base import squash
from fedalign.config.protocol import ClockSettings
from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies.parts import UpdateStep
from fedalign.strategies.updates import Round

# Each column of a file of devices, and the setting that it stands in for.
_COLUMNS = {"slowness": "spread", "megabits_up": "megabits_up", "megabits_down": "megabits_down"}
_BYTES_PER_MEGABIT = 125_000
# Scoring an example is a forward pass alone, which is about a third of training on it.
_SCORING_COST = 1 / 3


class Clock(UpdateStep):
    """Counts simulated seconds, and sleeps none.

    A client's turn takes its download, then the examples in its steps × `seconds_per_example` × its slowness, then its
    upload. A round lasts as long as its slowest client, unless the protocol sets `Round.ended`. The server's own work
    takes no time, and nor does a local method's, such as SAM's second pass.
    """

    storage_key = "clock"

    def __init__(self, settings: ClockSettings, clients: int, seed: int) -> None:
        spread = 1.0 if settings.spread is None else settings.spread
        devices = {
            "slowness": np.exp(spread * numpy_rng(seed, "slowness").standard_normal(clients)),
            "megabits_up": np.full(clients, settings.megabits_up or math.inf),
            "megabits_down": np.full(clients, settings.megabits_down or math.inf),
        }
        for column, values in read_devices(settings.file, clients).items() if settings.file else ():
            if getattr(settings, _COLUMNS[column]) is not None:
                raise InputError(f"clock.{_COLUMNS[column]} does nothing, since clock.file has the column {column}")
            devices[column] = values
        pace = 0.01 if settings.seconds_per_example is None else settings.seconds_per_example
        self._per_example = pace * devices["slowness"]
        self._up, self._down = (_BYTES_PER_MEGABIT * devices[key] for key in ("megabits_up", "megabits_down"))

    @property
    def now(self) -> float:
        return self.memory["time"]["now"].item() if "time" in self.memory else 0.0

    def check_run(self, experiment: Experiment, strategy: Any, resets: Any) -> None:
        if untimed := experiment.config.methods.keys() & {"ditto", "fedrep"}:
            raise InputError(f'[clock] would leave out the time in which "{min(untimed)}" trains personal weights')

    def edit_tasks(self, current: Round) -> None:
        # The cohort starts once the sampler has heard from every client that it polled.
        polls = (
            size / self._down[client] + _SCORING_COST * current.sizes[client] * self._per_example[client]
            for client, size in current.polled.items()
            if current.sizes
        )
        current.arrival = partial(self._arrival, current, self.now + max(polls, default=0.0))

    def release(self, current: Round) -> Round:
        ended = current.ended
        if ended is None and current.arrival:
            ended = max(map(current.arrival, current.cohort), default=None)
        if ended is not None:
            self.memory["time"] = {"now": torch.tensor(ended, dtype=torch.float64)}
        return current

    def round_metrics(self, current: Round, model: State) -> dict[str, Any]:
        return {"clock": self.now}

    def _arrival(self, current: Round, began: float, client: int) -> float:
        assert current.sizes
        size, (steps, batch_size, _) = current.sizes[client], current.workload(client)
        epochs, further_steps = divmod(steps, math.ceil(size / batch_size))
        training = (epochs * size + further_steps * batch_size) * self._per_example[client]
        down = (current.downloads.get(client, 0) - current.polled.get(client, 0)) / self._down[client]
        return float(began + down + training + current.uploads.get(client, 0) / self._up[client])


def read_devices(path: str, clients: int) -> dict[str, np.ndarray]:
    """The columns of the CSV file at `path`, each with a positive number for each of the `clients`."""
    where = f"clock.file: {path}"
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
            lines = file.readlines()
        separator = max(",;\t", key=next(filter(str.strip, lines), "").count)
        table = enumerate(
            csv.reader(
                (line.rstrip(f"{separator} \r\n") for line in lines), delimiter=separator, skipinitialspace=True
            ),
            start=1,
        )
        rows = {number: row for number, row in table if "".join(row).strip()}
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"{where} cannot be read as a UTF-8 CSV file: {error}") from None
    known = {squash(name): name for name in ("client", *_COLUMNS)}
    written = rows.pop(min(rows)) if rows else []
    header = [known.get(squash(cell), "") for cell in written]
    if "" in header or len(set(header)) < len(header) or set(header) <= {"client"}:
        raise InputError(
            f"{where} should begin with a header that has any of {', '.join(_COLUMNS)}, each once, and perhaps client; "
            f"it has {written[header.index('')] if '' in header else separator.join(written)!r:.80}"
        )
    if len(rows) != clients:
        raise InputError(f"{where} has {len(rows):,} rows under its header, and the run has {clients:,} clients")
    columns: dict[str, list[float]] = {name: [] for name in header}
    for number, row in rows.items():
        if len(row) != len(header):
            raise InputError(f"{where}, row {number}, has {len(row)} cells, and the header has {len(header)}")
        for name, cell in zip(header, row, strict=True):
            try:
                value = float(cell)
            except ValueError:
                value = math.nan
            if not (math.isfinite(value) and (value > 0 or name == "client")):
                raise InputError(f"{where}, row {number}: {name} is {cell[:40]!r}; write a positive number, as in 1.5")
            columns[name].append(value)
    numbers = columns.pop("client", range(clients))
    if missing := set(range(clients)).difference(numbers):
        raise InputError(f"{where} has no row for client {min(missing)}; clients are numbered from 0")
    return {name: np.array(values)[np.argsort(numbers)] for name, values in columns.items()}
