"""How long, and at what learning rate, a client trains in each round."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler

from fedalign.config.training import ClientSettings
from fedalign.errors import InputError, RunError
from fedalign.util.imports import construct, load_object

# Flower's own examples say "local-epochs".
COUNTS = ("steps", "epochs", "local-epochs", "batch-size")


class Schedule:
    """Maps a round, counted from 1, to its learning rate, for a run of `rounds` under `settings`.

    The rate rises linearly through `warmup_rounds`, and the schedule spans the rounds after them. The rate is
    constant within a round.

    Examples:
        >>> schedule = Schedule(ClientSettings(lr=0.1, schedule="cosine", warmup_rounds=1), rounds=4)
        >>> [round(schedule(number), 3) for number in (1, 2, 3, 4)]
        [0.05, 0.1, 0.075, 0.025]
    """

    def __init__(self, settings: ClientSettings, rounds: int) -> None:
        self._settings, self._rounds = settings, rounds - settings.warmup_rounds
        self._imported: Callable[[int], float] | None = None
        if ":" in settings.schedule:
            found, arguments = load_object(settings.schedule, "client.schedule"), settings.schedule_args
            if isinstance(found, type) and issubclass(found, LRScheduler):
                optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], settings.lr)
                self._imported = _Stepped(construct(partial(found, optimizer), arguments, "client.schedule"))
            else:
                self._imported = lambda number: settings.lr * found(number, self._rounds, **arguments)

    def __call__(self, server_round: int) -> float:
        settings = self._settings
        number = server_round - settings.warmup_rounds
        if number < 1:
            return settings.lr * server_round / (settings.warmup_rounds + 1)
        if settings.schedule == "cosine":
            return settings.lr * (1 + math.cos(math.pi * (number - 1) / self._rounds)) / 2
        if self._imported is None:
            return settings.lr * settings.lr_decay ** (number - 1)
        where = f"client.schedule: {settings.schedule}, in round {server_round}"
        try:
            lr = float(self._imported(number))
        except Exception as error:
            raise InputError(f"{where}, failed: {type(error).__name__}: {error}") from error
        if not 0 <= lr < math.inf:
            raise InputError(f"{where}, gives the learning rate {lr}")
        return lr


class _Stepped:
    """A PyTorch scheduler, stepped once a round. It is replayed from the start, so a checkpoint need not hold it."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler, self._rates = scheduler, [scheduler.optimizer.param_groups[0]["lr"]]

    def __call__(self, number: int) -> float:
        while len(self._rates) < number:
            self._scheduler.optimizer.step()
            self._scheduler.step()
            self._rates.append(self._scheduler.optimizer.param_groups[0]["lr"])
        return self._rates[number - 1]


class Workload(NamedTuple):
    steps: int
    batch_size: int
    lr: float


def workload(settings: ClientSettings, examples: int, config: Mapping[str, Any]) -> Workload:
    """The workload of a client that has this many `examples` and is sent `config`. "steps" overrides epochs."""
    counts, lr = {key: config[key] for key in COUNTS if key in config}, config.get("lr")
    for key, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise RunError(f'the server must send "{key}" as a whole number of 1 or more; it sent {count!r}')
    if isinstance(lr, bool) or not isinstance(lr, int | float) or not 0 <= lr < math.inf:
        raise RunError(f'the server must send an "lr" of 0 or more; it sent {lr!r}')
    batch_size, epochs = counts.get("batch-size", settings.batch_size), counts.get("epochs", counts.get("local-epochs"))
    steps = counts.get("steps", None if epochs else settings.steps)
    return Workload(steps or (epochs or settings.epochs) * epoch_steps(examples, batch_size), batch_size, lr)


def epoch_steps(examples: int, batch_size: int) -> int:
    """The steps in one pass over `examples`. The last batch may be smaller."""
    return math.ceil(examples / batch_size)
