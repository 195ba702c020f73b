"""Make and check the graph that gossip runs on."""

import re
from pathlib import Path

import networkx as nx

from fedalign.config.protocol import GRAPHS, ProtocolSettings
from fedalign.errors import InputError
from fedalign.seeding import derive_seed, seeded_globals
from fedalign.util.imports import accepted_arguments, load_object

# networkx's `write_edgelist` ends a line with the edge's attributes, and a spreadsheet may quote its cells.
_NODE = r'"?([0-9]{1,9})(?:\.0+)?"?'
_EDGE = re.compile(rf"{_NODE}[\s,;]+{_NODE}[\s,;]*(\{{\}})?")


def configured_graph(settings: ProtocolSettings, clients: int, seed: int) -> nx.Graph:
    """The graph that `settings` name, with the numbers of the `clients` as its nodes. A bad graph is refused."""
    key = f"protocol.graph_file: {settings.graph_file}" if settings.graph_file else "protocol.graph"
    if settings.graph_file:
        graph = nx.Graph(_read_edges(Path(settings.graph_file), key))
    elif isinstance(settings.graph, str):
        graph = _generated(GRAPHS.get(settings.graph, settings.graph), settings, clients, seed)
    else:
        graph = nx.Graph(map(tuple, settings.graph))
    if odd := set(graph).symmetric_difference(range(clients)):
        fault = f"client {min(odd)} has no edge" if min(odd) in range(clients) else f"there is no client {min(odd)}"
        raise InputError(f"{key}: {fault}; the run's {clients:,} clients are numbered from 0")
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    if cut_off := set(graph) - nx.node_connected_component(graph, 0):
        raise InputError(f"{key}: the graph is not connected, since no path leads from node 0 to node {min(cut_off)}")
    return graph


def _generated(path: str, settings: ProtocolSettings, clients: int, seed: int) -> nx.Graph:
    graph = load_object(path, "protocol.graph")
    if callable(graph):
        offered = accepted_arguments(graph, {"n": clients, "seed": derive_seed(seed, "graph") % 2**32})
        try:
            with seeded_globals(seed, "graph"):
                graph = graph(**offered | settings.graph_args)
        except (TypeError, ValueError, nx.NetworkXException) as error:
            raise InputError(f"protocol.graph: {path} made no graph ({error}); see protocol.graph_args") from error
    if not isinstance(graph, nx.Graph) or graph.is_directed():
        raise InputError(f"protocol.graph: {path} should give an undirected networkx graph, not {type(graph).__name__}")
    if len(graph) != clients:
        raise InputError(f"protocol.graph: {path} gives {len(graph):,} nodes, and the run has {clients:,} clients")
    # Nodes with other names, such as a grid's pairs, are numbered in the graph's own order.
    return nx.Graph(graph if set(graph) == set(range(clients)) else nx.convert_node_labels_to_integers(graph))


def _read_edges(path: Path, key: str) -> list[tuple[int, int]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"{key} cannot be read as UTF-8 text: {error}") from None
    edges: list[tuple[int, int]] = []
    for number, line in enumerate(lines, start=1):
        text = line.partition("#")[0].strip()
        if edge := _EDGE.fullmatch(text):
            edges.append((int(edge[1]), int(edge[2])))
        # Above the first edge, a line with no number standing alone is a header.
        elif text.strip(",; ") and (edges or re.search(r"\b[0-9]", text)):
            raise InputError(f"{key}, line {number}, should be two clients' numbers and no weight, not {text[:40]!r}")
    if not edges:
        raise InputError(f"{key} holds no edge; write two clients' numbers on each line")
    return edges
