import pytest


@pytest.fixture
def without_rendering():
    """Override the root fixture, so that these tests render their charts."""


@pytest.fixture
def stub_figures(monkeypatch):
    """Replace each figure's file content with its title, since rendering takes most of a report's time."""

    def render_title(chart, _footer, formats):
        return dict.fromkeys(formats, chart.title.encode())

    monkeypatch.setattr("fedseg.reporting.html.render_chart", render_title)
