"""Rasterization of RTSTRUCT and SEG structures. A structure that cannot be represented faithfully is an error."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, pairwise

import numpy as np

from data_prep.annotations.mask import Mask, build_occlusion_error
from data_prep.annotations.stripes import find_bounding_box, find_stripes
from data_prep.dicom.contents import SliceGeometry, Structure
from data_prep.dicom.labels import READERS, open_annotation
from data_prep.dicom.references import Match
from data_prep.dicom.series import Series
from data_prep.dicom.stacks import partition_by
from data_prep.errors import InputError
from data_prep.utils.filenames import format_list

# The non-empty planes of a structure by slice index, packed to one bit per pixel.
Planes = dict[int, np.ndarray]


def rasterize_on_series(selection: Mapping[str, Sequence[Structure]], series: Series, *, allow_overlap: bool) -> Mask:
    """Call ``rasterize_structures`` for the grid of ``series.read()``."""
    notes = [
        f"{label} was drawn on another series with the same frame of reference, and is placed by its coordinates."
        for label, structures in selection.items()
        if any(structure.references.match_series(structure.header, series) == Match.SIBLING for structure in structures)
    ]
    geometry = SliceGeometry.from_series(series)
    return rasterize_structures(selection, geometry, series.to_grid, allow_overlap=allow_overlap, notes=notes)


def rasterize_structures(
    selection: Mapping[str, Sequence[Structure]],
    geometry: SliceGeometry,
    to_grid: Callable[[np.ndarray], np.ndarray],
    *,
    allow_overlap: bool,
    notes: Sequence[str] = (),
) -> Mask:
    """Rasterize the labels of ``selection`` as the values 1, 2, ... in its order.

    Args:
        selection: The structures of each label, from any number of files.
        geometry: The slices to draw on.
        to_grid: Maps an array ``[column, row, slice]`` on those slices to the grid of the result.
        allow_overlap: Whether a later label may overwrite an earlier one.
        notes: Added to the mask's notes.

    Raises:
        InputError: If a structure is lost, is striped or lies off the slices, or differs between two files.
    """
    labels, notes = list(selection), list(notes)
    if len(labels) > 255:
        raise InputError(f"There are {len(labels)} structures, over the limit of 255. Select with --structure.")
    planes = _read_planes([structure for structures in selection.values() for structure in structures], geometry)
    array = np.zeros((len(geometry.depths), *geometry.shape), np.uint8)
    written = {}
    for value, (label, structures) in enumerate(selection.items(), start=1):
        notes += _check_versions(label, structures, planes)
        if not structures:
            notes.append(f"There is no structure {label}, so that label is empty.")
        for structure in structures:
            # On its own series a prediction has a value on every slice. On another grid it can become striped.
            if not (structure.is_prediction and geometry.is_series):
                notes += _check_gaps(structure, planes[structure], geometry)
            for index, packed in planes[structure].items():
                region = _unpack_plane(packed, geometry)
                if not allow_overlap and value > 1 and (covered := np.setdiff1d(array[index][region], [0, value])).size:
                    raise InputError(
                        f"{structure} and {labels[covered[0] - 1]} overlap. "
                        f"Select from {format_list(labels, 40)} with --structure; later ones overwrite earlier ones."
                    )
                np.copyto(array[index], value, where=region)
                written[value] = structure
    mask = Mask(to_grid(array.T), notes=tuple(notes), names=dict(enumerate(labels, start=1)))
    for value in written.keys() - mask.values:
        if value in array:
            raise InputError(f"{written[value]} is lost in resampling unevenly spaced slices. Export uniform slices.")
        raise build_occlusion_error(str(written[value]))
    return mask


def _unpack_plane(packed: np.ndarray, geometry: SliceGeometry) -> np.ndarray:
    return np.unpackbits(packed, count=math.prod(geometry.shape)).reshape(geometry.shape).view(bool)


def _read_planes(structures: Sequence[Structure], geometry: SliceGeometry) -> dict[Structure, Planes]:
    planes: dict[Structure, Planes] = defaultdict(dict)
    for members in partition_by(dict.fromkeys(structures), lambda structure: structure.header):
        header, non_empty = members[0].header, set()
        with open_annotation(header, with_pixels=True) as dataset:
            for structure, index, plane in READERS[header.kind].read_planes(dataset, members, geometry):
                non_empty.add(structure)
                if index is not None and plane.any():
                    planes[structure][index] = np.packbits(plane) | planes[structure].get(index, 0)
        for structure in members:
            if structure in non_empty and not planes[structure]:
                raise InputError(
                    f"{structure} has content but covers no voxel of {geometry.source}: it is smaller than a voxel, "
                    "lies only on missing slices, or has no fraction above one half. Redraw it, or export it as a "
                    "binary SEG together with all of its images."
                )
    return planes


def _check_gaps(structure: Structure, planes: Planes, geometry: SliceGeometry) -> list[str]:
    """Reject a structure that was drawn on every n-th slice only. Return a note for a short gap between two regions."""
    if not planes:
        return []
    start, stop = min(planes), max(planes) + 1
    box = find_bounding_box(projection := _unpack_plane(np.bitwise_or.reduce(list(planes.values())), geometry))
    region = np.zeros((stop - start, *projection[box].shape), bool)
    for index, packed in planes.items():
        region[index - start] = _unpack_plane(packed, geometry)[box]
    if stripes := find_stripes(region, geometry.depths[start:stop], geometry.pixel_spacings[start][::-1]):
        first, middle, last = (start + index + 1 for index in stripes)
        raise InputError(
            f"{structure} has a region on the slices {first}, {middle} and {last} but not between them, "
            "so its mask would be striped. Interpolate it in the annotation tool, and export it again."
        )
    return [
        f"{structure.name} is not drawn on slice {before + 2}, but on both its neighbours. Check that this is intended."
        for before, after in pairwise(sorted(planes))
        if after - before == 2 and (planes[before] & planes[after]).any()
    ]


def _check_versions(label: str, structures: Sequence[Structure], planes: Mapping[Structure, Planes]) -> list[str]:
    """Reject different versions of a label in several files. Copies and disjoint parts are joined."""
    versions = []
    for members in partition_by(structures, lambda part: getattr(part.header.concatenation, "uid", part.header)):
        union: Planes = {}
        for structure in members:
            union |= {index: plane | union.get(index, 0) for index, plane in planes[structure].items()}
        versions.append((members[0].header.path, union))
    notes = []
    for (first_path, first), (second_path, second) in combinations(versions, 2):
        common_indices = first.keys() & second.keys()
        if first.keys() == second.keys() and all(
            np.array_equal(first[index], second[index]) for index in common_indices
        ):
            continue
        if not (first and second) or any((first[index] & second[index]).any() for index in common_indices):
            raise InputError(
                f"{first_path} and {second_path} contain different versions of {label}. "
                "Select one with --labels, or in a cases.csv."
            )
        notes = [f"{label} was joined from {len(versions)} files whose regions do not overlap."]
    return notes
