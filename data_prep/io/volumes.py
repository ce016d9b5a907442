"""NIfTI, NRRD and MetaImage files."""

import io
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from isal import igzip, igzip_threaded, isal_zlib

from data_prep.errors import InputError
from data_prep.io.limits import check_spacing, check_voxels
from data_prep.io.text_headers import read_metaimage_geometry, read_nrrd_geometry
from data_prep.scan import Modality, Scan
from data_prep.utils.storage import write_atomically

SYNTHETIC_MARK = "dualclaw phantom"
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_CHUNK_BYTES = 1 << 20
# Below this size, starting and stopping threads takes longer than compressing.
_THREADED_BYTES = 32 << 20
_MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}  # By NIfTI's code for metres and microns.
_NIFTI_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
# NIfTI cannot express these, so `write_volume` appends them to the header's description.
_NO_SPACING_MARK, _NO_ORIENTATION_MARK = " spacing=unknown", " orientation=unknown"
_NO_SPACING_WARNING = (
    "The file records no voxel spacing, so sizes are in voxels and the image cannot be resampled to a model's spacing."
)
_NO_ORIENTATION_WARNING = "The file records no anatomical orientation, so left and right are not known."


@dataclass(frozen=True, kw_only=True)
class Volume:
    """A file's voxels as ``[i, j, k]``, and its header fields. See `Scan` for the attributes that it shares.

    Attributes:
        modality: Known only for files that this package wrote.
        metadata: The key/value pairs of an NRRD or MetaImage header, or a NIfTI's ``descrip`` and ``intent_name``.
    """

    array: np.ndarray
    affine: np.ndarray
    modality: Modality | None = None
    synthetic: bool = False
    has_spacing: bool = True
    has_orientation: bool = True
    alternative_affine: np.ndarray | None = None
    nifti_geometry: Mapping[str, np.ndarray] | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_cropped(self) -> bool:
        """Whether it is a 3D Slicer segmentation, which may be stored as a box within its image's grid."""
        return "Segment0_ID" in self.metadata

    def to_scan(self, array: np.ndarray, modality: Modality, notes: tuple[str, ...] = ()) -> Scan:
        """Return a Scan of ``array`` with this volume's geometry."""
        checks = ((self.has_spacing, _NO_SPACING_WARNING), (self.has_orientation, _NO_ORIENTATION_WARNING))
        return Scan(
            array=array,
            affine=self.affine,
            modality=modality,
            notes=notes,
            synthetic=self.synthetic,
            quality_warnings=tuple(warning for is_known, warning in checks if not is_known),
            has_spacing=self.has_spacing,
            has_orientation=self.has_orientation,
            alternative_affine=self.alternative_affine,
            nifti_geometry=self.nifti_geometry,
        )


def read_volume(path: Path) -> Volume:
    volume, *other_layers = read_layers(path)
    if other_layers:
        raise InputError(
            f"{path} is a 3D Slicer segmentation with {1 + len(other_layers)} layers, but one 3D volume is needed. "
            "Check that image and label are not swapped."
        )
    return volume


def read_layers(path: Path) -> list[Volume]:
    """Return a volume for each layer of a 3D Slicer segmentation, by ``SegmentN_Layer``. Other files have one layer."""
    try:
        return [_read_nifti(path)] if path.name.lower().endswith((".nii", ".nii.gz")) else _read_with_itk(path)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, isal_zlib.error) as error:  # type: ignore[misc]
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(f"{path} cannot be read ({cause}). Copy or export it again.") from error


def _check_geometry(path: Path, shape: tuple[int, ...], affine: np.ndarray, *, has_spacing: bool) -> None:
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if has_spacing:
        check_spacing(shape, spacing.tolist(), path)
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) <= 1e-6 * spacing.prod():
        raise InputError(f"{path} has no usable voxel size or orientation in its header. Export it again.")


def _validate_shape(path: Path, shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape[3:]) != 1 or len(shape) < 2 or min(shape) < 1:
        raise InputError(
            f"{path} has the shape {'x'.join(map(str, shape))}, but one 3D volume is needed. "
            "Save each channel, layer or time point as a separate file."
        )
    check_voxels(shape, path)
    return (*shape, 1)[:3]


def _read_nifti(path: Path) -> Volume:
    import nibabel

    with path.open("rb") as raw:
        file: Any = igzip.IGzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        head = file.read(nibabel.Nifti2Header.sizeof_hdr)
        header_types = (nibabel.Nifti1Header, nibabel.Nifti2Header)
        header_type = next((candidate for candidate in header_types if candidate.may_contain_header(head)), None)
        if header_type is None:
            raise ValueError("it has no NIfTI header")
        header: Any = header_type(head[: header_type.sizeof_hdr], check=False)
        try:
            dtype, (slope, intercept) = header.get_data_dtype(), header.get_slope_inter()
            header["pixdim"][0] = header["pixdim"][0] or 1  # The standard reads a qfac of 0 as 1.
            description = header["descrip"].item().decode("latin-1")
            affine, alternative_affine = _get_nifti_affines(header, description)
        except (KeyError, nibabel.spatialimages.HeaderDataError) as error:
            raise ValueError(f"its header is corrupt: {error}") from error
        if dtype.kind not in "iuf":
            raise InputError(f"{path} holds colours or complex numbers. Export it with one real value per voxel.")
        shape = _validate_shape(path, header.get_data_shape())
        has_transform = bool(header["sform_code"] or header["qform_code"])
        has_default_header = not (has_transform or header["xyzt_units"] & 7 or (header["pixdim"][1:4] != 1).any())
        has_spacing = not has_default_header and _NO_SPACING_MARK not in description
        _check_geometry(path, shape, affine, has_spacing=has_spacing)
        array = np.empty(shape[::-1], dtype)
        file.seek(max(header.get_data_offset(), header.single_vox_offset))
        _read_into_array(array, file)
    array = array.T.astype(dtype.newbyteorder("="), copy=False)
    if slope is not None and (slope, intercept) != (1, 0):
        array = array.astype(np.float32, copy=False)
        array *= slope
        array += intercept
    modality_match = re.match(r"dualclaw.* modality=(ct|mr|slices)\b", description)
    return Volume(
        array=array,
        affine=affine,
        modality=cast(Modality, modality_match[1]) if modality_match else None,
        synthetic=description.startswith(SYNTHETIC_MARK),
        has_spacing=has_spacing,
        has_orientation=has_transform and _NO_ORIENTATION_MARK not in description,
        alternative_affine=alternative_affine,
        # `write_volume` derives a marked header from the affine again.
        nifti_geometry=None
        if _NO_ORIENTATION_MARK in description
        else {name: header[name].copy() for name in _NIFTI_GEOMETRY_FIELDS},
        metadata={"descrip": description, "intent_name": header["intent_name"].item().decode("latin-1")},
    )


def _get_nifti_affines(header: Any, description: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the affine in millimetres, and the one that ITK may use instead if that differs."""
    from nibabel.spatialimages import HeaderDataError

    affine = alternative = header.get_sform() if _NO_ORIENTATION_MARK in description else header.get_best_affine()
    if header["qform_code"]:
        with suppress(HeaderDataError, ValueError):  # A valid sform makes an invalid qform irrelevant.
            alternative = header.get_qform()
    elif not header["sform_code"]:
        alternative = LPS_TO_RAS @ np.diag([*header["pixdim"][1:4], 1])
    to_millimetres = np.diag([*[_MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)] * 3, 1])
    affine, alternative = to_millimetres @ affine, to_millimetres @ alternative
    is_distinct = np.isfinite(alternative).all() and not np.allclose(affine, alternative, atol=1e-4)
    return affine, alternative if is_distinct and np.linalg.det(alternative) else None


def _read_into_array(array: np.ndarray, file: io.BufferedIOBase) -> None:
    """Read in chunks, since gzip would otherwise hold a second copy of the whole volume."""
    target = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(target), _CHUNK_BYTES):
        chunk = target[start : start + _CHUNK_BYTES]
        if file.readinto(chunk) != len(chunk):
            raise EOFError("it ends before its last voxel")
    file.read(1)  # Reaching the end is what makes gzip verify its checksum.


def _read_with_itk(path: Path) -> list[Volume]:
    import SimpleITK

    is_nrrd = path.suffix.lower() in (".nrrd", ".nhdr")
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    metadata = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    size, channels = reader.GetSize(), reader.GetNumberOfComponents()
    shape = _validate_shape(path, size if channels == 1 or "Segment0_ID" in metadata else (*(*size, 1)[:3], channels))
    check_voxels((*shape, channels), path)
    axis_count = min(len(size), 3)
    affine = np.eye(4)
    steps = np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing()
    affine[:axis_count, :axis_count] = steps[:axis_count, :axis_count]
    affine[:axis_count, 3] = reader.GetOrigin()[:axis_count]
    declared = read_nrrd_geometry(path) if is_nrrd else read_metaimage_geometry(path)
    affine = LPS_TO_RAS @ np.diag([*declared.unit_scales, 1]) @ affine
    _check_geometry(path, shape, affine, has_spacing=declared.has_spacing)
    layers = SimpleITK.GetArrayFromImage(reader.Execute()).reshape(*shape[::-1], channels).T
    volume = Volume(
        array=layers[0],
        affine=affine,
        has_spacing=declared.has_spacing,
        has_orientation=declared.has_orientation,
        metadata=metadata,
    )
    return [replace(volume, array=np.asfortranarray(layer)) for layer in layers]


def write_volume(path: Path, array: np.ndarray, like: Scan) -> None:
    """Write ``array`` as NIfTI with the geometry of ``like``, so that any reader locates it as it does the source."""
    header = _build_nifti_header(like.affine, like.modality, like.synthetic)
    marks = "" if like.has_spacing else _NO_SPACING_MARK
    if like.nifti_geometry:
        for name, value in like.nifti_geometry.items():
            header[name] = value
    elif not like.has_orientation:
        marks += _NO_ORIENTATION_MARK
        # Code 0 declares no orientation, but makes other readers discard the origin.
        header["qform_code"] = header["sform_code"] = 2 if like.affine[:3, 3].any() else 0
    if not like.has_spacing:
        header.set_xyzt_units("unknown")
    header["descrip"] = header["descrip"].item() + marks.encode()
    _write_nifti_file(path, array, header)


def write_nifti(
    path: Path, array: np.ndarray, affine: np.ndarray, *, modality: Modality | None = None, synthetic: bool = False
) -> None:
    """Write an array that derives from no scan. For one that does, call `write_volume`."""
    _write_nifti_file(path, array, _build_nifti_header(affine, modality, synthetic))


def _build_nifti_header(affine: np.ndarray, modality: Modality | None, synthetic: bool) -> Any:
    import nibabel

    header: Any = nibabel.Nifti1Header()
    header.set_qform(affine, code="scanner")
    header.set_sform(affine, code="scanner")
    header.set_xyzt_units("unknown" if modality == "slices" else "mm")
    header["descrip"] = (SYNTHETIC_MARK if synthetic else "dualclaw") + (f" modality={modality}" if modality else "")
    return header


def _write_nifti_file(path: Path, array: np.ndarray, header: Any) -> None:
    """Write ``array`` atomically, without copying it. A name that ends in ``.gz`` is compressed."""
    array = array.view(np.uint8) if array.dtype == bool else array
    header.set_data_shape(array.shape)
    header.set_data_dtype(array.dtype)
    stored = array.T
    step = max(1, _CHUNK_BYTES // stored[0].nbytes)
    with write_atomically(path) as staged, staged.open("wb") as raw, _open_output(raw, path, array.nbytes) as file:
        header.set_data_offset(header.single_vox_offset)
        file.write(header.binaryblock.ljust(header.single_vox_offset, b"\0"))
        for start in range(0, len(stored), step):
            file.write(np.ascontiguousarray(stored[start : start + step], header.get_data_dtype()).data.cast("B"))


def _open_output(raw: IO[bytes], path: Path, size: int) -> Any:
    if path.suffix != ".gz":
        return raw
    if size < _THREADED_BYTES:
        return igzip.IGzipFile(filename="", fileobj=raw, mode="wb", compresslevel=1, mtime=0)
    return igzip_threaded.open(raw, "wb", compresslevel=1, threads=min(os.process_cpu_count() or 1, 4))
