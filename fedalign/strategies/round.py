"""One round, from top to bottom: `plan` gives each client a task, and `apply` makes the next model from the updates.

Both are plain PyTorch. `FedAvg.configure_train` turns the tasks into Flower's messages, and `FedAvg.aggregate_train`
hands the replies to `apply`. In between, `fedalign.clients.tasks` trains each client.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fedalign.clients.messages import KEPT_LOCAL, State, mask_entries
from fedalign.clients.uploads.replies import BadReplyError, Upload
from fedalign.config.training import ClientSettings
from fedalign.errors import DivergedError, RunError
from fedalign.masks import ListedMask, Mask, _is_seeded, drawn
from fedalign.methods import ClientTask
from fedalign.seeding import numpy_rng
from fedalign.strategies.accepting import AcceptedUpdates, all_finite
from fedalign.strategies.aggregators import Aggregator
from fedalign.strategies.attacks import Attack
from fedalign.strategies.lora import with_frozen_factors
from fedalign.strategies.personal import KeptLocal
from fedalign.strategies.privacy.mechanism import PrivateMean
from fedalign.strategies.server_half import ServerHalf
from fedalign.strategies.stragglers import cut_short
from fedalign.strategies.updates import NOT_FINITE, Round, Update


@dataclass(frozen=True, kw_only=True)
class ServerState:
    """All that a round reads. The aggregator, the methods and `kept` hold their own tensors from round to round."""

    number: int
    """The round to come, counted from 1."""
    model: State
    parameters: list[str]
    """The names in `model` that train; the rest are buffers."""
    guessed: bool
    """Whether `parameters` was guessed from names and types, as in a ServerApp that does not list them."""
    tied: Mapping[str, str]
    """For a parameter with several names, each later name and its first."""
    config: Mapping[str, Any]
    """The entries that every client is sent, such as "lr"."""

    seed: int
    clients: int
    cohort_size: int
    dropout: float
    min_replies: int | None
    sizes: Sequence[int] | None
    """Each client's examples, where the server knows them."""
    training: ClientSettings
    independent_init: bool
    """Whether each client draws its own first weights, frozen ones included."""

    prepare: Callable[[State], State]
    mask: Callable[[Round], Mask | None]
    methods: Sequence[ServerHalf]
    aggregator: Aggregator
    kept: KeptLocal
    """The tensors that stay with each client, as under FedBN."""
    privacy: PrivateMean | None
    stragglers: float
    """The share of each cohort that stops early."""
    attack: Attack | None


class Task(NamedTuple):
    """What one client gets, besides the round's `start` and `broadcast`."""

    client: int
    config: dict[str, Any]
    state: dict[str, State]
    """The tensors that the server holds for this client, by record."""


def plan(state: ServerState) -> tuple[Round, Iterator[Task]]:
    """Start the round. Returns the record of it, and a task for each client, the largest client first."""
    # 1. Sample the cohort.
    if state.privacy:
        sampled = state.privacy.sample(state.number)
    else:
        sampled = sample(state.seed, "cohort", state.number, state.clients, state.cohort_size)
    dropped = [client for client in sampled if _drops_out(state, client)]
    cohort = sorted(
        set(sampled) - set(dropped), key=lambda client: (-state.sizes[client] if state.sizes else 0, client)
    )

    # 2. Let the strategy prepare the model, and draw the mask.
    start = state.model if (prepared := state.prepare(state.model)) is state.model else _retied(state, prepared)
    current = Round(state.number, start, state.parameters, cohort, dropped, config=dict(state.config))
    current._sizes, current._training, current._kept_local = state.sizes, state.training, frozenset(state.kept.names)
    mask = with_frozen_factors(state.mask(current), state.methods, current)
    config = {key: value for method in state.methods for key, value in method.entries().items()}
    config |= {**state.config, "server-round": state.number} | _draw_mask(current, mask)
    # Under privacy a round without clients must look like any other, so it goes on and gets its noise.
    if not cohort and not state.privacy:
        return current, iter(())

    # 3. Let each method move the starting point, as FedACG does.
    for method in state.methods:
        if (moved := method.prepare(current)) is not current.start:
            current.start, current.previous = _settled(state, current, moved), start if state.number > 1 else {}
    config |= state.aggregator.begin(current)
    state.kept.begin(current.start)
    for method in state.methods:
        method.begin(current)

    # 4. Let each method set each client's steps, learning rate and entries, and then broadcast its tensors.
    # Stragglers take only a part of those steps.
    configuring = [method for method in state.methods if method.method.overrides("configure")]
    for client in cohort:
        entries = config | current.client_config[client] if client in current.client_config else config
        if configuring and state.sizes:
            task = ClientTask(client, state.sizes[client], dict(entries), state.training)
            for method in configuring:
                method.configure(task)
            entries = task._plain_config()
        current._sent[client] = entries
    if state.stragglers:
        cut_short(current, sampled, state.stragglers, state.seed, by_coin=bool(state.privacy))
    for method in state.methods:
        current._broadcast |= method.broadcast()
    if state.number == 1 and state.independent_init:
        # Each client freezes its own initial values, not the server's, so there is nothing to restore.
        current.frozen.clear()

    # 5. A client's state may be on the disk, so it is read only when its task is taken.
    return current, (Task(client, current._sent[client], _client_state(state, client)) for client in cohort)


def apply(
    state: ServerState, current: Round, uploads: Iterable[tuple[int, Upload | BadReplyError]]
) -> tuple[ServerState, dict[str, float]]:
    """End the round, given each client's upload in the cohort's order. Returns the next state and the mean metrics."""
    if not current.cohort and state.min_replies is None and not state.privacy:
        return replace(state, number=state.number + 1, model=current.start), {}

    # 6. Check each upload, add its delta to the running sum, show it to every part, and drop it.
    # An attack replaces its clients' updates before any part sees them.
    held: list[Update] = []
    if state.aggregator.needs.all_replies:
        state.aggregator.updates = held
    if state.privacy:
        state.privacy.begin(current)
    for update in AcceptedUpdates(current, uploads, state.attack):
        current.add(update)
        if state.privacy:
            state.privacy.add(update)
        shared = state.kept.take(update, current)
        state.aggregator.add(shared)
        for method in state.methods:
            method.add(shared)
        for listener in current._listeners:
            listener(update)
    _check_enough(current, 0 if state.privacy else state.min_replies or 1)
    if state.guessed:
        _confirm_frozen(current)

    # 7. Aggregate, let each method edit the result, and restore the frozen entries.
    # Under privacy the aggregator gets only the noisy mean of the clipped deltas.
    model = state.aggregator.finish(state.privacy.release(current) if state.privacy else current)
    held.clear()
    for method in state.methods:
        model = method.finish(model)
    model = _settled(state, current, model | state.kept.mean())
    if not all_finite([model[name].sum() for name in current.parameters]):
        raise DivergedError(f"the model diverged in round {state.number}; try a lower rate")
    return replace(state, number=state.number + 1, model=model), current.mean_metrics()


def sample(seed: int, purpose: str, number: int, clients: int, count: int) -> list[int]:
    """`count` of so many `clients`, drawn without replacement for one `purpose` in round `number`."""
    return sorted(numpy_rng(seed, purpose, number).choice(clients, count, replace=False).tolist())


def _drops_out(state: ServerState, client: int) -> bool:
    return state.dropout > 0 and numpy_rng(state.seed, "drop-out", state.number, client).random() < state.dropout


def _draw_mask(current: Round, mask: Mask | None) -> dict[str, Any]:
    """Note `mask` in `current`. Returns the entries that tell the clients of it: its seed, or else its bits."""
    if mask is None:
        return {}
    parameters = {name: current.start[name] for name in current.parameters}
    if _is_seeded(mask):
        current.mask = Mask(mask.seed, mask.ratio, mask.layers, mask.reverses)
        # Under a mask that reverses, every entry trains in one half or the other.
        current.frozen = {} if mask.reverses else drawn(mask, parameters)
    else:
        frozen = drawn(mask, parameters)
        current.mask, current.frozen = ListedMask.of(frozen, reverses=mask.reverses), {} if mask.reverses else frozen
    return mask_entries(current.mask)


def _client_state(state: ServerState, client: int) -> dict[str, State]:
    records = {key: tensors for method in state.methods for key, tensors in method.state_of(client).items()}
    return records | ({KEPT_LOCAL: kept} if (kept := state.kept.of(client)) else {})


def _settled(state: ServerState, current: Round, model: State) -> State:
    """`model` in its own types, with the round's frozen entries restored."""
    model = current.typed(model)
    for name, frozen in current.frozen.items():
        model[name] = torch.where(frozen, current.start[name], model[name])
    return _retied(state, model)


def _retied(state: ServerState, model: State) -> State:
    return model | {alias: model[name] for alias, name in state.tied.items()}


def _check_enough(current: Round, minimum: int) -> None:
    causes = [f"client {client} was left out: {reason}" for client, reason in current.rejected.items()]
    causes += [f"{len(current.dropped)} dropped out"] if current.dropped else []
    cause = "; ".join(causes[:1] + ([f"and {len(causes) - 1} more"] if causes[1:] else []))
    if current.accepted >= minimum:
        if current.rejected:
            logging.getLogger("fedalign").warning("Round %d: %s", current.number, cause)
    elif NOT_FINITE in current.rejected.values():
        raise DivergedError(f"training diverged in round {current.number} ({cause}); try a lower client.lr")
    else:
        raise RunError(
            f"round {current.number} had {current.accepted} good replies, "
            f"and strategy.min_replies is {minimum}: {cause}"
        )


def _confirm_frozen(current: Round) -> None:
    """With parameters only guessed, a tensor whose masked entries moved is a buffer or a tied weight's alias."""
    mean, masked = current.mean_change(), {name: frozen for name, frozen in current.frozen.items() if frozen.any()}
    current.frozen = {name: frozen for name, frozen in masked.items() if not mean[name][frozen].any()}
    if masked and not any(mean[name].any() for name in current.frozen) and len(current.frozen) < len(masked):
        raise RunError("the clients trained frozen weights: call fedalign.clients.apply_mask in the ClientApp")
