"""Detection of regions that were drawn on every n-th slice only, in mask files, SEG and RTSTRUCT alike."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# Fractions of a cross-section's area: what an adjacent slice may cover, and what the next drawn one must.
_MAX_ADJACENT_OVERLAP, _MIN_OVERLAP = 0.1, 0.3
_MAX_AREA_RATIO = 4
# Gaps as multiples of a cross-section's width: among three cross-sections, and in a sequence of five.
_MAX_RELATIVE_GAP, _MAX_RELATIVE_GAP_IN_SEQUENCE = 1.5, 5
# A gap of up to this many slices is small at any width.
_SMALL_GAP_SLICE_COUNT = 2

type SliceTriple = tuple[int, int, int]


class _Neighbor(NamedTuple):
    """The next cross-section across a gap."""

    slice_index: int
    area: int
    is_gap_small: bool
    is_single_slice: bool


def find_bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Return the index ranges of the non-zero voxels of ``mask``, which must not be empty."""
    box = [slice(None)] * mask.ndim
    for axis in np.argsort(np.abs(mask.strides))[::-1]:
        occupied = np.flatnonzero(mask[tuple(box)].max(axis=tuple(set(range(mask.ndim)) - {axis})))
        box[axis] = slice(int(occupied[0]), int(occupied[-1]) + 1)
    return tuple(box)


def find_stripes(
    region: np.ndarray, depths: np.ndarray, pixel_spacing: np.ndarray, labels: np.ndarray | None = None
) -> SliceTriple | None:
    """Return the slice indices of three successive cross-sections of a striped part of ``region``, or None.

    Args:
        region: Boolean, as ``[slice, row, column]``.
        depths: The position of each slice.
        pixel_spacing: The spacing per row and per column, in the unit of ``depths``.
        labels: The label map that ``region`` is from. A gap that several other classes fill does not count.
    """
    distant_triples: set[SliceTriple] = set()
    has_slice_between_solids = False
    for index, box, section in _find_single_slice_sections(region):
        width = float(np.min(section.shape * pixel_spacing))
        before, after = (_find_neighbor(region, depths, index, box, section, width, step) for step in (-1, 1))
        if not before or not after or min(before.area, after.area) > _MAX_AREA_RATIO * section.sum():
            continue
        triple = first, _, last = before.slice_index, index, after.slice_index
        if labels is not None:
            gaps = (labels[start + 1 : stop, *box][:, section] for start, stop in ((first, index), (index, last)))
            if any(gap.all() and gap.min() != gap.max() for gap in gaps):
                continue
        if before.is_gap_small and after.is_gap_small:
            # One slice between two solid regions may be a separate lesion.
            if before.is_single_slice or after.is_single_slice or has_slice_between_solids:
                return triple
            has_slice_between_solids = True
        else:
            distant_triples.add(triple)
    starts, ends = {triple[:2] for triple in distant_triples}, {triple[1:] for triple in distant_triples}
    return min((triple for triple in distant_triples if triple[:2] in ends and triple[1:] in starts), default=None)


def _find_single_slice_sections(region: np.ndarray) -> Iterator[tuple[int, tuple[slice, ...], np.ndarray]]:
    """Yield the slice index, bounding box and pixels of each 2D component that neither adjacent slice continues."""
    # Labelling is expensive, so it runs only on slices with a block of 2x2 pixels that both adjacent slices lack.
    isolated = region[1:-1] > (region[:-2] | region[2:])
    isolated = isolated[:, 1:] & isolated[:, :-1]
    isolated = isolated[:, :, 1:] & isolated[:, :, :-1]
    for index in (np.flatnonzero(isolated.any(axis=(1, 2))) + 1).tolist():
        from scipy import ndimage

        components, _ = ndimage.label(region[index])
        boxes = ndimage.find_objects(components)
        for label in np.unique(components[:-1, :-1][isolated[index - 1]]):
            box = boxes[label - 1]
            section = components[box] == label
            if not any(_is_continued(section, region[index + step][box]) for step in (-1, 1)):
                yield index, box, section


def _is_continued(section: np.ndarray, plane: np.ndarray) -> bool:
    return bool(np.count_nonzero(section & plane) > _MAX_ADJACENT_OVERLAP * np.count_nonzero(section))


def _find_neighbor(
    region: np.ndarray,
    depths: np.ndarray,
    index: int,
    box: tuple[slice, ...],
    section: np.ndarray,
    width: float,
    step: int,
) -> _Neighbor | None:
    """Return the nearest cross-section in direction ``step`` that overlaps ``section`` of slice ``index`` in plane."""
    from scipy import ndimage

    for other in range(index + 2 * step, len(region) if step > 0 else -1, step):
        gap = abs(depths[other - step] - depths[index]) if abs(other - index) > _SMALL_GAP_SLICE_COUNT + 1 else 0
        if gap > _MAX_RELATIVE_GAP_IN_SEQUENCE * width:
            break
        if _is_continued(section, region[other][box]):
            intersection = section & region[other][box]
            components, _ = ndimage.label(region[other])
            neighbor = np.isin(components, np.unique(components[box][intersection]))
            if intersection.sum() < _MIN_OVERLAP * min(section.sum(), neighbor.sum()):
                break
            is_solid = 0 <= other + step < len(region) and _is_continued(neighbor, region[other + step])
            return _Neighbor(other, int(neighbor.sum()), bool(gap <= _MAX_RELATIVE_GAP * width), not is_solid)
    return None
