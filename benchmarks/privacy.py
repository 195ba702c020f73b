"""One small private run beside Apple's pfl. Run `python -m benchmarks.privacy` with the `bench` and `privacy` extras.

Both get the same clients and first weights, and take full-batch steps, so that no order of batches sets them apart.
"""

import contextlib
import io
import statistics
import tempfile
from functools import partial
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism, PRVPrivacyAccountant
from safetensors.torch import load_file
from torch import Tensor, nn

import fedalign
from benchmarks.peers.stock.pfl_app import WithLoss
from fedalign.config import Config
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng

SETTINGS = {
    "rounds": 30,
    "data": {"name": "mnist", "train_size": 10_000},
    "partition": {"clients": 500, "alpha": 0.5},
    "model": {"name": "mlp", "width": 32},
    "strategy": {"name": "fedavg", "fraction": 0.1},
    "client": {"epochs": 3, "batch_size": 10_000, "lr": 0.1, "momentum": 0, "weight_decay": 0},
    "privacy": {"noise_multiplier": 1.0, "clip": 0.5, "public_data": True},
    "eval": {"every": 0},
    "barrier": {"every": 0},
    "engine": {"workers": 0, "device": "cpu"},
    "output": {"report": False},
}
SEEDS = range(5)


class SameDraws(GaussianMechanism):
    """pfl's clipping and scale of noise, with fedalign's random numbers in place of its own."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.privacy.clip, config.privacy.noise_multiplier)
        self._seed, self._round = config.seed, 0

    def add_noise(self, statistics: Any, *arguments: Any, **options: Any) -> tuple[Any, Metrics]:
        self._round += 1
        rng = numpy_rng(self._seed, "privacy noise", self._round)
        deviation = self.relative_noise_stddev * self.clipping_bound
        noisy = statistics.apply_elementwise(
            lambda one: one + torch.tensor(rng.normal(0, deviation, one.shape)).float()
        )
        return noisy, Metrics()


def in_fedalign(config: Config) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The final weights, and the last line of metrics."""
    with tempfile.TemporaryDirectory() as folder:
        run = fedalign.run(config, out=folder)
        return load_file(run.model_path), run.metrics[-1]


def in_pfl(config: Config, mechanism: GaussianMechanism) -> tuple[nn.Module, float]:
    """The final model, and its test accuracy. pfl's cohort has a fixed size."""
    experiment, clients = Experiment(config), config.partition.clients
    federation, model, rng = experiment.federation, experiment.seeded_model(), np.random.default_rng(config.seed)
    np.random.seed(config.seed)
    torch.manual_seed(config.seed)

    def examples(client: int) -> Dataset:
        batches = federation.client_batches(client, 0, batch_size=config.client.batch_size, steps=1, rng=rng)
        return Dataset(next(batches), user_id=str(client))

    cohort = round(clients * config.strategy.fraction)
    sampled = (int(one) for _ in range(config.rounds) for one in rng.choice(clients, cohort, replace=False))
    backend = SimulatedBackend(
        FederatedDataset(examples, partial(next, sampled)), None, [CentrallyAppliedPrivacyMechanism(mechanism)]
    )
    with contextlib.redirect_stdout(io.StringIO()):
        FederatedAveraging().run(
            NNAlgorithmParams(config.rounds, config.rounds, train_cohort_size=cohort, val_cohort_size=None),
            backend,
            PyTorchModel(WithLoss(model), torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1.0)),
            NNTrainHyperParams(
                local_batch_size=None, local_num_epochs=config.client.epochs, local_learning_rate=config.client.lr
            ),
            send_metrics_to_platform=False,
        )
    inputs, labels = next(federation.batches("test", 0, federation.size("test", 0)))
    return model, (model.eval()(inputs).argmax(1) == labels).float().mean().item()


def main() -> None:
    torch.set_num_threads(1)
    # With every client in every round, the two ways of sampling agree.
    config = fedalign.load_config(SETTINGS, {"strategy.fraction": 1, "rounds": 3})
    (ours, line), (theirs, _) = in_fedalign(config), in_pfl(config, SameDraws(config))
    first = Experiment(config).seeded_model().state_dict()
    apart, moved = (max((ours[name] - one[name]).abs().max() for name in ours) for one in (theirs.state_dict(), first))
    print(f"The same draws: weights differ by {apart:.1e} and moved by {moved:.1e}; {line['clipped']:.0%} were clipped")

    accuracies: dict[str, list[float]] = {"fedalign": [], "pfl": []}
    for seed in SEEDS:
        config = fedalign.load_config(SETTINGS, {"seed": seed})
        privacy, line = config.privacy, in_fedalign(config)[1]
        accuracies["fedalign"].append(100 * line["accuracy"])
        accuracies["pfl"].append(100 * in_pfl(config, GaussianMechanism(privacy.clip, privacy.noise_multiplier))[1])
    for name, values in accuracies.items():
        print(f"Its own draws, {name}: {statistics.fmean(values):.1f} ± {statistics.stdev(values):.1f}%")

    accountant = PRVPrivacyAccountant(
        config.rounds,
        config.strategy.fraction,
        "gaussian",
        delta=privacy.delta,
        noise_parameter=privacy.noise_multiplier,
    )
    print(f"ε: {line['epsilon']:.3f} in fedalign, and {accountant.epsilon:.3f} by pfl's PRV accountant")


if __name__ == "__main__":
    main()
