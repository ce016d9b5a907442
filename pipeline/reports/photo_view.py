"""A photo with its vessels, and a map of their widths."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from data_prep.scan import Scan
from pipeline.measure.vessels import Vessels
from pipeline.reports.figures import ERROR_LEGEND, Figure, build_legend, draw_map, draw_photo, draw_region
from pipeline.reports.views import Bar, View

# Lightness grows with width, so the map is legible in greyscale. Bin edges are multiples of `Vessels.wide_threshold`.
_WIDTH_COLORS = ("#5b3fb0", "#3f6fd0", "#2a9fbf", "#35c48a", "#a4dd4c", "#ffe83a", "#ffffff")
_WIDTH_BIN_EDGES = np.array([0.25, 0.5, 0.75, 1.0, 1.5, 2.0])
_OUTSIDE_COLOR = "#30363d"


def build_photo_view(
    scan: Scan,
    mask: np.ndarray,
    vessels: Vessels,
    label_names: Mapping[int, str],
    reference: np.ndarray | None = None,
    region: np.ndarray | None = None,
) -> View:
    bin_edges = _WIDTH_BIN_EDGES * vessels.wide_threshold
    bins = np.digitize(vessels.point_width, bin_edges)
    lengths = np.bincount(bins, vessels.point_length, len(_WIDTH_COLORS))
    edges = [f"{edge:.3g}" for edge in bin_edges]
    names = [f"under {edges[0]}", *map(" to ".join, pairwise(edges)), f"from {edges[-1]}"]
    photo = draw_photo(scan.array, mask, reference, "Vessels")
    if region is not None:
        draw_region(photo, region)
    return View(
        slices=[],
        panels=[{"title": "", "pictures": [photo, _draw_width_map(mask, region, vessels.pixels, bins + 1)]}],
        legend=build_legend(label_names, None if reference is None else ERROR_LEGEND, has_region=region is not None),
        remark="" if region is None else "What lies outside the measured region is grey in the map of widths.",
        widths=[
            Bar(label=f"{name} {vessels.unit}", colour=colour, share=float(length / (vessels.length or 1)))
            for name, colour, length in zip(names, _WIDTH_COLORS, lengths, strict=True)
        ],
    )


def _draw_width_map(mask: np.ndarray, region: np.ndarray | None, pixels: np.ndarray, bins: np.ndarray) -> Figure:
    """Propagate each point's bin from the centre line to the vessel's walls, breadth first."""
    unvisited = np.ascontiguousarray(np.pad(mask != 0 if region is None else (mask != 0) & (region != 0), 1))
    levels = np.zeros(unvisited.shape, np.uint8)
    columns = mask.shape[1] + 2
    flat_unvisited, flat_levels = unvisited.ravel(), levels.ravel()
    frontier = (pixels + 1) @ np.array([columns, 1])
    flat_levels[frontier], flat_unvisited[frontier] = bins, False
    while len(frontier):
        reached = []
        for step in (1, -1, columns, -columns):
            source = frontier[flat_unvisited[frontier + step]]
            flat_levels[source + step], flat_unvisited[source + step] = flat_levels[source], False
            reached.append(source + step)
        frontier = np.concatenate(reached)
    flat_levels[flat_unvisited] = 1  # Small components without a centre line.
    levels = levels[1:-1, 1:-1]
    if region is not None:
        levels[region == 0] = len(_WIDTH_COLORS) + 1
    return draw_map(levels, (*_WIDTH_COLORS, _OUTSIDE_COLOR), "Widths")
