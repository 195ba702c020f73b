"""Calibrating on examples that the models have memorised: it is warned of, and a held-out split avoids it."""

import json
import math

import pytest
import torch
from torch.utils.data import TensorDataset

import fedalign
from fedalign.cli.merging.barrier import measure_barriers
from fedalign.errors import InputError
from fedalign.report.closing import closing_lines
from fedalign.report.findings import findings
from tests import toys
from tests.report.folders import barrier, write_run

# Two clients share labels that no image predicts, so all that they can do is memorise.
OVERFITTED = {
    "rounds": 1,
    "data.name": f"{__name__}:noise",
    "partition.name": "shared",
    "partition.clients": 2,
    "model.width": 64,
    "client.epochs": 20,
    "client.batch_size": 25,
    "client.lr": 0.05,
    "barrier.every": 1,
    "barrier.examples": 200,
    "barrier.calibration_examples": 200,
    "output.keep_clients": True,
}
HELD_OUT = {"barrier.calibration_split": "test"}


def noise():
    generator = torch.Generator().manual_seed(0)
    return tuple(
        TensorDataset(torch.rand(count, 1, 8, 8, generator=generator), torch.randint(4, (count,), generator=generator))
        for count in (200, 400)
    )


def warned(run):
    return ["may mislead" in " ".join(lines) for lines in (findings(run), closing_lines(run))]


def test_a_held_out_split_calibrates_what_training_examples_cannot(tmp_path, capsys):
    on_train, on_test = toys.run(tmp_path / "train", OVERFITTED), toys.run(tmp_path / "test", OVERFITTED, HELD_OUT)
    assert on_train.model_path.read_bytes() == on_test.model_path.read_bytes()
    assert (warned(on_train), warned(on_test)) == ([True, True], [False, False])
    fitted, held = (run.metrics[-1]["barrier"] for run in (on_train, on_test))
    assert fitted["calibration_accuracy"] > 0.9 and held["calibration_accuracy"] < 0.4
    # Nothing beats a guess among four classes.
    assert held["calibrated_fusion"]["mean_model"]["loss"] == pytest.approx(math.log(4), abs=0.05)
    assert fitted["calibrated_fusion"]["mean_model"]["loss"] > 2 * math.log(4)

    for run, count in ((on_train, 2), (on_test, 0)):
        measure_barriers(sorted(run.path.glob("clients/*")), run.config, repair=False, out=None, print_json=True)
        found = json.loads(capsys.readouterr().out)
        assert sum("may mislead" in warning for warning in found["warnings"]) == count
        in_run = run.metrics[-1]["barrier"]["calibrated"]["midpoint_loss_gap"]
        assert found["calibrated"]["midpoint_loss_gap"] == pytest.approx(in_run, abs=1e-3)


def test_a_comparison_names_the_arms(tmp_path):
    config = toys.config(OVERFITTED)
    comparison = fedalign.compare(config, vary={"client.lr": [1e-6, 0.05]}, seeds=1, out=tmp_path)
    (warning,) = [text for text in comparison.warnings() if "may mislead" in text]
    assert "for client.lr=0.05: they" in warning


@pytest.mark.parametrize(
    ("accuracy", "examples", "expected"),
    [(0.75, 1000, True), (0.69, 1000, False), (0.75, 100, False), (None, 1000, False)],
)
def test_a_small_gap_or_one_within_noise_is_no_warning(tmp_path, accuracy, examples, expected):
    run = write_run(
        tmp_path, (), [{"clients": 2, "barrier": barrier(calibration_accuracy=accuracy, examples=examples)}]
    )
    assert ("may mislead" in " ".join(findings(run))) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (HELD_OUT | {"barrier.examples": 400}, "barrier.examples scores all 400"),
        ({"barrier.calibration_split": "validation"}, "set data.validation"),
    ],
)
def test_a_split_with_nothing_to_fit_on_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path, OVERFITTED, settings)
