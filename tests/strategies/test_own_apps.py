"""The strategies under Flower's own `start`, beside a ClientApp that knows only `apply_mask`."""

import inspect
import random

import pytest
import torch
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import strategy as flower
from torch import nn

from fedalign import strategies
from fedalign.clients import answer_roll_call, apply_mask
from fedalign.clients.attackers import attackers
from fedalign.errors import DivergedError, RunError
from fedalign.seeding import seeded_globals
from fedalign.simulation.engines.local import claim_identity
from fedalign.strategies import nodes
from fedalign.strategies.aggregators import robust
from tests import toys
from tests.toys import bits

CLIENTS = 5


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(nodes, "_POLL_SECONDS", 0)


def make_model(norm=nn.Identity):
    with seeded_globals(0):
        return nn.Sequential(nn.Linear(6, 8), norm(8), nn.Tanh(), nn.Linear(8, 2))


class ShufflingGrid:
    """Like Flower's: random node ids, messages gone through twice, and replies in any order."""

    def __init__(self, seed=0, norm=nn.Identity, masked=True, tamper=lambda partition, reply, task: reply):
        claim_identity()
        self.rng, self.tamper, self.app = random.Random(seed), tamper, ClientApp()
        self.partitions = {self.rng.getrandbits(60): partition for partition in range(CLIENTS)}
        answer_roll_call(self.app)

        @self.app.train()
        def train(message, context):
            partition, model = context.node_config["partition-id"], make_model(norm)
            model.load_state_dict(message.content["arrays"].to_torch_state_dict())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
            if masked:
                apply_mask(optimizer, model, message, steps=4)
            inputs = torch.randn(4 + partition // 2, 6, generator=torch.Generator().manual_seed(partition))
            for _ in range(4):
                optimizer.zero_grad()
                (model(inputs) - inputs[:, :2]).square().mean().backward()
                optimizer.step()
            metrics = MetricRecord({"num-examples": len(inputs)})
            return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "m": metrics}), reply_to=message)

        @self.app.evaluate()
        def evaluate(message, context):
            partition = context.node_config["partition-id"]
            metrics = MetricRecord({"num-examples": partition + 1, "score": float(partition)})
            return Message(RecordDict({"m": metrics}), reply_to=message)

    def get_node_ids(self):
        return list(self.partitions)

    def get_nodes(self):
        return [NodeInfo(node_id=node, registered_at=f"2026-01-0{1 + at}") for node, at in self.partitions.items()]

    def send_and_receive(self, messages, *, timeout=None):
        assert all(task.metadata.dst_node_id in self.partitions for task in messages)
        replies = []
        for task in messages:
            node = task.metadata.dst_node_id
            context = Context(1, node, {"partition-id": self.partitions[node]}, RecordDict(), {})
            replies.append(self.tamper(self.partitions[node], self.app(task, context), task))
        self.rng.shuffle(replies)
        return [reply for reply in replies if reply is not None]


def final(strategy, grid=None, rounds=3, norm=nn.Identity):
    result = strategy.start(grid or ShufflingGrid(), ArrayRecord(make_model(norm).state_dict()), rounds)
    return dict(result.arrays.to_torch_state_dict())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (None, flower.FedAvg()),
        (strategies.FedAvgM(0.7, 0.9), flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.9)),
        (strategies.FedYogi(0.01), flower.FedYogi(eta=0.01, beta_1=0.9, beta_2=0.99, tau=1e-3)),
        (strategies.Median(), flower.FedMedian()),
        (strategies.TrimmedMean(0.25), flower.FedTrimmedAvg(beta=0.25)),
        (flower.FedAdam(), flower.FedAdam()),
    ],
    ids=lambda part: type(part).__name__,
)
def test_aggregation_equals_flowers_own(ours, theirs):
    torch.testing.assert_close(
        final(strategies.FedAvg(aggregator=ours)), final(theirs), check_dtype=False, rtol=1e-4, atol=1e-5
    )


def test_a_wrapped_strategy_draws_from_our_seed():
    class Noisy(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            arrays["0.bias"] = Array(torch.randn(8))
            return arrays, metrics

    first, again, other = (final(strategies.FedAvg(seed=seed, aggregator=Noisy()))["0.bias"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("share", [0.1, 0.2, 0.25, 0.45])
def test_a_trim_cuts_as_many_clients_as_the_same_share_makes_attackers(share):
    config = toys.config({"attack.name": "alie", "attack.share": share})
    for clients in range(5, 60):
        assert strategies.TrimmedMean(share).cut(clients) == min(len(attackers(config, clients)), (clients - 1) // 2)
    assert [strategies.TrimmedMean(0.45).cut(clients) for clients in (1, 2, 3, 4)] == [0, 0, 1, 1]


def test_fedadam_on_paper():
    adam = strategies.FedAdam(lr=1.0, beta1=0.5, beta2=0.75, tau=1.0)
    # m = 0.5·2 + 0.5·4 = 3, v = 0.75·0 + 0.25·16 = 4, and the step is 3 / (2 + 1).
    assert adam.advance(*torch.tensor([4.0, 2.0, 0.0])) == (1, 3, 4)


def test_replies_that_spill_to_disk_give_the_same_median(monkeypatch):
    spilling = strategies.Median()
    spilling.memory_limit = 100
    in_memory = final(strategies.FedAvg(aggregator=strategies.Median(), fraction=0.8))
    monkeypatch.setattr(robust, "_BLOCK_VALUES", 20)
    torch.testing.assert_close(final(strategies.FedAvg(aggregator=spilling, fraction=0.8)), in_memory, rtol=0, atol=0)
    assert spilling._store._file._rolled


@pytest.mark.parametrize("fraction", [1.0, 0.6])
@pytest.mark.parametrize("kind", [strategies.FedPFN, strategies.FedPNU])
def test_node_ids_and_arrival_order_change_nothing(kind, fraction):
    first, second = (final(kind(fraction=fraction), ShufflingGrid(seed)) for seed in (1, 2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_roll_call_orders_nodes_that_registered_in_any_order(caplog):
    grid = ShufflingGrid(1)
    grid.get_nodes = lambda: [NodeInfo(node_id=node) for node in grid.partitions]
    called = final(strategies.FedAvg(fraction=0.6, roll_call=True), grid)
    assert "may differ between runs" not in caplog.text
    torch.testing.assert_close(called, final(strategies.FedAvg(fraction=0.6)), rtol=0, atol=0)
    assert "roll_call=True" in caplog.text


def test_frozen_weights_hold_and_batchnorm_statistics_do_not():
    strategy = strategies.FedPFN(mask_every=0, aggregator=strategies.FedAdam())
    before = make_model(nn.BatchNorm1d).state_dict()
    after = final(strategy, ShufflingGrid(norm=nn.BatchNorm1d), norm=nn.BatchNorm1d)
    assert torch.equal(bits(after["0.weight"]) == bits(before["0.weight"]), strategy.mask(1).frozen(before)["0.weight"])
    assert (after["1.running_var"] != 1).all()
    assert after["1.num_batches_tracked"].item() == 12


def test_a_client_that_ignores_the_mask_is_noticed():
    with pytest.raises(RunError, match="apply_mask"):
        final(strategies.FedPFN(), ShufflingGrid(masked=False))


def test_clients_evaluate_when_asked():
    result = strategies.FedAvg(fraction_evaluate=1).start(ShufflingGrid(), ArrayRecord(make_model().state_dict()), 1)
    assert result.evaluate_metrics_clientapp[1]["score"] == pytest.approx((2 + 6 + 12 + 20) / 15)


def replacing(name, tensor):
    def spoil(reply, task):
        reply.content["arrays"][name] = Array(tensor)
        return reply

    return spoil


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (replacing("0.bias", torch.full((8,), float("nan"))), "not finite"),
        (replacing("0.bias", torch.zeros(1)), r"0.bias has shape (1,), not (8,)"),
        (replacing("extra", torch.zeros(1)), "'extra'"),
        (lambda reply, task: Message(Error(2, "out of memory"), reply_to=task), "out of memory"),
        (lambda reply, task: None, "did not reply in time"),
    ],
)
def test_a_bad_reply_is_left_out_and_recorded(spoil, reason):
    def grid(spoil):
        return ShufflingGrid(tamper=lambda partition, reply, task: spoil(reply, task) if partition == 4 else reply)

    strategy = strategies.FedAvg()
    without = final(flower.FedAvg(fraction_evaluate=0), grid(lambda reply, task: None))
    torch.testing.assert_close(final(strategy, grid(spoil)), without)
    [recorded] = strategy.round.rejected.values()
    assert reason in recorded
    with pytest.raises(DivergedError if reason == "not finite" else RunError, match="round 1") as caught:
        final(strategies.FedAvg(min_replies=5), grid(spoil))
    assert reason in str(caught.value)


def test_missing_nodes_fail_instead_of_hanging():
    with pytest.raises(RunError, match="only 5 of 6 nodes"):
        final(strategies.FedAvg(min_nodes=6, wait_seconds=0))


def test_every_argument_of_flowers_fedavg_means_the_same():
    def renamed(partition, reply, task):
        if "m" in reply.content:
            reply.content["m"]["rows"] = reply.content["m"].pop("num-examples")
        return reply

    def most_rows(contents, key):
        return MetricRecord({"replies": len(contents), "most": max(content["m"][key] for content in contents)})

    arguments = {"fraction_train": 0.7, "fraction_evaluate": 0.2, "min_train_nodes": 1, "min_evaluate_nodes": 5}
    arguments |= {"min_available_nodes": 5, "weighted_by_key": "rows", "configrecord_key": "orders"}
    arguments |= {
        "arrayrecord_key": "arrays",
        "train_metrics_aggr_fn": most_rows,
        "evaluate_metrics_aggr_fn": most_rows,
    }
    assert arguments.keys() == inspect.signature(flower.FedAvg).parameters.keys()
    for share, count in (0.7, 3), (1.0, 5):
        theirs, ours = (
            kind(**arguments | {"fraction_train": share}).start(
                ShufflingGrid(masked=False, tamper=renamed), ArrayRecord(make_model().state_dict()), num_rounds=1
            )
            for kind in (flower.FedAvg, strategies.FedAvg)
        )
        assert ours.train_metrics_clientapp[1]["replies"] == theirs.train_metrics_clientapp[1]["replies"] == count
        assert ours.evaluate_metrics_clientapp == theirs.evaluate_metrics_clientapp
    torch.testing.assert_close(ours.arrays.to_torch_state_dict(), theirs.arrays.to_torch_state_dict())
    with pytest.raises(TypeError, match="fraction_fit"):
        strategies.FedPFN(fraction_fit=0.5)


def test_a_node_that_joins_your_own_app_trains_in_the_next_round():
    grid, trained = ShufflingGrid(tamper=lambda partition, reply, task: trained.append(partition) or reply), []

    def replace_a_node(server_round, arrays):
        if server_round == 1:
            del grid.partitions[next(iter(grid.partitions))]
            grid.partitions[7] = 9
            trained.clear()

    strategies.FedAvg().start(grid, ArrayRecord(make_model().state_dict()), num_rounds=2, evaluate_fn=replace_a_node)
    assert sorted(trained) == [1, 2, 3, 4, 9]
