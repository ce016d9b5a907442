"""The fingerprint of a case: what the planner and the quality checks need to know of it."""

from dataclasses import dataclass

import numpy as np

from data_prep.annotations.stripes import find_bounding_box
from pipeline.geometry.grid import Grid
from pipeline.measure.statistics import compute_image_statistics, compute_mask_statistics
from pipeline.metrics.image_hash import compute_image_hash
from pipeline.transforms.preprocessing import LoadScand

# For each axis of the patient (S, P, L), the grid whose slices are stacked along it.
PLANES = ("SPL", "PIL", "LIP")


@dataclass(frozen=True)
class CaseFingerprint:
    """One case, on a grid with the axes of the plan.

    Attributes:
        thickness: For each label, twice its area over its outline within the slices, or None where it is absent.
            That is a disc's radius and a line's width.
        foreground: The 0.5th and 99.5th percentile of the labelled intensities, if any.
        label_ranges: For each label in CT, the 10th and 90th percentile of its HU, or None where it is absent.
        native_axes: The plane in which the scan is sharpest; axial where it is equally sharp in all.
    """

    shape: list[int]
    spacing: list[float]
    thickness: list[float | None]
    foreground: list[float] | None
    native_axes: str
    statistics: dict[str, float]
    image_hash: str
    label_ranges: list[list[float] | None]

    @property
    def has_spacing(self) -> bool:
        return "image_size_px" not in self.statistics


def compute_fingerprint(item: dict, axes: str, label_count: int) -> CaseFingerprint:
    loaded = LoadScand("image", modality=item["modality"])(item)
    scan, grid = loaded["scan"], Grid(loaded["scan"], axes)
    mask = grid.view(loaded["label"])
    box = find_bounding_box(mask) if mask.any() else (slice(0),)
    mask, labels = mask[box], range(1, label_count + 1)
    values, value_labels = np.empty((2, 0))
    if scan.modality == "ct":
        values, value_labels = grid.view(scan.array)[box][mask > 0], mask[mask > 0]
    steps = Grid(scan, PLANES[0]).source_spacing
    return CaseFingerprint(
        shape=[int(size) for size in grid.source_shape],
        spacing=grid.source_spacing,
        thickness=[_measure_thickness(mask == label, grid.source_spacing) for label in labels],
        foreground=_compute_range(values, 0.5),
        label_ranges=[_compute_range(values[value_labels == label], 10) for label in labels],
        native_axes=PLANES[int(np.argmax(steps)) if max(steps) > 1.5 * min(steps) else 0],
        statistics=compute_image_statistics(scan, grid) | compute_mask_statistics(loaded["label"], scan),
        image_hash=compute_image_hash(scan),
    )


def _compute_range(values: np.ndarray, percentile: float) -> list[float] | None:
    return np.percentile(values, [percentile, 100 - percentile]).tolist() if values.size else None


def _measure_thickness(mask: np.ndarray, spacing: list[float]) -> float | None:
    _, row_step, column_step = spacing
    edges = [np.count_nonzero(np.diff(mask, axis=axis, prepend=False, append=False)) for axis in (1, 2)]
    # Over all directions, a staircase is 4/pi times as long as the outline that it follows.
    outline = (edges[0] * column_step + edges[1] * row_step) * np.pi / 4
    return 2 * np.count_nonzero(mask) * row_step * column_step / outline if outline else None
