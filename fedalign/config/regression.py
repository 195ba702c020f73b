"""What needs classes, and so cannot apply to regression."""

from collections.abc import Iterator

from fedalign.config.data import TABLES
from fedalign.config.schema import Config
from fedalign.errors import InputError

_METHODS = ("logit-adjust", "ntd")
_STREAMS = ("shuffled", "random-label", "noisy", "class-pairs")


def check_regression(config: Config) -> None:
    """Refuse, by name, whatever in `config` needs classes if its task is regression."""
    if config.data.is_regression and (setting := next(_needing_classes(config), None)):
        raise InputError(f'{setting} needs classes, so it cannot apply to data.task = "regression"')


def _needing_classes(config: Config) -> Iterator[str]:
    data = config.data
    if data.name not in (*TABLES, "npz") and ":" not in data.name:
        yield f'data.name = "{data.name}"'
    if data.tokens and ":" in data.name:
        yield "data.tokens"
    if data.classes is not None:
        yield "data.classes"
    if config.stream.name in _STREAMS:
        yield f'stream.name = "{config.stream.name}"'
    if config.attack.name == "label-flip":
        yield 'attack.name = "label-flip"'
    yield from (f'local.name = "{name}"' for name in config.methods if name in _METHODS)
