"""What a round really sent: its size, a subclass's edits to it, and any entry that nothing obeyed."""

import inspect
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

import torch
from flwr.app import ArrayRecord, Message

from fedalign.clients import messages
from fedalign.config.base import squash
from fedalign.config.training import ClientSettings
from fedalign.errors import RunError
from fedalign.masks import Mask, drawn
from fedalign.strategies.updates import Round
from fedalign.training.workload import COUNTS

_OBEYED = {*COUNTS, "lr", "proximal-mu", "server-round", "client", messages._MOMENT_EXAMPLES}
_OBEYED |= {f"mask-{part}" for part in ("seed", "ratio", "layers", "reverses", "bits")}
# An entry with one of these names, in any spelling, is plainly meant to change how a client trains.
_SETTINGS = {*ClientSettings.model_fields, *_OBEYED, "learning-rate", "local-lr", "local-steps", "num-steps"}
_SETTINGS |= {"max-steps", "num-epochs", "local-batch-size", "prox-mu", "mu", "feddyn-alpha", "clipping-norm"}
NEEDS_A_MOD = (
    "only a Flower client mod clips a client's update; set client.mods to flwr.clientapp.mod:fixedclipping_mod, "
    "or for adaptive clipping to flwr.clientapp.mod:adaptiveclipping_mod"
)


def download_size(current: Round, sent: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> int:
    """The bytes of the arrays and the listed masks in the messages `sent`, each as its records and its entries.

    A real client would hold its own state and its kept-local weights, so those do not count.
    """
    sizes: dict[int, int] = {}
    total = 0
    for records, entries in sent:
        for key, record in records.items():
            if id(record) not in sizes:
                is_held = key == messages.KEPT_LOCAL or key.rpartition("/")[2] == messages.CLIENT_STATE
                kept = current._kept_local if key == current.keys[0] else ()
                counts = isinstance(record, ArrayRecord) and not is_held
                sizes[id(record)] = messages.record_bytes(record, kept) if counts else 0
            total += sizes[id(record)]
        total += sum(map(len, entries.get("mask-bits", ())))
    return total


def read_back(current: Round, tasks: list[Message], who: str, *, has_mods: bool) -> None:
    """Make `current` agree with `tasks`, the messages as the strategy `who` has left them."""
    clients = {f"{current.number}/{client}": client for client in current.cohort}
    sent = {clients.get(task.metadata.group_id): task.content for task in tasks}
    if None in sent or len(sent) < len(tasks):
        raise RunError(f"{who} may edit or leave out FedAvg's messages, but each needs its own group_id from those")
    planned, masks = {messages.ARRAYS, messages.CONFIG, messages.KEPT_LOCAL, *current._broadcast}, set()
    for client in current.cohort:
        if (content := sent.get(client)) is not None:
            current._sent[client] = entries = dict(content[messages.CONFIG].items())
            if "token" not in entries:
                raise RunError(f"{who} must pass on the entries of the config that it is given")
            masks.add(messages.read_mask(entries))
            added = [key for key in content if key not in planned and not key.endswith(messages.CLIENT_STATE)]
            if added and not has_mods:
                warnings.warn(
                    f"{who} adds the record {added[0]!r}, which clients do not read; "
                    "send tensors with a local method's `broadcast`, and entries in the record 'config'",
                    stacklevel=1,
                )
    if sent:
        # A client with no message is neither late nor sent to.
        current.cohort = [client for client in current.cohort if client in sent]
        current._sent = {client: current._sent[client] for client in current.cohort}
        current.bytes_down = download_size(
            current, [(sent[client], current._sent[client]) for client in current.cohort]
        )
    for mask in masks - {current.mask}:
        _narrow_frozen(current, mask)


def check_obeyed(current: Round, read: Collection[str]) -> None:
    """Refuse or name each entry that was sent, that clients do not obey, and that is not among those `read`."""
    sent = {id(entries): entries for entries in current._sent.values()}.values()
    for key in sorted({key for entries in sent for key in entries} - _OBEYED - set(read)):
        unread = f"round {current.number} sent clients config[{key!r}], which nothing reads"
        if key == "correction":
            raise RunError(f'{unread}; set local.name, or for FedProx send "proximal-mu"')
        if squash(key) == "clippingnorm":
            raise RunError(f"{unread}: {NEEDS_A_MOD}")
        if squash(key) in map(squash, _SETTINGS):
            raise RunError(f'{unread}; they obey "lr", "steps", "epochs", "batch-size" and "proximal-mu"')
        warnings.warn(f"clients are sent config[{key!r}], which no local method or client mod has read", stacklevel=1)


def named_entries(method: object) -> set[str]:
    """The entries that the client's half of `method` may look up, though perhaps not in every round."""
    functions = inspect.getmembers(type(method), inspect.isfunction)
    bodies = [list(_nested(function.__code__)) for name, function in functions if name != "configure"]
    readers = [code for body in bodies if any("config" in code.co_names for code in body) for code in body]
    return {constant for code in readers for constant in code.co_consts if isinstance(constant, str)}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def _narrow_frozen(current: Round, mask: Mask | None) -> None:
    """Restore only the entries that were frozen on every client, one of which trained under `mask`."""
    parameters = {name: current.start[name] for name in current.parameters}
    held = drawn(mask, parameters) if mask and not mask.reverses else {}
    for name, frozen in current.frozen.items():
        current.frozen[name] = frozen & held.get(name, torch.zeros_like(frozen))
