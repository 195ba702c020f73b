"""The simulated time to a target, with scripted clocks whose ratios are known."""

import csv
import math

import numpy as np
import pytest
from scipy import stats

from fedalign.comparison.answer import answer
from fedalign.comparison.export import print_comparison, write_results
from fedalign.comparison.page import build_page
from fedalign.comparison.paper import paper_tables
from fedalign.comparison.statistics import paired_speedup
from tests.comparison.conftest import TINY, table
from tests.report.folders import drawn

STEP = [2.0, 2.5, 2.2]


def arms(rounds):
    settings = {"Sync": {}, "Buffered": {"protocol.name": "fedbuff", "protocol.buffer": 1, "rounds": rounds}}
    listed = [{"label": label, "set": one} for label, one in settings.items()]
    return TINY | {"clock": {"spread": 1}, "arm": listed}


def script(config):
    """A synchronous round is 2 updates in 20 s, and a buffered round 1 update in a `STEP`. An update gains 8 points."""
    is_buffered = config.protocol.name == "fedbuff"
    clients, seconds = (1, STEP[config.seed]) if is_buffered else (2, 20.0)
    extra = {"staleness": 1.0} if is_buffered else {}
    return [
        {"accuracy": 0.08 * clients * number, "clients": clients, "clock": seconds * number} | extra
        for number in range(1, config.rounds + 1)
    ]


def test_the_speedup_is_a_paired_interval_of_ratios_and_unequal_work_gets_no_verdict(scripted, undrawn):
    comparison = scripted(script, arms(5), target=0.3)
    sync, buffered = comparison.arms
    assert (sync.values["time_to_target"], buffered.values["time_to_target"]) == ([40] * 3, [4 * one for one in STEP])
    logs = np.log([40 / (4 * one) for one in STEP])
    found, expected = buffered.speedup, np.exp([logs.mean(), *stats.ttest_1samp(logs, 0).confidence_interval()])
    assert [found.ratio, found.low, found.high] == pytest.approx(expected)
    assert (buffered.verdict("time_to_target"), buffered.verdict()) == ("sooner", "no claim: unequal work")
    assert buffered.difference() is None and "rounds_to_target" not in buffered.values
    assert table(comparison, "Time to the target")["Buffered"]["Verdict"] == "sooner"
    text = " ".join(answer(comparison))
    assert "Clearly sooner than Sync: Buffered (4.50× [" in text and "10 in Sync and 5 in Buffered" in text
    assert "highest" not in text and "worse" not in text and not paper_tables(comparison)[0].bold
    charts = build_page(comparison)[1]
    assert "Round" not in [chart.axes.get_xlabel() for chart in charts.values()]
    times, scores = drawn(charts["time"])[1]
    assert [times[-1], scores[-1]] == pytest.approx([5 * stats.gmean(STEP), 0.4])
    write_results(comparison)
    [_, row] = csv.DictReader((scripted.out / "table.csv").read_text("utf-8").splitlines())
    assert (float(row["speedup_ratio"]), row["speedup_verdict"]) == (found.ratio, "sooner")
    assert float(row["time_to_target"]) == pytest.approx(4 * stats.gmean(STEP))


def test_equal_work_keeps_its_verdict_and_a_missed_target_is_told(scripted, capsys):
    def stalls(config):
        is_stalled = config.protocol.name == "fedbuff" and config.seed == 1
        return [line | {"accuracy": 0.1} if is_stalled else line for line in script(config)]

    comparison = scripted(stalls, arms(10), target=0.3)
    assert table(comparison, "Accuracy")["Buffered"]["Verdict"] == "no clear difference"
    row = table(comparison, "Time to the target")["Buffered"]
    assert (row["Verdict"], row["Time to 30.0%"]) == ("no clear difference", "1 of 3 missed")
    assert row["Speed-up"].startswith("≤ ") and comparison.arms[1].estimate("time_to_target") is None
    print_comparison(comparison)
    printed = capsys.readouterr().out.strip()
    opening = "Sync reaches accuracy 30.0% soonest, in 40.0 s of simulated time. Not reached on every seed: Buffered."
    assert printed.startswith(opening) and "Speed-up" in printed
    assert sum("─" in line for line in printed.splitlines()) == 1


def test_a_missed_target_gives_a_bound_that_can_only_claim_its_own_side():
    quick, never = [(1.0, 9.0), (1.1, 9.0), (1.2, 9.0)], [(None, 10.0), (9.0, 10.0), (None, 10.0)]
    ahead, behind = paired_speedup(quick, never), paired_speedup(never, quick)
    assert (ahead.bound, ahead.high, ahead.lead) == ("at least", math.inf, 1)
    assert (behind.bound, behind.low, behind.lead) == ("at most", 0, -1)
    assert ahead.ratio == pytest.approx((10 * 9 * 10 / (1.1 * 1.2)) ** (1 / 3)) == 1 / behind.ratio
    # A run that ended early without reaching the target must not count as quick.
    assert paired_speedup([(None, 0.1), (None, 0.11), (None, 0.13)], quick).lead == 0
    assert paired_speedup(never, never) is None
