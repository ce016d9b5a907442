"""Geometry and intensity statistics of a data set, computed from subsamples."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from data_prep.scan import Scan
from data_prep.utils.sampling import sample_values

# Each case is summarised by these quantiles, so that all cases have equal weight when pooled.
_QUANTILES = (np.arange(200) + 0.5) / 200
_SAMPLE_COUNT = 300_000


def reorient_to_ras(array: np.ndarray, scan: Scan) -> np.ndarray:
    """Return a view in RAS+ axis order, which is independent of the axis order of the file."""
    if scan.spatial_dims == 2:
        return array
    from nibabel import orientations

    return orientations.apply_orientation(array, orientations.io_orientation(scan.affine))


def compute_digest(scan: Scan) -> str:
    """Hash the voxels independently of file format, data type and axis order."""
    array = reorient_to_ras(scan.array, scan)
    values = sample_values(array, _SAMPLE_COUNT).astype(np.float32)
    return hashlib.sha256(repr(array.shape).encode() + values.tobytes()).hexdigest()[:32]


def describe_scan(scan: Scan) -> tuple[dict[str, Any], np.ndarray]:
    """Return the geometry and intensity statistics of ``scan``, and the subsample for `describe_label`."""
    values = sample_values(scan.array, _SAMPLE_COUNT)
    shape = reorient_to_ras(scan.array, scan).shape[: scan.spatial_dims]
    result: dict[str, Any] = {"shape": shape, "spacing": None, "intensity": _compute_quantiles(values)}
    if scan.spacing:
        from nibabel import orientations

        result["spacing"] = [scan.spacing[axis] for axis in orientations.io_orientation(scan.affine)[:, 0].argsort()]
    return result, values.copy()


def describe_label(mask: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    channel_mask = np.broadcast_to(mask[..., None], (*mask.shape, 3)) if mask.ndim == 2 else mask
    foreground = values[sample_values(channel_mask, _SAMPLE_COUNT) > 0]
    return {"foreground": _compute_quantiles(foreground), "label_share": np.count_nonzero(mask) / mask.size}


def _compute_quantiles(values: np.ndarray) -> list[float]:
    quantiles = np.sort(values)[(_QUANTILES * values.size).astype(int)] if values.size else values
    return [float(f"{value:.6g}") for value in quantiles]


def aggregate_statistics(cases: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the median geometry along the patient's x, y and z, and intensities with equal weight per case."""
    statistics: dict[str, Any] = {"cases": len(cases)}
    for key in ("shape", "spacing", "label_share"):
        case_values = [case[key] for case in cases if case.get(key) is not None]
        statistics[key] = np.median(case_values, axis=0).round(6).tolist() if case_values else None
    for key in ("intensity", "foreground"):
        values = np.array([value for case in cases for value in case.get(key, ())])
        statistics[key] = None
        if values.size:
            low, median, high = np.percentile(values, [0.5, 50, 99.5])
            summary = {"mean": values.mean(), "std": values.std(), "p0.5": low, "median": median, "p99.5": high}
            statistics[key] = {name: float(f"{value:.6g}") for name, value in summary.items()}
    return statistics
