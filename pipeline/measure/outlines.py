"""Regions that were drawn as outlines, and not filled."""

from pathlib import Path

import numpy as np

from data_prep.errors import InputError
from data_prep.scan import Scan
from pipeline.geometry.axes import Axes
from pipeline.geometry.runs import label_pixels

# A line up to this width is always an outline.
_MAX_STROKE_PIXELS, _MAX_STROKE_FRACTION_OF_IMAGE, _MAX_STROKE_VOXELS = 6.5, 0.025, 2.5
_MIN_LENGTH_OVER_WIDTH = 12
# A component that covers more of its filled shape is a region with small holes.
_MAX_STROKE_COVERAGE = 0.6
# The fraction of a closed outline that may enclose nothing, such as its overlapping ends.
_MAX_TAIL_FRACTION = 0.3
# By its coverage of the filled shape, a wider ring of constant width is an outline, ambiguous, or a region itself.
_MAX_THICK_STROKE_COVERAGE, _MAX_AMBIGUOUS_COVERAGE = 0.28, 0.5
# The 90th over the 10th percentile of a constant width.
_MAX_WIDTH_RATIO = 1.35


def fill_outlines(region: np.ndarray, scan: Scan, path: Path) -> np.ndarray:
    """``region`` as a boolean mask with its closed outlines filled; in a volume, on each axial slice.

    An outline within another marks a hole.

    Raises:
        InputError: If an outline in the file at ``path`` is open, or a ring may be an outline or a band.
    """
    region = region != 0
    if region.ndim == 2:
        max_width = max(_MAX_STROKE_PIXELS, _MAX_STROKE_FRACTION_OF_IMAGE * max(region.shape))
        return _fill_plane(region, max_width, path, allow_thick=True)
    planes = [plane for plane in Axes.from_scan(scan).transpose(region) if plane.any()]
    # The first or last slice of a solid region may be thin too.
    if sum(_measure_stroke_width(plane, _MAX_STROKE_VOXELS) is not None for plane in planes) > len(planes) / 2:
        for plane in planes:
            plane[...] = _fill_plane(plane, _MAX_STROKE_VOXELS, path)
    return region


def _fill_plane(region: np.ndarray, max_width: float, path: Path, *, allow_thick: bool = False) -> np.ndarray:
    from scipy import ndimage

    components = label_pixels(region, diagonal=True)
    enclosed, is_open = np.zeros_like(region), False
    for label, box in enumerate(ndimage.find_objects(components), 1):
        stroke = components[box] == label
        if (width := _measure_stroke_width(stroke, np.inf if allow_thick else max_width)) is None:
            continue
        background = label_pixels(np.pad(~stroke, 1, constant_values=True))
        interior = background[1:-1, 1:-1] > 1
        filled = stroke | interior
        if width > max_width and not _is_thick_outline(stroke, filled, path):
            continue
        is_solid = stroke.sum() > _MAX_STROKE_COVERAGE * filled.sum()
        if width <= max_width and is_solid and _measure_stroke_width(filled, max_width) is None:
            continue
        tails = stroke & ~ndimage.maximum_filter(interior, 2 * round(1.5 * width) + 3)
        is_open |= tails.sum() > _MAX_TAIL_FRACTION * stroke.sum()
        enclosed[box] ^= interior
    result = region | enclosed
    # The dashes of a dashed outline are strokes only when they are taken together.
    if is_open or _measure_stroke_width(result, max_width) is not None:
        raise InputError(
            f"The region {path} has an open outline, which encloses no area. Close the outline, also along the edge "
            "of the image, or fill the region."
        )
    return result


def _is_thick_outline(stroke: np.ndarray, filled: np.ndarray, path: Path) -> bool:
    """Whether ``stroke`` has a constant width and is thin against ``filled``, or if open, against its convex hull."""
    from scipy import ndimage
    from skimage.morphology import convex_hull_image, skeletonize

    is_closed = stroke.sum() <= _MAX_AMBIGUOUS_COVERAGE * filled.sum()
    coverage = stroke.sum() / (filled if is_closed else convex_hull_image(stroke)).sum()
    if not is_closed and coverage > _MAX_THICK_STROKE_COVERAGE:
        return False
    padded = np.pad(stroke, 1)
    low, high = np.percentile(ndimage.distance_transform_edt(padded)[skeletonize(padded)], [10, 90])
    if high > _MAX_WIDTH_RATIO * low:
        return False
    if coverage > _MAX_THICK_STROKE_COVERAGE:
        raise InputError(
            f"The region {path} has a ring of constant width that covers {coverage:.0%} of its filled shape, so it may "
            "be an outline or a band. Fill it, or to measure the band, draw its two edges as thin outlines."
        )
    return True


def _measure_stroke_width(mask: np.ndarray, max_width: float) -> float | None:
    """The mean width of ``mask`` in pixels if it is a long line up to ``max_width`` wide, else None."""
    area, padded = np.count_nonzero(mask), np.pad(mask, 1)
    # Averaged over all directions, pixel edges overestimate a perimeter by 4 / pi.
    length = sum(np.count_nonzero(np.diff(padded, axis=axis)) for axis in (0, 1)) * np.pi / 8
    width = area / length if area else np.inf
    return width if width <= max_width and length >= _MIN_LENGTH_OVER_WIDTH * width else None
