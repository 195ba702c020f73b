"""A run's calibrated barriers and units moved, against those worked out from its saved clients."""

import itertools
from statistics import fmean

import pytest
from torch import nn

from fedalign.fusion import align, average, calibrated_score
from fedalign.report.findings import findings
from fedalign.runs.experiment import Experiment
from tests import toys
from tests.training import simulated_card

MEASURED = {"rounds": 1, "barrier.every": 1, "partition.clients": 3, "output.keep_clients": True}
APART = {"client.independent_init": True, "partition.name": "dirichlet", "partition.alpha": 0.5}


@pytest.mark.parametrize(
    ("split", "fitted_on", "start"), [("test", "train", 0), ("train", "train", 30), ("test", "test", 30)]
)
def test_the_figures_are_those_of_the_saved_clients(tmp_path, split, fitted_on, start):
    result = toys.run(tmp_path, MEASURED, APART, {"barrier.split": split, "barrier.calibration_split": fitted_on})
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


def test_nothing_is_calibrated_when_every_training_example_is_scored(tmp_path):
    barrier = toys.run(tmp_path, MEASURED, {"barrier.split": "train", "barrier.examples": 120}).metrics[-1]["barrier"]
    assert (barrier["calibrated"], barrier["calibrated_fusion"], barrier["units_moved"]["share"]) == (None, None, 0)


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
