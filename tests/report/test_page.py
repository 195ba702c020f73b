import re
from xml.etree import ElementTree

import matplotlib
import pytest

from fedalign.report.chart import DASHES, Chart
from fedalign.report.page import Page
from fedalign.report.text import describe
from fedalign.util.formats import decimal, duration, size
from tests.report.folders import HOSTILE, Parsed, drawn


def test_every_block_keeps_text_as_text_and_links_nowhere():
    page = Page(HOSTILE, HOSTILE)
    page.section(HOSTILE, HOSTILE)
    page.warning(HOSTILE)
    page.facts({HOSTILE: HOSTILE})
    page.table([HOSTILE], [[HOSTILE]], HOSTILE, title=HOSTILE, folded=True)
    chart = Chart(HOSTILE, HOSTILE)
    chart.line([1], [1], HOSTILE)
    page.chart(chart)
    parsed = Parsed(page.html())
    assert "script" not in parsed.tags
    assert parsed.texts.count(HOSTILE) == 16
    assert [link[:5] for link in parsed.links] == ["#sect", "data:"]


def test_a_chart_shows_labels_as_typed_whatever_the_users_style():
    with matplotlib.rc_context({"text.usetex": True, "font.size": 33}):
        chart = Chart("", "", HOSTILE)
        chart.axes.set_yticks([0], ["$\\nonsense$"])
        texts = list(ElementTree.fromstring(chart.svg()).itertext())
        assert matplotlib.rcParams["font.size"] == 33
    assert HOSTILE in texts
    assert "$\\nonsense$" in texts


@pytest.mark.parametrize("dash", DASHES)
def test_a_legend_dashes_its_line_as_the_plot_does(dash):
    page, chart = Page(""), Chart("", "")
    chart.line([1, 2], [1, 2], "mine", dash=dash)
    page.section("")
    page.chart(chart)
    plotted = re.findall(r"stroke-dasharray: ([\d.,]+)", ElementTree.canonicalize(chart.svg()))
    assert len(plotted) == (dash != "solid")
    assert re.findall(r'stroke-dasharray="(.+?)"', page.html()) == (plotted or ["none"])


def test_a_pdf_legend_keeps_a_label_that_starts_with_an_underscore(tmp_path, monkeypatch):
    chart = Chart("", "")
    chart.line([1, 2], [1, 2], "_mine $\\oops$")
    legends, save = [], chart.figure.savefig

    def spy(*arguments, **options):
        legends.append([text.get_text() for text in chart.figure.legends[0].get_texts()])
        save(*arguments, **options)

    monkeypatch.setattr(chart.figure, "savefig", spy)
    chart.write_pdf(tmp_path / "plot.pdf")
    assert legends == [["_mine $\\oops$"]]
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")


def test_unknown_points_are_left_out():
    chart = Chart("", "")
    chart.line([1, 2, 3, 4], [5, None, float("inf"), 8], "some")
    chart.line([1], [None], "none")
    assert drawn(chart) == [([1, 4], [5, 8])]
    assert [key.label for key in chart.keys] == ["some"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (decimal(-1e-9), "0.000"),
        (decimal(3e20), "3.00e+20"),
        (size(999_600), "1 MB"),
        (size(1234), "1.23 kB"),
        (duration(150), "2.5 min"),
        (
            describe({"strategy.name": "fedavg", "reset.name": ["none"], "client.lr": 0.1}),
            "fedavg, reset=none, client.lr=0.1",
        ),
    ],
)
def test_figures_as_text(text, expected):
    assert text == expected
