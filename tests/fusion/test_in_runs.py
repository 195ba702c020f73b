"""A run's calibrated barriers and units moved, against those worked out from its saved clients."""

import itertools
import json
import math
from statistics import fmean

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedalign.cli.merging.barrier import measure_barriers
from fedalign.errors import InputError
from fedalign.fusion import align, average, calibrated_score
from fedalign.report.findings import findings
from fedalign.runs.experiment import Experiment
from tests import toys
from tests.training import simulated_card

MEASURED = {"rounds": 1, "barrier.every": 1, "partition.clients": 3, "output.keep_clients": True}
APART = {"client.independent_init": True, "partition.name": "dirichlet", "partition.alpha": 0.5}


@pytest.mark.parametrize(
    ("settings", "split", "fitted_on", "start"),
    [
        ({}, "test", "test", 30),
        ({"barrier.split": "train"}, "train", "train", 30),
        ({"barrier.calibration_split": "validation", "data.validation": 30}, "test", "validation", 0),
        ({"barrier.calibration_split": "train", "stream.name": "random-label"}, "test", "test", 30),
    ],
)
def test_the_figures_are_those_of_the_saved_clients(tmp_path, settings, split, fitted_on, start):
    result = toys.run(tmp_path, MEASURED, APART, settings)
    barrier, clients = result.metrics[-1]["barrier"], toys.client_weights(result)
    experiment = Experiment(result.config)
    model, federation = experiment.seeded_model(), experiment.federation
    scored = list(federation.batches(split, 0, 100, stop=30))
    fitted = list(federation.batches(fitted_on, 0, 100, start=start, stop=start + 30))

    def loss(state):
        model.load_state_dict(state)
        return calibrated_score(model, scored, fitted).loss

    states, sizes = [clients[client] for client in range(3)], federation.client_sizes(0).tolist()
    own, mean, fusion = fmean(map(loss, states), sizes), loss(average(states, sizes)), barrier["calibrated_fusion"]
    found = fusion["clients"]["loss"], fusion["mean_model"]["loss"], fusion["loss"]
    assert found == pytest.approx((own, mean, mean - own), abs=1e-4)
    pairs = list(itertools.combinations(states, 2))
    gap = fmean(loss(average(pair)) - fmean(map(loss, pair)) for pair in pairs)
    assert barrier["calibrated"]["midpoint_loss_gap"] == pytest.approx(gap, abs=1e-4)
    assert barrier["calibrated"].keys() == barrier["pairs"].keys()
    orders = [order for pair in pairs for order in align(model, *pair, batches=scored).permutations.values()]
    moved = fmean(place != unit for order in orders for place, unit in enumerate(order.tolist()))
    assert moved > 0.7 and barrier["units_moved"]["share"] == pytest.approx(moved, abs=0.05)
    assert list(barrier["units_moved"]["by_layer"]) == ["fc1", "fc2"]


def noise():
    generator = torch.Generator().manual_seed(0)
    return tuple(
        TensorDataset(torch.rand(count, 1, 8, 8, generator=generator), torch.randint(4, (count,), generator=generator))
        for count in (200, 400)
    )


@pytest.mark.parametrize("scored", [200, 395, 1000])
def test_models_that_only_memorise_calibrate_to_a_guess_with_no_barrier(tmp_path, capsys, scored):
    overfitted = {"data.name": f"{__name__}:noise", "partition.name": "shared", "partition.clients": 2}
    overfitted |= {"model.width": 64, "client.epochs": 20, "client.batch_size": 25, "client.lr": 0.05}
    run = toys.run(tmp_path, MEASURED, overfitted, {"barrier.examples": scored, "barrier.calibration_examples": 200})
    barrier = run.metrics[-1]["barrier"]
    assert barrier["mean_model"]["loss"] > 2 * math.log(4)
    assert barrier["calibrated_fusion"]["mean_model"]["loss"] == pytest.approx(math.log(4), abs=0.05)
    assert barrier["calibrated"]["loss"] < 0.01

    measure_barriers(sorted(run.path.glob("clients/*")), run.config, repair=False, out=None, print_json=True)
    found = json.loads(capsys.readouterr().out)["calibrated"]["curve"]["loss"]
    assert found == pytest.approx(barrier["curves"][0]["calibrated"]["loss"], abs=1e-4)


@pytest.mark.parametrize(("split", "message"), [("train", "may have memorised"), ("validation", "set data.validation")])
def test_a_split_that_cannot_calibrate_is_refused(tmp_path, split, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path, MEASURED, {"barrier.calibration_split": split})


class Branching(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(36, num_classes)

    def forward(self, images):
        return super().forward(images.flatten(1) if images.isfinite().all() else 0)


def test_a_model_that_cannot_be_traced_runs_and_its_report_says_so(tmp_path):
    result = toys.run(tmp_path, MEASURED, {"model.name": f"{__name__}:Branching"})
    assert result.metrics[-1]["barrier"]["calibrated"]["loss"] >= 0
    assert "could not be measured: model Branching cannot be traced" in findings(result)[0]


def test_the_simulated_card_measures_as_the_cpu_does(tmp_path, monkeypatch):
    settings = MEASURED | APART | {"barrier.pairs": 1, "barrier.to_global": 0}
    expected = toys.run(tmp_path / "cpu", settings).metrics[-1]["barrier"]
    with simulated_card.install(monkeypatch):
        found = toys.run(tmp_path / "card", settings, {"engine.device": "cuda"}).metrics[-1]["barrier"]
    assert found["units_moved"] == expected["units_moved"]
    assert found["calibrated"] == pytest.approx(expected["calibrated"], abs=1e-3)
