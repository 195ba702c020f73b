"""Local methods as a user would write them."""

import os
from pathlib import Path

import torch
from torch.nn.functional import kl_div

from fedalign.methods import LocalMethod, Outputs


class Shift(LocalMethod):
    def __init__(self, tau=1.0):
        self.tau = tau

    def begin(self, client):
        return {"shift": self.tau * (client.class_counts + 1).log()}

    def logits(self, step, logits):
        return logits + step.context["shift"]


class CapturedShift(Shift):
    capturable = True


class Distil(LocalMethod):
    """A second forward pass, through the global model."""

    capturable = True

    def loss(self, step, loss):
        with torch.no_grad():
            teacher = step.forward(weights=step.global_weights, training=False)
        return loss + kl_div(step.logits.log_softmax(1), teacher.softmax(1), reduction="batchmean")


class Sharpness(LocalMethod):
    """A second backward pass, from weights moved up the gradient."""

    capturable = True

    def __init__(self, rho=0.1):
        self.rho = rho

    def gradients(self, step):
        norm = torch.stack([gradient.norm() for gradient in step.gradients.values()]).norm()
        before = {name: step.weights[name].clone() for name in step.gradients}
        for name, gradient in step.gradients.items():
            step.weights[name].add_(self.rho * gradient / norm)
        step.gradients.update(step.compute_gradients())
        for name, weight in before.items():
            step.weights[name].copy_(weight)


class Remembering(LocalMethod):
    """Every other hook: noise that fades by the step, a state for each client, and a half on the server."""

    capturable = True

    def begin(self, client):
        zeros = {name: torch.zeros_like(weight) for name, weight in client.weights.items()}
        own = {name: client.state.get(name, 0) + client.received.get(name, 0) + zeros[name] for name in zeros}
        return {"drift": own, "seen": torch.zeros(())}

    def gradients(self, step):
        step.context["seen"] += len(step.labels)
        for name, gradient in step.gradients.items():
            noise = torch.randn(gradient.shape, generator=step.generator, device=gradient.device)
            gradient += step.context["drift"][name] + step.lr * noise / (1 + step.index)

    def end(self, client):
        delta = {name: weight - client.global_weights[name] for name, weight in client.weights.items()}
        return Outputs(keep=delta, send={"seen": client.context["seen"]})

    def broadcast(self, server):
        return {name: tensor for name, tensor in server.state.items() if name != "seen"}

    def collect(self, server, reply):
        server.state["seen"] = server.state.get("seen", 0) + reply.sent["seen"]
        for name, delta in reply.delta.items():
            server.state[name] = server.state.get(name, 0) + 0.1 * reply.share * delta

    def finish(self, server, weights):
        return weights | {name: weights[name] + 0.1 * server.state[name] for name in server.weights}


class Slow(LocalMethod):
    """Clients differ in their steps and rate, all see dimmer images, and client 1 flips its labels."""

    capturable = True

    def configure(self, server, task):
        task.steps = 1 + task.client % 3
        task.lr *= 1 + task.client / 4
        task.config["lies"] = task.client == 1

    def begin(self, client):
        return {"lies": client.config["lies"]}

    def batch(self, step, inputs, labels):
        return 0.9 * inputs, torch.where(step.context["lies"], 2 - labels, labels)


class Mixup(LocalMethod):
    capturable = True

    def batch(self, step, inputs, labels):
        shares = (labels[:, None] == torch.arange(3, device=labels.device)).float()
        return 0.7 * inputs + 0.3 * inputs.flip(0), 0.7 * shares + 0.3 * shares.flip(0)


class NearGlobalFeatures(LocalMethod):
    capturable = True

    def loss(self, step, loss):
        with torch.no_grad():
            target = step.forward(weights=step.global_weights, training=False, features=True)
        return loss + 5 * (step.features - target).square().mean()


class Nova(LocalMethod):
    """FedNova for plain SGD: the mean of the deltas per step, times the mean number of steps."""

    capturable = True

    def collect(self, server, reply):
        server.state["steps"] = server.state.get("steps", 0) + torch.tensor(reply.weight * reply.steps)
        for name, delta in reply.delta.items():
            server.state[name] = server.state.get(name, 0) + reply.weight * delta / reply.steps

    def finish(self, server, weights):
        steps = server.state.pop("steps")
        return weights | {name: start + steps * server.state.pop(name) for name, start in server.weights.items()}


class FailsInRoundTwo(LocalMethod):
    def begin(self, client):
        if client.round == 2:
            raise ValueError("a fault in the method")


class NotesItsCards(LocalMethod):
    def begin(self, client):
        if "TOY_CARDS" in os.environ:
            import ray

            Path(os.environ["TOY_CARDS"]).write_text(str(ray.get_gpu_ids()))


def paths(*names, then=()):
    return {"local.name": [*(f"{__name__}:{name}" for name in names), *then]}
