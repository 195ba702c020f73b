"""FedBuff, FedAsync and gossip as one would first write them, from their definitions. They share only the data."""

import copy
import math

import networkx as nx
import numpy as np
import torch

from fedalign.masks import Mask
from fedalign.runs.experiment import Experiment
from fedalign.seeding import derive_seed, numpy_rng
from tests.strategies.plain_loop import train


def trained(experiment, start, number, client):
    """The model of `client` after round `number` from `start`, and the entries that it held still."""
    config, model = experiment.config, experiment.seeded_model()
    model.load_state_dict(start)
    zeros = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    ratio = config.strategy.mask_ratio if config.strategy.name == "fedpfn" else 0
    frozen = Mask(derive_seed(config.seed, "mask", number - 1), ratio).frozen(zeros)
    train(model, experiment, number, client, frozen, zeros, zeros, zeros, None, None, None)
    return copy.deepcopy(model.state_dict()), frozen


def plain_asynchronous(config):
    """The last model, and for each step its time and the staleness of its updates."""
    experiment, protocol = Experiment(config), config.protocol
    model, sizes = experiment.seeded_model().state_dict(), experiment.federation.client_sizes(0).tolist()
    slowness = np.exp(numpy_rng(config.seed, "slowness").standard_normal(len(sizes)))
    now, at_work, log = 0.0, {}, []
    for number in range(1, config.rounds + 1):
        idle = [client for client in range(len(sizes)) if client not in at_work]
        wanted = round(config.strategy.fraction * len(sizes)) - len(at_work)
        for client in numpy_rng(config.seed, "cohort", number).choice(idle, wanted, replace=False).tolist():
            seconds = config.client.epochs * sizes[client] * 0.01 * slowness[client]
            at_work[client] = (now + seconds, number, model, *trained(experiment, model, number, client))
        first = sorted(at_work, key=lambda client: at_work[client][0])
        arrived = {one: at_work.pop(one) for one in first[: protocol.buffer if protocol.name == "fedbuff" else 1]}
        new = dict(model)
        for client, (_, began, start, end, _) in arrived.items():
            discount = 1 / math.sqrt(1 + number - began)
            for name in model:
                if protocol.name == "fedbuff":
                    share = sizes[client] / sum(sizes[one] for one in arrived)
                    new[name] = new[name] + share * discount * (end[name] - start[name])
                else:
                    new[name] = (1 - 0.6 * discount) * model[name] + 0.6 * discount * end[name]
        held = {name: torch.stack([turn[4][name] for turn in arrived.values()]).all(0) for name in model}
        model = {name: torch.where(held[name], model[name], new[name]) for name in model}
        now = max(turn[0] for turn in arrived.values())
        log.append((now, [number - turn[1] for turn in arrived.values()]))
    return model, log


def plain_gossip(config, graph, present=None):
    """Every node's last model. `present(number)` gives the nodes that take part in a round."""
    experiment = Experiment(config)
    own = config.client.independent_init
    models = [experiment.seeded_model(*(("client", node) if own else ())).state_dict() for node in sorted(graph)]
    for number in range(1, config.rounds + 1):
        nodes = present(number) if present else sorted(graph)
        weights = np.zeros((len(graph), len(graph)))
        for one, other in nx.subgraph(graph, nodes).edges:
            weights[one, other] = weights[other, one] = 1 / (1 + max(graph.degree[one], graph.degree[other]))
        weights += np.diag(1 - weights.sum(1))
        for node in nodes:
            models[node], frozen = trained(experiment, models[node], number, node)
        old, models = models, [dict(model) for model in models]
        for node in nodes:
            for name, tensor in old[node].items():
                free = ~frozen[name] | (own and number == 1)
                mixed = sum(share * model[name] for share, model in zip(weights[node].tolist(), old, strict=True))
                if config.protocol.rescale and tensor.ndim > 1:
                    wanted = np.mean([old[other][name][free].var().item() for other in weights[node].nonzero()[0]])
                    mixed = (mixed - mixed[free].mean()) * (wanted / mixed[free].var()).sqrt() + mixed[free].mean()
                models[node][name] = torch.where(free, mixed, tensor)
    return models
