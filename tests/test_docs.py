from benchmarks import chart


def test_the_chart_shows_the_figures_of_the_page():
    rows = chart.targets(chart.PAGE.read_text())

    assert rows
    assert chart.CHART.read_text() == chart.draw(rows), "run `python -m benchmarks.chart`"
