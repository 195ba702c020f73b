"""Play a round of fedalign's own run through a strategy's `configure_train` and `aggregate_train`.

A subclass may override both, so the round's record follows what was really sent, and nothing sent may go unread.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from fedalign.clients import messages
from fedalign.clients.messages import State, decode
from fedalign.clients.uploads import FREE_ONLY
from fedalign.config.base import squash
from fedalign.errors import RunError
from fedalign.masks import Mask, drawn
from fedalign.strategies.aggregators.flower import NEEDS_A_MOD
from fedalign.strategies.fedavg import FedAvg
from fedalign.strategies.round import describe
from fedalign.strategies.updates import Round
from fedalign.training.schedules import COUNTS

Send = Callable[[Iterable[Message]], Iterable[Message]]

_OBEYED = {*COUNTS, "lr", "proximal-mu", "server-round", "client", messages.MOMENT_EXAMPLES}
_OBEYED |= {f"mask-{part}" for part in ("seed", "ratio", "layers", "reverses", "bits", "norm")}


def train_round(
    strategy: FedAvg,
    number: int,
    arrays: ArrayRecord,
    entries: dict[str, Any],
    grid: Grid,
    send: Send,
    on_start: Callable[[Round], None],
) -> tuple[State, dict[str, Any]]:
    """Train round `number` from the model `arrays`. Returns the next model, and the round's line of metrics.

    Args:
        entries: What every client's config holds, such as "lr".
        grid: Flower's grid, to show the strategy.
        send: Carries messages to the clients, and returns their replies.
        on_start: Called with the round's record before any message is sent.
    """
    entries = entries | {FREE_ONLY: not strategy.needs_whole_arrays}
    must_call = f"{type(strategy).__name__} must call FedAvg's configure_train and aggregate_train"
    strategy.send = send
    tasks = strategy.configure_train(number, arrays, ConfigRecord(dict(entries)), grid)
    # An override may be a generator, which has done nothing yet.
    tasks = list(tasks) if strategy.edits_messages else tasks
    current = strategy.round
    if current.number != number:
        raise RunError(must_call)
    if strategy.edits_messages:
        _follow_edits(strategy, list(tasks))
    current.config.setdefault("lr", entries["lr"])
    on_start(current)

    read = {*entries, *(key for half in strategy.local_methods for key in half.named_entries)}
    made, metrics = strategy.aggregate_train(number, _replies(strategy, send(tasks), read))
    if made is None or metrics is None or (current.cohort and not (current.accepted or current.rejected)):
        raise RunError(must_call)
    _check_obeyed(current, read)
    # A subclass may have made a model of its own.
    device = next(iter(current.start.values())).device
    model = messages.retied({name: tensor.to(device) for name, tensor in decode(made).items()}, current.setup.tied)
    return model, describe(strategy.round_parts, current, model, dict(metrics))


def evaluate_round(
    strategy: FedAvg, number: int, arrays: ArrayRecord, entries: dict[str, Any], grid: Grid, send: Send
) -> dict[str, Any]:
    """Run Flower's federated evaluation, if the strategy asks any client for it. Arguments are as in `train_round`."""
    tasks = list(strategy.configure_evaluate(number, arrays, ConfigRecord(dict(entries)), grid))
    metrics = strategy.aggregate_evaluate(number, list(_replies(strategy, send(tasks), set()))) if tasks else None
    return {"evaluate": dict(metrics)} if metrics else {}


def _replies(strategy: FedAvg, replies: Iterable[Message], read: set[str]) -> Iterator[Message]:
    """Yield the `replies` as `strategy` needs them. `read` gains the entries that methods and mods looked up."""
    for reply in replies:
        content: Any = reply.content if reply.has_content() else {}
        if messages.ENTRIES_READ in content:
            read.update(content.pop(messages.ENTRIES_READ)["keys"])
        if strategy.needs.cpu:
            content.update({key: messages.encoded(record) for key, record in messages.array_records(content).items()})
        yield reply


def _follow_edits(strategy: FedAvg, tasks: list[Message]) -> None:
    """Make the round's record agree with `tasks`, the messages as a subclass has left them."""
    current, who = strategy.round, type(strategy).__name__
    clients = {f"{current.number}/{client}": client for client in current.cohort}
    sent: dict[Any, Any] = {clients.get(task.metadata.group_id): task.content for task in tasks}
    if None in sent or len(sent) < len(tasks):
        raise RunError(f"{who} may edit or leave out FedAvg's messages, but each needs its own group_id from those")
    planned, masks = {messages.ARRAYS, messages.CONFIG, *current.broadcast}, set()
    for client, content in sent.items():
        current.sent[client] = entries = dict(content[messages.CONFIG].items())
        if "token" not in entries:
            raise RunError(f"{who} must pass on the entries of the config that it is given")
        masks.add(messages.read_mask(entries))
        added = [key for key in content if key not in planned and not messages.is_client_state(key)]
        if added and not current.setup.training.mods:
            raise RunError(
                f"{who} adds the record {added[0]!r}, which clients do not read; "
                "send tensors with a local method's `broadcast`, and entries in the record 'config'"
            )
    if sent:
        # A client with no message is neither late nor sent to.
        current.cohort = [client for client in current.cohort if client in sent]
        current.sent = {client: current.sent[client] for client in current.cohort}
        strategy.count_downloads({client: (sent[client], current.sent[client]) for client in current.cohort})
    for mask in masks - {current.mask}:
        _narrow_frozen(current, mask)


def _narrow_frozen(current: Round, mask: Mask | None) -> None:
    """A client trains under another `mask`, so restore only the entries that both masks freeze."""
    parameters = {name: current.start[name] for name in current.parameters}
    held = drawn(mask, parameters) if mask and not mask.reverses else {}
    for name, frozen in current.frozen.items():
        current.frozen[name] = frozen & held.get(name, torch.zeros_like(frozen))


def _check_obeyed(current: Round, read: Collection[str]) -> None:
    """Refuse a config entry that was sent and neither obeyed nor `read`."""
    sent = {id(entries): entries for entries in current.sent.values()}.values()
    if unread := {key for entries in sent for key in entries} - _OBEYED - set(read):
        key = min(unread)
        remedy = (
            'clients obey "lr", "steps", "epochs", "batch-size" and "proximal-mu", and a local method or client mod '
            "must read any other entry in each round that sends it"
        )
        if squash(key) == "clippingnorm":
            remedy = NEEDS_A_MOD
        raise RunError(f"round {current.number} sent clients config[{key!r}], which nothing reads: {remedy}")
