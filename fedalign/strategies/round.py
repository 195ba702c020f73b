"""One round, from top to bottom, in plain PyTorch.

`plan` gives each client a task, `apply` makes the next model from the updates, and `describe` gives the round's line of
metrics. `FedAvg.configure_train` turns the tasks into Flower's messages, `fedalign.clients.tasks` trains each client,
and `FedAvg.aggregate_train` hands the replies to `apply`.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from statistics import fmean
from typing import Any, NamedTuple

import torch

from fedalign.clients.messages import ARRAYS, KEPT_LOCAL, State, mask_entries, retied
from fedalign.errors import DivergedError, RunError
from fedalign.masks import ListedMask, Mask, drawn, is_seeded, plain
from fedalign.methods import ClientTask
from fedalign.strategies.accepting import NOT_FINITE, BadReplyError, LookAhead, Upload, accepted_updates, all_finite
from fedalign.strategies.aggregators import Aggregator
from fedalign.strategies.parts import CohortRequest, Protocol, RoundPart, Sampler, UpdateStep
from fedalign.strategies.personal import KeptLocal
from fedalign.strategies.server_half import ServerHalf
from fedalign.strategies.updates import ClientSetup, Round, ServerState, Update
from fedalign.training.schedules import COUNTS


@dataclass(frozen=True)
class Parts:
    """What a strategy is made of."""

    sampler: Sampler
    steps: Sequence[UpdateStep]
    protocol: Protocol
    aggregator: Aggregator
    methods: Sequence[ServerHalf]
    """The server's half of each local method."""
    kept: KeptLocal
    """The tensors that stay with each client, as under FedBN."""
    prepare: Callable[[State], State]
    mask: Callable[[Round], Mask | None]
    setup: ClientSetup

    def __iter__(self) -> Iterator[RoundPart]:
        return iter([self.sampler, *self.steps, self.protocol, self.aggregator, *self.methods, self.kept])

    def withhold(self, key: str) -> bool:
        """Whether any part keeps the figure named `key` out of the run's files."""
        return any(part.withholds(key) for part in self)


class RoundTask(NamedTuple):
    """What one client gets, besides the round's `start` and `broadcast`."""

    client: int
    config: dict[str, Any]
    state: dict[str, State]
    """The tensors that the server holds for this client, by record."""


def plan(
    parts: Parts, state: ServerState, request: CohortRequest, config: Mapping[str, Any]
) -> tuple[Round, Iterator[RoundTask]]:
    """Start a round in which every client is sent `config`. Returns its record, and the tasks, largest client first."""
    # 1. Sample the cohort from the clients that the protocol admits.
    request = parts.protocol.admit(state, request)
    sampled = _checked_sample(parts.sampler, state, request)
    dropped = parts.sampler.drop_outs(state, request, sampled)
    cohort = sorted(set(sampled) - set(dropped), key=lambda one: (-state.sizes[one] if state.sizes else 0, one))

    # 2. Let the strategy prepare the model, and draw the mask.
    prepared = parts.prepare(state.model)
    start = state.model if prepared is state.model else retied(prepared, parts.setup.tied)
    current = Round(state.number, start, state.parameters, cohort, dropped, config=dict(config), sizes=state.sizes)
    current.setup, current.kept_local = parts.setup, frozenset(parts.kept.names)
    current.polled, current.downloads = request.polled, dict(request.polled)
    current.own_start = parts.protocol.model_of if parts.protocol.has_own_models else None
    parts.protocol.begin(current)
    shared = {key: value for method in parts.methods for key, value in method.entries.items()}
    shared |= {**config, "server-round": state.number} | _draw_mask(current, parts.mask(current))
    if not cohort and not parts.sampler.is_independent:
        return current, iter(())

    # 3. Let each method move the starting point, as FedACG does.
    for method in parts.methods:
        if (moved := method.prepare(current)) is not current.start:
            current.start, current.previous = _with_frozen_restored(current, moved), start if state.number > 1 else {}
    shared |= parts.aggregator.begin(current)
    parts.kept.begin(current.start)
    for method in parts.methods:
        method.begin(current)

    # 4. Let each method, and then each step, set each client's steps, learning rate and entries.
    configuring = [method for method in parts.methods if method.method.overrides("configure")]
    for client in cohort:
        entries = shared | current.client_config[client] if client in current.client_config else shared
        if configuring and state.sizes:
            task = ClientTask(client, state.sizes[client], dict(entries), parts.setup.training)
            for method in configuring:
                method.configure(task)
            entries = task.plain_config()
        current.sent[client] = entries
    for step in parts.steps:
        step.edit_tasks(current)
    for method in parts.methods:
        current.broadcast |= method.broadcast()
    if state.number == 1 and parts.setup.independent_init:
        # Each client freezes its own initial values, not the server's, so there is nothing to restore.
        current.frozen.clear()

    # 5. A client's state may be on the disk, so it is read only when its task is taken.
    return current, (RoundTask(client, current.sent[client], _client_state(parts, client)) for client in cohort)


def apply(
    parts: Parts, current: Round, uploads: Iterable[tuple[int, Upload | BadReplyError]], min_replies: int | None
) -> State:
    """End the `current` round, given each client's upload in the cohort's order. Returns the next model.

    With `min_replies` unset, a round needs one good reply, unless every client dropped out.
    """
    if not current.cohort and min_replies is None and not parts.sampler.is_independent:
        return current.start

    # 6. Check each upload, pass it through the steps, and commit it. The protocol says which updates meet in the
    # aggregator. By default they are those same ones, and each is dropped as soon as it is summed.
    updates = accepted_updates(current, uploads)
    for step in parts.steps:
        updates = step.process(current, updates)
    held: list[Update] = []
    if parts.aggregator.needs.all_replies:
        parts.aggregator.updates = held
    released = _gather(parts, current, _committed(parts, current, updates))
    _check_replies(current, parts.sampler, min_replies)

    # 7. Aggregate what the steps release, let each method edit the result, and restore the frozen entries.
    for step in parts.steps:
        released = step.release(released)
    if not released.accepted and not parts.sampler.is_independent:
        return current.start
    model = parts.aggregator.finish(released)
    held.clear()
    for method in parts.methods:
        model = method.finish(model)
    model = _with_frozen_restored(current, model | parts.kept.mean())
    if not all_finite([model[name].sum() for name in current.parameters]):
        raise DivergedError(f"the model diverged in round {current.number}; try a lower rate")
    return model


def describe(parts: Parts, current: Round, model: State, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the line of metrics of the `current` round, which made `model`. `metrics` are the clients' means."""
    # 8. The round's own figures, and then each part's.
    line: dict[str, Any] = {"clients": current.accepted, **_workloads(current)}
    # A client's scores of its own model belong to the barrier.
    line |= {key: value for key, value in metrics.items() if not key.startswith("own_")}
    line["update_norm"] = current.update_norm(model)
    for part in parts:
        line |= part.round_metrics(current, model)
    line["bytes_down"], line["bytes_up"] = (0, 0) if parts.setup.is_pooled else (current.bytes_down, current.bytes_up)
    if current.dropped:
        line["dropped"] = current.dropped
    if current.rejected:
        line["rejected"] = [{"client": client, "reason": reason} for client, reason in current.rejected.items()]
    return line


def _checked_sample(sampler: Sampler, state: ServerState, request: CohortRequest) -> list[int]:
    sampled = list(sampler.sample(state, request))
    allowed = request.candidates if isinstance(request.candidates, range) else set(request.candidates)
    if len({int(one) for one in sampled if isinstance(one, Integral) and int(one) in allowed}) < len(sampled):
        raise RunError(
            f"{type(sampler).__name__}.sample must return different clients from request.candidates, not {sampled[:20]}"
        )
    return list(map(int, sampled))


def _committed(parts: Parts, current: Round, updates: Iterator[Update]) -> Iterator[Update]:
    """Add each update to the round's sums, keep its client's state, and yield it without its kept-local changes."""
    for update in LookAhead(current, updates):
        current.add(update)
        shared = parts.kept.take(update, current)
        for method in parts.methods:
            method.add(shared)
        for listener in current.listeners:
            listener(update)
        yield shared


def _gather(parts: Parts, current: Round, updates: Iterator[Update]) -> Round:
    """Give the aggregator what the protocol delivers of `updates`. Returns the round, with the sums of those."""
    if (delivered := parts.protocol.deliver(current, updates)) is updates:
        for update in updates:
            parts.aggregator.add(update)
        return current
    sums = Round(current.number, current.start, current.parameters, [], [])
    for update in delivered:
        sums.add(update)
        parts.aggregator.add(update)
    # A client whose update the protocol did not even read has trained all the same.
    deque(updates, maxlen=0)
    return current.with_sums_of(sums)


def _draw_mask(current: Round, mask: Mask | None) -> dict[str, Any]:
    """Note `mask` in `current`. Returns the entries that tell the clients of it: its seed, or else its bits."""
    if mask is None:
        return {}
    parameters = {name: current.start[name] for name in current.parameters}
    if is_seeded(mask):
        current.mask = plain(mask)
        # Under a mask that reverses, every entry trains in one half or the other.
        current.frozen = {} if mask.reverses else drawn(mask, parameters)
    else:
        frozen = drawn(mask, parameters)
        current.mask, current.frozen = ListedMask.of(frozen, reverses=mask.reverses), {} if mask.reverses else frozen
    return mask_entries(current.mask)


def _client_state(parts: Parts, client: int) -> dict[str, State]:
    records = {key: tensors for method in parts.methods for key, tensors in method.state_of(client).items()}
    if parts.protocol.has_own_models:
        model = parts.protocol.model_of(client)
        records[ARRAYS] = {name: tensor for name, tensor in model.items() if name not in parts.setup.tied}
    return records | ({KEPT_LOCAL: kept} if (kept := parts.kept.of(client)) else {})


def _with_frozen_restored(current: Round, model: State) -> State:
    """Return `model` in its own types, with the round's frozen entries restored and its tied weights equal."""
    model = current.typed(model)
    for name, frozen in current.frozen.items():
        model[name] = torch.where(frozen, current.start[name], model[name])
    return retied(model, current.setup.tied)


def _check_replies(current: Round, sampler: Sampler, min_replies: int | None) -> None:
    """Fail if most of the cohort diverged, or if too few replies are good. Otherwise warn of any that were left out."""
    causes = [f"client {client} was left out: {reason}" for client, reason in current.rejected.items()]
    causes += [f"{len(current.dropped)} dropped out"] if current.dropped else []
    cause = "; ".join(causes[:1] + ([f"and {len(causes) - 1} more"] if causes[1:] else []))
    minimum = 0 if sampler.is_independent else min_replies or 1
    diverged = list(current.rejected.values()).count(NOT_FINITE)
    most_diverged = diverged > current.accepted and not sampler.is_secret
    if most_diverged or (diverged and current.accepted < minimum):
        raise DivergedError(
            f"training diverged in round {current.number} on {diverged} of {len(current.cohort)} clients ({cause}); "
            "try a lower client.lr"
        )
    if current.accepted < minimum:
        raise RunError(
            f"round {current.number} had {current.accepted} good replies, "
            f"and strategy.min_replies is {minimum}: {cause}"
        )
    if current.rejected:
        if sampler.is_secret:
            cause = f"at least one client was left out: {min(current.rejected.values())}"
        logging.getLogger("fedalign").warning("Round %d: %s", current.number, cause)


def _workloads(current: Round) -> dict[str, Any]:
    """The accepted clients' learning rates, and their steps if any were chosen for them."""
    if current.sizes is None:
        # A ClientApp of the user's decides both.
        return {}
    sent = {client: current.sent[client] for client in sorted(current.sent) if client not in current.rejected}
    rates = [[client, entries["lr"]] for client, entries in sent.items()]
    if len(distinct := {lr for _, lr in rates} or {current.config.get("lr")}) == 1:
        line: dict[str, Any] = {"lr": distinct.pop()}
    else:
        line = {"lr": fmean(lr for _, lr in rates), "lr_by_client": rates}
    if any(not entries.keys().isdisjoint(COUNTS) for entries in sent.values()):
        line["steps_by_client"] = [[client, current.workload(client).steps] for client in sent]
    return line
