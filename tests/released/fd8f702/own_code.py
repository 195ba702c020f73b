"""A user's code, written for release fd8f702. Recorded runs hold its digest, so only its comments may change."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from fedalign.masks import Mask
from fedalign.methods import LocalMethod, Outputs
from fedalign.seeding import torch_rng
from fedalign.strategies import Aggregator, FedAvg, FedPFN
from fedalign.training import Objective


def patterns():
    """Images of three classes, made without floating point so that every machine gets the same."""

    def split(start, count):
        rows, pixels = torch.arange(start, start + count)[:, None], torch.arange(16)
        images = 100 * ((pixels + rows) % 3 == 0) + (rows * rows + 5 * pixels) * (pixels + 7) % 151
        return TensorDataset(images.to(torch.uint8).view(-1, 1, 4, 4), rows[:, 0] % 3)

    return split(0, 60), split(60, 30)


def pairs():
    """Pairs of sentences as a tokeniser gives them when its padding is its end token, 1."""

    def example(at):
        ids = [0, 2 + at % 3, 1, *[5 + at % 2] * (1 + at % 3), 1]
        padding = 8 - len(ids)
        return {
            "input_ids": ids + [1] * padding,
            "attention_mask": [1] * len(ids) + [0] * padding,
            "token_type_ids": [0] * 3 + [1] * 5,
            "label": at % 2,
        }

    return [example(at) for at in range(24)], [example(at) for at in range(24, 36)]


class Smoothed(Objective):
    def loss(self, logits, labels, reduction="mean"):
        return cross_entropy(logits, labels, reduction=reduction, label_smoothing=0.1)


def smoothed(num_classes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 6), nn.ReLU(), nn.Linear(6, num_classes))
    model.objective = Smoothed()
    return model


def frozen_body(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 6).requires_grad_(False), nn.ReLU(), nn.Linear(6, num_classes))


class EveryHook(LocalMethod):
    """Each hook, and most of what the manual says that it is given, has a part in the result."""

    needs_initial_weights = True

    def __init__(self, pull=0.1):
        self.pull = pull

    def setup(self, model, inputs):
        self.last = list(dict(model.named_parameters()))[-1]

    def prepare(self, server, weights):
        return weights | {self.last: 0.9 * weights[self.last]}

    def broadcast(self, server):
        return {"drift": server.state.get("drift", torch.zeros_like(server.weights[self.last]))}

    def begin(self, client):
        [(inputs, _)] = client.batches(1)
        visits = client.state.get("visits", torch.zeros(()))
        return {
            "shift": (client.class_counts + 1).log() * client.lr + client.received["drift"] * inputs.mean(),
            "anchor": client.initial_weights[self.last] * (visits + client.id) / (client.steps + client.round),
            "seen": torch.zeros(()),
        }

    def logits(self, step, logits):
        return logits + step.context["shift"]

    def loss(self, step, loss):
        step.context["seen"] += step.index * step.lr
        teacher = step.forward(weights=step.global_weights, training=False)
        return loss + self.pull * (step.logits - teacher.detach()).square().mean()

    def gradients(self, step):
        noise = torch.rand(step.weights[self.last].shape, generator=step.generator)
        step.gradients[self.last] += self.pull * noise * (step.weights[self.last] - step.context["anchor"])

    def end_phase(self, client, steps):
        client.context["seen"] += steps / client.examples

    def end(self, client):
        visits = client.state.get("visits", torch.zeros(())) + 1
        return Outputs(keep={"visits": visits}, send={"seen": client.context["seen"].clone()})

    def collect(self, server, reply):
        change = reply.share * reply.sent["seen"] * reply.delta[self.last]
        server.state["drift"] = server.state.get("drift", 0) + change
        reply.state["visits"] = reply.state["visits"] + reply.examples / 100

    def finish(self, server, weights):
        return weights | {self.last: weights[self.last] + server.state["drift"] / server.round}


class Unweighted(Aggregator):
    def begin(self, current):
        self.total = {}
        return {}

    def add(self, update):
        for name, change in update.change.items():
            self.total[name] = self.total.get(name, 0) + change

    def finish(self, current):
        last = self.memory.get("momentum", {})
        step = {name: total / current.accepted + 0.5 * last.get(name, 0) for name, total in self.total.items()}
        self.memory["momentum"] = step
        return current.moved_by(step)


class NeuronMask(Mask):
    def frozen(self, tensors):
        frozen = {}
        for name, tensor in tensors.items():
            draws = torch.rand(len(tensor), generator=torch_rng(self.seed, name.rpartition(".")[0]))
            frozen[name] = (draws < self.ratio).view(-1, *[1] * (tensor.dim() - 1))
        return frozen


class ByNeuron(FedPFN):
    def mask(self, server_round):
        return NeuronMask(super().mask(server_round).seed, self.mask_ratio)


class Thawing(FedPFN):
    def __init__(self, decay=0.9, **options):
        self.decay = decay
        super().__init__(**options)

    def mask(self, server_round):
        return replace(super().mask(server_round), ratio=self.mask_ratio * self.decay ** (server_round - 1))

    def prepare(self, state):
        return {name: 0.99 * tensor for name, tensor in super().prepare(state).items()}


class Editing(FedAvg):
    """Edits the config before the messages are made, and each message afterwards."""

    def configure_train(self, server_round, arrays, config, grid):
        config["proximal-mu"] = 0.1 * server_round
        messages = list(super().configure_train(server_round, arrays, config, grid))
        for at, message in enumerate(messages):
            message.content["config"]["lr"] = 0.02 * (1 + at)
        return messages


def clip(step, limit):
    for name, tensor in step.state.items():
        if name.endswith("weight"):
            tensor.clamp_(-limit, limit)
