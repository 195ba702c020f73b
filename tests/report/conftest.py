import pytest

from fedalign.report.chart import Chart


@pytest.fixture
def undrawn(monkeypatch):
    """Skip rendering, the slow part, in tests of a page's words."""
    monkeypatch.setattr(Chart, "svg", lambda chart: b"")
