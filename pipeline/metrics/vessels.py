"""Topology metrics of vessel masks."""

import numpy as np

from pipeline.metrics.overlap import compute_harmonic_mean

TOPOLOGY_ERRORS = ("component_error", "loop_error")


def compute_vessel_scores(prediction: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """clDice (Shit et al., 2021), and the absolute errors in the component and loop counts, of 2D masks."""
    if prediction.any() and reference.any():
        precision = _compute_skeleton_coverage(prediction, reference)
        cl_dice = compute_harmonic_mean(precision, _compute_skeleton_coverage(reference, prediction))
    else:
        cl_dice = float(not (prediction.any() or reference.any()))
    errors = np.abs(np.subtract(compute_betti_numbers(prediction), compute_betti_numbers(reference))).tolist()
    return {"cl_dice": cl_dice, **dict(zip(TOPOLOGY_ERRORS, errors, strict=True))}


def compute_betti_numbers(mask: np.ndarray) -> tuple[int, int]:
    """The numbers of 8-connected components and of the holes that they enclose."""
    from scipy import ndimage

    return ndimage.label(mask, np.ones((3, 3)))[1], ndimage.label(~np.pad(mask, 1))[1] - 1


def _compute_skeleton_coverage(mask: np.ndarray, other_mask: np.ndarray) -> float:
    from skimage.morphology import skeletonize

    return float(other_mask[skeletonize(mask)].mean())
