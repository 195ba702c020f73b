"""The table of metrics, and the pages of runs that it judges by an error."""

from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedalign.report.findings import closing_lines
from fedalign.report.runs import build_page
from fedalign.runs.metrics import LABEL_UNITS, METRICS, numbers
from fedalign.runs.summary import Totals
from fedalign.simulation.app import RoundProgress
from tests import tables, texts, toys
from tests.report.folders import Parsed, drawn, regression_line, write_run

REGRESSION = {"data.name": "table", "data.task": "regression", "data.label_column": "price", "strategy.name": "fedavg"}


def test_every_declared_path_is_one_that_a_run_logs(tmp_path):
    scored = {"rounds": 2, "eval.ema": 0.5, "eval.clients": True, "data.validation": 0.2}
    stream = {"stream.name": "permuted", "stream.rounds_per_task": 1, "stream.earlier_tasks": 1}
    measured = {"barrier.every": 2, "barrier.align": "weight", "diagnostics.every": 2, "diagnostics.examples": 16}
    private = {"privacy.noise_multiplier": 0.1, "privacy.clip": 1.0, "privacy.public_data": True}
    experiments = [
        scored | stream | measured | {"reset.name": "shrink-perturb", "model.width": 4},
        scored | stream | tables.regression(tmp_path),
        scored | texts.play(tmp_path),
        {"rounds": 1, "data.normalize": False} | private,
        {"rounds": 1, "model.lora_rank": 2, "model.init": str(tmp_path / "3" / "model.safetensors")},
        {"rounds": 1, "protocol.name": "fedasync"},
        {"rounds": 1, "protocol.name": "gossip", "strategy.fraction": 1},
    ]
    lines = [line for at, one in enumerate(experiments) for line in toys.run(tmp_path / str(at), one).metrics]
    logged = {tag.replace("/", ".") for line in lines for tag, _ in numbers(line)}
    declared = {metric.path for metric in METRICS.values() if metric.path}
    # These prefixes go before every score alike, and have tests of their own.
    assert [path for path in declared - logged if not path.startswith(("seen_", "unseen_", "average_"))] == []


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
    RoundProgress(0, 5, METRICS["rmse"], shown=True).round_done(regression.metrics[-1])
    assert capsys.readouterr().err.startswith("round 5/5: RMSE 300.0, ")


def test_a_regression_runs_page_speaks_of_errors_alone(regression, undrawn):
    page = build_page([regression])
    text, charts = Parsed(page.html()).text, {chart.title: chart for chart in page.charts}
    assert "test RMSE is 300.0 after 5 rounds" in text and "Worst client\n600.0" in text
    assert "was a gain of 0.250 in loss" in text and "Calibrated barriers are left out" in text
    assert "accuracy" not in text.lower() and "skew can" not in text
    assert drawn(charts["RMSE"])[0][1] == [400, 100, 200, 250, 300]
    assert drawn(charts["Each client's RMSE"]) == [([0, 100], [600, 300])]


def test_an_overlay_of_both_tasks_keeps_each_score_apart(tmp_path, regression, undrawn):
    classifier = write_run(tmp_path / "classifier", metrics=[{"accuracy": 0.25}, {"accuracy": 0.5}])
    page = build_page([classifier, regression])
    assert {"50.0%", "300.0"} <= set(Parsed(page.html()).texts)
    assert [len(drawn(chart)) for chart in page.charts if chart.title in ("Accuracy: test", "RMSE: test")] == [1, 1]


def test_a_private_runs_page_and_closing_lines_say_what_is_withheld(tmp_path, undrawn):
    line = {"lr": 0.1, "epsilon": 2.0, "noise_multiplier": 1.5, "clip": 1.0, "update_norm": 0.5}
    for name, scores, words in (("scored", {"accuracy": 0.5, "loss": 1.0}, "figures;"), ("bare", {}, "and scores on")):
        run = write_run(tmp_path / name, {"privacy.epsilon": 2.0}, [line | scores] * 2, seconds=None)
        (run.path / "partition.json").unlink()
        text = Parsed(build_page([run]).html()).text
        assert words in text and "ε at δ = 1e-05\n2" in text and "Label skew" not in text and "simulation" not in text
        assert ("50.00%" if scores else words) in closing_lines(run)[0]


@pytest.mark.parametrize("settings", [{"strategy.name": "local"}, {"strategy.name": "fedper", "eval.ema": 0.5}])
def test_a_personalised_run_logs_and_shows_the_mean_of_its_clients_own_models(tmp_path, undrawn, settings):
    run = toys.run(tmp_path, settings, {"rounds": 1, "data.validation": 0.2})
    [line] = run.metrics
    assert run.summary["accuracy"] == pytest.approx(fmean(line["by_client"]["accuracy"]))
    assert line["validation_accuracy"] == line["client_validation_accuracy"]["mean"]
    if "eval.ema" in settings:
        # After one round the moving average is the model itself.
        assert (line["ema_accuracy"], line["ema_client_accuracy"]) == (line["accuracy"], line["client_accuracy"])
    assert closing_lines(run)[0].startswith("Accuracy of the clients' own models after 1 round")
    assert "Accuracy of the clients' own models" in Parsed(build_page([run]).html()).texts


@pytest.mark.parametrize("is_regression", [False, True])
def test_one_client_that_keeps_everything_scores_as_its_model_does_on_the_test_set(tmp_path, is_regression):
    settings = {"rounds": 1, "partition.name": "quantity", "partition.clients": 1}
    if is_regression:
        (tmp_path / "homes.csv").write_text("rooms,price\n" + "".join(f"{at % 7},{at}.5\n" for at in range(200)))
        settings |= REGRESSION | {"data.root": str(tmp_path / "homes.csv")}
    alone, shared = (toys.run(tmp_path / name, settings, {"strategy.name": name}) for name in ("local", "fedavg"))
    names = ["loss", *(["rmse", "mae", "r2"] if is_regression else ["accuracy"])]
    assert [alone.metrics[0][name] for name in names] == pytest.approx(
        [shared.metrics[0][name] for name in names], 1e-5
    )
