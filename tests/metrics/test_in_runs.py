"""A metric reaches the log, the clients' results, the barriers and `fuse`, and unseen clients are scored apart."""

import json
import math

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, median_absolute_error, roc_auc_score

import fedalign
from fedalign import InputError
from fedalign.cli import main
from fedalign.fusion import interpolate
from tests import tables, toys


def hospitals(folder):
    """Hospital c has no sick patient, and only the test file has x and y."""
    rng = np.random.default_rng(0)
    for split, names, count in (("train", "abc", 180), ("test", "abcxy", 100)):
        client = np.resize(list(names), count)
        sick = (np.arange(count) % 4 == 0) & (client != "c")
        signs = rng.normal(sick * np.where(client == "x", -1, 2), 1, (2, count)).round(3)
        columns = {"client": client, "pulse": signs[0], "fever": signs[1], "label": sick.astype(int)}
        tables.write_csv(folder / f"{split}.csv", columns)
    return tables.BASE | {"data.root": str(folder), "eval.metrics": ["f1"], "eval.by": "auroc", "data.validation": 0.25}


def oracle(model, federation, examples):
    inputs, labels = next(federation.data.batcher.in_order(examples, 1000, None))
    with torch.no_grad():
        positive = model(inputs).double().softmax(1)[:, 1]
    found = {"auroc": roc_auc_score(labels, positive), "f1": f1_score(labels, positive > 0.5)}
    return found | {"accuracy": accuracy_score(labels, positive > 0.5)}


def assert_logged(line, expected, prefix=""):
    assert {name: line[prefix + name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    changes = {"eval.clients": True, "barrier.every": 3, "barrier.examples": 100, "output.keep_clients": True}
    return hospitals(tmp_path_factory.mktemp("hospitals")) | changes


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return toys.run(tmp_path_factory.mktemp("run"), settings)


def test_each_split_and_client_is_scored_as_by_scikit_learn(run):
    federation, model, line = fedalign.load_federation(run.config), run.model(), run.metrics[-1]
    test, (_, owners) = federation.examples("test", 0), federation.unseen_clients(0)
    groups = {"": test, "validation_": federation.examples("validation", 0)}
    for prefix, examples in (groups | {"seen_": test[owners < 0], "unseen_": test[owners >= 0]}).items():
        assert_logged(line, oracle(model, federation, examples), prefix)
    assert (line["by_unseen_client"]["clients"], line["by_unseen_client"]["examples"]) == (["x", "y"], [20, 20])
    unseen = [oracle(model, federation, test[owners == client])["auroc"] for client in (0, 1)]
    assert line["by_unseen_client"]["auroc"] == pytest.approx(unseen) and unseen[0] < 0.5 < unseen[1]
    own = [oracle(model, federation, federation.client_test_examples(client, 0))["auroc"] for client in (0, 1)]
    assert line["by_client"]["auroc"] == pytest.approx([*own, None])
    assert_logged(line["client_auroc"], {"mean": np.mean(own), "worst": min(own)})
    assert (run.summary["auroc"], run.summary["unseen_f1"]) == (line["auroc"], line["unseen_f1"])


def test_rows_that_name_no_client_are_neither_seen_nor_unseen(tmp_path):
    plain = hospitals(tmp_path) | {"rounds": 1, "barrier.every": 0}
    before = toys.run(tmp_path / "before", plain).metrics[-1]
    with (tmp_path / "test.csv").open("a") as file:
        file.write(",9,9,0\n" * 10)
    after = toys.run(tmp_path / "after", plain).metrics[-1]
    assert after["loss"] != pytest.approx(before["loss"])
    assert_logged(after, {name: before[name] for name in ("seen_loss", "seen_auroc", "unseen_loss")})


def test_guessing_the_commonest_class(run):
    assert_logged(run.summary["baseline"], {"accuracy": 0.8, "auroc": 0.5, "f1": 0})
    assert (run.summary["baseline"]["class"], run.summary["positive_class"]) == ("0", "1")


def test_barriers_hold_the_metric(run):
    federation, model, barrier = fedalign.load_federation(run.config), run.model(), run.metrics[-1]["barrier"]
    states, drops = toys.client_weights(run), []

    def auroc(state):
        model.load_state_dict(state)
        return oracle(model, federation, federation.examples("test", 0))["auroc"]

    for curve in (curve for curve in barrier["curves"] if curve["kind"] == "pair"):
        values = [auroc(interpolate(*(states[client] for client in curve["clients"]), at)) for at in (0, 0.5, 1)]
        assert curve["auroc"] == pytest.approx(values, abs=1e-6)
        drops.append(max(0, (values[0] + values[2]) / 2 - values[1]))
    assert barrier["pairs"]["auroc"] == pytest.approx(np.mean(drops), abs=1e-6)
    parts = np.average([auroc(states[client]) for client in range(3)], weights=federation.client_sizes(0))
    assert barrier["fusion"]["auroc"] == pytest.approx(parts - run.metrics[-1]["auroc"], abs=1e-6)


def test_workers_and_pieces_change_nothing(run, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("fedalign.simulation.scoring._PIECE", 7)
    toys.assert_same(run, toys.run(tmp_path / "workers", settings, {"engine.workers": 2}))
    plain = toys.run(tmp_path / "plain", settings, {"eval.metrics": [], "eval.by": None, "barrier.every": 0})
    assert plain.model_path.read_bytes() == run.model_path.read_bytes()
    assert_logged(plain.metrics[-1], {key: run.metrics[-1][key] for key in ("unseen_accuracy", "seen_loss")})


def test_fuse_and_barrier_go_by_the_metric(run, tmp_path, capsys):
    clients = [str(run.path / "clients" / f"client-{client}.safetensors") for client in (0, 2)]
    clients += ["--config", str(run.path)]
    with pytest.raises(SystemExit, match="0"):
        main(["barrier", *clients, "--align", "none", "--json"])
    found = json.loads(capsys.readouterr().out)
    [logged] = [curve for curve in run.metrics[-1]["barrier"]["curves"] if sorted(curve["clients"]) == [0, 2]]
    assert found["curve"]["auroc"] == pytest.approx(logged["auroc"], abs=1e-6)
    assert found["end_auroc"] == pytest.approx(np.mean([model["auroc"] for model in found["models"]]))
    with pytest.raises(SystemExit, match="0"):
        main(["fuse", *clients, "--soup", "--out", str(tmp_path / "soup.safetensors")])
    printed = " ".join(capsys.readouterr().out.split())
    assert "lowers the soup's AUROC" in printed and f"{found['models'][0]['auroc']:.3f}" in printed
    assert f"best parent's is {max(model['auroc'] for model in found['models']):.3f}" in printed


def test_an_object_in_regression_gets_the_labels_units_and_keeps_its_direction(tmp_path, capsys):
    from torchmetrics import CatMetric

    class MedianError(CatMetric):
        higher_is_better = False

        def update(self, predictions, targets):
            super().update((predictions - targets).abs())

        def compute(self):
            return super().compute().quantile(0.5)

    config = toys.config(tables.regression(tmp_path), {"data.validation": 0.2, "eval.clients": True})
    run = fedalign.run(config, {"eval.by": MedianError()}, out=tmp_path / "run")
    data = fedalign.load_federation(config).data
    inputs, labels = next(data.batches("test", 1000))
    expected = median_absolute_error(labels, run.model()(inputs).detach()) * data.schema.target[1]
    line, reopened = run.metrics[-1], fedalign.load_run(run.path)
    assert line["MedianError"] == pytest.approx(expected, rel=1e-5)
    assert line["client_MedianError"]["worst"] == max(line["by_client"]["MedianError"])
    assert reopened.best == min(run.metrics, key=lambda line: line["validation_MedianError"])
    assert reopened.config.eval.lower_is_better == ["MedianError"]
    with pytest.warns(UserWarning, match="left out"), pytest.raises(SystemExit, match="2"):
        main(["fuse", *[str(run.path)] * 2, "--config", str(run.path), "--soup", "--out", str(tmp_path / "soup.pt")])
    assert "cannot choose the soup" in " ".join(capsys.readouterr().err.split())


def test_a_mean_over_personal_models_leaves_out_clients_without_an_auroc(settings, tmp_path):
    line = toys.run(tmp_path, settings, {"strategy.name": "fedper", "barrier.every": 0}).metrics[-1]
    assert line["auroc"] == pytest.approx(np.mean(line["by_client"]["auroc"][:2]))
    assert math.isfinite(line["unseen_auroc"]) and "seen_auroc" not in line


def test_a_common_positive_class_is_refused(tmp_path):
    columns = tables.patients() | {"label": ["diseased", "healthy", "healthy", "healthy"] * 40}
    changes = {"data.root": str(tables.write_csv(tmp_path / "table.csv", columns)), "eval.metrics": ["f1"], "rounds": 1}
    with pytest.raises(InputError, match=r'eval\.positive = "diseased"'):
        toys.run(tmp_path / "run", tables.BASE, changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval.by": "aurok"}, "did you mean 'auroc'"),
        ({"eval.by": "rmse"}, "this task has no rmse"),
        ({"eval.metrics": ["f1", "F1"]}, "two of them"),
        ({"eval.metrics": "top-5"}, "more than 5 classes"),
        ({"eval.metrics": "bleu"}, "scores generated answers"),
        ({"eval.metrics": "torch.nn:Identity"}, "should be a torchmetrics.Metric"),
        ({"eval.metrics": "torchmetrics.classification:BinaryAUROC"}, "BinaryAUROC failed"),
        ({"eval.metrics": "torchmetrics:MeanMetric"}, "which way is better"),
        ({"eval.metrics": "f1", "eval.positive": "1"}, "exactly two classes"),
        ({"eval.patience": 2}, "set data.validation"),
        ({"eval.patience": 2, "data.validation": 0.2, "eval.every": 0}, "counts scorings"),
        ({"eval.patience": 2, "data.validation": 0.2, "stream.name": "permuted"}, "different tasks"),
    ],
)
def test_refusals_come_before_any_file(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_on_a_gpu_the_metrics_are_those_of_the_cpu(card, run, settings, tmp_path):
    line = toys.run(tmp_path, settings, {"engine.device": "cuda", "engine.lanes": 2}).metrics[-1]
    for name in ("auroc", "unseen_auroc"):
        assert line[name] == pytest.approx(run.metrics[-1][name], abs=0.01)
