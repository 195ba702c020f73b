"""The sentences that open a report, in each case that could make one false."""

import pytest

from fedalign.report.findings import closing_lines, findings
from fedalign.report.runs import build_page
from tests.report.folders import HOSTILE, Parsed, barrier, drawn, write_run


def moved(share, notes=(), **layers):
    return {"share": share, "by_layer": layers, "notes": list(notes)}


def told(path, *barriers, config=(), clients=2, **options):
    metrics = [{"clients": clients, "barrier": each} for each in barriers]
    return " ".join(findings(write_run(path, config, metrics, **options)))


@pytest.mark.parametrize(
    ("units", "reading"),
    [
        (moved(0.0, a=0.0, b=0.0), "were aligned: over 1 sampled pair, weight matching moved none of the units. The"),
        (moved(0.0004), "were nearly aligned: over 1 sampled pair, weight matching moved under 0.1% of"),
        (moved(0.2, a=0.1, b=0.3), "20.0% of the units. No layer had a larger share than b, with 30.0%."),
        (moved(0.9996), "mostly misaligned: over 1 sampled pair, weight matching moved over 99.9%"),
        (moved(0.0, ["b is held"]), "none of the units that can be matched"),
        (moved(None, ["it branches"]), "could not be measured: it branches."),
    ],
)
def test_alignment(tmp_path, units, reading):
    text = told(tmp_path, barrier(units_moved=units, calibrated={"loss": 0.25}))
    assert reading in text and "was 0.125, and 0.250 once calibrated" in text


def test_an_earlier_misalignment_is_not_hidden(tmp_path):
    text = told(tmp_path, barrier(units_moved=moved(0.4)), barrier(units_moved=moved(0.0)))
    assert "In round 2 the clients' neurons were aligned" in text and "In round 1 the overall share was 40.0%" in text


@pytest.mark.parametrize(
    ("raw", "calibrated", "reading"),
    [
        (-0.5, -0.1, "a gain of 0.100, so those two account for 80% of the gain. Both are marks of label skew"),
        (-0.5, 0.1, "a cost of 0.100, so those two account for all of the gain"),
        (-0.5, -0.6, "none of the gain. Label skew is 0.38"),
        (0.4, 0.3, "a cost of 0.300, so those two account for 25% of the cost"),
        (0.4, 0.0001, "neither a gain nor a cost, so those two account for over 99% of the cost"),
        (0.0, 0.3, "averaging was a cost of 0.300. Label skew is"),
        (-0.5, None, "label skew's part in that is not known"),
        (None, 0.3, "a loss was not finite"),
    ],
)
def test_the_split_of_the_fusion_gap(tmp_path, raw, calibrated, reading):
    assert reading in told(tmp_path, barrier(raw, calibrated_fusion={"loss": calibrated}))


def test_label_skew_is_not_blamed_among_iid_clients(tmp_path):
    text = told(tmp_path, barrier(-0.5, calibrated_fusion={"loss": -0.1}), counts=[[50, 50], [51, 49]])
    assert "Label skew can have little part" in text and "marks of label skew" not in text


def test_collapsed_models_are_not_passed_off_as_aligned(tmp_path):
    assert "no better than chance (50.0%)" in told(tmp_path, barrier(mean_model={"accuracy": 0.5}))
    assert "chance" not in told(tmp_path, barrier())


def test_what_was_not_measured_is_not_claimed(tmp_path):
    assert "did not record units moved" in told(tmp_path, barrier())
    assert "no sampled pair" in told(tmp_path, barrier(pairs=None))
    assert "barrier.pairs = 0" in told(tmp_path, barrier(pairs=None), config={"barrier.pairs": 0})
    assert told(tmp_path, barrier(), clients=1).endswith("so there was nothing to align or to fuse.")
    assert told(tmp_path).startswith("No barrier was measured")
    assert told(tmp_path, config={"barrier.every": 0}).startswith("Barriers were off")


def test_the_page_opens_with_the_result_and_a_layers_name_stays_text(tmp_path):
    units = moved(0.25, **{HOSTILE: 0.5, "b": 0.0})
    page = build_page([write_run(tmp_path, metrics=[{"accuracy": 0.125, "barrier": barrier(units_moved=units)}])])
    parsed = Parsed(page.html())
    assert (
        parsed.text.index("test accuracy is 12.5% after 1 round.") < parsed.text.index(HOSTILE)
        and "script" not in parsed.tags
    )
    # The averaged model scored 60% on the barrier's examples, which must not pass for the result.
    assert "60.0%" not in parsed.text.partition("As last measured")[0]
    bars = next(chart for chart in page.charts if chart.title == "Units moved by layer").axes.patches
    assert [bar.get_width() for bar in bars] == [50, 0]


def test_the_moving_average_is_drawn_and_printed(tmp_path):
    metrics = [{"accuracy": 0.25, "ema_accuracy": share} for share in (0.1, 0.2, 0.3, 0.4, 0.5)]
    metrics[-1]["barrier"] = barrier(units_moved=moved(0.5), calibrated={"loss": 0.25})
    run = write_run(tmp_path, {"strategy.name": "fedavg"}, metrics, rounds=5, accuracy=0.25, accuracy_last5=None)
    assert drawn(build_page([run]).charts[0])[1][1] == [0.1, 0.2, 0.3, 0.4, 0.5]
    assert closing_lines(run) == [
        "Accuracy after 5 rounds of fedavg: 25.00%",
        "Accuracy of its moving average: 50.00%",
        "Loss barriers: fusion -0.250, between clients 0.125, calibrated 0.250",
        "Units moved between clients: 50.0%",
    ]
