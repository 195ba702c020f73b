"""Settings that change nothing, where no table of keys could know."""

import pytest

from fedalign.comparison import compare
from tests import toys


@pytest.mark.filterwarnings("ignore:client.momentum")
def test_arms_that_train_the_same_model_are_called_identical(tmp_path, undrawn):
    config = toys.config({"client.optimizer": "torch.optim:Adam", "rounds": 1, "engine.workers": 1})
    comparison = compare(config, vary={"client.momentum": [0.0, 0.9]}, seeds=2, out=tmp_path)
    assert comparison.arms[1].verdict() == "identical to baseline"


def test_a_wrapped_strategys_own_sampling_is_named(tmp_path):
    settings = {"strategy.name": "flwr.serverapp.strategy:FedAvg", "strategy.args.fraction_train": 0.5, "rounds": 1}
    with pytest.warns(UserWarning, match="fraction_train, does nothing"):
        toys.run(tmp_path, settings)


def test_centralised_training_resets_alike_at_any_fraction(tmp_path):
    settings = {"strategy.name": "centralised", "reset.name": "snr", "reset.snr.grace_examples": 1, "model.depth": 4}
    whole, part = (toys.run(tmp_path / str(share), settings, {"strategy.fraction": share}) for share in (1.0, 0.1))
    assert sum(line["units_reset"] for line in whole.metrics) > 0
    toys.assert_same(whole, part)
