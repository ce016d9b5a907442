"""Charts for HTML pages. Importing matplotlib is slow, so nothing that ``segment`` imports may import this module."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from data_prep.utils.storage import write_atomically
from pipeline.reports.figures import to_data_uri

_MAX_POINTS, _MAX_MARKERS = 300, 40


def render_data_uri(figure: Figure, path: Path | None = None) -> str:
    """Render ``figure`` as a PNG data URI, and also write the PNG to ``path`` if there is one."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A case's name may be in a script that the font lacks.
        figure.savefig(buffer, format="png", dpi=130)
    if path is not None:
        with write_atomically(path) as partial:
            partial.write_bytes(buffer.getvalue())
    return to_data_uri(buffer.getvalue(), "png")


def average_in_bins(points: ArrayLike, max_count: int) -> np.ndarray:
    """Reduce a non-empty series of (x, y) ``points`` to at most ``max_count`` means of consecutive points."""
    points = np.asarray(points)
    return np.array([chunk.mean(axis=0) for chunk in np.array_split(points, min(len(points), max_count))])


def plot_history(rows: Sequence[dict], key: str) -> Figure | None:
    """Plot each row's ``key`` against its ``step``. Returns None if there is no finite value."""
    points = np.array([(row["step"], row.get(key)) for row in rows], float).reshape(-1, 2)
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        return None
    figure = Figure(figsize=(4.4, 2.7), layout="constrained")
    axes = figure.subplots()
    marker = "o" if len(points) <= _MAX_MARKERS else ""
    axes.plot(*average_in_bins(points, _MAX_POINTS).T, marker=marker, markersize=4)
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.set(xlabel="Step")
    axes.grid(alpha=0.3)
    return figure
