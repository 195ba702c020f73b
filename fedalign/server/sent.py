"""What a round's messages really ask of each client, after the strategy has had its say."""

import math
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

import torch
from flwr.app import Message

from fedalign import messages
from fedalign.errors import RunError
from fedalign.masks import Mask, drawn
from fedalign.methods.assembly import CORRECTION
from fedalign.strategies import FedAvg

_STATEFUL_CORRECTIONS = ("scaffold", "feddyn")


class Sent:
    """Reads each training message on its way out, so that the server's log and its own steps agree with it."""

    def __init__(self, strategy: FedAvg) -> None:
        self._strategy, self._round = strategy, strategy.round
        self._masks: set[Mask | None] = set()
        self._rates: dict[int, float] = {}

    def narrow(self, tasks: Iterable[Message]) -> Iterable[Message]:
        """Take a client that a strategy leaves without a message out of the cohort: it is neither late nor sent to."""
        current = self._round
        if type(self._strategy).configure_train is not FedAvg.configure_train and current.cohort:
            tasks = list(tasks)
            groups = {task.metadata.group_id for task in tasks}
            asked = [client for client in current.cohort if f"{current.number}/{client}" in groups]
            if asked:
                current.bytes_down, current.cohort = current.bytes_down * len(asked) // len(current.cohort), asked
        return tasks

    def watch(self, tasks: Iterable[Message]) -> Iterator[Message]:
        for task in tasks:
            entries: Any = dict(task.content[messages.CONFIG].items())
            lr = entries.get("lr")
            if (
                "token" not in entries
                or isinstance(lr, bool)
                or not isinstance(lr, int | float)
                or not 0 <= lr < math.inf
            ):
                raise RunError(
                    f"{type(self._strategy).__name__} must pass on the entries of the config that it is given, "
                    f'with an "lr" of 0 or more; in round {self._round.number} it sent {lr!r}'
                )
            self._rates[entries["client"]] = lr
            self._check_correction(entries)
            self._follow(messages.read_mask(entries))
            yield task

    def rates(self) -> dict[str, Any]:
        """The entries for the round's line of metrics."""
        rates = {client: lr for client, lr in sorted(self._rates.items()) if client not in self._round.rejected}
        if len(distinct := set(rates.values()) or {self._round.config["lr"]}) == 1:
            return {"lr": distinct.pop()}
        return {"lr": fmean(rates.values()), "lr_by_client": [[client, lr] for client, lr in rates.items()]}

    def _follow(self, mask: Mask | None) -> None:
        """The server may put back only what every client held."""
        current = self._round
        if mask != current.mask and mask not in self._masks:
            self._masks.add(mask)
            parameters = {name: current.start[name] for name in current.parameters}
            held = drawn(mask, parameters) if mask and not mask.reverses else {}
            for name, frozen in current.frozen.items():
                current.frozen[name] = frozen & held.get(name, torch.zeros_like(frozen))

    def _check_correction(self, entries: Mapping[str, Any]) -> None:
        ours = self._strategy.correction.order()
        is_stateful = any(source.get(CORRECTION) in _STATEFUL_CORRECTIONS for source in (ours, entries))
        if is_stateful and any(entries.get(key) != ours.get(key) for key in (CORRECTION, *ours)):
            raise RunError("SCAFFOLD and FedDyn have a half on the server, so a message cannot choose or change them")
