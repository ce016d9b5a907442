"""The regular orthogonal grid of a stack of slices, and resampling to and from it.

The grid keeps the slices' own plane and pixel size. Gantry tilt then only shifts each slice within that plane, and
uneven gaps only need interpolation across it, so neither takes a general 3D resampling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from data_prep.dicom.headers import Slice
from data_prep.errors import InputError
from data_prep.io.limits import check_spacing, check_voxels
from data_prep.io.volumes import LPS_TO_RAS

# Positions are written to as little as one decimal. A slice within this distance of its grid position is not moved.
ROUNDING_MM = 0.101
# Two missing slices leave three times the median gap.
MAX_GAP_RATIO = 3.5


def get_slice_axes(image: Slice) -> np.ndarray:
    """Return unit vectors along a row, down a column and across the slices, as the rows of a matrix."""
    row_direction, column_direction = np.reshape(image.orientation, (2, 3))
    row_direction = row_direction / np.linalg.norm(row_direction)
    column_direction = column_direction - row_direction * (column_direction @ row_direction)
    column_direction /= np.linalg.norm(column_direction)
    return np.array([row_direction, column_direction, np.cross(row_direction, column_direction)])


def compute_depths(slices: Sequence[Slice], reference: Slice | None = None) -> np.ndarray:
    return np.array([image.position for image in slices]) @ get_slice_axes(reference or slices[0])[2]


def is_evenly_spaced(depths: np.ndarray) -> bool:
    even_depths, step = np.linspace(depths.min(), depths.max(), len(depths), retstep=True)
    return bool(step > 0 and np.abs(np.sort(depths) - even_depths).max() <= _get_tolerance(step))


def _get_tolerance(step: float) -> float:
    return min(ROUNDING_MM, step / 4)


@dataclass(frozen=True, eq=False)
class Grid:
    """Arrays here are ``[slice, row, column]``; ``shape`` and ``spacing`` are in a Scan's order, the reverse.

    Attributes:
        corners: The grid index ``(column, row, slice)`` of each source slice's first pixel. May be fractional.
        plane: A source slice's ``(columns, rows)``.
    """

    shape: tuple[int, int, int]
    spacing: tuple[float, float, float]
    axes: np.ndarray
    origin: np.ndarray
    corners: np.ndarray
    plane: tuple[int, int]
    notes: tuple[str, ...]

    @property
    def affine(self) -> np.ndarray:
        """From ``[column, row, slice]`` to RAS+ millimetres."""
        affine = np.eye(4)
        affine[:3, :3] = self.axes.T * self.spacing
        affine[:3, 3] = self.origin
        return LPS_TO_RAS @ affine

    @property
    def is_identity(self) -> bool:
        """Whether the source slices coincide with the grid."""
        return not self.notes

    def resample_volume(self, volume: np.ndarray, fill: float) -> np.ndarray:
        """Interpolate source slices linearly onto the grid."""
        if self.is_identity:
            return volume
        output = np.empty(self.shape[::-1], volume.dtype)
        shift = lru_cache(2)(lambda index: self._shift_plane(volume[index], self.corners[index], fill))
        for target, source in enumerate(self._get_source_indices()):
            lower, weight = int(source), float(source % 1)
            plane = shift(lower) * (1 - weight) + shift(lower + 1) * weight if weight else shift(lower)
            output[target] = np.rint(plane) if output.dtype.kind == "i" else plane
        return output

    def to_grid(self, mask: np.ndarray) -> np.ndarray:
        """Give each grid voxel the label of the nearest source pixel."""
        if self.is_identity:
            return mask
        output = np.zeros(self.shape[::-1], mask.dtype)
        for target, source in enumerate(np.rint(self._get_source_indices()).astype(int)):
            output[target][self._get_window(source)] = mask[source]
        return output

    def to_slices(self, mask: np.ndarray) -> np.ndarray:
        """Give each source pixel the label of the nearest grid voxel."""
        if self.is_identity:
            return mask
        return np.stack([mask[round(depth)][self._get_window(index)] for index, depth in enumerate(self.corners[:, 2])])

    def _get_source_indices(self) -> np.ndarray:
        return np.interp(np.arange(self.shape[2]), self.corners[:, 2], np.arange(len(self.corners)))

    def _get_window(self, source: int) -> tuple[slice, slice]:
        column, row = np.rint(self.corners[source, :2]).astype(int)
        return slice(row, row + self.plane[1]), slice(column, column + self.plane[0])

    def _shift_plane(self, plane: np.ndarray, corner: np.ndarray, fill: float) -> np.ndarray:
        output = np.full(self.shape[1::-1], fill, np.float32)
        column, row = int(corner[0]), int(corner[1])
        output[row : row + self.plane[1], column : column + self.plane[0]] = plane
        for view, fraction in ((output, corner[1] - row), (output.T, corner[0] - column)):
            if fraction:
                view[1:] += np.float32(fraction) * (view[:-1] - view[1:])
                view[0] += np.float32(fraction) * (fill - view[0])
        return output


def plan_grid(slices: Sequence[Slice]) -> Grid:
    """Compute the grid of parallel slices that are sorted by strictly increasing depth.

    Raises:
        InputError: If a gap is too wide to interpolate, or the volume would be too large.
    """
    first = slices[0]
    axes, plane = get_slice_axes(first), (first.pixels.columns, first.pixels.rows)
    offsets = (np.array([image.position for image in slices]) - first.position) @ axes.T
    notes = []

    shifts = offsets[:, :2] / first.spacing
    if np.abs(offsets[:, :2]).max() <= min(1.5 * ROUNDING_MM, min(first.spacing) / 2):
        shifts[:] = 0
    else:
        shifts = _round_near_integers(shifts, 0.01)
        farthest = np.linalg.norm(offsets[:, :2], axis=1).argmax()
        tilt = math.degrees(math.atan2(np.linalg.norm(offsets[farthest, :2]), offsets[farthest, 2]))
        notes.append(f"Gantry tilt or shear of {tilt:.1f}°: resampled to an orthogonal grid.")
    start = np.floor(shifts.min(axis=0))
    shifts -= start

    depths = offsets[:, 2]
    if len(slices) == 1:
        step, levels = first.thickness or 1.0, depths
    elif is_evenly_spaced(depths):
        step, levels = depths[-1] / (len(depths) - 1), np.arange(len(depths))
    else:
        gaps = np.diff(depths)
        _check_gaps(gaps, slices)
        step, levels = _compute_regular_step(depths)
        notes.append(
            f"Uneven or missing slices, with gaps of {gaps.min():.3g} to {gaps.max():.3g} mm: "
            f"resampled by position to {step:.3g} mm."
        )

    columns, rows = (size + math.ceil(shift) for size, shift in zip(plane, shifts.max(axis=0), strict=True))
    shape = (columns, rows, round(levels[-1]) + 1)
    check_voxels((columns, rows, max(shape[2], len(slices))), first.path)
    check_spacing(shape, (*first.spacing, float(step)), first.path)
    origin = first.position + (start * first.spacing) @ axes[:2]
    corners = np.column_stack([shifts, levels])
    return Grid(shape, (*first.spacing, float(step)), axes, origin, corners, plane, tuple(notes))


def _round_near_integers(values: np.ndarray, tolerance: float) -> np.ndarray:
    return np.where(np.abs(values - np.rint(values)) <= tolerance, np.rint(values), values)


def _compute_regular_step(depths: np.ndarray) -> tuple[float, np.ndarray]:
    """Return a step no wider than the median gap, and each slice's depth in steps."""
    gaps = np.diff(depths)
    # Use the step of the thin slices, but limit how much one outlying pair of close slices enlarges the grid.
    fine_step = max(np.quantile(gaps, 0.1, method="lower"), np.quantile(gaps, 0.5, method="lower") / 4)
    similar_gaps = gaps[np.abs(gaps - fine_step) <= _get_tolerance(fine_step)]
    # Where slices are only missing, the others keep their values.
    counts = np.rint(gaps / (similar_gaps.mean() if similar_gaps.size else fine_step))
    step, levels = depths[-1] / counts.sum(), np.concatenate([[0], counts.cumsum()])
    if counts.all() and np.abs(levels * step - depths).max() <= _get_tolerance(step):
        return step, levels
    step = depths[-1] / math.ceil(depths[-1] / fine_step - 1e-6)
    return step, _round_near_integers(depths / step, 1e-6)


def _check_gaps(gaps: np.ndarray, slices: Sequence[Slice]) -> None:
    median_gap = np.quantile(gaps, 0.5, method="lower")
    for index in np.flatnonzero(gaps > MAX_GAP_RATIO * median_gap).tolist():
        before, after = slices[index], slices[index + 1]
        # A run of equal wide gaps, or slices as thick as the gap, is a change of protocol and not missing data.
        is_in_run = np.isclose(gaps[max(index - 2, 0) : index + 3], gaps[index], rtol=0.05).sum() >= 3
        sides = gaps[index + 1 : index + 4], gaps[:index][-3:]
        is_next_to_run = any(np.isclose(side, gaps[index], rtol=0.5).sum() == 3 for side in sides)
        if not (is_in_run or is_next_to_run or gaps[index] <= 1.1 * max(before.thickness, after.thickness)):
            raise InputError(
                f"There is a gap of {gaps[index]:.3g} mm between {before.path} and {after.path.name}, where the "
                f"median gap is {median_gap:.3g} mm: too wide to interpolate. Export the whole series again."
            )
