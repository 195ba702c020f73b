import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedalign
from fedalign.cli import main
from fedalign.config.data import with_client_column
from fedalign.data import load_data
from fedalign.errors import InputError
from tests import tables, toys

pytestmark = pytest.mark.filterwarnings("ignore:the data has no test split")


def network(state):
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))
    layers = sorted({name.rpartition(".")[0] for name in state}, key=lambda name: (name == "head", name))
    for layer, name in zip(model[::2], layers, strict=True):
        layer.load_state_dict({key: state[f"{name}.{key}"] for key in ("weight", "bias")})
    return model


def by_hand(config):
    """Each split's rows, their inputs and their standardised labels; and the labels' deviation."""
    data, frame = load_data(with_client_column(config.data, config.partition)), pd.DataFrame(tables.patients())
    numbers = frame[["dose", "income", "cost"]]
    trained = numbers.iloc[data.examples("train").rows]
    scaled = ((numbers - trained.mean()) / trained.std(ddof=0)).join(pd.get_dummies(frame.ward)).astype("float32")
    inputs, labels = torch.tensor(scaled.drop(columns="cost").to_numpy()), torch.tensor(scaled.cost.to_numpy())
    rows = {split: data.examples(split).rows for split in ("train", "validation", "test")}
    return {split: (frame.iloc[at], inputs[at], labels[at]) for split, at in rows.items()}, trained.cost.std(ddof=0)


def test_errors_are_logged_in_the_label_s_units(tmp_path, monkeypatch):
    monkeypatch.setattr("fedalign.simulation.scoring._PIECE", 7)
    changes = {"data.validation": 20, "eval.clients": True, "barrier.every": 3, "strategy.name": "fedpfn"}
    run = toys.run(tmp_path / "run", tables.regression(tmp_path), changes, {"client.epochs": 3})
    (splits, deviation), model, last = by_hand(run.config), network(toys.weights(run)), run.metrics[-1]
    for split, prefix in (("validation", "validation_"), ("test", "")):
        rows, inputs, labels = splits[split]
        errors = (model(inputs)[:, 0] - labels).detach().numpy() * deviation
        squared = np.mean(errors**2)
        expected = [squared**0.5, np.abs(errors).mean(), 1 - squared / rows.cost.var(ddof=0), squared / deviation**2]
        assert [last[prefix + key] for key in ("rmse", "mae", "r2", "loss")] == pytest.approx(expected, rel=1e-4)
    own = [np.mean(errors[rows.client == client] ** 2) ** 0.5 for client in last["by_client"]["clients"]]
    assert last["by_client"]["rmse"] == pytest.approx(own, rel=1e-4)
    assert last["client_rmse"]["worst"] == max(last["by_client"]["rmse"])
    assert last["r2"] > 0.9
    assert not [key for key in last if "accuracy" in key]
    barrier = last["barrier"]
    assert barrier["global_model"] == {"loss": pytest.approx(last["loss"]), "accuracy": None}
    assert barrier["fusion"]["loss"] == pytest.approx(barrier["mean_model"]["loss"] - barrier["clients"]["loss"])
    assert [barrier["fusion"]["accuracy"], barrier["pairs"]["accuracy"], barrier["calibrated"]] == [None] * 3


def test_training_is_gradient_descent_on_the_squared_error(tmp_path):
    changes = tables.regression(tmp_path) | {"client.batch_size": 200, "client.momentum": 0, "client.weight_decay": 0}
    first, second = (toys.run(tmp_path / str(rounds), changes, {"rounds": rounds}) for rounds in (1, 2))
    model, (_, inputs, labels) = network(toys.weights(first)), by_hand(first.config)[0]["train"]
    loss = (model(inputs)[:, 0] - labels).square().mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    torch.testing.assert_close(network(toys.weights(second)).state_dict(), model.state_dict())
    assert second.metrics[-1]["train_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_captured_lanes_train_the_same_model(tmp_path, card):
    changes = tables.regression(tmp_path) | {"engine.device": "cuda", "barrier.every": 3}
    captured = toys.run(tmp_path / "captured", changes, {"engine.lanes": 2})
    assert captured.summary["hardware"]["captured"]
    toys.assert_same(captured, toys.run(tmp_path / "eager", changes, {"engine.capture": False, "engine.lanes": 1}))


def test_streams_resets_and_diagnostics_apply(tmp_path):
    changes = {"partition.name": "dirichlet", "stream.name": "permuted", "stream.rounds_per_task": 1, "eval.ema": 0.5}
    changes |= {"reset.name": "redo", "diagnostics.every": 3, "barrier.every": 3, "barrier.align": "weight"}
    last = toys.run(tmp_path / "run", tables.regression(tmp_path), changes).metrics[-1]
    assert min(last["earlier_rmse"], last["ema_rmse"], last["diagnostics"]["gradient_norm"]) > 0
    assert last["barrier"]["aligned"]["loss"] >= 0


def test_arrays_and_texts_can_have_numbers_to_predict(tmp_path):
    values = np.array([-1.5, 0.25, 7.0, 100.0])
    np.savez(tmp_path / "a.npz", x_train=np.eye(4), y_train=values, x_test=np.eye(4), y_test=values[:, None])
    tables.write_csv(tmp_path / "train.csv", {"text": list("abcd"), "label": values})
    tables.write_csv(tmp_path / "test.csv", {"text": list("abcd"), "label": values})
    for source in ({"name": "npz"}, {"name": "table", "text_column": "text"}):
        data = load_data(fedalign.load_config({"data": source | {"root": tmp_path, "task": "regression"}}).data)
        _, labels = next(data.batches("test", 4))
        mean, std = data.schema.target
        assert labels.numpy() * std + mean == pytest.approx(values[data.examples("test").rows], abs=1e-5)
        assert (labels.mean().item(), labels.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-6)
    with pytest.raises(InputError, match=r"whole number.*regression"):
        load_data(fedalign.load_config({"data": {"name": "npz", "root": tmp_path}}).data)


@pytest.mark.parametrize(
    ("key", "value"),
    [("local.name", "logit-adjust"), ("stream.name", "noisy"), ("data.classes", [0, 1]), ("data.name", "mnist")],
)
def test_what_needs_classes_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=f"{key}.* (needs classes|holds no labels for)"):
        fedalign.load_config({"data.name": "table", "data.task": "regression", key: value})


def test_a_barrier_between_regressions_shows_no_accuracy(tmp_path, capsys, undrawn):
    run = toys.run(tmp_path / "run", tables.regression(tmp_path), {"data.test_share": 0.2})
    options = ["--config", str(run.path), "--set", "output.report=true", "--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match="0"):
        main(["barrier", str(run.path), str(run.path), *options])
    shown = capsys.readouterr().out + (tmp_path / "out" / "report.html").read_text()
    assert f"{run.metrics[-1]['loss']:.3f}" in shown
    assert "nan%" not in shown and "Accuracy along the path" not in shown
