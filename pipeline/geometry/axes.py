"""The anatomical orientation of a volume's array axes."""

import math
from dataclasses import dataclass

import numpy as np

from data_prep.scan import Scan


@dataclass(frozen=True)
class Axes:
    """A volume indexed as ``[slice, row, column]``, where slices are the planes nearest to axial.

    Rows run along the anterior-posterior axis, and columns along the left-right axis. No axis is flipped, so indices
    are those of the file.

    Attributes:
        order: The file's axis for slice, row and column.
        steps: The step vector of each axis, as the columns of a matrix, in RAS+ millimetres or else in pixels.
        origin: The position of the first voxel's centre.
        has_patient_space: Whether the source has millimetres and an orientation.
    """

    order: tuple[int, ...]
    steps: np.ndarray
    origin: np.ndarray
    has_patient_space: bool

    @classmethod
    def from_scan(cls, scan: Scan) -> Axes:
        if scan.spacing is None:
            return cls((2, 1, 0), np.diag([-1.0, -1.0, 1.0])[:, ::-1], np.zeros(3), has_patient_space=False)
        from nibabel.orientations import io_orientation

        order = np.argsort(io_orientation(scan.affine)[:, 0])[::-1]
        return cls(tuple(order.tolist()), scan.affine[:3, order], scan.affine[:3, 3], has_patient_space=True)

    def transpose(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.order)

    @property
    def display_directions(self) -> list[int]:
        """1 or -1 for each axis: the step that goes towards inferior, posterior and the patient's left."""
        return [-1 if self.steps[2 - axis, axis] > 0 else 1 for axis in range(3)]

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.steps, axis=0)

    @property
    def voxel_volume(self) -> float:
        return abs(float(np.linalg.det(self.steps)))

    @property
    def slice_spacing(self) -> float:
        """The distance between slices, along their normal."""
        return self.voxel_volume / float(np.linalg.norm(self._normal))

    @property
    def in_plane(self) -> np.ndarray:
        """A 2x2 matrix from (row, column) to in-plane coordinates that preserve lengths and angles."""
        return np.linalg.qr(self.steps[:, 1:]).R

    @property
    def tilt_degrees(self) -> float:
        """The angle between the slices and the axial plane."""
        x, y, z = self._normal
        return math.degrees(math.atan2(math.hypot(x, y), abs(z)))

    @property
    def _normal(self) -> np.ndarray:
        return np.cross(self.steps[:, 1], self.steps[:, 2])
