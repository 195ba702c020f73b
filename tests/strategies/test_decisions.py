"""Whatever a strategy decides reaches the clients, and is what the log says."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedalign.errors import RunError
from fedalign.masks import Mask
from fedalign.runs.experiment import Experiment
from fedalign.strategies import FedAvg, FedPFN
from tests import toys
from tests.strategies.plain_loop import plain_federation
from tests.strategies.test_masked import PFN, initial, unmoved
from tests.strategies.test_own_apps import ShufflingGrid, final, make_model

RATES = [0.05, 0.0375, 0.0125]


def using(kind, /, **arguments):
    return {"strategy.name": f"{kind.__module__}:{kind.__name__}", "strategy.args": arguments}


class ByNeuron(Mask):
    def frozen(self, tensors):
        """The first 40% of each layer's neurons, as a column that spreads over their weights."""
        rows = {name: torch.arange(len(tensor)) < self.ratio * len(tensor) for name, tensor in tensors.items()}
        return {name: row.view(-1, *[1] * (tensors[name].dim() - 1)) for name, row in rows.items()}


class Largest(Mask):
    def frozen(self, tensors):
        return {name: tensor.abs() > tensor.abs().median() for name, tensor in tensors.items()}


class AlongTheWrongAxis(Mask):
    def frozen(self, tensors):
        return {"fc2.weight": torch.arange(16) < 6}


class Masked(FedPFN):
    def __init__(self, kind="ByNeuron", reverses=False, **options):
        self.kind, self.reverses = globals()[kind], reverses
        super().__init__(**options)

    def mask(self, server_round):
        return self.kind(0, 0.4, reverses=self.reverses)


@pytest.mark.parametrize(("kind", "workers"), [(ByNeuron, 0), (Largest, 2)])
def test_clients_train_under_a_users_mask(tmp_path, kind, workers):
    result = toys.run(tmp_path, PFN, using(Masked, kind=kind.__name__), {"rounds": 1, "engine.workers": workers})
    before = initial(PFN)
    frozen = kind(0, 0.4).frozen(before)
    expected = torch.cat([frozen[name].expand_as(before[name]).flatten() for name in sorted(before)])
    for state in (toys.weights(result), *toys.client_weights(result).values()):
        assert torch.equal(unmoved(before, state), expected)
    bits = sum(-(-tensor.numel() // 8) for tensor in before.values())
    assert result.metrics[0]["bytes_down"] == 4 * (sum(tensor.nbytes + 128 for tensor in before.values()) + bits)
    assert result.metrics[0]["bytes_up"] == 4 * (4 * int((~expected).sum()) + 128)


def test_a_users_mask_reverses(tmp_path):
    settings = PFN | using(Masked, reverses=True) | {"rounds": 1}
    one, two = (toys.weights(toys.run(tmp_path / str(steps), settings, {"client.steps": steps})) for steps in (1, 2))
    before = initial(PFN)
    assert torch.equal(one["fc1.weight"][:7], before["fc1.weight"][:7])
    assert torch.equal(one["fc1.weight"][7:], two["fc1.weight"][7:])
    assert not unmoved(before, two).any()


def test_a_users_mask_reaches_a_client_app_of_their_own():
    before, after = make_model().state_dict(), final(Masked(), ShufflingGrid())
    assert (after["0.weight"] == before["0.weight"]).all(1).tolist() == [True] * 4 + [False] * 4
    assert (after["0.weight"][4:] != before["0.weight"][4:]).all()


def test_a_mask_of_another_shape_is_refused(tmp_path):
    with pytest.raises(RunError, match=r"gives fc2.weight a torch.bool tensor of shape \(16,\)"):
        toys.run(tmp_path, using(Masked, kind="AlongTheWrongAxis"))


class EditsMessages(FedPFN):
    def __init__(self, key, values, **options):
        self.key, self.values = key, values
        super().__init__(**options)

    def configure_train(self, *arguments):
        tasks = super().configure_train(*arguments)
        for config in (task.content["config"] for task in tasks):
            config[self.key] = self.values[config["client"]]
        return tasks


def test_the_server_puts_back_only_what_every_client_held(tmp_path):
    result = toys.run(tmp_path, PFN, using(EditsMessages, key="mask-ratio", values=[0.1, 0.2, 0.3, 0.4]), {"rounds": 1})
    before = initial(PFN)
    held = replace(FedPFN().mask(1), ratio=0.1).frozen(before)
    assert torch.equal(
        unmoved(before, toys.weights(result)), torch.cat([held[name].flatten() for name in sorted(held)])
    )


def test_a_message_that_cannot_be_honoured_fails_the_run(tmp_path):
    with pytest.raises(RunError, match=r"it sent -1\.0"):
        toys.run(tmp_path, using(EditsMessages, key="lr", values=[-1.0] * 4))


class Annealing(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = RATES[server_round - 1]
        return super().configure_train(server_round, arrays, config, grid)


class FlowerAnnealing(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, ConfigRecord({"lr": RATES[server_round - 1]}), grid)


class FlowerHalving(flower.FedAvg):
    """As Flower's tutorial does it: by editing the one config that it is given."""

    def configure_train(self, server_round, arrays, config, grid):
        if server_round % 2 == 0:
            config["lr"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        (using(Annealing), RATES),
        (using(FlowerAnnealing), RATES),
        ({"strategy.aggregator": f"{__name__}:FlowerAnnealing"}, RATES),
        (using(FlowerHalving), [0.08, 0.04, 0.04, 0.02]),
        (using(FlowerHalving) | {"client.lr_decay": 0.5}, [0.08, 0.02, 0.01, 0.0025]),
        ({"strategy.name": "flwr.serverapp.strategy:FedAvg", "client.lr_decay": 0.5}, [0.08, 0.04, 0.02]),
    ],
)
def test_a_strategys_rates_are_used_and_logged_across_a_resume(tmp_path, settings, rates):
    toys.run(tmp_path, settings, {"client.lr": 0.08, "rounds": 2})
    result = toys.run(tmp_path, settings, {"client.lr": 0.08, "rounds": len(rates)}, resume=True)
    assert [line["lr"] for line in result.metrics] == pytest.approx(rates)
    expected = plain_federation(result.config, rate=lambda number: rates[number - 1])
    torch.testing.assert_close(toys.weights(result), dict(expected), rtol=1e-4, atol=2e-5)


class FlowerByNode(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        contents = {
            node: {"arrays": arrays, "config": ConfigRecord({"lr": node / 100})} for node in grid.get_node_ids()
        }
        return [Message(RecordDict(content), node, "train") for node, content in contents.items()]


def test_each_client_may_get_its_own_rate(tmp_path):
    ours = toys.run(tmp_path / "a", using(EditsMessages, key="lr", values=[0.01, 0.02, 0.03, 0.04], mask_ratio=0))
    theirs = toys.run(tmp_path / "b", using(FlowerByNode))
    for line in (ours.metrics[0], theirs.metrics[0]):
        assert (line["lr"], line["lr_by_client"]) == (
            pytest.approx(0.025),
            [[0, 0.01], [1, 0.02], [2, 0.03], [3, 0.04]],
        )
    torch.testing.assert_close(toys.weights(ours), toys.weights(theirs))


class Shrinking(FedAvg):
    def __init__(self, in_place, **options):
        self.in_place = in_place
        super().__init__(**options)

    def prepare(self, state):
        if not self.in_place:
            return {name: tensor / 2 for name, tensor in state.items()}
        for tensor in state.values():
            tensor /= 2
        return state


@pytest.mark.parametrize(("in_place", "workers"), [(False, 0), (True, 2)])
def test_prepare_runs_once_before_each_round(tmp_path, in_place, workers):
    settings = using(Shrinking, in_place=in_place) | {"client.lr": 1e-30, "engine.workers": workers}
    toys.run(tmp_path, settings, {"rounds": 1})
    after = toys.weights(toys.run(tmp_path, settings, resume=True))
    torch.testing.assert_close(after, {name: tensor / 8 for name, tensor in initial().items()})


class FlowerWorst(flower.FedAvg):
    def aggregate_evaluate(self, server_round, replies):
        return MetricRecord({"worst": min(reply.content["metrics"]["accuracy"] for reply in replies)})


def test_clients_evaluate_on_their_own_test_examples_when_a_strategy_asks(tmp_path):
    skewed = {"partition.name": "dirichlet", "partition.alpha": 0.3, "rounds": 2, "client.lr": 0.01}
    ours = toys.run(tmp_path / "a", skewed, using(Annealing, fraction_evaluate=1.0))
    # The clients' shares are disjoint and make up the test set.
    for line in ours.metrics:
        assert line["evaluate"] == pytest.approx({"loss": line["loss"], "accuracy": line["accuracy"]}, abs=1e-6)

    theirs, experiment = toys.run(tmp_path / "b", skewed, using(FlowerWorst)), Experiment(ours.config)
    model, accuracies = experiment.seeded_model(), []
    model.load_state_dict(toys.weights(theirs))
    held = experiment.federation.class_counts(0)
    for client in range(4):
        examples = experiment.federation.client_test_examples(client, 0)
        assert np.abs(np.bincount(examples.labels, minlength=3) - 20 * held[client] / held.sum(0)).max() < 1
        [(inputs, labels)] = experiment.data.batcher.in_order(examples, 60, None)
        accuracies.append((model(inputs).argmax(1) == labels).float().mean().item())
    assert theirs.metrics[-1]["evaluate"] == pytest.approx({"worst": min(accuracies)})
    assert "evaluate" not in toys.run(tmp_path / "c", skewed).metrics[-1]


class Choosy(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return list(super().configure_train(server_round, arrays, config, grid))[:2]


def test_a_client_that_gets_no_message_is_neither_late_nor_sent_to(tmp_path):
    [line] = toys.run(tmp_path / "a", using(Choosy), {"rounds": 1, "barrier.every": 1}).metrics
    [everyone] = toys.run(tmp_path / "b", {"rounds": 1}).metrics
    assert (line["clients"], line.get("rejected"), 2 * line["bytes_down"]) == (2, None, everyone["bytes_down"])
