import json

import pytest
from scipy import stats

from fedalign.comparison import load_comparison
from fedalign.comparison.answer import answer
from fedalign.comparison.export import write_results
from fedalign.comparison.page import build_page
from fedalign.comparison.paper import paper_tables
from fedalign.comparison.tables import make_tables
from fedalign.report.formats import latex, markdown
from tests.comparison.conftest import NOISE, TINY, flat, table
from tests.report.folders import drawn


def test_methods_go_down_settings_across_and_the_best_is_bold(scripted, undrawn):
    def script(config):
        if (config.strategy.name, config.client.epochs, config.seed) == ("fedpnu", 2, 0):
            return None
        best = "fedavg" if config.client.epochs == 1 else "fedpfn"
        return flat(
            {best: 0.6, "fedpnu": 0.45 * config.client.epochs}.get(config.strategy.name, 0.5) + config.seed / 100
        )

    labels = {"fedavg": "A&B", "fedpfn": "*C*", "fedpnu": "D"}
    arms = [{"label": label, "set": {"strategy.name": name}} for name, label in labels.items()]
    comparison = scripted(script, TINY | {"arm": arms}, vary={"client.epochs": [1, 2]})
    [paper] = paper_tables(comparison)
    assert paper.header == ["Method", "Local epochs = 1", "Δ", "Local epochs = 2", "Δ"]
    assert markdown([paper]).splitlines()[4:7] == [
        r"| A\&B | **61.0 ± 1.0** | – | 51.0 ± 1.0 | – |",
        r"| \*C\* | 51.0 ± 1.0 | -10.0 [-10.3, -9.7] | **61.0 ± 1.0** | +10.0 [+9.7, +10.3] |",
        "| D | 46.0 ± 1.0 | -15.0 [-15.3, -14.7] | 91.5 ± 0.7† | – |",
    ]
    assert r"A\&B & \textbf{61.0 $\pm$ 1.0} & \textendash{} & 51.0 $\pm$ 1.0 &" in latex([paper])
    write_results(comparison)
    assert r"\label{tab:experiment}" in (comparison.path / "paper.tex").read_text(encoding="utf-8")
    assert "*C* has the highest accuracy, 61.0%" in (comparison.path / "report.html").read_text(encoding="utf-8")
    frame = comparison.frame()
    assert len(frame) == 18 and (frame.status == "diverged").sum() == 1
    assert frame.groupby(["arm", "setting"]).accuracy.mean()["*C*", "client.epochs=2"] == pytest.approx(0.61)


def test_verdicts_and_intervals_are_corrected_over_all_settings_and_agree_everywhere(scripted):
    gains = {"fedavg": 0.0, "fedpfn": 0.012, "fedpnu": 0.1}

    def script(config):
        gain = gains[config.strategy.name]
        return flat(0.5 + gain + NOISE[config.seed] * bool(gain))

    assert scripted(script, vary={"strategy.name": ["fedavg", "fedpfn"]}).arms[1].verdict() == "higher"
    comparison = scripted(script, vary={"strategy.name": list(gains), "client.epochs": [1, 2]})
    _, near, far = comparison.groups()["client.epochs=1"]
    assert (near.verdict(), far.verdict()) == ("no clear difference", "higher")
    low, high = stats.ttest_rel(near.values["accuracy"], [0.5] * 3).confidence_interval(1 - 0.05 / 4)
    assert (near.difference().low, near.difference().high) == pytest.approx((low, high))
    interval, [paper] = f"+1.2 [{100 * low:+.1f}, {100 * high:+.1f}]", paper_tables(comparison)
    [main] = [one for one in make_tables(comparison) if one.title == "Accuracy"]
    assert interval in paper.rows[1] and main.rows[1][-2:] == [interval, "no clear difference"]
    assert f"No clear difference from FedAvg: FedPFN ({interval})" in answer(comparison)[0]
    assert all("corrected for 4 comparisons" in one.caption for one in (paper, main))


def test_arms_that_share_their_runs_count_as_one_comparison(scripted):
    def script(config):
        return flat(0.5 + (0.1 + NOISE[config.seed]) * (config.strategy.name == "fedpfn"))

    settings = [{"strategy.name": name} for name in ("fedavg", "fedavg", "fedpfn", "fedpfn")]
    comparison = scripted(script, TINY | {"arm": [{"label": str(at), "set": one} for at, one in enumerate(settings)]})
    assert comparison.arms[3].difference().comparisons == 1


def test_rounds_to_target_has_its_spread_and_bytes_add_up(scripted):
    def script(config):
        return [{"accuracy": 0.1 * (step - config.seed + 3), "bytes_down": 2e6, "bytes_up": 1e6} for step in range(5)]

    comparison = scripted(script, target=0.45)
    assert table(comparison, "Speed and cost")["FedAvg"]["Rounds to target"] == "4 ± 1"
    assert "Rounds to accuracy 45.0%: FedAvg (4 ± 1)." in answer(comparison)
    [line] = build_page(comparison)[1]["bytes"].axes.lines
    assert line.get_xdata().tolist() == [3, 6, 9, 12, 15]
    assert line.get_ydata() == pytest.approx([0.2, 0.3, 0.4, 0.5, 0.6])


def test_eight_arms_differ_without_colour(scripted):
    comparison = scripted(
        lambda config: flat(config.client.epochs / 10), vary={"client.epochs": [*range(1, 9)]}, seeds=2
    )
    chart = build_page(comparison)[1]["accuracy"]
    assert len({line.get_marker() for line in chart.axes.lines}) == len({key.glyph for key in chart.keys}) == 8


def personalised(config):
    """On the whole test set FedAvg wins, and the low rate. By client, training alone wins, and the high rate."""
    high, alone = config.client.lr > 0.05, config.strategy.name == "local"
    own = 0.7 + (0.2 + NOISE[config.seed % 3]) * alone
    figures = {"mean": own, "worst": own - 0.3, "p10": own - 0.2, "std": 0.1}
    scores = {"client_accuracy": figures, "client_validation_accuracy": {"mean": 0.5 + high / 10}}
    return flat(
        0.2 if alone else 0.6, validation_accuracy=0.5 - high / 10, **scores if alone or config.eval.clients else {}
    )


def test_beside_a_personalised_arm_every_arm_is_scored_tuned_and_judged_by_client(scripted, undrawn):
    comparison = scripted(personalised, vary={"strategy.name": ["fedavg", "local"]}, tune={"client.lr": [0.01, 0.1]})
    assert [arm.tuning.chosen.values["client.lr"] for arm in comparison.arms] == [0.1, 0.1]
    row = table(comparison, "Accuracy")["local"]
    assert (row["Accuracy, last round (%)"], row["Verdict"]) == ("90.0 ± 0.4", "higher")
    assert "Clearly better than FedAvg: local (+20.0 " in answer(comparison)[0]
    by_client = table(comparison, "Accuracy by client").values()
    assert [(one["Worst (%)"], one["Global model (%)"]) for one in by_client] == [
        ("40.0 ± 0.0", "60.0 ± 0.0"),
        ("60.0 ± 0.4", "–"),
    ]
    assert paper_tables(comparison)[0].header == ["Method", "Mean client", "Δ", "Worst client", "Δ"]
    assert [y[0] for _, y in drawn(build_page(comparison)[1]["accuracy"])] == pytest.approx([0.7, 0.9], abs=1e-3)


def test_an_arm_that_was_not_scored_by_client_gets_no_verdict_against_a_personalised_one(scripted, undrawn):
    run = scripted(personalised, vary={"strategy.name": ["fedavg", "local"]}, seeds=1).arms[0].runs[0]
    (run.path / "metrics.jsonl").write_text(json.dumps({"round": 1, "accuracy": 0.6}))
    opened = load_comparison(scripted.out)
    assert opened.arms[1].verdict() == "no claim: not measured" and "not scored by client" in opened.warnings()[0]
    write_results(opened)
