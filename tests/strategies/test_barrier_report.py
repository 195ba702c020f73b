"""`BarrierReport`, beside a ClientApp that knows nothing of it."""

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from fedalign import load_run
from fedalign.errors import InputError, RunError
from fedalign.strategies import BarrierReport, FedAvg, FedPFN, FedPNU
from fedalign.training import SquaredError
from tests import toys
from tests.engines.test_flower_runtimes import flower  # noqa: F401
from tests.strategies.test_own_apps import ShufflingGrid, final, make_model, no_waiting  # noqa: F401

INPUTS = torch.randn(90, 6, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :2].argmax(1)
LOADER = DataLoader(TensorDataset(INPUTS, LABELS), batch_size=32, shuffle=True)
SMALL = {"points": 3, "pairs": 2, "to_global": 1}


def loss_of(state):
    model = make_model()
    model.load_state_dict(state)
    return cross_entropy(model(INPUTS), LABELS).item()


def mixed(states, weights):
    return {name: sum(w * state[name] for w, state in zip(weights, states, strict=True)) for name in states[0]}


def test_the_figures_are_those_of_a_plain_loop_and_training_is_unchanged(tmp_path):
    replies = {}

    def keep(partition, reply, task):
        replies[partition] = reply.content["arrays"].to_torch_state_dict()
        return reply

    report, before = BarrierReport(make_model(), LOADER, out=tmp_path, **SMALL), torch.get_rng_state()
    state = final(FedPFN(report=report), ShufflingGrid(tamper=keep), rounds=2)
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(state, final(FedPFN(), rounds=2), rtol=0, atol=0)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), state, rtol=0, atol=0)

    run, clients = load_run(tmp_path), [replies[partition] for partition in range(5)]
    shares, last = [examples / 24 for examples in (4, 4, 5, 5, 6)], run.metrics[-1]
    own = sum(share * loss_of(client) for share, client in zip(shares, clients, strict=True))
    assert last["loss"] == pytest.approx(loss_of(state), abs=1e-6)
    assert last["barrier"]["fusion"]["loss"] == pytest.approx(loss_of(mixed(clients, shares)) - own, abs=1e-6)
    curve = last["barrier"]["curves"][0]
    ends = [clients[client] for client in curve["clients"]]
    assert curve["loss"] == pytest.approx([loss_of(mixed(ends, [1 - a, a])) for a in (0, 0.5, 1)], abs=1e-6)
    assert [line["barrier"]["units_moved"]["share"] for line in run.metrics] == [0, 0]

    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert run.summary["status"] == "completed" and "FedPFN" in page and "cifar" not in page.lower()
    with pytest.raises(InputError, match="BarrierReport"):
        run.model()
    with pytest.raises(InputError, match="in use"):
        final(FedPFN(report=report))


def test_a_loader_that_is_sorted_by_class_gives_a_sample_of_every_class(tmp_path, undrawn):
    always_first = nn.Sequential(*make_model(), nn.Threshold(100, 0))
    by_class = [{"image": INPUTS[:45], "label": torch.full((45,), label), "id": ["a"] * 45} for label in (0, 1)]
    final(FedAvg(report=BarrierReport(always_first, iter(by_class), out=tmp_path, examples=40, **SMALL)), rounds=1)
    [line] = load_run(tmp_path).metrics
    assert line["accuracy"] == 0.5 and line["barrier"]["examples"] == 40
    assert 0.3 < line["barrier"]["mean_model"]["accuracy"] < 0.7


def test_batchnorm_regression_and_a_strategy_that_another_one_drives(tmp_path, undrawn):
    model = nn.Sequential(*make_model(nn.BatchNorm1d), nn.AdaptiveAvgPool1d(1))
    model.objective, batches = SquaredError(), [(INPUTS, INPUTS[:, 0])]
    strategy = FedPNU(report=BarrierReport(model, batches, train_loader=batches, out=tmp_path, every=2, **SMALL))
    Strategy.start(strategy, ShufflingGrid(norm=nn.BatchNorm1d), ArrayRecord(model.state_dict()), 2)
    first, second = load_run(tmp_path).metrics
    assert "accuracy" not in first and "barrier" not in first and second["barrier"]["batchnorm"] == "re-estimated"
    assert (tmp_path / "report.html").exists()


def test_a_run_that_fails_keeps_its_rounds_and_says_why(tmp_path, undrawn):
    grid = ShufflingGrid(tamper=lambda _, reply, task: None if task.content["config"]["server-round"] == 2 else reply)
    with pytest.raises(RunError):
        final(FedAvg(report=BarrierReport(make_model(), LOADER, out=tmp_path, **SMALL)), grid)
    summary = load_run(tmp_path).summary
    assert (summary["status"], summary["rounds"]) == ("failed", 1) and "round 2" in summary["error"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": make_model(nn.BatchNorm1d)}, "train_loader"),
        ({"align": "activation"}, "train_loader"),
        ({"loader": [{"ids": INPUTS, "mask": INPUTS, "label": LABELS}]}, "a dict of ids, mask, label"),
        ({"model": nn.Linear(6, 1), "loader": [(INPUTS, INPUTS[:, :1])]}, "model.objective"),
        ({"model": nn.Linear(6, 1)}, "model.objective"),
        ({"loader": [(INPUTS, LABELS[:, None])]}, r"labels of \(90, 1\)"),
        ({"loader": []}, "no examples"),
        ({"pionts": 3}, "points"),
        ({"split": "train"}, "takes no split"),
        ({"model": nn.Linear(6, 2)}, "no tensor '0.weight'"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        final(FedAvg(report=BarrierReport(**{"model": make_model(), "loader": LOADER} | changes, out=tmp_path / "a")))
    assert not (tmp_path / "a").exists()


@pytest.mark.runtime
def test_the_example_app_gets_its_report_under_flwr_run_with_no_traceback(tmp_path, flower):  # noqa: F811
    nodes = ["--federation-config", "num-supernodes=4 client-resources-num-cpus=2"]
    command = ["flwr", "run", ".", "--stream", *nodes, "--run-config", f"out='{tmp_path}' num-server-rounds=2"]
    _, output = flower.finish(command, cwd=toys.ROOT / "examples/flower_app")
    assert "accuracy" in output, output
    assert not [word for word in ("Traceback", "roll_call", "ERROR") if word in output], output
    run = load_run(tmp_path)
    assert run.metrics[-1]["accuracy"] > 0.8 and [len(line["barrier"]["curves"]) for line in run.metrics] == [6, 6]
    assert (tmp_path / "report.html").exists()
