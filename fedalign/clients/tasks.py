"""A training task: from the message's records to the reply's."""

import math
from typing import Any

from flwr.app import MetricRecord, RecordDict

from fedalign import messages
from fedalign.clients import scoring
from fedalign.clients.terms import L2, ControlVariate, Linear, Pull, Term, Wasserstein
from fedalign.clients.training import Plan
from fedalign.clients.workbench import Workbench
from fedalign.masks import select_layers
from fedalign.messages import State, decode, encode
from fedalign.seeding import numpy_rng, seeded_globals


def train(bench: Workbench, content: RecordDict) -> RecordDict:
    config, federation = bench.config, bench.experiment.federation
    order: dict[str, Any] = dict(content.config_records[messages.CONFIG])
    round_number, client = order["server-round"], order["client"]
    task = federation.task_of(round_number)
    mask = messages.read_mask(content.config_records[messages.CONFIG])
    freezer = bench.freezer(mask) if mask else None

    if config.client.independent_init and round_number == 1:
        bench.load(bench.experiment.seeded_model("client", client).state_dict())
        if freezer and config.strategy.prune:
            freezer.prune()
    else:
        bench.load(decode(content.array_records[messages.ARRAYS]))

    examples = int(federation.client_sizes(task)[client])
    steps = config.client.steps or config.client.epochs * math.ceil(examples / config.client.batch_size)
    batches = federation.client_batches(
        client,
        task,
        batch_size=config.client.batch_size,
        steps=steps,
        rng=numpy_rng(config.seed, "batches", round_number, client),
        device=bench.device,
        channels_last=bench.channels_last,
    )
    terms = [*_correction(bench, order, content), *_regularizer(bench, content)]
    counter = bench.counter if order["count-activations"] else None
    reply = RecordDict()
    try:
        with seeded_globals(config.seed, "dropout", round_number, client, device=bench.device):
            loss, accuracy = bench.trainer.train(batches, Plan(steps, order["lr"], terms, freezer, counter))
    finally:
        # Also after a failure, so that nothing reaches the next client.
        bench.model.zero_grad()
        if counter is not None:
            reply[messages.ACTIVATIONS] = encode(counter.take())

    reply[messages.ARRAYS] = encode(bench.model.state_dict())
    metrics = MetricRecord({messages.EXAMPLES: examples, "train_loss": loss, "online_accuracy": accuracy})
    if terms and isinstance(terms[0], ControlVariate):
        reply[messages.CLIENT_STATE] = encode(terms[0].variate())
    if order["score"]:
        score = scoring.barrier_score(bench, task)
        metrics["own_loss"], metrics["own_accuracy"] = score.loss, score.accuracy
    reply[messages.METRICS] = metrics
    return reply


def _received(bench: Workbench, content: RecordDict, key: str) -> State:
    return bench.like_weights(decode(content.array_records[key]) if key in content else None)


def _correction(bench: Workbench, order: dict[str, Any], content: RecordDict) -> list[Term]:
    match order.get("correction"):
        case "prox":
            return [Pull(order["proximal-mu"], bench.like_weights(bench.trainer.weights))]
        case "scaffold":
            variates = (_received(bench, content, key) for key in (messages.SERVER_STATE, messages.CLIENT_STATE))
            return [ControlVariate(*variates)]
        case "feddyn":
            slope = {name: -tensor for name, tensor in _received(bench, content, messages.CLIENT_STATE).items()}
            return [Linear(slope), Pull(order["feddyn-alpha"], bench.like_weights(bench.trainer.weights))]
    return []


def _regularizer(bench: Workbench, content: RecordDict) -> list[Term]:
    settings = bench.config.client
    if settings.regularizer == "none":
        return []
    strength, names = settings.regularizer_strength, select_layers(bench.trainer.weights, settings.regularizer_layers)
    if settings.regularizer == "l2":
        return [L2(strength, names)]
    initial = _received(bench, content, messages.INITIAL)
    chosen = {name: initial[name] for name in names}
    return [Pull(2 * strength, chosen) if settings.regularizer == "l2-init" else Wasserstein(strength, chosen)]
