"""Federated learning as one would first write it, from the methods' definitions. It shares only data and masks."""

import copy
import math

import torch
from torch.nn.functional import cross_entropy

from fedalign.masks import Mask
from fedalign.runs.experiment import Experiment
from fedalign.seeding import derive_seed, numpy_rng


def plain_federation(config, backward=None, rate=None, start=None, rounds=None):
    """`backward(model, server, inputs, labels, counts, free)` sets the gradients; `rate(round)` is the rate."""
    experiment = Experiment(config)
    server = experiment.seeded_model()
    server.load_state_dict(start or server.state_dict())
    first = {name: weight.detach().clone() for name, weight in server.named_parameters()}
    sizes = experiment.federation.client_sizes(0).tolist()
    shares = [size / sum(sizes) for size in sizes]
    kept = [{name: torch.zeros_like(weight) for name, weight in first.items()} for _ in sizes]
    alpha = config.local.feddyn.alpha

    for number in rounds or range(1, config.rounds + 1):
        rng = numpy_rng(config.seed, "cohort", number)
        cohort = rng.choice(len(sizes), round(len(sizes) * config.strategy.fraction), replace=False).tolist()
        frozen = Mask(derive_seed(config.seed, "mask", number - 1), config.strategy.mask_ratio).frozen(first)
        everyones = weighted_mean(kept, shares)
        models = []
        for client in cohort:
            models.append(copy.deepcopy(server))
            train(
                models[-1], experiment, number, client, frozen, first, kept[client], everyones, server, backward, rate
            )
        mean = weighted_mean([model.state_dict() for model in models], [sizes[client] for client in cohort])
        if "feddyn" in config.methods:
            for name, state in weighted_mean(kept, shares).items():
                held = frozen[name] & (config.strategy.name == "fedpfn")
                mean[name] = torch.where(held, mean[name], mean[name] - state / alpha)
        server.load_state_dict(mean)
    return server.state_dict()


def weighted_mean(states, weights):
    pairs = list(zip(states, weights, strict=True))
    means = {name: sum(state[name].double() * weight for state, weight in pairs) / sum(weights) for name in states[0]}
    return {name: mean.float() if states[0][name].is_floating_point() else mean.round() for name, mean in means.items()}


def train(model, experiment, number, client, frozen, first, own, everyones, server, backward, rate):
    config, federation = experiment.config, experiment.federation
    local, strategy = config.client, config.strategy
    steps = local.steps or local.epochs * math.ceil(federation.client_sizes(0)[client] / local.batch_size)
    rng = numpy_rng(config.seed, "batches", number, client)
    batches = federation.client_batches(
        client, 0, batch_size=local.batch_size, steps=steps, rng=rng, device=torch.device("cpu"), channels_last=False
    )
    weights = dict(model.named_parameters())
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    sums, counts = ({name: torch.zeros_like(weight) for name, weight in weights.items()} for _ in range(2))
    held = {name: mask & (strategy.name in ("fedpfn", "fedpnu")) for name, mask in frozen.items()}
    lr = rate(number) if rate else local.lr * local.lr_decay ** (number - 1)
    optimizer = fresh_optimizer(model, local, lr)

    for step, (inputs, labels) in enumerate(batches):
        if strategy.name == "fedpnu" and step == math.ceil(steps / 2):
            held = {name: ~mask for name, mask in held.items()}
            optimizer = fresh_optimizer(model, local, lr)
        optimizer.zero_grad()
        if backward:
            free = {name: ~mask for name, mask in held.items()}
            backward(model, server, inputs, labels, torch.tensor(federation.class_counts(0)[client]), free)
        else:
            cross_entropy(model(inputs), labels).backward()
        for name, weight in weights.items():
            sums[name] += weight.grad * ~held[name]
            counts[name] += ~held[name]
            penalty(config, weight, start[name], first[name], own[name], everyones[name]).backward()
        if local.clip:
            norm = math.sqrt(sum(weight.grad[~held[name]].square().sum() for name, weight in weights.items()))
            for weight in weights.values():
                weight.grad *= min(1, local.clip / (norm + 1e-6))
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        optimizer.step()
        for name, weight in weights.items():
            weight.data[held[name]] = before[name][held[name]]

    for name, weight in weights.items():
        if "scaffold" in config.methods:
            own[name] = torch.where(counts[name] > 0, sums[name] / counts[name], own[name])
        if "feddyn" in config.methods:
            own[name] = own[name] - config.local.feddyn.alpha * (weight.detach() - start[name])


def fresh_optimizer(model, local, lr):
    common = {"lr": lr, "weight_decay": local.weight_decay}
    if local.optimizer == "torch.optim:RMSprop":
        return torch.optim.RMSprop(model.parameters(), momentum=local.momentum, **common, **local.optimizer_args)
    if local.optimizer == "adamw":
        return torch.optim.AdamW(model.parameters(), **common)
    if local.optimizer == "adam":
        return torch.optim.Adam(model.parameters(), **common)
    return torch.optim.SGD(model.parameters(), momentum=local.momentum, **common)


def penalty(config, weight, start, first, own, everyones):
    local, drift = config.local, (weight - start).square().sum()
    ranked = weight.flatten().sort().values - first.flatten().sort().values
    terms = {
        "fedprox": local.fedprox.mu / 2 * drift,
        "scaffold": ((everyones - own) * weight).sum(),
        "feddyn": local.feddyn.alpha / 2 * drift - (own * weight).sum(),
        "l2": local.l2.strength * weight.square().sum(),
        "l2-init": local.l2_init.strength * (weight - first).square().sum(),
        "wasserstein": local.wasserstein.strength * ranked.square().sum(),
    }
    return sum((terms[name] for name in config.methods if name in terms), 0 * drift)
