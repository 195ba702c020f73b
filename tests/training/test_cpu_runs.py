"""Whole runs on the C kernels, and with backpropagation written out."""

import json
from functools import cache

import pytest
import torch

from fedalign.config.model import ModelSettings
from fedalign.errors import InputError, RunError
from fedalign.methods import LocalMethod, Needs
from fedalign.models import build_model
from fedalign.training.cpu import choice, library
from fedalign.training.cpu.backprop import Backprop
from fedalign.training.cpu.block import Block
from tests import toys
from tests.engines.stripes import CNN

PYTORCH = {"engine.kernels": "pytorch"}


class Undeclared(LocalMethod):
    def loss(self, step, loss):
        return loss


EDITS = {
    "frozen weight": lambda model: model.head.weight.requires_grad_(False),
    "weight's hook": lambda model: model.head.weight.register_hook(torch.zeros_like),
    "layer's hook": lambda model: model.fc_act1.register_forward_hook(lambda layer, inputs, output: 0 * output),
    "model's hook": lambda model: model.register_forward_hook(lambda layer, inputs, output: 0 * output),
    "new layer": lambda model: setattr(model, "fc_act1", torch.nn.Threshold(1e9, 0)),
}


class Editing(LocalMethod):
    """Leaves the classifier's weight no gradient, by an edit that it does not declare."""

    needs = Needs()

    def __init__(self, edit):
        self.edit = edit

    def begin(self, client):
        EDITS[self.edit](client.model)

    def end(self, client):
        assert torch.equal(client.weights["head.weight"], client.global_weights["head.weight"])
        assert self.edit == "model's hook" or not torch.equal(
            client.weights["head.bias"], client.global_weights["head.bias"]
        )


class CopyingInEvaluationMode(LocalMethod):
    def begin(self, client):
        assert client.model.head.training

    def end(self, client):
        client.model.head.eval()
        client.train_copy(client.global_weights, 1)


@pytest.fixture
def compiled():
    if library.fault():
        pytest.skip(library.fault())


@pytest.fixture
def lose_compiler(monkeypatch, tmp_path):
    """Call it to make this a machine with no compiler and an empty cache."""

    def lose():
        monkeypatch.setenv("CC", str(tmp_path / "absent"))
        monkeypatch.setattr(library, "_attempt", cache(library._attempt.__wrapped__))

    return lose


def assert_same_bytes(first, second):
    assert first.model_path.read_bytes() == second.model_path.read_bytes()
    assert toys.without_times(first.metrics) == toys.without_times(second.metrics)


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy.name": "fedpnu", "local.name": "scaffold", "model.depth": 1, "client.batch_size": 7},
        {"reset.name": ["redo", "snr"], "reset.redo.tau": 0.6, "model.depth": 3, "client.optimizer": "adam"},
        CNN | {"strategy.name": "fedpnu", "reset.name": "redo", "reset.redo.tau": 0.6, "reset.redo.every": 1},
        CNN | {"model.name": "mlp", "model.width": 128},
    ],
)
def test_written_out_backpropagation_gives_autograds_bytes(tmp_path, monkeypatch, request, settings):
    if "model.name" in settings:
        request.getfixturevalue("compiled")
    calls, original = [], Backprop.__call__
    monkeypatch.setattr(Backprop, "__call__", lambda *arguments: calls.append(1) or original(*arguments))
    written_out = toys.run(tmp_path / "a", settings)
    assert calls
    monkeypatch.setattr(Backprop, "fits", lambda *arguments: False)
    assert_same_bytes(written_out, toys.run(tmp_path / "b", settings))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("model", [{"model.depth": 1}, CNN], ids=["mlp", "cnn"])
def test_no_fast_path_skips_an_edit_to_the_model(tmp_path, model, edit):
    method = {"local.name": f"{__name__}:Editing", "local.args": {"edit": edit}}
    assert toys.run(tmp_path, model, method, {"rounds": 1, "client.weight_decay": 0}).metrics[0]["clients"] == 4


def test_the_next_client_gets_training_mode_back_after_a_method_trains_a_copy(tmp_path):
    method = {"local.name": f"{__name__}:CopyingInEvaluationMode"}
    assert toys.run(tmp_path, method, {"rounds": 1}).metrics[0]["clients"] == 4


@pytest.mark.parametrize("style", [{"norm": "layer"}, {"dropout": 0.1}, {"activation": "tanh"}, {"name": "cnn"}])
def test_any_other_layer_is_left_to_autograd(style):
    assert not Backprop.fits(build_model(ModelSettings(**{"name": "mlp"} | style), (1, 28, 28), 10))


def test_a_first_layer_that_keeps_its_weights_in_children_is_left_to_autograd():
    model = build_model(ModelSettings(name="mlp"), (1, 28, 28), 10)
    assert Backprop.fits(model)
    # As LoRA wraps it.
    model.fc1 = torch.nn.Sequential(model.fc1)
    assert not Backprop.fits(model)


@pytest.mark.parametrize(
    "settings",
    [
        {"reset.name": "redo", "reset.redo.tau": 0.6, "reset.redo.every": 1},
        {"model.norm": "group", "model.dropout": 0.1, "local.name": ["moon", "sam"]},
    ],
)
def test_both_kernels_train_the_same_model_but_for_rounding(tmp_path, compiled, settings):
    fast, plain = toys.run(tmp_path / "a", CNN, settings), toys.run(tmp_path / "b", CNN, settings, PYTORCH)
    assert (fast.summary["kernels"], plain.summary["kernels"]) == ("c", "pytorch")
    assert fast.model_path.read_bytes() != plain.model_path.read_bytes()
    torch.testing.assert_close(toys.weights(fast), toys.weights(plain), rtol=1e-3, atol=1e-4)
    assert fast.metrics[-1].get("units_reset") == plain.metrics[-1].get("units_reset") != 0


def test_a_method_that_reads_features_gives_the_same_bytes_on_any_lanes(tmp_path, compiled):
    moon = CNN | {"local.name": "moon"}
    assert_same_bytes(toys.run(tmp_path / "a", moon), toys.run(tmp_path / "b", moon, {"engine.lanes": 3}))


@pytest.mark.parametrize(
    "settings", [{"model.name": "mlp"}, {"model.norm": "batch"}, {"local.name": f"{__name__}:Undeclared"}]
)
def test_a_run_that_the_c_kernels_do_not_suit_never_compiles(tmp_path, monkeypatch, settings):
    monkeypatch.delattr(library, "_attempt")
    assert toys.run(tmp_path, CNN, settings, {"rounds": 1}).summary["kernels"] == "pytorch"


def test_a_run_that_began_without_a_compiler_stays_on_pytorch(tmp_path, monkeypatch, compiled, lose_compiler):
    lose_compiler()
    for name in ("new", "released"):
        assert toys.run(tmp_path / name, CNN, {"rounds": 1}).summary["kernels"] == "pytorch"
    monkeypatch.undo()
    file = tmp_path / "released/summary.json"
    file.write_text(json.dumps({key: one for key, one in json.loads(file.read_text()).items() if key != "kernels"}))
    expected = toys.run(tmp_path / "plain", CNN, PYTORCH)
    for name in ("new", "released"):
        resumed = toys.run(tmp_path / name, CNN, resume=True)
        assert resumed.summary["kernels"] == "pytorch"
        assert_same_bytes(resumed, expected)


def test_a_run_on_the_c_kernels_goes_on_only_with_them(tmp_path, monkeypatch, compiled, lose_compiler):
    toys.run(tmp_path / "a", CNN, {"rounds": 1})
    with pytest.raises(InputError, match=r"engine\.kernels was 'auto'"):
        toys.run(tmp_path / "a", CNN, PYTORCH, resume=True)
    lose_compiler()
    assert toys.run(tmp_path / "a", CNN, {"rounds": 1}, resume=True).summary["kernels"] == "c"
    with pytest.raises(InputError, match=r"trains on the C kernels.*no C compiler"):
        toys.run(tmp_path / "a", CNN, resume=True)
    monkeypatch.undo()
    assert_same_bytes(toys.run(tmp_path / "a", CNN, resume=True), toys.run(tmp_path / "b", CNN, {"engine.workers": 2}))


@pytest.mark.parametrize("norm", ["none", "group"])
def test_a_wrong_gradient_stops_a_run_as_it_starts(tmp_path, monkeypatch, compiled, norm):
    def slightly_wrong(*arguments, **options):
        of_inputs, of_weight, *rest = original(*arguments, **options)
        return [of_inputs, of_weight * 1.01, *rest]

    original = Block.backward
    monkeypatch.setattr(Block, "backward", slightly_wrong)
    choice._check.cache_clear()
    with pytest.raises(RunError, match="disagree with autograd"):
        toys.run(tmp_path / "run", CNN, {"model.norm": norm})
    assert not (tmp_path / "run").exists()
