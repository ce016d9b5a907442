import numpy as np

from pipeline.reports.charts import plot_history


def test_chart_skips_missing_values_includes_the_origin_and_averages_long_series():
    rows = [{"step": step, "loss": loss} for step, loss in ((10, 1.0), (20, np.nan), (30, None), (40, 0.2))]
    (axes,) = plot_history(rows, "loss").axes
    assert axes.lines[0].get_xydata().tolist() == [[10, 1], [40, 0.2]]
    assert max(axes.get_xlim()[0], axes.get_ylim()[0]) <= 0
    (axes,) = plot_history([{"step": step, "loss": 2 * step} for step in range(1200)], "loss").axes
    assert axes.lines[0].get_xydata().tolist() == [[start + 1.5, 2 * start + 3] for start in range(0, 1200, 4)]
    assert plot_history([], "loss") is None
