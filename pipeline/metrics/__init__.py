"""Segmentation metrics of predictions against references, in NumPy and SciPy. ``docs/metrics.md`` defines them."""

from pipeline.metrics.case import score_case
from pipeline.metrics.scoreboard import Scoreboard

__all__ = ["Scoreboard", "score_case"]
