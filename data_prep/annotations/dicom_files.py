"""Reading one SEG or RTSTRUCT file as a mask.

Example:
    >>> path = Path("seg.dcm")
    >>> grid = read_annotation_grid(path)
    >>> mask = read_annotation(path, grid)
"""

from pathlib import Path

import numpy as np

from data_prep.annotations.mask import Mask
from data_prep.annotations.rasterize import rasterize_on_series, rasterize_structures
from data_prep.dicom import rtstruct, seg
from data_prep.dicom.contents import SliceGeometry
from data_prep.dicom.grid import get_slice_axes
from data_prep.dicom.headers import CorruptFileError, Header, read_header
from data_prep.dicom.labels import READERS, Aliases, LabelObject, open_annotation, select_structures
from data_prep.dicom.series import Series
from data_prep.errors import InputError
from data_prep.io.limits import check_spacing, check_voxels
from data_prep.io.volumes import LPS_TO_RAS
from data_prep.scan import Scan


def is_annotation_file(path: Path) -> bool:
    """Whether ``path`` is a SEG or an RTSTRUCT, by its content."""
    try:
        header = read_header(path)
    except CorruptFileError:
        return False
    return header is not None and header.kind in READERS


def read_annotation(
    path: Path, like: Series | Scan, *, structures: Aliases | None = None, allow_missing: bool = False
) -> Mask:
    """Rasterize a SEG or an RTSTRUCT as conversion does.

    Args:
        path: The file.
        like: The series that it was drawn on, or a volume with the same slices in any axis order.
        structures: For each label, its aliases in the file. A later label overwrites an earlier one.
            By default each structure is a label, and overlap is an error.
        allow_missing: Whether a label that the file lacks is empty instead of an error.
    """
    annotation = LabelObject(_read_annotation_header(path))
    candidates = list(annotation.match_structures(like)) if isinstance(like, Series) else annotation.structures
    if not candidates:
        raise InputError(f"{path} has no structure that was drawn on this series. Check that the two belong together.")
    names = {structure.name.casefold(): structure.name for structure in candidates if structure.is_annotated}
    if not (names or structures):
        raise InputError(f"{path} has no closed contours. Export it again with its structures drawn.")
    aliases = structures or dict.fromkeys(names.values(), ())
    selection = select_structures(candidates, aliases, allow_missing=allow_missing)
    if isinstance(like, Series):
        return rasterize_on_series(selection, like, allow_overlap=bool(structures))
    if like.spacing is None:
        raise InputError(f"{path} is in millimetres, but the target grid has no voxel spacing. Pass its DICOM series.")
    selected_structures = [structure for members in selection.values() for structure in members]
    if len({structure.references.frame_of_reference for structure in selected_structures}) > 1:
        raise InputError(f"{path} has structures in several frames of reference. Select one with --structure.")
    with open_annotation(annotation.header) as dataset:
        if annotation.kind == "seg" and seg.has_uneven_source(dataset):
            raise InputError(f"{path} lies on unevenly spaced slices. Pass its DICOM series, or its NIfTI mask.")
        normal = READERS[annotation.kind].read_normal(annotation.header, dataset, selected_structures)
    directions = (LPS_TO_RAS @ like.affine)[:3, :3] / like.spacing
    axis_order = np.roll([0, 1, 2], 2 - np.abs(normal @ directions).argmax())
    geometry = SliceGeometry.from_affine(
        like.affine[:, [*axis_order, 3]], tuple(like.shape[axis] for axis in axis_order)
    )
    return rasterize_structures(
        selection,
        geometry,
        lambda array: np.asfortranarray(array.transpose(np.argsort(axis_order))),
        allow_overlap=bool(structures),
    )


def read_annotation_grid(*paths: Path) -> Scan:
    """Return an all-zero volume that covers the frames and contours of ``paths``, on the grid of the first SEG.

    Raises:
        InputError: If all are RTSTRUCT files, which have no grid.
    """
    frames, steps, contours = [], [], []
    for header in map(_read_annotation_header, paths):
        with open_annotation(header) as dataset:
            if header.kind == "rtstruct":
                contours += rtstruct.read_vertices(dataset)
            else:
                frames += (file_frames := seg.read_frames(header, dataset))
                steps.append(seg.get_frame_step(dataset, file_frames))
    if not frames:
        raise InputError(f"{paths[0]} is an RTSTRUCT, which has no voxel grid. Give the series that it was drawn on.")
    if not (step := min(filter(None, steps), default=0)):
        raise InputError(f"{frames[0].path} records no slice spacing. Give the series that it was drawn on.")
    spacing, axes = np.array([*frames[0].spacing, step]), get_slice_axes(frames[0])
    corners = np.concatenate([seg.get_frame_corners(frame, inset=1) for frame in frames])
    indices = (corners - frames[0].position) @ axes.T / spacing
    # Rounding errors of the positions must not accumulate along the stack.
    if step_count := round(np.ptp(indices[:, 2])):
        correction = np.ptp(indices[:, 2]) / step_count
        spacing[2], indices[:, 2] = step * correction, indices[:, 2] / correction
    contour_indices = [(points - frames[0].position) @ axes.T / spacing for points in contours]
    indices = np.rint(np.concatenate([indices, *contour_indices]))
    start = indices.min(axis=0)
    shape = tuple((indices.max(axis=0) - start + 1).astype(int).tolist())
    check_voxels(shape, frames[0].path)
    check_spacing(shape, spacing.tolist(), frames[0].path)
    affine = np.eye(4)
    affine[:3] = np.column_stack([axes.T * spacing, frames[0].position + (start * spacing) @ axes])
    return Scan(array=np.zeros(shape, np.uint8, order="F"), affine=LPS_TO_RAS @ affine, modality="ct")


def _read_annotation_header(path: Path) -> Header:
    header = read_header(path)
    if header is None or header.kind not in READERS:
        raise InputError(f"{path} is not a DICOM SEG or RTSTRUCT file. Check the path.")
    if header.concatenation:
        raise InputError(f"{path} is one part of a concatenation. Convert it with its series and the other parts.")
    return header
