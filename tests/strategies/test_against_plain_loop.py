import pytest
import torch

from tests import toys
from tests.strategies.plain_loop import plain_federation

STRONG = {"local.name": "none", "local.fedprox.mu": 0.5, "local.feddyn.alpha": 0.3}
STRONG |= {f"local.{name}.strength": 0.05 for name in ("l2", "l2_init", "wasserstein")}


def check(folder, settings):
    result = toys.run(folder, STRONG, settings)
    torch.testing.assert_close(toys.weights(result), dict(plain_federation(result.config)), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("strategy", ["fedavg", "fedpfn", "fedpnu"])
@pytest.mark.parametrize("correction", ["none", "fedprox", "scaffold", "feddyn"])
def test_each_mask_with_each_correction(tmp_path, strategy, correction):
    check(tmp_path, {"strategy.name": strategy, "local.name": correction, "strategy.fraction": 0.5, "rounds": 5})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"client.optimizer": "adam", "client.lr": 0.003, "strategy.name": "fedpnu"},
        {"client.momentum": 0.0, "client.lr_decay": 0.5, "client.epochs": 2},
        {"client.steps": 1, "strategy.name": "fedpnu", "local.name": "scaffold"},
        {"model.norm": "batch", "client.batch_size": 64, "strategy.name": "fedpfn"},
        {"model.name": "resnet20", "model.width": 4, "model.depth": 1, "model.norm": "none", "strategy.name": "fedpnu"},
        {"client.optimizer": "adamw", "client.lr": 0.003, "client.weight_decay": 0.5, "strategy.name": "fedpfn"},
        {"client.optimizer": "torch.optim:RMSprop", "client.optimizer_args.eps": 0.1, "strategy.name": "fedpnu"},
        {"client.clip": 0.2},
        {"client.clip": 0.2, "strategy.name": "fedpnu", "local.name": ["scaffold", "l2"]},
        {"local.name": "l2"},
        {"local.name": "l2-init", "strategy.name": "fedpfn"},
        {"local.name": ["scaffold", "wasserstein"]},
    ],
    ids=str,
)
def test_local_training_options(tmp_path, settings):
    check(tmp_path, settings)
