"""The clients' learning rate in each round."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.optim.lr_scheduler import LRScheduler

from fedalign.config.training import ClientSettings
from fedalign.errors import InputError
from fedalign.util.imports import construct, load_object


class Schedule:
    """Maps a round, counted from 1, to its learning rate, for a run of `rounds` under `settings`.

    The rate rises linearly through `warmup_rounds`, and the schedule spans the rounds after them.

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
