"""Where arms upload different amounts, a comparison says how much, and plots the score against it."""

from fedalign.comparison.page import build_page
from fedalign.comparison.tables import make_tables
from tests.comparison.conftest import flat

VARY = {"upload.name": ["none", "top-k"]}


def test_each_arms_upload_is_listed_and_drawn_without_the_download(scripted, undrawn):
    def script(config):
        is_whole = config.upload.name == "none"
        return flat(0.8 if is_whole else 0.6 + 0.1 * config.seed, bytes_up=4e6 if is_whole else 2e4, bytes_down=4e6)

    comparison = scripted(script, vary=VARY, seeds=2)
    [table] = [table for table in make_tables(comparison) if table.title == "Uploads"]
    assert [row[1:3] for row in table.rows] == [["20 MB", "1.0"], ["100 kB", "200.0"]]
    axes = build_page(comparison)[1]["uploads"].axes
    assert [line.get_xydata().round(6).tolist() for line in axes.lines] == [[[2e7, 0.8]], [[1e5, 0.65]]]
    assert axes.get_xscale() == "log"


def test_equal_uploads_get_neither(scripted, undrawn):
    comparison = scripted(lambda config: flat(0.8, bytes_up=100), vary=VARY, seeds=1)
    assert "Uploads" not in [table.title for table in make_tables(comparison)]
    assert "uploads" not in build_page(comparison)[1]
