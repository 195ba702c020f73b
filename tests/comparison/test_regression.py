"""A comparison of runs that have an error and no accuracy. The runs are scripted, so each answer is known."""

import csv

import pytest
from scipy import stats

from fedalign import load_config
from fedalign.comparison.export import write_results
from fedalign.comparison.page import build_page
from fedalign.comparison.paper import paper_tables
from fedalign.comparison.planning import make_plan
from fedalign.comparison.statistics import paired_difference
from fedalign.comparison.tables import make_tables
from fedalign.errors import InputError
from tests.report.folders import Parsed, drawn, regression_line

REGRESSION = {"data.name": "table", "data.task": "regression", "data.label_column": "price"}


def script(config):
    """The error falls by round to 250, less 20 under FedPFN. The middle rate is best, on validation data alone."""
    last = 250.3 + config.seed % 1000 - (20 + config.seed % 1000 * 2) * (config.strategy.name == "fedpfn")
    validation = 100 + 1000 * abs(config.client.lr - 0.03)
    return [regression_line(rmse, validation_rmse=validation) for rmse in [400, 300, last - 5, *[last] * 5]]


@pytest.fixture
def compared(scripted, tmp_path):
    (tmp_path / "homes.csv").write_text("rooms,price\n" + "".join(f"{at % 7},{at}.5\n" for at in range(200)))
    config = REGRESSION | {"data.root": str(tmp_path / "homes.csv"), "model.name": "mlp", "partition.name": "iid"}
    options = {"vary": {"strategy.name": ["fedavg", "fedpfn"]}, "tune": {"client.lr": [0.01, 0.03, 0.1]}}
    return lambda **more: scripted(script, config | {"engine.workers": 1}, **options | more)


def test_the_lowest_error_wins_everywhere(compared, undrawn):
    comparison = compared()
    plain, masked = comparison.arms
    assert plain.tuning.chosen.values == {"client.lr": 0.03}
    assert plain.tuning.judged_by == "validation RMSE, last round"
    interval = stats.ttest_rel(masked.values["rmse"], plain.values["rmse"]).confidence_interval()
    assert (masked.difference().low, masked.difference().high) == pytest.approx(interval)
    assert [masked.verdict(), masked.verdict("by_client_rmse_mean"), masked.verdict("r2")] == [
        *["lower error"] * 2,
        "higher",
    ]
    assert plain.values["best_rmse"] == pytest.approx([245.3, 246.3, 247.3])
    assert (plain.target, plain.values["rounds_to_target"]) == (253, [3, 3, 3])
    assert compared(target=300).arms[0].values["rounds_to_target"] == [2, 2, 2]

    main, [paper] = make_tables(comparison)[0], paper_tables(comparison)
    assert main.header[2] == "RMSE, last round"
    assert main.rows[1][2:4] == ["229.3 ± 1.0", "-22.0 [-27.0, -17.0]"]
    assert paper.bold == {(1, paper.header.index(title)) for title in ("RMSE", "Mean client", "Worst client")}
    assert "lowest mean" in paper.caption
    page, charts = build_page(comparison)
    assert charts["differences"].axes.lines[0].get_xdata().tolist() == pytest.approx([-20, -22, -24])
    assert drawn(charts["each-client"])[0][1] == pytest.approx([2 * 251.3, 251.3])
    write_results(comparison)
    [_, row] = csv.DictReader((comparison.path / "table.csv").read_text().splitlines())
    assert float(row["rmse_difference"]) == pytest.approx(-22) and row["comparisons"] == "1"
    for text in (Parsed(page.html()).text, " ".join(row), (comparison.path / "table.md").read_text()):
        assert not [
            word for word in ("accuracy", "(%)", "calibrated", "skew") if word in text.lower().replace("moved (%)", "")
        ]


@pytest.mark.parametrize(
    ("vary", "target", "message"),
    [
        ({"data.task": ["regression", "classification"]}, None, "data.task differs"),
        (
            {"strategy.name": ["fedavg", "fedpfn"], "data.task": ["regression", "classification"]},
            None,
            "data.task differs",
        ),
        ({"data.label_column": ["price", "area"]}, None, "data.label_column differs between arms"),
        ({}, -1.0, "--target is an RMSE above 0"),
    ],
)
def test_what_has_no_common_scale_is_refused(vary, target, message):
    options = {"name": "", "tune": {}, "seeds": 1, "tune_seeds": 1, "baseline": None, "overridden": set()}
    with pytest.raises(InputError, match=message):
        make_plan(load_config(REGRESSION), vary=vary, target=target, **options)
    grouped = {"strategy.name": ["fedavg", "fedpfn"], "data.label_column": ["price", "area"]}
    assert len(make_plan(load_config(REGRESSION), vary=grouped, target=5.0, **options)[0].rows) == 4


@pytest.mark.parametrize("unit", [1e-19, 1, 1e12])
def test_a_verdict_does_not_depend_on_the_labels_unit(unit):
    baseline = [unit * value for value in (1.1, 2.3, 3.7)]
    assert paired_difference([unit * value for value in (2.1, 3.4, 4.6)], baseline).is_clear
    assert not paired_difference([value + 0.1 * unit for value in baseline], baseline).is_clear
