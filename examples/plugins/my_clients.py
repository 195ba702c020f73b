"""Clients that take unequal steps, one of which flips its labels, and a method that weights each delta by its steps.

In this folder:

    fedalign run quickstart --set 'local.name=[my_clients:Uneven,my_clients:PerStep]' --set client.momentum=0
"""

import torch

from fedalign.methods import LocalMethod


class Uneven(LocalMethod):
    capturable = True

    def configure(self, server, task):
        task.steps = 1 + task.client % 3
        task.config["flips"] = task.client == 0

    def begin(self, client):
        return {"flips": client.config["flips"], "last": len(client.class_counts) - 1}

    def batch(self, step, inputs, labels):
        return inputs, torch.where(step.context["flips"], step.context["last"] - labels, labels)


class PerStep(LocalMethod):
    capturable = True

    def collect(self, server, reply):
        server.state["steps"] = server.state.get("steps", 0) + torch.tensor(reply.weight * reply.steps)
        for name, delta in reply.delta.items():
            server.state[name] = server.state.get(name, 0) + reply.weight * delta / reply.steps

    def finish(self, server, weights):
        steps = server.state.pop("steps")
        return weights | {name: start + steps * server.state.pop(name) for name, start in server.weights.items()}
