"""Gossip against a plain loop, and against the cases in which it is something simpler."""

from statistics import fmean

import networkx as nx
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedalign.config.protocol import ProtocolSettings
from fedalign.errors import InputError
from fedalign.neurons import permute, trace
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies import Gossip, Round
from fedalign.strategies.protocols.graphs import configured_graph
from fedalign.strategies.updates import difference
from tests import toys
from tests.protocols.plain_loops import plain_gossip

# A triangle with a tail, so that the degrees differ.
EDGES = [[0, 1], [1, 2], [2, 0], [2, 3], [3, 4]]
GOSSIP = {"protocol.name": "gossip", "protocol.graph": EDGES, "partition.clients": 5}


def node_models(result):
    stored = read_checkpoint(result.path / "checkpoint.safetensors").under("protocol")
    return [stored[str(node)] for node in range(len(stored))]


def average(models):
    return {name: torch.stack([model[name] for model in models]).mean(0) for name in models[0]}


@pytest.mark.parametrize(
    "settings",
    [
        {"client.independent_init": True},
        {"client.independent_init": True, "protocol.rescale": True},
        {"strategy.name": "fedpfn", "protocol.rescale": True},
        {"strategy.fraction": 0.6},
    ],
    ids=str,
)
def test_the_nodes_models_are_a_plain_loops(tmp_path, settings):
    def present(number):
        count = round(5 * settings.get("strategy.fraction", 1))
        return numpy_rng(0, "cohort", number).choice(5, count, replace=False).tolist()

    result = toys.run(tmp_path, GOSSIP, settings)
    models = plain_gossip(toys.config(GOSSIP, settings), nx.Graph(map(tuple, EDGES)), present)
    torch.testing.assert_close(node_models(result), models)
    torch.testing.assert_close(toys.weights(result), mean := average(models))
    offsets = [torch.cat([(model[name] - mean[name]).flatten() for name in mean]) for model in models]
    assert result.metrics[-1]["node_distance"] == pytest.approx(
        torch.stack(offsets).norm(dim=1).mean().item(), rel=1e-4
    )


def test_the_nodes_own_models_are_scored_and_paths_join_neighbours(tmp_path):
    settings = {"client.independent_init": True, "strategy.name": "fedpfn", "barrier.every": 3, "barrier.pairs": 10}
    result, experiment = toys.run(tmp_path, GOSSIP, settings), Experiment(toys.config(GOSSIP, settings))
    [(inputs, labels)], model = experiment.federation.batches("test", 0, 60), experiment.seeded_model()

    def loss(state):
        return cross_entropy(torch.func.functional_call(model, state, inputs), labels).item()

    line, models = result.metrics[-1], node_models(result)
    torch.testing.assert_close(models, plain_gossip(experiment.config, nx.Graph(map(tuple, EDGES))))
    assert (line["loss"], line["average_loss"]) == pytest.approx((fmean(map(loss, models)), loss(average(models))))
    pairs = [curve["clients"] for curve in line["barrier"]["curves"] if curve["kind"] == "pair"]
    assert sorted(pairs) == sorted(map(sorted, EDGES))


def test_a_complete_graph_is_unweighted_fedavg(tmp_path):
    equal = {"partition.name": "iid", "model.name": "tests.toys:normalised_convnet"}
    result = toys.run(tmp_path / "gossip", equal, {"protocol.name": "gossip", "protocol.graph": "complete"})
    torch.testing.assert_close(toys.weights(result), toys.weights(toys.run(tmp_path / "fedavg", equal)))
    assert result.metrics[-1]["node_distance"] < 1e-5


def test_mixing_keeps_the_mean_whatever_the_nodes_sizes(tmp_path):
    result = toys.run(tmp_path, GOSSIP, {"output.keep_clients": True})
    torch.testing.assert_close(average(node_models(result)), average(list(toys.client_weights(result).values())))


def test_matched_mixing_leaves_each_node_its_own_order_of_one_function():
    experiment = Experiment(toys.config())
    model = experiment.seeded_model()
    first, neurons = model.state_dict(), trace(model, experiment.example_inputs())
    rng = torch.Generator().manual_seed(0)
    orders = [{group.name: torch.randperm(group.size, generator=rng) for group in neurons.free} for _ in range(4)]
    models = [permute(first, neurons, order) for order in orders]
    gossip, current = Gossip(nx.cycle_graph(4), neurons=neurons), Round(1, first, list(first), [0, 1, 2, 3], [])
    current.uploads = dict.fromkeys(current.cohort, 1)
    gossip.begin(current)
    trained = (current.update_by(node, 1, difference(models[node], first)) for node in range(4))
    # What goes into the average is that function in node 0's order, from every node.
    torch.testing.assert_close([update.state for update in gossip.deliver(current, trained)], [dict(models[0])] * 4)
    assert gossip.round_metrics(current, models[0])["node_distance"] < 1e-5
    torch.testing.assert_close([gossip.model_of(node) for node in range(4)], models)


def test_the_matched_aggregator_asks_for_matched_mixing(tmp_path):
    settings = GOSSIP | {"client.independent_init": True, "rounds": 1}
    plain = node_models(toys.run(tmp_path / "plain", settings))
    result = toys.run(tmp_path / "matched", settings, {"strategy.aggregator": "matched"})
    matched = node_models(result)
    # Units that are alike cancel less, in each node's model and in the nodes' average.
    assert toys.weights(result)["fc2.weight"].norm() > 1.1 * average(matched)["fc2.weight"].norm()
    assert all(
        one["fc2.weight"].norm() > 1.1 * other["fc2.weight"].norm() for one, other in zip(matched, plain, strict=True)
    )


def edges_of(clients=4, seed=0, **settings):
    return sorted(map(sorted, configured_graph(ProtocolSettings(**settings), clients, seed).edges))


def test_a_graph_comes_from_a_name_a_generator_or_a_list():
    assert edges_of(graph="Ring") == [[0, 1], [0, 3], [1, 2], [2, 3]]
    assert edges_of(clients=1) == []
    assert edges_of(graph="networkx:grid_2d_graph", graph_args={"m": 2, "n": 2}) == [[0, 1], [0, 2], [1, 3], [2, 3]]
    assert edges_of(graph=[[3, 0], [0, 3], [1, 1], [0, 1], [2, 1]]) == [[0, 1], [0, 3], [1, 2]]
    regular = {"clients": 12, "graph": "networkx:random_regular_graph", "graph_args": {"d": 3}}
    assert edges_of(**regular) == edges_of(**regular) != edges_of(seed=1, **regular)


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2\n2 3",
        "\ufeffsource,target\r\n0,1\r\n1.0, 2.0\r\n2,3\r\n,\r\n",
        "# a path\n0 1 {}\n\n1\t2 {}\n2;3 # last\n",
    ],
)
def test_a_file_of_edges_is_read_as_users_write_it(tmp_path, text):
    (tmp_path / "edges").write_bytes(text.encode())
    assert edges_of(graph_file=str(tmp_path / "edges")) == [[0, 1], [1, 2], [2, 3]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"graph": [[0, 1], [2, 3]]}, "not connected, since no path leads from node 0 to node 2"),
        ({"graph": [[1, 2], [2, 3], [3, 4]]}, "client 0 has no edge"),
        ({"graph": [[0, 1], [1, 2], [2, 3], [3, 4]]}, "there is no client 4"),
        ({"graph": "networkx:star_graph"}, "gives 5 nodes, and the run has 4 clients"),
        ({"graph": "networkx:gn_graph"}, "should give an undirected networkx graph"),
        ({"graph": "networkx:random_regular_graph"}, "made no graph"),
        ({"graph_file": "0 1\n1 2 0.5\n"}, "line 2, should be two clients' numbers and no weight"),
        ({"graph_file": "NaN,1\n0,1\n"}, "line 1, should be two clients' numbers"),
        ({"graph_file": "a b\nb c\n"}, "holds no edge"),
    ],
)
def test_a_bad_graph_is_refused(tmp_path, settings, message):
    if "graph_file" in settings:
        (tmp_path / "edges").write_text(settings["graph_file"])
        settings = {"graph_file": str(tmp_path / "edges")}
    with pytest.raises(InputError, match=message):
        edges_of(**settings)


@pytest.mark.parametrize("graph", ["edges.txt", [[0, 1, 2]], [0, 1]])
def test_a_graph_of_another_form_is_told_the_forms(graph):
    with pytest.raises(InputError, match=r"a file of edges goes in protocol\.graph_file"):
        toys.config(GOSSIP, {"protocol.graph": graph})
