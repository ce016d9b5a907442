"""Reading of one file, or one stack of raster images, into a Scan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from data_prep.errors import InputError
from data_prep.io.limits import check_voxels
from data_prep.io.modality import ModalityResolver, detect_modality
from data_prep.io.photos import read_photo, read_pixels
from data_prep.io.volumes import LPS_TO_RAS, read_volume
from data_prep.scan import Modality, Scan
from data_prep.utils.filenames import is_raster_image, is_volume


def read_file(path: Path, modality: str | None = None, resolver: ModalityResolver | None = None) -> Scan:
    if is_raster_image(path):
        return read_photo(path)
    if not is_volume(path):
        from data_prep.dicom.photos import read_dicom_photo  # Sources without DICOM never import pydicom.

        return read_dicom_photo(path)
    if modality == "photo":
        raise InputError(f"{path} is a volume, but its modality is set to photo. Specify ct or mr.")
    volume = read_volume(path)
    array, notes = volume.array, []
    if array.itemsize > 4:
        array = array.astype(np.float32)
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        finite = np.isfinite(array)
        if not finite.any():
            raise InputError(f"{path} has no finite values, only NaN or infinity. Export it again.")
        array[~finite] = array.min(where=finite, initial=np.inf)
        notes.append("Voxels that were NaN or infinite were set to the scan's lowest value.")
    # Windowed slices keep their modality: no option gives them Hounsfield units or millimetres.
    resolved = "slices" if volume.modality == "slices" else cast(Modality | None, modality) or volume.modality
    if resolved is None:
        detected, evidence = detect_modality(path, replace(volume, array=array))
        resolved = detected or (resolver or ModalityResolver()).modality
        evidence = evidence if detected else "its values could be CT or MR, and the other scans or the model decide"
        other = "mr" if resolved == "ct" else "ct"
        notes.append(f"Taken as {resolved.upper()}, because {evidence}. If that is wrong, give --modality {other}.")
    return volume.to_scan(array, resolved, tuple(notes))


def read_slices(paths: Sequence[Path]) -> Scan:
    """Stack windowed images, laid out like the axial DICOM slices that they were made from."""
    first_slice, synthetic = read_pixels(paths[0])
    shape = (len(paths), *first_slice.shape[:2])
    check_voxels(shape[::-1], paths[0].parent)
    stack = np.empty(shape, first_slice.dtype)
    for index, path in enumerate(paths):
        pixels = read_pixels(path)[0] if index else first_slice
        if (pixels.shape[:2], pixels.dtype) != (shape[1:], first_slice.dtype):
            raise InputError(f"{path} differs in size or bit depth from {paths[0].name}. Use one format for all.")
        if pixels.ndim == 3 and np.ptp(pixels[::4, ::4], axis=2).mean() > 0.02 * np.iinfo(pixels.dtype).max:
            raise InputError(f"{path} is in colour, so it is no CT or MR slice. For photos, give --modality photo.")
        stack[index] = pixels if pixels.ndim == 2 else pixels[..., 1]
    note = "Images were stacked in numeric order as slices. They have no HU and no spacing, so no mm are reported."
    return Scan(array=stack.T, affine=LPS_TO_RAS.copy(), modality="slices", notes=(note,), synthetic=synthetic)
