"""Types shared by the RTSTRUCT and SEG readers: a file's structures, and the slices that they are rasterized on."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data_prep.dicom.headers import Header
from data_prep.dicom.references import References
from data_prep.errors import InputError
from data_prep.io.volumes import LPS_TO_RAS

if TYPE_CHECKING:
    from data_prep.dicom.series import Series

# Planning systems round a contour's depth, some to half a millimetre.
_SLICE_TOLERANCE_MM = 0.51


@dataclass(frozen=True, kw_only=True, eq=False)
class Structure:
    """An ROI of an RTSTRUCT, or a segment of a SEG.

    Attributes:
        header: Its file.
        is_annotated: False for an ROI without closed contours. An empty segment is a negative finding instead.
        is_outline: Whether the file marks it as the outline of the body.
        is_prediction: Whether dualclaw wrote it and nobody has edited or approved it.
    """

    header: Header
    number: int
    name: str
    references: References
    is_annotated: bool = True
    is_outline: bool = False
    is_prediction: bool = False

    def __str__(self) -> str:
        return f"In {self.header.path}, {self.name}"


@dataclass(frozen=True, kw_only=True, eq=False)
class SliceGeometry:
    """Parallel slices in LPS millimetres, in ascending order of depth.

    Attributes:
        source: The name of the slices in messages.
        is_series: Whether they are those of a DICOM series.
        shape: A slice's ``(rows, columns)``.
        axes: Unit vectors along a row, down a column and across the slices.
        positions: The centre of each slice's first pixel.
        pixel_spacings: Each slice's spacing per column and per row.
        depths: Each slice's coordinate along ``axes[2]``.
        step: The distance between slices where none is missing.
        thickness: The larger of ``step`` and the largest SliceThickness.
    """

    source: Path | str
    is_series: bool
    shape: tuple[int, int]
    axes: np.ndarray
    positions: np.ndarray
    pixel_spacings: np.ndarray
    depths: np.ndarray
    step: float
    thickness: float

    @classmethod
    def from_series(cls, series: Series) -> SliceGeometry:
        grid = series.grid
        return cls(
            source=series.files[0],
            is_series=True,
            shape=grid.plane[::-1],
            axes=grid.axes,
            positions=np.array([image.position for image in series.slices]),
            pixel_spacings=np.array([image.spacing for image in series.slices]),
            depths=grid.corners[:, 2] * grid.spacing[2] + grid.origin @ grid.axes[2],
            step=grid.spacing[2],
            thickness=max(grid.spacing[2], *(image.thickness for image in series.slices)),
        )

    @classmethod
    def from_affine(cls, affine: np.ndarray, shape: tuple[int, ...]) -> SliceGeometry:
        """Take the slices along the last axis of a volume. ``affine`` maps its indices to RAS+."""
        *steps, origin = (LPS_TO_RAS @ affine)[:3].T
        spacing = np.linalg.norm(steps[:2], axis=1)
        normal = np.cross(steps[0], steps[1])
        normal *= np.sign(normal @ steps[2]) / np.linalg.norm(normal)
        positions = origin + np.outer(np.arange(shape[2]), steps[2])
        step = float(normal @ steps[2])
        return cls(
            source="the target grid",
            is_series=False,
            shape=(shape[1], shape[0]),
            axes=np.array([*(steps[:2] / spacing[:, None]), normal]),
            positions=positions,
            pixel_spacings=np.tile(spacing, (shape[2], 1)),
            depths=positions @ normal,
            step=step,
            thickness=step,
        )

    def project_points(self, points: np.ndarray, index: int) -> np.ndarray:
        """Return the ``(column, row)`` of LPS points in slice ``index``."""
        return (points - self.positions[index]) @ self.axes[:2].T / self.pixel_spacings[index]

    def find_slices(self, structure: Structure, points: np.ndarray, thickness: float = 0) -> list[int]:
        """Return the indices of the slices that a planar set of points covers: none if its slice is a missing one.

        Args:
            structure: The structure that the points belong to.
            points: LPS coordinates.
            thickness: Of the slab around the points. It covers several slices only if it is thicker than they are.

        Raises:
            InputError: If the points lie on no slice.
        """
        depths, levels = points @ self.axes[2], self.depths
        tolerance = min(_SLICE_TOLERANCE_MM, 0.4 * self.step)
        is_parallel = np.ptp(depths) <= tolerance
        if is_parallel and thickness > 1.1 * self.thickness:
            # Half-open, so that a slice on the border of two slabs belongs to one of them despite rounding.
            start, stop = np.searchsorted(levels, depths.mean() + np.array([-0.5, 0.5]) * thickness - self.step / 50)
            if start < stop:
                return list(range(start, stop))
        index = int(np.abs(levels - depths.mean()).argmin())
        if (distance := np.abs(depths - levels[index]).max()) <= tolerance:
            return [index]
        if is_parallel and levels[0] < depths[0] < levels[-1]:
            next_index, offset = np.searchsorted(levels, depths[0]), depths[0] - levels[0]
            is_on_grid = abs(offset - self.step * round(offset / self.step)) <= tolerance
            if is_on_grid and levels[next_index] - levels[next_index - 1] > 1.5 * self.step:
                return []
        raise InputError(
            f"{structure} lies up to {distance:.3g} mm off the slices of {self.source}. "
            "It was drawn on another series, or slices are missing: export it together with all of its images."
        )

    def build_outside_error(self, structure: Structure) -> InputError:
        return InputError(
            f"{structure} lies outside the field of view of {self.source}, wholly or with one of its regions. "
            "Export it together with the series that it was drawn on."
        )
