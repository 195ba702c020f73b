"""Gossip: learning with no server, in which each node averages its model with its neighbours'."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedalign.clients.messages import State, retied
from fedalign.config import Config
from fedalign.config.uploads import FORGERIES
from fedalign.errors import InputError
from fedalign.fusion.matching.weights import WeightMatcher, inverse
from fedalign.neurons import Neurons, Permutations, permute
from fedalign.runs.experiment import Experiment
from fedalign.seeding import derive_seed
from fedalign.strategies.aggregators import Aggregator
from fedalign.strategies.fedavg import FedAvg
from fedalign.strategies.parts import CohortRequest, Protocol
from fedalign.strategies.protocols.conflicts import refuse_conflicts
from fedalign.strategies.updates import Round, ServerState, Update, contiguous_copy, difference, square_norms

if TYPE_CHECKING:
    from networkx import Graph


class Gossip(Protocol):
    """Each node trains its own model, and then takes Σⱼ Wᵢⱼ·wⱼ over itself and its neighbours, whatever their sizes.

    W holds Metropolis weights: 1 / (1 + max(dᵢ, dⱼ)) on an edge, and the rest for the node itself. A node that is not
    sampled, drops out or fails neither trains nor mixes, and its neighbours keep the share that it would have had.
    Entries that a mask freezes neither travel nor mix, except in round 1 of independent starts, when FedPFN's nodes
    share no values. The global model is the nodes' average, which no node sees.

    Args:
        graph: An undirected networkx graph whose nodes are the clients' numbers, with no loops.
        rescale: Scale each mixed matrix about its mean, back to the mean variance of its inputs (Tian et al.,
            arXiv 2404.04616). Averaging unrelated models shrinks their weights, and this undoes that.
        neurons: If given, each node weight-matches its neighbours' models to its own before it mixes them. Each node
            then keeps an order of its own, so the average and the distances from it are taken in node 0's order.
        seed: Seeds the matching.
    """

    has_own_models = True

    def __init__(self, graph: "Graph", rescale: bool = False, neurons: Neurons | None = None, seed: int = 0) -> None:
        self.graph, self.rescale, self.neurons, self.seed = graph, rescale, neurons, seed

    def check_run(self, experiment: Experiment, strategy: Any, resets: Any) -> None:
        refuse_conflicts(self, experiment.config, strategy, self._conflicts(experiment.config, strategy))

    def admit(self, state: ServerState, request: CohortRequest) -> CohortRequest:
        self._average = state.model
        return request

    def begin(self, current: Round) -> None:
        if current.polled:
            raise InputError("strategy.sampler polls clients with the global model, which no node has under gossip")
        self._round = current
        self._orders: dict[tuple[int, int], Permutations] = {}
        self._orders_to_first: dict[int, Permutations] = {}
        current.edges = sorted((min(edge), max(edge)) for edge in self.graph.subgraph(current.cohort).edges)

    def model_of(self, client: int) -> State:
        return self._read(client) if str(client) in self.memory else self._round.start

    def deliver(self, current: Round, updates: Iterator[Update]) -> Iterator[Update]:
        if "0" in self.memory and not all(torch.equal(current.start[name], one) for name, one in self._average.items()):
            raise InputError(
                f"`prepare` changed the global model in round {current.number}; under gossip no node has it"
            )
        # Every node mixes the models as they were trained, so those wait under numbers of their own.
        nodes, present = len(self.graph), set()
        for update in updates:
            self.memory[str(nodes + update.client)] = contiguous_copy(update.state)
            present.add(update.client)
        sizes, current.uploads, current.downloads = current.uploads, {}, {}
        last_shares: Mapping[int, float] = {}
        for node in range(nodes):
            if node in present:
                shares = self._shares(node, present)
                current.uploads[node] = sizes[node] * (len(shares) - 1)
                current.downloads[node] = sum(sizes[other] for other in shares if other != node)
                # On a complete graph every node mixes alike, so once is enough.
                if shares != last_shares or self.neurons:
                    mixed, last_shares = self._mix(current, node, shares), shares
                model = self._with_own_frozen(current, node, mixed)
                self.memory[str(node)] = model
            elif str(node) in self.memory:
                model = self._read(node)
            else:
                self.memory[str(node)] = model = contiguous_copy(current.start)
            yield current.update_by(node, 1, difference(self._in_common_order(node, model), current.start))
        for node in present:
            del self.memory[str(nodes + node)]

    def round_metrics(self, current: Round, model: State) -> dict[str, Any]:
        models = (self._in_common_order(node, self.model_of(node)) for node in self.graph)
        offsets = ([own[name] - model[name] for name in current.parameters] for own in models)
        return {"node_distance": fmean(sum(square_norms(offset)) ** 0.5 for offset in offsets)}

    def _in_common_order(self, node: int, model: State) -> State:
        """The `model` that `node` holds, with its neurons matched to node 0's if each node has an order of its own."""
        if not self.neurons or node == 0:
            return model
        if node not in self._orders_to_first:
            found = WeightMatcher(self.neurons, self.model_of(0)).match(model, derive_seed(self.seed, "average", node))
            self._orders_to_first[node] = found.permutations
        return contiguous_copy(permute(model, self.neurons, self._orders_to_first[node]))

    def _shares(self, node: int, present: set[int]) -> dict[int, float]:
        """The row of W for `node`, among the nodes that are `present`."""
        neighbours, degree = self.graph[node], len(self.graph[node])
        shares = {other: 1 / (1 + max(degree, len(self.graph[other]))) for other in neighbours if other in present}
        # Summed in this way, the rest is exactly a neighbour's share on a regular graph.
        even = 1 / (1 + degree)
        shares[node] = even + sum(even - shares.get(other, 0.0) for other in sorted(neighbours))
        return dict(sorted(shares.items()))

    def _mix(self, current: Round, node: int, shares: Mapping[int, float]) -> State:
        models = self._trained(current, node, shares)
        matrices = [name for name in current.parameters if current.start[name].ndim > 1]
        free = {name: ~current.frozen[name] if name in current.frozen else None for name in matrices}
        rescaled = matrices if self.rescale and len(shares) > 1 else []
        first: State = {}
        total: dict[str, Any] = dict.fromkeys(current.start, 0)
        variances: dict[str, Any] = dict.fromkeys(rescaled, 0)
        for share, model in zip(shares.values(), models, strict=True):
            # Summing offsets from one model leaves an entry on which all agree exactly as it is.
            first = first or model
            for name, offset in difference(model, first).items():
                total[name] = total[name] + share * offset
            for name in rescaled:
                variances[name] = variances[name] + _moments(model[name], free[name])[1] / len(shares)
        mixed = {name: first[name] + offset for name, offset in total.items()}
        for name in rescaled:
            mean, variance = _moments(mixed[name], free[name])
            scaled = mean + (mixed[name] - mean) * (variances[name] / variance).sqrt()
            mixed[name] = torch.where(variance > 0, scaled, mixed[name])
        return retied(current.typed(mixed), current.setup.tied)

    def _trained(self, current: Round, node: int, others: Mapping[int, float]) -> Iterator[State]:
        """The trained models of `others`, one at a time, and as `node` mixes them."""
        nodes = len(self.graph)
        matcher = self.neurons and WeightMatcher(self.neurons, self._read(nodes + node))
        for other in others:
            model = self._read(nodes + other)
            if self.neurons and matcher and other != node:
                # An edge is matched once, and its second node takes the inverse.
                if (orders := self._orders.pop((node, other), None)) is None:
                    seed = derive_seed(self.seed, "gossip", current.number, node, other)
                    orders = matcher.match(model, seed).permutations
                    self._orders[other, node] = inverse(orders)
                model = contiguous_copy(permute(model, self.neurons, orders))
            yield model

    def _with_own_frozen(self, current: Round, node: int, mixed: State) -> State:
        if not current.frozen:
            return mixed
        own = self._read(len(self.graph) + node)
        restored = {name: torch.where(frozen, own[name], mixed[name]) for name, frozen in current.frozen.items()}
        return retied(mixed | contiguous_copy(restored), current.setup.tied)

    def _read(self, number: int) -> State:
        """The model stored under `number`. A file keeps neither the tensors' order nor their device."""
        stored, like = self.memory[str(number)], self._round.start
        if list(stored) == list(like) and all(stored[name].device == like[name].device for name in like):
            return stored
        return {name: stored[name].to(tensor.device) for name, tensor in like.items()}

    def _conflicts(self, config: Config, strategy: Any) -> Iterator[str]:
        if type(strategy.aggregator) is not Aggregator or type(strategy).aggregate_train is not FedAvg.aggregate_train:
            yield 'there is no server to aggregate; strategy.aggregator may be only "mean" or "matched"'
        freezes = any(half.method.overrides("frozen_weights") for half in strategy.local_methods)
        if self.neurons and (type(strategy).mask is not FedAvg.mask or freezes):
            yield f'"matched" would move a neighbour\'s frozen entries, which {config.strategy.name} does not send'
        if config.upload.name != "none":
            yield f'upload.name = "{config.upload.name}" sends a delta from a start that the neighbours do not have'
        if config.attack.name in FORGERIES and config.attack.share:
            yield f'attack.name = "{config.attack.name}" forges a delta from a global model, which no node has'
        if config.eval.ema is not None:
            yield "eval.ema averages global models, which no node has"
        if strategy.fraction_evaluate:
            yield "the strategy's fraction_evaluate sends clients the global model, which no node has"
        if config.client.independent_init and (strategy.fraction < 1 or strategy.dropout):
            yield "client.independent_init needs every node in round 1; unset strategy.fraction and strategy.dropout"


def _moments(matrix: Tensor, free: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the `free` entries of `matrix`."""
    weights = torch.ones_like(matrix) if free is None else free.contiguous().to(matrix.dtype)
    mean = (matrix * weights).sum() / weights.sum()
    return mean, ((matrix - mean).square() * weights).sum() / weights.sum()
