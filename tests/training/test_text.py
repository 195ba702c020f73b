import json
import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedalign.cli import main
from fedalign.comparison import compare
from fedalign.errors import InputError
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from tests import texts, toys


def real_loss(model, inputs, targets):
    return cross_entropy(model(inputs)[targets >= 0], targets[targets >= 0])


@pytest.mark.parametrize("name", ["gpt", "lstm"])
@pytest.mark.filterwarnings("ignore:model.heads")
def test_a_round_and_its_scores_equal_a_plain_loop_over_the_real_tokens(tmp_path, name):
    settings = {"model.name": name, "rounds": 1, "partition.clients": 1, "client.optimizer": "sgd", "client.lr": 0.5}
    settings |= {"client.momentum": 0.0, "client.weight_decay": 0.0, "data.test_share": 0.5, "data.context": 50}
    result = texts.run(tmp_path, "run", settings | {"client.batch_size": 4})
    experiment = Experiment(result.config)
    model, clients, losses = experiment.seeded_model(), experiment.federation, []
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.5), math.ceil(clients.client_size(0, 0) / 4)
    for inputs, targets in clients.client_batches(0, 0, batch_size=4, steps=steps, rng=numpy_rng(0, "batches", 1, 0)):
        optimizer.zero_grad()
        (loss := real_loss(model, inputs, targets)).backward()
        optimizer.step()
        losses += [loss.item()] * int((targets >= 0).sum())
    torch.testing.assert_close(toys.weights(result), model.state_dict())
    [(inputs, targets)], [line] = clients.batches("test", 0, 100), result.metrics
    assert (targets < 0).any() and len(losses) % 50
    assert line["train_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert line["perplexity"] == pytest.approx(real_loss(model, inputs, targets).exp().item(), rel=1e-5)
    assert line["accuracy"] == pytest.approx((model(inputs).argmax(2) == targets).sum().item() / (targets >= 0).sum())


@pytest.mark.parametrize("name", ["gpt", "lstm"])
@pytest.mark.filterwarnings("ignore:model.heads")
def test_no_output_depends_on_later_tokens_or_on_padding(tmp_path, name):
    predictor = Experiment(toys.config(texts.play(tmp_path), {"model.name": name})).seeded_model()
    outputs = predictor(torch.tensor([[1, 2, 3, 4], [1, 2, 5, 6]]))
    assert torch.equal(outputs[0, :2], outputs[1, :2]) and not torch.equal(outputs[0, 2], outputs[1, 2])
    ragged = {"data.name": "tests.texts:ragged", "data.tokens": True, "model.name": name}
    classifier = Experiment(toys.config(texts.GPT, ragged)).seeded_model()
    torch.testing.assert_close(classifier(torch.tensor([[1, 2, 6, 6]])), classifier(torch.tensor([[1, 2]])))


@pytest.mark.parametrize(("factory", "partition"), [("ragged", "dirichlet"), ("counting", "quantity")])
def test_a_factorys_tokens_are_learned(tmp_path, factory, partition):
    settings = {"data.name": f"tests.texts:{factory}", "data.tokens": True, "partition.name": partition}
    line = toys.run(tmp_path, texts.GPT, settings, {"client.epochs": 6, "barrier.every": 3}).metrics[-1]
    assert line["accuracy"] > 0.95 and ("perplexity" in line) == (factory == "counting")


EVERYTHING = {
    "strategy.name": "fedpnu",
    "local.name": ["logit-adjust", "centre", "ntd", "sam", "fedprox"],
    "reset.name": ["redo", "head", "shrink-perturb"],
    "reset.redo.tau": 0.9,
    "stream.name": "permuted",
    "stream.rounds_per_task": 2,
    "stream.task_size": 12,
    "model.dropout": 0.1,
    "eval.clients": True,
    "eval.ema": 0.5,
    "barrier.every": 2,
    "barrier.align": "rotation",
    "diagnostics.every": 3,
    "diagnostics.ranks": ["feature", "fisher"],
}


@pytest.mark.parametrize("name", ["gpt", "lstm"])
@pytest.mark.filterwarnings("ignore:model.heads")
def test_everything_at_once_agrees_across_lanes_workers_and_a_resume(tmp_path, name):
    settings = EVERYTHING | {"model.name": name}
    if name == "lstm":
        # It has no hidden linear layer to centre.
        settings["local.name"] = [method for method in settings["local.name"] if method != "centre"]
    straight = texts.run(tmp_path, "straight", settings, {"output.report": name == "gpt"})
    texts.run(tmp_path, "resumed", settings, {"rounds": 2, "engine.lanes": 3})
    resumed = texts.run(tmp_path, "resumed", settings, {"engine.workers": 2}, resume=True)
    assert straight.model_path.read_bytes() == resumed.model_path.read_bytes()
    assert toys.without_times(straight.metrics)[-1] == toys.without_times(resumed.metrics)[-1]
    assert straight.metrics[0]["units_reset"] > 0 and straight.metrics[-1]["barrier"]["units_moved"]["by_layer"]
    assert name != "gpt" or "Perplexity" in (straight.path / "report.html").read_text(encoding="utf-8")


def test_compare_and_barrier(tmp_path, undrawn, capsys):
    config = toys.config(texts.play(tmp_path), {"engine.workers": 1, "partition.name": "natural"})
    comparison = compare(config, vary={"strategy.name": ["fedavg", "fedpfn"]}, seeds=2, out=tmp_path / "c")
    first, second = comparison.arms[0].runs
    losses = [run.metrics[-1]["loss"] for run in (first, second)]
    assert comparison.arms[0].values["token_loss"] == pytest.approx(losses)
    assert "Perplexity" in (tmp_path / "c/table.md").read_text(encoding="utf-8")
    paths = [str(first.path), str(second.path), "--config", str(first.path), "--set", "output.report=true"]
    with pytest.raises(SystemExit, match="0"):
        main(["barrier", *paths, "--align", "rotation", "--repair", "--json", "--out", str(tmp_path / "b")])
    found = json.loads(capsys.readouterr().out)
    assert found["models"][0]["loss"] == pytest.approx(first.metrics[-1]["loss"], rel=1e-5)
    assert found["loss_barrier"] < found["pairs"][0]["as_given"]["loss_barrier"]


def test_a_model_for_the_other_kind_of_data_is_refused(tmp_path):
    with pytest.raises(InputError, match='"resnet20" cannot apply to text'):
        Experiment(toys.config(texts.play(tmp_path), {"model.name": "resnet20"})).seeded_model()
    with pytest.raises(InputError, match='"gpt" needs text'):
        toys.run(tmp_path / "images", {"model.name": "gpt"})
