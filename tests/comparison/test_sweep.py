"""Sweeps, alignment and moving averages in a comparison's results, with scripted figures in place of training."""

import csv

import numpy as np
import pytest

from fedalign.comparison.answer import answer
from fedalign.comparison.export import print_comparison, write_results
from fedalign.comparison.page import build_page
from fedalign.comparison.paper import paper_tables
from fedalign.comparison.sweep import find_sweep
from fedalign.comparison.tables import make_tables
from fedalign.report.chart import Chart
from tests.comparison.conftest import NOISE, TINY, flat
from tests.report.folders import barrier, drawn

ARMS = TINY | {"arm": [{"label": name, "set": {"strategy": name}} for name in ("fedavg", "fedpfn")]}


@pytest.mark.parametrize(
    ("groups", "key", "values", "rows"),
    [
        (["client.lr=0.1", "client.lr=1e-05", "client.lr=2"], "client.lr", ["1e-05", "0.1", "2"], [""]),
        (["client.lr=0.1, rounds=2", "client.lr=0.2, rounds=2"], "client.lr", ["0.1", "0.2"], ["rounds = 2"]),
        (["client.clip=2", "client.clip=1", "client.clip=unset"], "client.clip", ["2", "1", "unset"], [""]),
        (["mlp, rounds=2", "mlp, rounds=1", "cnn, rounds=2", "cnn, rounds=1"], "rounds", ["1", "2"], ["MLP", "CNN"]),
        (["data.root=a, b", "data.root=c, d"], "", ["data.root=a, b", "data.root=c, d"], [""]),
    ],
)
def test_one_key_goes_across_and_the_others_down(groups, key, values, rows):
    sweep = find_sweep(groups)
    assert (sweep.key, sweep.values, list(sweep.rows)) == (key, values, rows)
    assert find_sweep(groups[:1]) is None


def test_a_sweep_of_two_keys_has_one_grid_and_one_plot_and_names_every_clear_verdict(scripted, capsys, monkeypatch):
    def script(config):
        gain = {(3, 0.4): 0.1, (3, 0.6): -0.1}.get((config.client.epochs, config.strategy.mask_ratio), 0)
        return flat(0.5 + (gain + NOISE[config.seed]) * (config.strategy.name == "fedpfn"))

    comparison = scripted(script, ARMS, vary={"client.epochs": [1, 2, 3], "strategy.mask_ratio": [0.2, 0.4, 0.6]})
    grid = make_tables(comparison)[0]
    assert grid.header == ["Setting", "Arm", *(f"Mask ratio = 0.{digit}" for digit in "246")]
    assert grid.bold == {(5, 3), (5, 4)}
    assert grid.rows[4][:3] == ["Local epochs = 3", "FedAvg", "50.0 ± 0.0"] and grid.rows[5][3].startswith("* +10.0 [")
    assert answer(comparison)[0] == (
        "Of 9 differences from FedAvg in accuracy, 2 are clear. "
        f"Clearly better: FedPFN at local epochs = 3, mask ratio = 0.4 ({grid.rows[5][3][2:]}). "
        f"Clearly worse: FedPFN at local epochs = 3, mask ratio = 0.6 ({grid.rows[5][4][2:]})."
    )
    assert len(paper_tables(comparison)[0].header) == 8
    [(name, chart)] = build_page(comparison)[1].items()
    assert (name, chart.axes.get_xlabel(), chart.keys[2].label) == ("gain", "Mask ratio", "FedPFN, local epochs = 3")
    assert drawn(chart)[2][1] == pytest.approx([0, 10, -10], abs=0.04)
    monkeypatch.setenv("COLUMNS", "100")
    print_comparison(comparison)
    assert len(capsys.readouterr().out.splitlines()) <= 20


def test_a_sweep_is_plotted_and_tabled_against_its_key(scripted, monkeypatch):
    def script(config):
        rate = config.client.lr
        if config.strategy.name == "fedavg" and (rate == 1 or (rate, config.seed) == (0.1, 0)):
            return None
        moved = {"share": rate / 2, "by_layer": {"fc1": rate, "fc2": 0.0}}
        return flat(0.5 + 0.25 * config.seed, barrier=barrier(units_moved=moved, calibrated={"loss": 0.25}))

    comparison = scripted(script, ARMS, vary={"client.lr": [1.0, 0.01, 0.1]}, seeds=2)
    tables = {table.title: table for table in make_tables(comparison)}
    assert tables["Accuracy by learning rate"].header == [
        "Arm",
        *(f"Learning rate = {rate}" for rate in (0.01, 0.1, 1)),
    ]
    assert tables["Accuracy by learning rate"].rows[0] == ["FedAvg", "62.5 ± 17.7", "75.0†", "diverged"]
    assert tables["Alignment between pairs of clients"].rows[0][:4] == [
        "Learning rate = 1",
        "FedPFN",
        "50.0 ± 0.0",
        "0.250 ± 0.000",
    ]
    assert tables["Units moved by layer"].header == ["Setting", "Arm", "fc1", "fc2"]
    assert comparison.warnings() == ["fedavg diverged at client.lr = 0.1, 1."]

    page, charts = build_page(comparison)
    axes = charts["sweep-accuracy"].axes
    np.testing.assert_equal(drawn(charts["sweep-accuracy"])[0], ([0.01, 0.1, 1], [0.625, 0.75, np.nan]))
    assert drawn(charts["sweep-units-moved"])[1] == ([0.01, 0.1, 1], [0.005, 0.05, 0.5])
    assert axes.get_xscale() == "log" and axes.collections[0].get_segments()[0][:, 1].tolist() == [0.5, 0.75]
    [crosses] = [each.get_offsets() for each in axes.collections if each.get_label() == "diverged"]
    assert crosses[:, 0].tolist() == [0.1, 1] and axes.get_ylim()[0] < crosses[0, 1] < 0.5

    monkeypatch.setattr(Chart, "svg", lambda chart: b"")
    monkeypatch.setattr("fedalign.comparison.page.build_page", lambda _: (page, dict(list(charts.items())[:2])))
    write_results(comparison)
    assert (scripted.out / "plots/sweep-accuracy.pdf").read_bytes().startswith(b"%PDF")
    with (scripted.out / "table.csv").open(encoding="utf-8") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["units_moved"], row["units_moved.fc1"], row["calibrated_loss_barrier"]) == ("0.5", "1.0", "0.25")


def test_an_arm_with_a_moving_average_is_judged_by_it(scripted):
    def script(config):
        if config.strategy.name == "fedavg":
            return flat(0.5, validation_accuracy=config.client.lr)
        # The global model would choose the higher rate, and its average the lower.
        averages = {"ema_accuracy": 0.75, "ema_validation_accuracy": 1 - config.client.lr}
        return flat(0.25, validation_accuracy=config.client.lr, **averages)

    comparison = scripted(script, ARMS, tune={"client.lr": [0.01, 0.1]}, seeds=1, baseline="fedpfn")
    plain, averaged = comparison.arms
    assert [arm.tuning.chosen.values["client.lr"] for arm in comparison.arms] == [0.1, 0.01]
    assert [averaged.values[name] for name in ("accuracy", "best_accuracy", "rounds_to_target")] == [
        [0.75],
        [0.75],
        [1],
    ]
    assert (plain.target, plain.difference().mean) == (0.75, -0.25)
    table = make_tables(comparison)[0]
    assert [row[2] for row in table.rows] == ["50.0", "¶ 75.0"] and "¶ Judged by the moving average" in table.caption
    assert [y[0] for _, y in drawn(build_page(comparison)[1]["accuracy"])] == [0.5, 0.75]
