"""Volumes as windowed PNG slices, in the layout of the CT paper's data."""

from pathlib import Path

import numpy as np

from data_prep.dataset.statistics import reorient_to_ras
from data_prep.io.photos import write_png
from data_prep.options import WINDOWS
from data_prep.scan import Scan
from data_prep.utils.sampling import sample_values


def write_slices(directory: Path, scan: Scan, window: tuple[float, float] | None) -> None:
    """Write ``0001.png``, ... from inferior to superior. ``window`` defaults to soft tissue, or MR's own range."""
    if window is None and scan.modality == "ct":
        window = WINDOWS["soft-tissue"]
    if window is not None:
        low, high = window[0] - window[1] / 2, window[0] + window[1] / 2
    elif scan.modality == "slices":
        low, high = 0, np.iinfo(scan.array.dtype).max
    else:
        low, high = np.percentile(sample_values(scan.array), [0.5, 99.5])
    for slice_number, plane in enumerate(_get_axial_slices(scan.array, scan), start=1):
        grey = np.clip((plane.astype(np.float32) - low) * (255 / max(high - low, 1e-6)), 0, 255)
        write_png(directory / f"{slice_number:04d}.png", np.rint(grey).astype(np.uint8), synthetic=scan.synthetic)


def write_slice_masks(directory: Path, mask: np.ndarray, like: Scan, *, binary: bool) -> None:
    for slice_number, plane in enumerate(_get_axial_slices(mask, like), start=1):
        write_png(directory / f"{slice_number:04d}_mask.png", plane * np.uint8(255 if binary else 1))


def _get_axial_slices(array: np.ndarray, like: Scan) -> np.ndarray:
    """``[slice, row, column]`` in radiological convention: anterior at the top, the patient's left on the right."""
    return reorient_to_ras(array, like)[::-1, ::-1].T
