"""A lesion's longest diameter in a slice, its perpendicular, and its length across slices."""

from dataclasses import dataclass, replace

import numpy as np

from pipeline.geometry.runs import Runs, label_runs

# Calipers 2 degrees apart find the longest diameter to 0.02%.
_ANGLES = np.radians(np.arange(0, 180, 2))
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
# The depth of the boundary cap that is fitted at each end, and the shortest diameter with space for two such fits.
_CAP_PIXELS = 2.0
_MIN_FITTED_PIXELS = 8


@dataclass(frozen=True)
class Diameter:
    """``ends`` holds the (row, column) of the two pixels that it joins."""

    length: float
    ends: np.ndarray


def measure_axial_diameters(runs: Runs, in_plane: np.ndarray) -> tuple[Runs, Diameter, Diameter]:
    """The cross-section with the longest diameter, that diameter, and the longest chord perpendicular to it.

    A cross-section is a connected component within one slice, so no diameter spans the gap between two of them.
    """
    section = label_runs(replace(runs, plane=2 * runs.plane))  # An empty plane between slices disconnects them.
    sections = replace(runs, plane=section)[np.argsort(section, kind="stable")]
    widest, ends, lower_bound = _find_widest_slice(sections, in_plane)
    runs = runs[section == widest]
    pixels = np.stack(runs.get_voxel_indices()[1:])
    span = in_plane @ (ends[1] - ends[0])
    direction = span / np.linalg.norm(span) if span.any() else np.eye(2)[np.abs(np.diag(in_plane)).argmax()]
    # From (row, column) to millimetres along the longest diameter and across it.
    frame = np.array([direction, [-direction[1], direction[0]]]) @ in_plane
    pixel_size = np.linalg.norm(frame, axis=1)

    along, across = frame @ (pixels - ends[:1].T)
    strip = np.rint(along / pixel_size[0])
    order = np.lexsort((across, strip))
    low = np.flatnonzero(np.diff(strip[order], prepend=-np.inf))
    chords = order[np.stack([low, np.append(low[1:], len(order)) - 1], axis=1)]
    chord = pixels[:, chords[np.diff(across[chords]).argmax()]].T

    longest = max(float(_measure_boundary_distances(pixels, ends, frame).max()), lower_bound)
    perpendicular = float(_measure_boundary_distances(pixels, chord, frame[::-1]).diagonal().max())
    return runs, Diameter(longest, ends), Diameter(min(perpendicular, longest), chord)


def _find_widest_slice(runs: Runs, in_plane: np.ndarray) -> tuple[int, np.ndarray, float]:
    """The widest slice, its two most distant pixels, and the maximum of that distance over all slices."""
    # Only the first and last pixel of a row can be end points.
    first = np.flatnonzero(np.diff(runs.row, prepend=-1) | np.diff(runs.plane, prepend=-1))
    last = np.append(first[1:], len(runs.row)) - 1
    plane = np.repeat(runs.plane[first], 2)
    extremes = np.stack([np.repeat(runs.row[first], 2), np.stack([runs.start[first], runs.stop[last] - 1], 1).ravel()])
    slices = np.flatnonzero(np.diff(plane, prepend=-1))
    along = (_DIRECTIONS @ in_plane).astype(np.float32) @ extremes.astype(np.float32)
    extents = np.maximum.reduceat(along, slices, axis=1) - np.minimum.reduceat(along, slices, axis=1)
    # Extents within half a pixel are tied. The largest area breaks the tie.
    tied = extents.max(axis=0) >= extents.max() - np.abs(in_plane).max() / 2
    widest = (np.bincount(runs.plane, runs.length)[plane[slices]] * tied).argmax()
    candidates = np.flatnonzero(plane == plane[slices[widest]])
    projections = along[extents[:, widest].argmax(), candidates]
    ends = extremes[:, candidates[[projections.argmin(), projections.argmax()]]].T
    return int(plane[candidates[0]]), ends, float(extents.max())


def _measure_boundary_distances(pixels: np.ndarray, ends: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """The square matrix of distances between boundary points near ``ends[0]`` and near ``ends[1]``.

    The distances on its diagonal are parallel to the first axis of ``frame``.

    Pixel centres and pixel edges can both be off by a pixel at each end. A parabola fitted to the edges near an end
    locates the boundary with subpixel accuracy.
    """
    pixel_size = float(np.linalg.norm(frame[0]))
    distance = float(frame[0] @ (ends[1] - ends[0]))
    if distance < _MIN_FITTED_PIXELS * pixel_size:
        return np.array([[distance + pixel_size]])
    along, across = frame @ (_find_boundary_points(pixels) - ends[:1].T)
    offsets = np.linspace(-distance / 4, distance / 4, 41)
    overhangs = []
    for height in (-along, along - distance):
        cap = (np.abs(height) < _CAP_PIXELS * pixel_size) & (np.abs(across) < distance / 4)
        parabola = np.linalg.lstsq(np.vander(across[cap], 3), height[cap])[0]
        fitted = (offsets >= across[cap].min(initial=0)) & (offsets <= across[cap].max(initial=0))
        overhangs.append(np.where(fitted, np.minimum(np.polyval(parabola, offsets), pixel_size), np.nan))
    return np.fmax(np.hypot(distance + np.add.outer(*overhangs), np.subtract.outer(offsets, offsets)), distance)


def _find_boundary_points(pixels: np.ndarray) -> np.ndarray:
    """The midpoint of each edge between ``pixels`` and the background, as (2, edges)."""
    corner = pixels.min(axis=1, keepdims=True) - 1
    box = np.zeros(np.ptp(pixels, axis=1) + 3, bool)
    box[tuple(pixels - corner)] = True
    midpoints = [np.argwhere(np.diff(box, axis=axis)) + np.eye(2)[axis] / 2 for axis in (0, 1)]
    return np.concatenate(midpoints).T + corner


def measure_length_in_slices(areas: np.ndarray) -> float:
    """The extent, in slices, of a lesion with ``areas`` on successive slices.

    Counting slices is off by up to one, which is 10% of a 5 cm lesion in 5 mm slices. The areas of the end slices
    locate a rounded end between two slices.
    """
    if len(areas) < 5:
        return float(len(areas))
    return len(areas) - 1 + _estimate_overhang(*areas[:3]) + _estimate_overhang(*areas[:-4:-1])


def _estimate_overhang(last: float, second: float, third: float) -> float:
    """The root of the parabola through the last three areas, which is exact for an ellipsoid; 0.5 for a flat end."""
    curvature = last - 2 * second + third
    slope = second - last - curvature / 2
    discriminant = slope**2 - 2 * curvature * last
    if slope <= 0 or discriminant < 0:
        return 0.5
    root = float(2 * last / (slope + np.sqrt(discriminant)))
    # The next slice is empty, so a root well past it means that the end is not rounded.
    return min(root, 1.0) if root < 1.25 else 0.5
