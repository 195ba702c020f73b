"""Nodes that leave, hang and join, on a Grid that answers in this process."""

import pytest
from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode

from fedalign import load_run
from fedalign.clients.client_app import app as client_app
from fedalign.config import dump_config
from fedalign.errors import RunError
from fedalign.simulation.app import app as server_app
from fedalign.simulation.engines.local import claim_identity
from fedalign.strategies.nodes import follow_nodes
from tests import toys


class Nodes:
    """`fault(self, message, timeout)` says what becomes of a message: None, "lost" or "late"."""

    def __init__(self, ids, fault=None):
        self.ids, self.fault, self.trained = ids, fault, []

    def get_node_ids(self):
        return self.ids

    def send_and_receive(self, messages, *, timeout):
        for message in messages:
            node, fate = message.metadata.dst_node_id, self.fault(self, message, timeout)
            self.trained += [node] * (message.metadata.message_type == MessageType.TRAIN)
            if fate == "lost" or node not in self.ids:
                yield Message(Error(ErrorCode.NODE_UNAVAILABLE, "gone"), reply_to=message)
            elif fate is None:
                yield client_app(message, Context(1, node, {"partition-id": node}, RecordDict(), {}))


def run_on(nodes, folder, *changes):
    claim_identity()
    request = {"resolved": dump_config(toys.config(*changes)), "out": str(folder), "progress": False}
    server_app(nodes, Context(1, 1, {}, RecordDict(), request))
    return load_run(folder)


def is_scoring(message):
    return message.metadata.message_type == MessageType.EVALUATE


def test_a_new_node_takes_the_place_of_one_that_left():
    assert follow_nodes(Nodes([9, 5, 3, 8]), [5, 4, 3], 1, 0) == [5, 8, 3, 9]
    assert follow_nodes(Nodes([3]), [5, 4, 3], 1, 0) == [3]
    with pytest.raises(RunError, match="only 0 of 1 nodes"):
        follow_nodes(Nodes([]), [5], 1, 0)


def test_a_node_that_is_replaced_while_it_scores_costs_nothing(tmp_path):
    def replace_the_first(nodes, message, timeout):
        nodes.ids = [12, 11] if is_scoring(message) else nodes.ids

    nodes, settings = Nodes([10, 11], replace_the_first), {"barrier.every": 1, "rounds": 2}
    toys.assert_same(run_on(nodes, tmp_path / "a", settings), toys.run(tmp_path / "b", settings))
    assert (set(nodes.trained[:4]), set(nodes.trained[4:])) == ({10, 11}, {11, 12})


def test_a_node_that_joins_trains_in_the_next_round(tmp_path):
    def join(nodes, message, timeout):
        nodes.ids = [10, 11] if message.metadata.message_type == MessageType.TRAIN else nodes.ids

    nodes = Nodes([10], join)
    run_on(nodes, tmp_path, {"rounds": 2, "eval.every": 0})
    assert (set(nodes.trained[:4]), set(nodes.trained[4:])) == ({10}, {10, 11})


def test_a_late_piece_goes_to_another_node_and_a_slow_one_gets_longer(tmp_path):
    asked = []

    def hang_or_take_long(nodes, message, timeout):
        if is_scoring(message):
            asked.append((message.metadata.dst_node_id, timeout))
            return "late" if message.metadata.dst_node_id == 10 or timeout < 30 else None

    settings = {"rounds": 1, "strategy.timeout": 5}
    result = run_on(Nodes([10, 11, 12], hang_or_take_long), tmp_path / "a", settings)
    assert asked == [(10, 5), (11, 20), (12, 80)]
    toys.assert_same(result, toys.run(tmp_path / "b", settings))


def test_scoring_that_no_node_returns_fails_the_run(tmp_path):
    with pytest.raises(RunError, match="scoring the model failed 6 times: gone"):
        run_on(Nodes([10, 11], lambda nodes, message, timeout: "lost" if is_scoring(message) else None), tmp_path)


def test_an_embedded_worker_that_hangs_while_it_scores_is_replaced(tmp_path, monkeypatch, caplog):
    settings = {"model.name": "tests.engines.stalling:convnet", "rounds": 1, "strategy.timeout": 3}
    healthy = toys.run(tmp_path / "a", settings)
    monkeypatch.setenv("TOY_STALL", str(tmp_path / "stalled"))
    toys.assert_same(toys.run(tmp_path / "b", settings, {"engine.workers": 1}), healthy)
    assert "1 of 1 pieces of scoring are sent again: no reply within strategy.timeout" in caplog.text
