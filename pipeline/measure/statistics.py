"""Statistics of an image and of its mask. A model stores their ranges over its training cases, under these keys."""

from typing import SupportsFloat

import numpy as np

from data_prep.scan import Scan
from pipeline.geometry.axes import Axes
from pipeline.geometry.grid import Grid
from pipeline.geometry.runs import find_runs, label_runs

_SAMPLE_COUNT = 100_000
_MIN_BODY_HU = -500


def compute_image_statistics(scan: Scan, grid: Grid) -> dict[str, float]:
    """Spacing and extent along the axes of ``grid``, and a few intensities."""
    step = max(1, round((np.prod(scan.shape) / _SAMPLE_COUNT) ** (1 / scan.spatial_dims)))
    values = scan.array[(slice(None, None, step),) * scan.spatial_dims].astype(np.float32)
    extent = np.multiply(grid.source_shape, grid.source_spacing)
    statistics: dict[str, SupportsFloat]
    if scan.spacing is None:
        statistics = {"image_size_px": np.sqrt(extent[1] * extent[2]), "slice_count": grid.source_shape[0]}
    else:
        statistics = {
            "slice_spacing_mm": grid.source_spacing[0],
            "pixel_spacing_mm": np.mean(grid.source_spacing[1:]),
            "scan_length_mm": extent[0],
            "field_of_view_mm": np.sqrt(extent[1] * extent[2]),
        }
    if scan.modality == "ct":
        body = values[values > _MIN_BODY_HU]
        statistics["body_median_hu"] = np.median(body if body.size else values)
    elif len(scan.channels) == 3:
        statistics["brightness_percent"] = 100 * values.mean() / np.iinfo(scan.array.dtype).max
        statistics["red_percent"] = 100 * values[..., 0].sum() / max(1, float(values.sum()))
    else:  # MR has no fixed intensity scale.
        statistics["contrast_percent"] = 100 * values.std() / max(float(np.abs(values).mean()), 1e-12)
    return {key: float(value) for key, value in statistics.items()}


def compute_mask_statistics(mask: np.ndarray, scan: Scan) -> dict[str, float]:
    """The size of the foreground and, in a volume, the number of its connected components."""
    if mask.ndim == 2:
        return {"foreground_percent": 100 * np.count_nonzero(mask) / mask.size}
    axes = Axes.from_scan(scan)
    runs = find_runs(axes.transpose(mask))
    voxel_count = int(runs.length.sum())
    size = {"foreground_ml": voxel_count * axes.voxel_volume / 1000}
    return {"lesion_count": len(np.unique(label_runs(runs)))} | (
        size if axes.has_patient_space else {"foreground_percent": 100 * voxel_count / mask.size}
    )
