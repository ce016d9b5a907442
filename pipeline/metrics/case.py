"""All metrics of one case."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from data_prep.errors import InputError
from pipeline.metrics.overlap import COUNTS, compute_overlap_scores, count_overlap
from pipeline.metrics.squeeze import remove_empty_planes
from pipeline.metrics.surface import TOLERANCE, compute_surface_scores
from pipeline.metrics.tumours import compute_lesion_scores, compute_slice_scores
from pipeline.metrics.vessels import compute_vessel_scores

Row = dict[str, Any]


def score_case(
    predicted: np.ndarray,
    truth: np.ndarray,
    *,
    spacing: Sequence[float] | None,
    label_names: Mapping[int, str],
    slice_axis: int = 2,
    tolerance: float = TOLERANCE,
) -> list[Row]:
    """Score a mask against its reference: one row per label. 2D masks are scored as vessels, 3D masks as tumours.

    Args:
        predicted: Label values, with 0 as background.
        truth: The reference label values, on the same grid.
        spacing: The voxel spacing in millimetres along each axis. Without it, distances are in pixels.
        label_names: The values to score, and their names.
        slice_axis: The axis normal to the slices, for the per-slice scores.
        tolerance: For the surface Dice, in the unit of the distances.

    Example:
        >>> truth = np.array([[1, 1, 1, 0]])
        >>> score_case(np.array([[1, 0, 0, 0]]), truth, spacing=None, label_names={1: "vessel"})[0]["dice"]
        0.5
    """
    if predicted.shape != truth.shape or truth.ndim not in (2, 3):
        raise InputError(f"Expected two 2D or 3D masks of one shape, but got {predicted.shape} and {truth.shape}.")
    voxel_sizes = (1.0,) * truth.ndim if spacing is None else spacing
    if len(voxel_sizes) != truth.ndim or not all(0 < size < math.inf for size in voxel_sizes):
        raise InputError(f"Expected a positive spacing for each of {truth.ndim} axes, but got {spacing}.")
    diagonal = compute_diagonal(truth.shape, spacing)
    predicted, truth, case_planes = remove_empty_planes(predicted, truth)
    rows = []
    for value, name in label_names.items():
        prediction, reference, label_planes = remove_empty_planes(predicted == value, truth == value)
        axes = zip(case_planes, label_planes, voxel_sizes, strict=True)
        coordinates = [case_indices[label_indices] * size for case_indices, label_indices, size in axes]
        counts = count_overlap(prediction, reference)
        row: Row = {"label": name, **compute_overlap_scores(*counts)}
        row |= compute_surface_scores(prediction, reference, coordinates, tolerance=tolerance, diagonal=diagonal)
        row["distance_unit"] = "px" if spacing is None else "mm"
        if reference.ndim == 2:
            row |= compute_vessel_scores(prediction, reference)
        else:
            row |= compute_lesion_scores(prediction, reference)
            row |= compute_slice_scores(prediction, reference, slice_axis)
        rows.append(row | dict(zip(COUNTS, counts, strict=True)))
    return rows


def compute_diagonal(shape: Sequence[int], spacing: Sequence[float] | None) -> float:
    """The length of an image's diagonal, an upper bound for every distance within it."""
    return float(np.linalg.norm(np.multiply(shape, 1 if spacing is None else spacing)))
