"""A local method with a half on the server: it pulls each client towards the last round's mean prediction by class.

In this folder:

    fedalign run quickstart --set local.name=my_prototypes:Prototypes
"""

import torch

from fedalign.methods import LocalMethod, Outputs


class Prototypes(LocalMethod):
    capturable = True

    def begin(self, client):
        zeros = torch.zeros_like(client.class_counts).diag()
        return {"targets": client.received.get("means", zeros), "on": float(client.round > 1), "sums": zeros}

    def loss(self, step, loss):
        classes = torch.zeros_like(step.logits).scatter_(1, step.labels[:, None], 1)
        step.context["sums"] += classes.T @ step.logits.detach().softmax(1)
        distance = (step.logits.softmax(1) - classes @ step.context["targets"]).square().sum(1).mean()
        return loss + step.context["on"] * distance

    def end(self, client):
        return Outputs(send={"sums": client.context["sums"]})

    def collect(self, server, reply):
        server.state["sums"] = server.state.get("sums", 0) + reply.sent["sums"]

    def broadcast(self, server):
        if "sums" in server.state:
            sums = server.state.pop("sums")
            return {"means": sums / sums.sum(1, keepdim=True).clamp(min=1)}
