"""ε on a run's page, in its closing lines, and in a comparison's tables and plots."""

import csv

import pytest

from fedalign.comparison import compare
from fedalign.comparison.page import build_page as comparison_page
from fedalign.report.findings import closing_lines
from fedalign.report.runs import build_page
from fedalign.strategies.privacy.mechanism import epsilon
from tests import toys
from tests.privacy.parts import PRIVATE

pytest.importorskip("dp_accounting")


def drawn(chart):
    return [line.get_xdata().tolist() for line in chart.axes.lines if line.get_linestyle() != ":"]


def test_a_run_states_its_guarantee(tmp_path, undrawn):
    result = toys.run(tmp_path, PRIVATE, {"privacy.noise_multiplier": 1, "strategy.fraction": 1, "rounds": 1})
    assert result.metrics[0].keys() >= {"epsilon", "clip", "clipped"}
    # 4.3772, rounded up.
    assert "Privacy: ε = 4.38 at δ = 1e-05, with a noise multiplier of 1" in closing_lines(result)
    assert closing_lines(result)[-1].endswith("this ε protects nobody")
    build_page([result]).write(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<dt>ε at δ = 1e-05</dt><dd>4.38</dd>" in page


def test_a_private_arm_beside_one_that_is_not(tmp_path, undrawn):
    arms = [{"label": "Plain"}, {"label": "Private", "set": {"privacy.epsilon": 4}}]
    result = compare(
        toys.config({"data.normalize": False, "privacy.public_data": True, "arm": arms}), seeds=1, out=tmp_path
    )
    table = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert "| Plain | ∞ |" in table and "| Private | 4 | 1e-05 |" in table
    assert r"($\epsilon$, $\delta$) = (4, 1e-05) for Private." in (tmp_path / "paper.tex").read_text(encoding="utf-8")
    lines = result.arms[1].runs[0].metrics
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as file:
        assert [row["epsilon"] for row in csv.DictReader(file)] == ["", str(lines[-1]["epsilon"])]
    chart = comparison_page(result)[1]["epsilon"]
    assert drawn(chart) == [[line["epsilon"] for line in lines]]
    assert [key.label for key in chart.keys] == ["Plain: no privacy, last round", "Private"]


def test_a_sweep_of_the_noise_is_drawn_against_epsilon(tmp_path, undrawn):
    config = toys.config(PRIVATE, {"rounds": 1, "arm": [{"label": "FedAvg"}]})
    result = compare(config, vary={"privacy.noise_multiplier": [1, 2, 3]}, seeds=1, out=tmp_path)
    assert drawn(comparison_page(result)[1]["sweep-epsilon"]) == [[epsilon(noise, 0.6, 1, 1e-5) for noise in (1, 2, 3)]]
