"""Removing the empty planes of a pair of masks, which makes scoring a whole CT fast."""

import numpy as np


def remove_empty_planes(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Shrink each run of planes that are empty in both masks to one plane, along every axis.

    Counts, surfaces, components and holes are preserved. Unlike a bounding box, the result stays small when
    a small component lies far from the tumour.

    Returns:
        Both masks, and for each axis the original index of each plane.
    """
    indices = {}
    # The axis with the longest stride is first: its planes are contiguous, so the only full pass is fast.
    for axis in np.argsort(np.abs(second.strides))[::-1].tolist():
        other_axes = tuple(other for other in range(second.ndim) if other != axis)
        is_occupied = (first.max(axis=other_axes) > 0) | (second.max(axis=other_axes) > 0)
        is_kept = is_occupied | np.r_[True, is_occupied[:-1]]
        indices[axis] = np.flatnonzero(is_kept)
        if not is_kept.all():
            planes = (slice(None),) * axis + (is_kept,)
            first, second = first[planes], second[planes]
    return np.ascontiguousarray(first), np.ascontiguousarray(second), [indices[axis] for axis in sorted(indices)]
