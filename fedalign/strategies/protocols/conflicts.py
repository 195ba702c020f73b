"""The settings that take for granted a server that waits for every client, and that other protocols refuse."""

from collections.abc import Iterable, Iterator
from typing import Any

from fedalign.config import Config
from fedalign.errors import InputError


def refuse_conflicts(protocol: object, config: Config, strategy: Any, own: Iterable[str]) -> None:
    """Raise InputError naming each setting that needs a synchronous server, and the `protocol`'s `own` conflicts."""
    if found := [*own, *_needing_a_synchronous_server(config, strategy)]:
        raise InputError("\n- ".join([f"the protocol {type(protocol).__name__} cannot run, because", *found]))


def _needing_a_synchronous_server(config: Config, strategy: Any) -> Iterator[str]:
    for name, half in zip(config.methods, strategy.local_methods, strict=False):
        if half.method.overrides("collect") or half.method.overrides("finish"):
            yield f'the local method "{name}" has a server half, which expects all clients to start from one model'
    for name in config.reset.chosen:
        yield f'reset.name = "{name}" would reset the global model alone, and not the models that clients hold'
    if strategy.kept.names or config.local.is_personal:
        yield 'personal models, as from strategy.keep_local or "ditto", are scored only under protocol.name = "sync"'
