"""Find Flower's nodes, put them in an order that is the same in every run, and follow them as they come and go."""

import logging
import time
from typing import Any

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedalign.clients.messages import RESULT, ROLL_CALL
from fedalign.errors import RunError

_POLL_SECONDS = 0.2
_UNORDERED = (
    "Which node plays which client may differ between runs. To fix the order, give each node a partition-id, call "
    "fedalign.clients.answer_roll_call(app) on your ClientApp, and pass roll_call=True to the strategy."
)
_logger = logging.getLogger("fedalign")


def find_nodes(grid: Grid, minimum: int, seconds: float, *, roll_call: bool, samples: bool = False) -> list[int]:
    """Wait for the nodes, and return their ids in the order in which they registered.

    In Flower's simulation that is the order of their `partition-id`. Elsewhere a `roll_call` asks them for it, and a
    strategy that `samples` without a roll call is told that its cohorts may not repeat.
    """
    nodes = _wait(grid, minimum, seconds)
    if roll_call:
        return _call_roll(grid, nodes, minimum, seconds)
    if samples and not _is_simulated(grid):
        _logger.warning(_UNORDERED)
    registered = {node.node_id: node.registered_at for node in grid.get_nodes()}
    return sorted(nodes, key=lambda node: (registered.get(node, ""), node))


def _is_simulated(grid: Grid) -> bool:
    from flwr.superlink.grid import InMemoryGrid  # Slow to import, and already loaded in a simulation.

    return isinstance(grid, InMemoryGrid)


def _call_roll(grid: Grid, nodes: list[int], minimum: int, seconds: float) -> list[int]:
    answers: dict[int, dict[str, Any]] = {}
    while new := [node for node in nodes if node not in answers]:
        questions = [Message(RecordDict(), node, f"{MessageType.QUERY}.{ROLL_CALL}") for node in new]
        answers |= {node: {} for node in new}
        for reply in grid.send_and_receive(questions, timeout=seconds):
            if reply.has_content():
                answers[reply.metadata.src_node_id] = dict(reply.content.config_records[RESULT])
        nodes = _wait(grid, max(answer.get("num-partitions", minimum) for answer in answers.values()), seconds)
    if not all("partition-id" in answers[node] for node in nodes):
        _logger.warning(_UNORDERED)
    return sorted(nodes, key=lambda node: (answers[node].get("partition-id", len(nodes)), node))


def follow_nodes(grid: Grid, known: list[int], minimum: int, seconds: float) -> list[int]:
    """The nodes of `grid` now, in the order of those `known` before. A new node replaces a node that has left.

    With fewer than `minimum`, wait for more for at most `seconds`.
    """
    present = set(grid.get_node_ids())
    if len(present) < minimum:
        _logger.warning("%d nodes are left; waiting up to %g s for more", len(present), seconds)
        present = set(_wait(grid, minimum, seconds))
    new = iter(sorted(present.difference(known)))
    places = [node if node in present else next(new, None) for node in known]
    return [node for node in (*places, *new) if node is not None]


def _wait(grid: Grid, count: int, seconds: float) -> list[int]:
    """Wait until `count` nodes are there and no more are arriving."""
    deadline, seen = time.monotonic() + seconds, -1
    while len(nodes := list(grid.get_node_ids())) < count or len(nodes) != seen:
        if len(nodes) < count and time.monotonic() > deadline:
            raise RunError(f"only {len(nodes)} of {count} nodes connected within {seconds:g} s")
        seen = len(nodes)
        time.sleep(_POLL_SECONDS)
    return nodes
