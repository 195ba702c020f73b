"""A part gets what it declares, whoever wrote it."""

import sys

import torch

from fedalign.config import training
from fedalign.masks import Mask
from fedalign.methods import FedProx, LocalMethod
from fedalign.strategies import Aggregator, FedAvgM, FedPFN, Needs
from tests import toys
from tests.training.test_captured import CUDA, counted_read_backs


class SameAggregator(Aggregator):
    pass


class SameMask(Mask):
    pass


class SameMethod(FedProx):
    def __init__(self):
        super().__init__(mu=0.01)


class SameStrategy(FedPFN):
    needs = Needs()

    def mask(self, server_round):
        return SameMask(super().mask(server_round).seed, self.mask_ratio)


class Mixin:
    def finish(self, current):
        assert all(tensor.device.type == "cpu" for tensor in current.start.values())
        return current.mean_state()


class Undeclared(Mixin, FedAvgM):
    pass


def test_new_code_that_declares_nothing_gets_all_that_it_may_need():
    class Method(FedProx):
        def loss(self, step, loss):
            return loss

    assert Undeclared.needs == Needs(cpu=True, whole_state=True, edits_model=True)
    assert Method.needs == Needs(whole_state=True, edits_model=True, features=True)
    assert SameAggregator.needs == SameMethod.needs == Needs(private=True)
    assert LocalMethod.needs == Needs()


def test_a_subclass_that_needs_nothing_changes_neither_the_device_nor_the_bytes(tmp_path, simulated, monkeypatch):
    counts = counted_read_backs(simulated, monkeypatch)
    common = CUDA | {"model.name": "tests.toys:Awkward", "client.steps": 2, "partition.clients": 2}
    ours = toys.run(tmp_path / "a", common, {"strategy.name": "fedpfn", "local.name": "fedprox"})
    parts = {"strategy.name": "SameStrategy", "strategy.aggregator": "SameAggregator", "local.name": "SameMethod"}
    toys.assert_same(ours, toys.run(tmp_path / "b", common, {key: f"{__name__}:{name}" for key, name in parts.items()}))
    assert counts[1] == counts[3]
    undeclared = toys.run(tmp_path / "c", common, {"strategy.aggregator": f"{__name__}:Undeclared", "rounds": 1})
    assert undeclared.metrics[0]["bytes_up"] > ours.metrics[0]["bytes_up"]


class Quantile(Aggregator):
    needs = Needs(all_replies=True)

    def __init__(self, model, inputs, seed, q=0.0):
        assert (model(inputs).shape[1], seed) == (3, 5)
        self.q = q

    def finish(self, current):
        return {
            name: torch.stack([one.state[name] for one in self.updates]).quantile(self.q, 0) for name in current.start
        }


def test_a_built_in_aggregator_is_a_file_and_a_line_as_a_users_is(tmp_path, monkeypatch):
    settings = {"seed": 5, "strategy.aggregator_args.q": 0.5}
    users = toys.run(tmp_path / "a", settings, {"strategy.aggregator": f"{__name__}:Quantile"})
    median = toys.run(tmp_path / "b", {"seed": 5, "strategy.aggregator": "median"})
    torch.testing.assert_close(toys.weights(users), toys.weights(median))
    # The schema has read the table's names already, so the new line takes an old name.
    monkeypatch.setitem(sys.modules, "fedalign.strategies.aggregators.quantile", sys.modules[__name__])
    monkeypatch.setattr("fedalign.strategies.aggregators.quantile", sys.modules[__name__], raising=False)
    monkeypatch.setitem(training.AGGREGATOR_CLASSES, "matched", ("quantile:Quantile", None))
    toys.assert_same(users, toys.run(tmp_path / "c", settings, {"strategy.aggregator": "matched"}))
