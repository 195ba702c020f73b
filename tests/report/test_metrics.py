"""The table of metrics, and the pages of runs that it judges by an error."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedalign.report.closing import closing_lines
from fedalign.report.runs import build_page
from fedalign.runs.metrics import BY_PATH, LABEL_UNITS, METRICS, numbers
from fedalign.runs.summary import Totals
from fedalign.simulation.progress import RoundProgress
from tests.released.recording import ROOT
from tests.report.folders import Parsed, drawn, regression_line, write_run

REGRESSION = {"data.name": "table", "data.task": "regression", "data.label_column": "price", "strategy.name": "fedavg"}


def test_every_declared_path_is_one_that_a_run_logs():
    recorded = [json.loads(file.read_bytes())["last"] for file in ROOT.glob("*/metrics.json")]
    lines = [line for release in recorded for line in release.values()] + [regression_line(1.0, seconds=1.0)]
    # tests/privacy finds these in a private run.
    lines += [{"epsilon": 1.0, "clip": 1.0, "clipped": 0.5}]
    # And tests/methods this, in a run with adapters.
    lines += [{"lora_error": 0.1}]
    logged = {tag.replace("/", ".") for line in lines for tag, _ in numbers(line)}
    # These are made from the names of the test set's scores, as the server makes them.
    derived = ("validation_", "ema_", "client_validation_", "earlier_rmse")
    assert [path for path in BY_PATH if path not in logged and not path.startswith(derived)] == []
    assert all(METRICS[metric.name] is metric for metric in BY_PATH.values())


@given(st.floats(1, 9.9), st.integers(-20, 20))
def test_an_error_of_any_magnitude_is_short_and_keeps_its_digits(leading, power):
    value = leading * 10.0**power
    text = LABEL_UNITS.text(value)
    assert len(text) <= 10 and float(text) == pytest.approx(value, rel=5.1e-4 if value < 1e6 else 5.1e-3)


@pytest.fixture
def regression(tmp_path):
    lines = [regression_line(rmse, round=at + 1, seconds=1.0) for at, rmse in enumerate([400, 100, 200, 250, 300])]
    totals = Totals("rmse")
    for line in lines:
        totals.add(line)
    return write_run(tmp_path / "regression", REGRESSION, lines, **totals.figures())


def test_a_regression_run_ends_with_its_errors(regression, capsys):
    assert closing_lines(regression)[:3] == [
        "RMSE after 5 rounds of fedavg: 300.0",
        "MAE 150.0, R² 0.640",
        "By client: mean 450.0, worst 600.0, 90th percentile 570.0, standard deviation 150.0",
    ]
    assert not [key for key in regression.summary if "accuracy" in key]
    RoundProgress(0, 5, shown=True).round_done(regression.metrics[-1])
    assert capsys.readouterr().err.startswith("round 5/5: RMSE 300.0, ")


def test_a_regression_runs_page_speaks_of_errors_alone(regression, undrawn):
    page = build_page([regression])
    text, charts = Parsed(page.html()).text, {chart.title: chart for chart in page.charts}
    assert "RMSE, best round\n100.0" in text and "RMSE, worst client\n600.0" in text
    assert "The averaged model's loss was 0.500, and the clients' mean 0.750" in text
    assert "accuracy" not in text.lower() and "calibrated" not in text.lower()
    assert drawn(charts["RMSE"])[0][1] == [400, 100, 200, 250, 300]
    assert drawn(charts["Each client's RMSE"]) == [([0, 100], [600, 300])]


def test_an_overlay_of_both_tasks_keeps_each_score_apart(tmp_path, regression, undrawn):
    classifier = write_run(tmp_path / "classifier", metrics=[{"accuracy": 0.25}, {"accuracy": 0.5}])
    page = build_page([classifier, regression])
    assert {"Accuracy and Error", "50.0%", "300.0"} <= set(Parsed(page.html()).texts)
    assert [len(drawn(chart)) for chart in page.charts if chart.title in ("Accuracy: test", "RMSE: test")] == [1, 1]
