"""An image that travels with its geometry."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

# "slices" is a stack of windowed images: a volume with neither Hounsfield units nor millimetres.
Modality = Literal["ct", "mr", "slices", "photo"]


@dataclass(frozen=True, kw_only=True)
class Scan:
    """A volume or a photo, as every reader returns it.

    A mask of a scan is a ``uint8`` array of ``scan.shape``, with 0 as background.

    Attributes:
        array: A volume is indexed ``[i, j, k]`` as in NIfTI; from DICOM that is ``[column, row, slice]``, so that
            ``array.T`` is contiguous. CT is in HU. A photo is ``[row, column, rgb]`` as a viewer shows it, in
            ``uint8`` or ``uint16`` with white at the type's maximum.
        affine: From a volume's indices to RAS+ millimetres. The identity for a photo.
        modality: What kind of image this is.
        notes: What the reader did that the user should know, such as resampling a tilted series.
        synthetic: Whether it is one of the built-in samples.
        quality_warnings: Properties of the source that make every result on it doubtful, such as unknown orientation.
        has_spacing: False for a volume whose file records no voxel size.
        has_orientation: False for a volume whose file records no anatomical directions.
        alternative_affine: Where ITK may locate the voxels of a NIfTI source, if not at ``affine``: by its qform, or
            by its spacing alone if it has no transform. Labels drawn in ITK-based tools may have this affine.
        nifti_geometry: The qform, sform, codes and units of a NIfTI source, by header field name.
        pixel_size: Millimetres per pixel of a photo, where its source records them.
        exif_orientation: The EXIF orientation, 1 to 8, that was applied to a photo's stored pixels.
        burned_in_annotation: Whether the source declares identifying text in its pixels.
    """

    array: np.ndarray
    affine: np.ndarray
    modality: Modality
    notes: tuple[str, ...] = ()
    synthetic: bool = False
    quality_warnings: tuple[str, ...] = ()
    has_spacing: bool = True
    has_orientation: bool = True
    alternative_affine: np.ndarray | None = None
    nifti_geometry: Mapping[str, np.ndarray] | None = None
    pixel_size: float | None = None
    exif_orientation: int = 1
    burned_in_annotation: bool = False

    @property
    def spatial_dims(self) -> int:
        """2 for a photo, and 3 for a volume."""
        return 2 if self.modality == "photo" else 3

    @property
    def channels(self) -> list[np.ndarray]:
        """A view of ``shape`` for each channel: a photo's red, green and blue, or the one of a volume."""
        return list(np.moveaxis(self.array, -1, 0)) if self.spatial_dims == 2 else [self.array]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this scan's masks."""
        return self.array.shape[: self.spatial_dims]

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """Millimetres per step along each axis, or None where the source has none."""
        if self.modality in ("photo", "slices") or not self.has_spacing:
            return None
        return tuple(float(step) for step in np.linalg.norm(self.affine[:3, :3], axis=0))
