import pytest
from scipy import stats

from fedalign.comparison import load_comparison
from fedalign.comparison.export import write_results
from fedalign.comparison.formats import latex, markdown
from fedalign.comparison.page import build_page
from fedalign.comparison.paper import paper_tables
from fedalign.comparison.tables import make_tables
from tests.comparison.conftest import TINY, flat

NOISE = [0.0, 0.004, -0.003]


def table(comparison, title):
    [found] = [one for one in make_tables(comparison) if one.title == title]
    return {row[0]: dict(zip(found.header, row, strict=True)) for row in found.rows}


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
        r"| \*C\* | 51.0 ± 1.0 | -10.0 | **61.0 ± 1.0** | +10.0 |",
        "| D | 46.0 ± 1.0 | -15.0 | 91.5 ± 0.7† | – |",
    ]
    assert r"A\&B & \textbf{61.0 $\pm$ 1.0} & \textendash{} & 51.0 $\pm$ 1.0 &" in latex([paper])
    write_results(comparison)
    assert r"\label{tab:experiment}" in (comparison.path / "paper.tex").read_text(encoding="utf-8")
    assert "*C* has the highest accuracy, 61.0%" in (comparison.path / "report.html").read_text(encoding="utf-8")
    frame = comparison.frame()
    assert len(frame) == 18 and (frame.status == "diverged").sum() == 1
    assert frame.groupby(["arm", "setting"]).accuracy.mean()["*C*", "client.epochs=2"] == pytest.approx(0.61)


def test_holm_withdraws_a_verdict_that_only_one_test_would_give(scripted):
    gains = {1: 0.0, 2: 0.012, 3: 0.1, 4: 0.001}

    def script(config):
        return flat(0.5 + gains[config.client.epochs] + NOISE[config.seed] * (config.client.epochs > 1))

    plain = scripted(script, vary={"client.epochs": list(gains)})
    assert [arm.verdict() for arm in plain.arms[1:]] == ["higher", "higher", "no clear difference"]
    corrected = load_comparison(scripted(script, vary={"client.epochs": list(gains)}, holm=True).path)
    assert [arm.verdict() for arm in corrected.arms[1:]] == ["no clear difference", "higher", "no clear difference"]
    p = [stats.ttest_rel(arm.values["accuracy"], [0.5] * 3).pvalue for arm in plain.arms[1:]]
    assert [arm.holm["accuracy"] for arm in corrected.arms[1:]] == pytest.approx([2 * p[0], 3 * p[1], p[2]])
    assert table(corrected, "Accuracy")["client.epochs=2"]["Holm p"] == f"{2 * p[0]:.2g}"


def test_rounds_to_target_has_its_spread_and_bytes_add_up(scripted):
    def script(config):
        return [{"accuracy": 0.1 * (step - config.seed + 3), "bytes_down": 2e6, "bytes_up": 1e6} for step in range(5)]

    comparison = scripted(script, target=0.45)
    assert table(comparison, "Speed and cost")["fedpfn"]["Rounds to target"] == "4 ± 1"
    [line] = build_page(comparison)[1]["bytes"].axes.lines
    assert line.get_xdata().tolist() == [3, 6, 9, 12, 15]
    assert line.get_ydata() == pytest.approx([0.2, 0.3, 0.4, 0.5, 0.6])


def test_eight_arms_differ_without_colour(scripted):
    comparison = scripted(
        lambda config: flat(config.client.epochs / 10), vary={"client.epochs": [*range(1, 9)]}, seeds=2
    )
    chart = build_page(comparison)[1]["accuracy"]
    assert len({line.get_marker() for line in chart.axes.lines}) == len({key.glyph for key in chart.keys}) == 8


def test_a_personalised_arm_is_tuned_and_compared_by_client(scripted):
    def script(config):
        high, own = config.client.lr > 0.05, 0.7 + (0.2 + NOISE[config.seed % 3]) * (config.strategy.name == "local")
        figures = {"mean": own, "worst": own - 0.3, "p10": own - 0.2, "std": 0.1}
        scores = {"client_accuracy": figures, "client_validation_accuracy": {"mean": 0.5 + high / 10}}
        return flat(0.4, validation_accuracy=0.5 - high / 10, **scores)

    comparison = scripted(script, vary={"strategy.name": ["fedavg", "local"]}, tune={"client.lr": [0.01, 0.1]})
    assert [arm.tuning.chosen.values["client.lr"] for arm in comparison.arms] == [0.01, 0.1]
    row = table(comparison, "Accuracy by client")["local"]
    assert (row["Mean (%)"], row["Worst (%)"], row["Verdict"]) == ("90.0 ± 0.4", "60.0 ± 0.4", "higher")
    assert paper_tables(comparison)[0].header == ["Method", "Accuracy", "Δ", "Mean client", "Δ", "Worst client", "Δ"]
