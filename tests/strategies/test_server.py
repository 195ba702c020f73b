import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedalign import load_run
from fedalign.errors import DivergedError, InputError, RunError
from fedalign.methods import LocalMethod
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.simulation import scoring
from fedalign.strategies import FedAvg
from tests import toys
from tests.strategies.plain_loop import weighted_mean

BARRIERS = {"barrier.every": 2, "barrier.examples": 60, "barrier.points": 5, "output.keep_clients": True}


class Unstable(LocalMethod):
    def __init__(self, clients):
        self.clients = clients

    def begin(self, client):
        return {"factor": math.inf if client.id < self.clients else 1.0}

    def loss(self, step, loss):
        return loss * step.context["factor"]


def seeded_linear(num_classes):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, num_classes))


def scorer(config, task=0):
    experiment = Experiment(config)
    model = experiment.seeded_model().eval()
    [(inputs, labels)] = experiment.federation.batches("test", task, 1000)

    def score(state):
        model.load_state_dict(state)
        return cross_entropy(model(inputs), labels).item(), (model(inputs).argmax(1) == labels).float().mean().item()

    return score, experiment.federation.client_sizes(0).tolist()


def test_reported_figures_equal_those_worked_out_from_the_saved_models(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_PIECE", 25)
    skewed = {"partition.name": "dirichlet", "partition.alpha": 0.3, "strategy.aggregator": "fedavgm"}
    result = toys.run(tmp_path, BARRIERS, skewed, {"client.independent_init": True, "client.lr": 0.1})
    score, sizes = scorer(result.config)
    clients, final, line = toys.client_weights(result), toys.weights(result), result.metrics[-1]
    states, shares = [clients[index] for index in range(4)], [size / sum(sizes) for size in sizes]
    barrier = line["barrier"]
    assert ["barrier" in line for line in result.metrics] == [False, True, True]
    assert (line["loss"], line["accuracy"]) == pytest.approx(score(final), abs=1e-5)

    fused = score(weighted_mean(states, sizes))
    own = [sum(share * score(state)[k] for share, state in zip(shares, states, strict=True)) for k in (0, 1)]
    assert barrier["fusion"] == pytest.approx({"loss": fused[0] - own[0], "accuracy": 1 - fused[1] / own[1]}, abs=1e-5)
    assert barrier["global_model"]["loss"] == pytest.approx(line["loss"], abs=1e-5)
    assert abs(barrier["mean_model"]["loss"] - line["loss"]) > 1e-3
    squares = [sum((state[name] - final[name]).square().sum().item() for name in final) for state in states]
    distance = math.sqrt(sum(share * square for share, square in zip(shares, squares, strict=True)))
    assert barrier["clients"] == pytest.approx({"loss": own[0], "accuracy": own[1], "distance": distance}, abs=1e-4)

    for kind, key in (("pair", "pairs"), ("to_global", "to_global")):
        curves, gaps = [curve for curve in barrier["curves"] if curve["kind"] == kind], []
        assert len({tuple(curve["clients"]) for curve in curves}) == 3
        for curve in curves:
            ends = [*(clients[client] for client in curve["clients"]), final][:2]
            losses = [score(weighted_mean(ends, [4 - k, k]))[0] for k in range(5)]
            assert curve["loss"] == pytest.approx(losses, abs=1e-5)
            gaps.append(losses[2] - (losses[0] + losses[4]) / 2)
        assert barrier[key]["midpoint_loss_gap"] == pytest.approx(sum(gaps) / 3, abs=1e-5)


def test_measuring_changes_no_training_result(tmp_path):
    measured = {"barrier.every": 1, "barrier.align": "weight", "diagnostics.every": 1, "diagnostics.examples": 20}
    loud = toys.run(tmp_path / "a", toys.DEMANDING, measured)
    quiet = toys.run(tmp_path / "b", toys.DEMANDING, {"eval.every": 0})
    assert loud.model_path.read_bytes() == quiet.model_path.read_bytes()
    barrier = loud.metrics[-1]["barrier"]
    assert (barrier["batchnorm"], barrier["aligned"]["method"]) == ("re-estimated", "weight")
    assert 0 <= loud.metrics[0]["diagnostics"]["dead"] <= 1
    assert ["accuracy" in line for line in quiet.metrics] == [False, False, True]


def test_one_client_has_no_pairs_and_no_fusion_barrier(tmp_path):
    barrier = toys.run(tmp_path, BARRIERS, {"partition.clients": 1}).metrics[-1]["barrier"]
    assert barrier["pairs"] is None
    assert barrier["fusion"]["loss"] == pytest.approx(0, abs=1e-5)


def test_a_stream_records_task_ends_forgetting_and_the_jump_at_a_reset(tmp_path):
    stream = {
        "stream.name": "permuted",
        "stream.rounds_per_task": 2,
        "rounds": 4,
        "eval.every": 0,
        "reset.name": "head",
    }
    result = toys.run(tmp_path, stream)
    assert [(line["task"], "accuracy" in line) for line in result.metrics] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    last, model = result.metrics[-1], toys.weights(result)
    assert last["earlier_accuracy"] == pytest.approx(scorer(result.config, 0)[0](model)[1])
    score, _ = scorer(result.config, 1)
    after_reset = read_checkpoint(tmp_path / "checkpoint.safetensors").parts["model"]
    assert last["reset"]["loss_jump"] == pytest.approx(score(after_reset)[0] - score(model)[0], abs=1e-5)
    assert last["reset"]["loss_jump"] > 0


@pytest.mark.parametrize("stream", ["shuffled", "random-label", "noisy", "class-pairs"])
def test_every_stream_runs_with_barriers_and_client_state(tmp_path, stream):
    settings = {"stream.name": stream, "stream.rounds_per_task": 1, "strategy.name": "scaffold", "data.validation": 20}
    result = toys.run(tmp_path, BARRIERS, settings)
    assert [(line["task"], line["clients"]) for line in result.metrics] == [(0, 4), (1, 4), (2, 4)]
    assert 0 <= result.summary["validation_accuracy"] <= 1


def test_drop_out_is_seeded_and_recorded(tmp_path):
    settings = {"strategy.dropout": 0.3, "partition.clients": 12, "partition.name": "iid", "rounds": 6}
    first = toys.run(tmp_path / "a", settings)
    second = toys.run(tmp_path / "b", settings, {"strategy.name": "fedpnu"})
    dropped = [line.get("dropped", []) for line in first.metrics]
    assert dropped == [line.get("dropped", []) for line in second.metrics]
    assert [line["clients"] for line in first.metrics] == [12 - len(clients) for clients in dropped]
    assert 10 < sum(map(len, dropped)) < 35
    with pytest.raises(RunError, match=r"min_replies is 12: \d+ dropped out"):
        toys.run(tmp_path / "c", settings, {"strategy.min_replies": 12})


def test_a_diverged_run_names_the_round_and_suggests_a_lower_rate(tmp_path):
    with pytest.raises(DivergedError, match=r"round 1.*lower client\.lr"):
        toys.run(tmp_path, {"client.lr": 1e20})
    assert load_run(tmp_path).summary["status"] == "diverged"


@pytest.mark.parametrize("bad", [2, 3])
def test_a_run_diverges_when_most_of_a_rounds_clients_do(tmp_path, bad):
    settings = {"local.name": f"{__name__}:Unstable", "local.args.clients": bad, "rounds": 1}
    if bad == 2:
        assert toys.run(tmp_path, settings).metrics[0]["clients"] == 2
        return
    with pytest.raises(DivergedError, match="round 1 on 3 of 4 clients"):
        toys.run(tmp_path, settings)
    assert load_run(tmp_path).summary["status"] == "diverged"


def test_independent_starts_that_are_all_the_same_are_refused(tmp_path):
    settings = {"model.name": f"{__name__}:seeded_linear", "client.independent_init": True}
    with pytest.raises(InputError, match=r"independent_init .* same weights under every seed"):
        toys.run(tmp_path, settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition.clients": 500}, "500"),
        ({"model.name": "cnn"}, "does not fit"),
        ({"model.width": 65_536, "model.depth": 1000}, "GB of memory"),
        ({"strategy.min_replies": 5}, "a round has 4 clients"),
        ({"barrier.every": 1, "barrier.split": "validation"}, "data.validation"),
        ({"strategy.name": "tests.toys:blobs"}, "not a Flower strategy"),
        ({"local.name": "l2", "local.l2.layers": "conv"}, "matches no parameter"),
        ({"model.init": "missing.pt"}, "missing.pt"),
        ({"strategy.name": "feddyn", "strategy.aggregator": "flwr.serverapp.strategy:FedProx"}, "conflicts"),
    ],
)
def test_bad_input_is_refused_before_any_folder_is_made(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


class HalfRate(FedAvg):
    def configure_train(self, *arguments):
        tasks = super().configure_train(*arguments)
        for task in tasks:
            task.content["config"]["lr"] /= 2
        return tasks


def test_an_override_may_edit_the_messages(tmp_path):
    edited = toys.run(tmp_path / "a", {"strategy.name": f"{__name__}:HalfRate", "client.lr": 0.1})
    assert edited.model_path.read_bytes() == toys.run(tmp_path / "b", {"client.lr": 0.05}).model_path.read_bytes()


def test_a_run_can_start_from_another(tmp_path):
    first = toys.run(tmp_path / "a")
    second = toys.run(tmp_path / "b", {"model.init": str(first.path), "client.lr": 1e-9, "seed": 1})
    torch.testing.assert_close(toys.weights(second), toys.weights(first))


def test_a_round_that_everyone_drops_out_of_leaves_the_model_as_it_is(tmp_path):
    settings = {"strategy.dropout": 0.6, "strategy.fraction": 0.25, "strategy.name": "fedpfn", "rounds": 8}
    settings |= {"strategy.aggregator": "fedavgm", "local.name": ["fedacg", "centre"], "barrier.every": 1}
    result = toys.run(tmp_path / "whole", settings)
    empty = [line["round"] for line in result.metrics[1:] if not line["clients"]]
    assert 0 < len(empty) < 7
    for before, line in ((result.metrics[number - 2], result.metrics[number - 1]) for number in empty):
        assert (line["loss"], line["update_norm"], line["bytes_down"]) == (before["loss"], 0, 0)
    ending_empty = toys.run(tmp_path / "parts", settings, {"rounds": empty[0], "output.report": True})
    assert (ending_empty.path / "report.html").exists()
    assert toys.run(tmp_path / "parts", settings, resume=True).model_path.read_bytes() == result.model_path.read_bytes()
    with pytest.raises(RunError, match="min_replies is 1: 1 dropped out"):
        toys.run(tmp_path / "strict", settings, {"strategy.min_replies": 1})
