import numpy as np
import pytest

from fedalign.report import write_run_report
from fedalign.report.curves import MAX_POINTS, Series, draw_panel
from fedalign.report.panels import PANELS, score_panel
from fedalign.report.partition import partition_facts
from fedalign.report.runs import build_page
from fedalign.report.settings import run_labels
from fedalign.runs.metrics import METRICS
from tests.report.folders import HOSTILE, Parsed, barrier, drawn, tasks, write_run

PANEL = {panel.name: panel for panel in (*PANELS, score_panel(METRICS["accuracy"]))}


def words(*runs):
    return Parsed(build_page(runs).html()).text


@pytest.mark.parametrize(("fusion", "reading"), [(-0.25, "gain"), (0.25, "cost")])
def test_the_fusion_barrier_is_read_in_words_beside_the_clients(tmp_path, undrawn, fusion, reading):
    text = words(write_run(tmp_path, metrics=[{"barrier": barrier(fusion, batchnorm="re-estimated")}]))
    assert f"in round 1 was a {reading} of 0.250 in loss" in text
    assert "on the barrier's examples, it gained 20.0 points" in text
    assert "1.500" in text
    assert "were re-estimated on training data" in text


def test_a_single_round_gets_no_chart(tmp_path):
    metrics = [{"accuracy": 0.25}, {"accuracy": 0.5, "barrier": barrier(-0.25)}]
    series = [Series(name, [write_run(tmp_path / name, metrics=metrics)]) for name in "abc"]
    assert draw_panel(PANEL["fusion-loss-barrier"], series) is None
    once = write_run(tmp_path / "once", metrics=[{"accuracy": 0.5, "diagnostics": {"dead_by_layer": {"fc1": 0.5}}}])
    assert not [chart.title for chart in build_page([once]).charts if chart.axes.get_xlabel() == "Round"]
    assert drawn(draw_panel(PANEL["accuracy"], series)) == [([1, 2], [0.25, 0.5])] * 3


@pytest.mark.parametrize(("accuracy", "lines"), [(0.6, 2), (0.7, 3)])
def test_the_global_model_is_drawn_when_it_is_not_the_average(tmp_path, accuracy, lines):
    metrics = [{"barrier": barrier(global_model={"accuracy": accuracy})}]
    assert draw_panel(PANEL["client-accuracy"], [Series("", [write_run(tmp_path, metrics=metrics)])]) is None
    run = write_run(tmp_path, metrics=metrics * 2)
    assert len(drawn(draw_panel(PANEL["client-accuracy"], [Series("", [run])]))) == lines


def test_a_stream_is_drawn_by_task(tmp_path, undrawn):
    diagnostics = {"dead": 0.25, "feature_rank": 7, "dead_by_layer": {"fc1": 0.5}}
    metrics = tasks([0.9, 0.7], diagnostics=diagnostics, earlier_accuracy=0.3, reset={"loss_jump": 0.5})
    run = write_run(tmp_path, {"stream.name": "permuted", "stream.rounds_per_task": 2}, metrics)
    page = build_page([run])
    charts = {chart.title: chart for chart in page.charts}
    assert drawn(charts["Accuracy"]) == [([1, 2], [0.9, 0.7])]
    assert drawn(charts["Online accuracy"])[0][1] == pytest.approx([0.3, 0.3])
    assert drawn(charts["Units reset"]) == [([1, 2], [3, 3])]
    assert drawn(charts["Forgetting"]) == [([1, 2], [0.3, 0.3])]
    assert drawn(charts["Loss jump at a reset"]) == drawn(charts["Dead units by layer"]) == [([1, 2], [0.5, 0.5])]
    points = charts["Feature rank against the error"].axes.collections[0].get_offsets()
    assert np.allclose(points, [[7, 0.1], [7, 0.3]])
    assert "Curvature rank" not in charts
    assert {"Accuracy, first task", "90.0%", "Accuracy, last task", "70.0%"} <= set(Parsed(page.html()).texts)


def test_seeds_are_drawn_as_their_mean_and_range(tmp_path):
    runs = [write_run(tmp_path / str(a), metrics=[{"accuracy": a}] * 2) for a in (0.125, 0.25, 0.75)]
    chart = draw_panel(PANEL["accuracy"], [Series("arm", runs)])
    assert drawn(chart) == [([1, 2], [0.375, 0.375])]
    assert set(chart.axes.collections[0].get_paths()[0].vertices[:, 1]) == {0.125, 0.75}


def test_overlaid_runs_are_named_by_the_settings_that_matter(tmp_path):
    first = write_run(tmp_path / "a", {"strategy.name": "fedavg", "strategy.mask_ratio": 0.1, "engine.workers": 1})
    second = write_run(tmp_path / "b", {"strategy.name": "fedpfn", "client.lr": 0.5})
    assert run_labels([first, second]) == ["FedAvg, learning rate = 0.03", "FedPFN, learning rate = 0.5"]
    assert run_labels([first, write_run(tmp_path / "c", first.config)]) == ["a", "c"]


def test_a_failure_and_missing_replies_are_told(tmp_path, undrawn):
    metrics = [{"dropped": [4, 2], "rejected": [{"client": 7, "reason": HOSTILE}]}, {"dropped": [2]}]
    text = words(write_run(tmp_path, metrics=metrics, status="failed", error="too few replies"))
    assert "This run failed, with 2 of 50 rounds done. too few replies" in text
    assert "dropped out\n1, 2\n2, 4\n3" in text
    assert f"rejected: {HOSTILE}\n1\n7\n1" in text


def test_null_and_missing_figures_still_give_a_page(tmp_path):
    nulls = barrier(None, pairs={"loss": None}, clients={"accuracy": None})
    runs = [
        write_run(tmp_path / "empty", status="diverged", error="round 1 is not finite"),
        write_run(tmp_path / "null", metrics=[{"accuracy": 0.1, "loss": None, "barrier": nulls, "diagnostics": None}]),
    ]
    (tmp_path / "empty" / "partition.json").unlink()
    write_run_report(runs, tmp_path / "page.html")
    text = Parsed((tmp_path / "page.html").read_text(encoding="utf-8")).text
    assert "round 1 is not finite" in text
    assert not {"None", "nan"} & set(text.split())


def test_a_huge_run_gives_a_small_page(tmp_path):
    rng = np.random.default_rng(0)
    metrics = [{"accuracy": value, "dropped": [index]} for index, value in enumerate(rng.random(5_000))]
    counts = rng.integers(0, 3, (10_000, 200)).tolist()
    page = build_page([write_run(tmp_path, metrics=metrics, counts=counts, classes=list(map(str, range(200))))])
    x, y = drawn(page.charts[0])[0]
    assert len(x) == MAX_POINTS
    assert y[0] == pytest.approx(np.mean([line["accuracy"] for line in metrics[:5]]))
    assert len(page.html()) < 400_000


@pytest.mark.parametrize(("counts", "skew"), [([[2, 2], [5, 5]], "0.00"), ([[4, 0], [0, 4]], "0.50")])
def test_label_skew(counts, skew):
    assert partition_facts(np.array(counts))["Label skew"] == skew
