"""How long and at what learning rate a client trains. The entries of its message override `[client]`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fedalign.config.training import ClientSettings
from fedalign.errors import RunError

# Flower's own examples say "local-epochs".
COUNTS = ("steps", "epochs", "local-epochs", "batch-size")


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
    return Workload(steps or (epochs or settings.epochs) * math.ceil(examples / batch_size), batch_size, lr)
