"""SCAFFOLD (Karimireddy et al., arXiv 1910.06378)."""

import torch

from fedalign.training.hooks import ClientContext, LocalMethod, Outputs, Reply, ServerContext, State
from fedalign.training.needs import Needs
from fedalign.training.step import Step


class Scaffold(LocalMethod):
    """Adds c − cᵢ to each gradient, where c is the weighted mean of every client's control variate cᵢ.

    The new cᵢ is each entry's mean gradient over the steps in which it trained, before this correction.
    The paper's cheaper formula, from the weights' delta, is wrong under momentum or a mask. Variates start at zero,
    and an entry that is frozen for a whole round keeps them. c weights all clients by their examples: under a stream,
    those of the first task. With momentum and strong skew it can diverge; set `client.clip`, or no momentum.
    """

    capturable = True
    needs = Needs()
    sends_updates = True

    def begin(self, client: ClientContext) -> dict[str, State]:
        zeros = {name: torch.zeros_like(weight) for name, weight in client.weights.items()}
        server, own = zeros | client.received, client.state or zeros
        return {"correction": {name: server[name] - own[name] for name in zeros}, "phase_sum": zeros}

    def gradients(self, step: Step) -> None:
        for name, gradient in step.gradients.items():
            step.context["phase_sum"][name].add_(gradient)
            gradient.add_(step.context["correction"][name])

    def end_phase(self, client: ClientContext, steps: int) -> None:
        sums, counts = client.context.setdefault("sums", {}), client.context.setdefault("counts", {})
        for name, phase_sum in client.context["phase_sum"].items():
            free = client.free[name] if name in client.free else phase_sum.new_ones(())
            sums[name] = sums.get(name, 0) + phase_sum * free
            counts[name] = counts.get(name, 0) + steps * free
            phase_sum.zero_()

    def end(self, client: ClientContext) -> Outputs:
        sums, counts = client.context["sums"], client.context["counts"]
        means = {name: total / counts[name] for name, total in sums.items()}
        return Outputs(send={name: means[name].where(counts[name] > 0, client.state.get(name, 0.0)) for name in sums})

    def broadcast(self, server: ServerContext) -> State:
        return server.state

    def collect(self, server: ServerContext, reply: Reply) -> None:
        for name, variate in reply.sent.items():
            if name not in server.state:
                server.state[name] = torch.zeros_like(variate)
            server.state[name].add_(variate - reply.state.get(name, 0.0), alpha=reply.share)
            reply.state[name] = variate.clone()
