import pytest

from fedalign.config.model import ModelSettings
from fedalign.models import build_model
from fedalign.training.dense import DenseBackprop
from tests import toys


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy.name": "fedpnu", "local.name": "scaffold", "model.depth": 1, "client.batch_size": 7},
        {"reset.name": ["redo", "snr"], "reset.redo.tau": 0.6, "model.depth": 3, "client.optimizer": "adam"},
    ],
)
def test_a_run_gives_autograds_bytes(tmp_path, monkeypatch, settings):
    calls, original = [], DenseBackprop.__call__
    monkeypatch.setattr(DenseBackprop, "__call__", lambda *arguments: calls.append(1) or original(*arguments))
    written_out = toys.run(tmp_path / "a", settings)
    assert calls
    monkeypatch.setattr(DenseBackprop, "fits", lambda model: False)
    by_autograd = toys.run(tmp_path / "b", settings)
    assert written_out.model_path.read_bytes() == by_autograd.model_path.read_bytes()
    assert toys.without_times(written_out.metrics) == toys.without_times(by_autograd.metrics)


@pytest.mark.parametrize("style", [{"norm": "layer"}, {"dropout": 0.1}, {"activation": "tanh"}, {"name": "cnn"}])
def test_any_other_layer_is_left_to_autograd(style):
    assert not DenseBackprop.fits(build_model(ModelSettings(**{"name": "mlp"} | style), (1, 28, 28), 10))
