"""The papers' figure: image, reference and each network's mask, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from data_prep.scan import Scan
from pipeline.geometry.grid import Grid
from pipeline.metrics.case import Row
from pipeline.model.plan import Plan
from pipeline.reports.figures import ERROR_LEGEND, compute_error_map

SELECTION_RULE = (
    "The cases that contain a label are ranked by their Dice, averaged over all networks with seed 0, so that the "
    "selection favours none. Shown are the best, the quartiles, the median and the worst. A volume is cropped to its "
    "labels, on the slice where the reference is largest; the Dice is that of the whole case."
)
_RANK_QUANTILES = {"Best": 1.0, "Worst": 0.0, "Median": 0.5, "Upper quartile": 0.75, "Lower quartile": 0.25}
_PANEL_INCHES, _PANEL_PIXELS, _MARGIN = 1.9, 1000, 0.15


@dataclass(frozen=True)
class Example:
    """One row of the figure. ``masks`` holds the reference and then each prediction, with their captions."""

    title: str
    image: np.ndarray
    aspect: float
    masks: list[tuple[str, np.ndarray]]


def select_examples(rows: Sequence[Row]) -> dict[str, str]:
    """The cases that ``SELECTION_RULE`` selects from all networks' rows, best first, each with its rank."""
    labelled = {row["case"] for row in rows if row.get("true_positives") or row.get("false_negatives")}
    dice = {case: fmean(row["dice"] for row in rows if row["case"] == case) for case in labelled}
    ranked = sorted(dice, key=lambda case: (dice[case], case))
    ranks: dict[str, str] = {}
    for rank, quantile in _RANK_QUANTILES.items() if ranked else ():
        ranks.setdefault(ranked[round(quantile * (len(ranked) - 1))], rank)
    return {case: ranks[case] for case in reversed(ranked) if case in ranks}


def build_example(title: str, scan: Scan, plan: Plan, masks: Sequence[tuple[str, np.ndarray]]) -> Example:
    """Extract the displayed region of ``scan`` and ``masks``, of which the first is the reference."""
    if scan.spatial_dims == 2:
        strides = (slice(None, None, max(1, max(scan.shape) // _PANEL_PIXELS)),) * 2
        image = scan.array[strides].astype(np.float32) / np.iinfo(scan.array.dtype).max
        return Example(title, image, 1.0, [(caption, mask[strides].copy()) for caption, mask in masks])
    grid = Grid(scan, plan.stage.axes)
    index = int(np.count_nonzero(grid.view(masks[0][1]), axis=(1, 2)).argmax())
    image, slices = grid.view(scan.array)[index], [grid.view(mask)[index] for _, mask in masks]
    box = tuple(
        slice(max(0, indices.min() - round(_MARGIN * size)), indices.max() + 1 + round(_MARGIN * size))
        for indices, size in zip(np.nonzero(np.any(slices, axis=0)), image.shape, strict=True)
    )
    low, high = plan.channel.window or np.percentile(image, [0.5, 99.5])
    grey = np.interp(image[box], [low, high], [0, 1])
    cropped_masks = [(caption, mask[box].copy()) for (caption, _), mask in zip(masks, slices, strict=True)]
    return Example(title, np.dstack([grey] * 3), grid.source_spacing[1] / grid.source_spacing[2], cropped_masks)


def plot_examples(examples: Sequence[Example], networks: Sequence[str]) -> Figure:
    columns = ["Image", "Reference", *networks]
    width, height = _PANEL_INCHES * len(columns) + 0.5, (_PANEL_INCHES + 0.25) * len(examples) + 0.6
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(0.5 / width, 0.6 / height, 0.995, 1 - 0.3 / height, wspace=0.03, hspace=0.17)
    grid = figure.subplots(len(examples), len(columns), squeeze=False)
    colours = ListedColormap(["none", *(colour for colour, _ in ERROR_LEGEND)])
    for panels, example in zip(grid, examples, strict=True):
        panels[0].imshow(example.image, aspect=example.aspect)
        panels[0].set_ylabel(example.title, fontsize=9, parse_math=False)
        dimmed = (0.6 * 255 * example.image.mean(axis=2)).astype(np.uint8)
        background = np.dstack([dimmed, dimmed, dimmed, np.full_like(dimmed, 255)])
        for panel, (caption, mask) in zip(panels[1:], example.masks, strict=True):
            errors = compute_error_map(mask, example.masks[0][1])
            panel.imshow(np.where(errors[..., None], colours(errors, bytes=True), background), aspect=example.aspect)
            panel.set_xlabel(caption, fontsize=9, labelpad=2)
    for panel in grid.flat:
        panel.set(xticks=[], yticks=[])
    for panel, title in zip(grid[0], columns, strict=True):
        panel.set_title(title, fontsize=10)
    patches = [Patch(facecolor=colour, edgecolor="grey", label=name) for colour, name in ERROR_LEGEND]
    figure.legend(handles=patches, loc="lower center", ncols=len(patches), frameon=False)
    return figure
