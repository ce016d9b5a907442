"""The part of a photo that the camera exposed, without the dark or uniform border around its aperture."""

import numpy as np
from PIL import Image, ImageDraw

from data_prep.scan import Scan
from pipeline.geometry.runs import label_pixels

_MAX_SAMPLES_PER_AXIS = 1000
# As fractions of the photo's 90th percentile of brightness.
_MAX_BLACK_LEVEL, _MAX_BORDER_LEVEL, _THRESHOLD_ABOVE_BORDER = 0.04, 0.3, 0.08
# As a fraction of the photo's maximum: the largest deviation of a uniform border's channel from its median.
_UNIFORM_TOLERANCE = 0.03
_MIN_RECTANGLE_COVERAGE, _MIN_RECTANGLE_FRACTION = 0.97, 0.25
_MIN_COMPONENT_FRACTION = 0.05
# The fraction of a circular aperture that the convex hull of the exposed pixels, or of the vessels, covers.
_MIN_EXPOSED_COVERAGE, _MIN_VESSEL_COVERAGE = 0.93, 0.8
_MIN_BORDER_FRACTION, _MIN_RELATIVE_DIAMETER, _MAX_RELATIVE_OFFSET = 0.05, 0.7, 0.08


def find_field_of_view(scan: Scan, mask: np.ndarray) -> tuple[np.ndarray | None, str]:
    """The field of view, or None if it is the whole image; and a note on how it was found, or "".

    A black ``scan`` represents a missing photo. The field of view is then estimated from the vessels in ``mask``.
    """
    rows, columns = (
        np.linspace(0, size - 1, min(size, _MAX_SAMPLES_PER_AXIS)).round().astype(int) for size in scan.shape
    )
    channels = [channel[rows][:, columns] for channel in scan.channels]
    brightness = np.maximum.reduce(channels)
    if brightness.any():
        exposed = _find_exposed_pixels(brightness)
        if exposed is None and (content := _find_content_in_uniform_border(channels)) is not None:
            exposed = _find_exposed_pixels(brightness * content)  # The content may have a dark border of its own.
        vertices = None if exposed is None else _compute_convex_hull(exposed)
        if vertices is None:
            return None, ""
        field_of_view = _draw_polygon(np.stack([rows[vertices[:, 0]], columns[vertices[:, 1]]], axis=1), scan.shape)
        return field_of_view, f"Measured within the photo's field of view, {field_of_view.mean():.0%} of the image."
    remedy = "Give the photos with --scans to measure within their own field of view."
    if (aperture := _fit_aperture(mask != 0, _MIN_VESSEL_COVERAGE)) is None:
        return None, f"Without the photo, densities refer to the whole image. {remedy}"
    return aperture, f"Measured within the circle that the vessels fill, {aperture.mean():.0%} of the image. {remedy}"


def _get_corner_patches(image: np.ndarray) -> list[np.ndarray]:
    side = max(1, min(image.shape) // 40)
    ends = (slice(side), slice(-side, None))
    return [image[rows, columns] for rows in ends for columns in ends]


def _remove_small_components(mask: np.ndarray) -> np.ndarray:
    components = label_pixels(mask)
    sizes = np.bincount(components.ravel())
    sizes[0] = 0
    return np.asarray((sizes >= max(1, _MIN_COMPONENT_FRACTION * sizes.max()))[components])


def _find_content_in_uniform_border(channels: list[np.ndarray]) -> np.ndarray | None:
    """The circular aperture or the rectangle that a border of one colour surrounds, or None if there is none."""
    tolerance = _UNIFORM_TOLERANCE * float(max(channel.max() for channel in channels))
    differs = np.logical_or.reduce(
        [np.abs(channel - np.float32(np.median(_get_corner_patches(channel)))) > tolerance for channel in channels]
    )
    if sum(patch.mean() < 0.05 for patch in _get_corner_patches(differs)) < 3:  # Text may cover one corner.
        return None
    content = _remove_small_components(differs)
    if (vertices := _compute_convex_hull(content)) is None:
        return None
    hull = _draw_polygon(vertices, content.shape)
    rectangle = np.outer(content.any(axis=1), content.any(axis=0))
    # Overexposed tissue is uniform too, but its edge is neither straight nor a circle.
    is_padded = (
        rectangle.mean() >= _MIN_RECTANGLE_FRACTION and content.sum() >= _MIN_RECTANGLE_COVERAGE * rectangle.sum()
    )
    is_aperture = content.sum() > 0.8 * hull.sum() and _fit_aperture(content, _MIN_EXPOSED_COVERAGE) is not None
    return hull if is_padded or is_aperture else None


def _find_exposed_pixels(brightness: np.ndarray) -> np.ndarray | None:
    """The pixels brighter than the border, or None if there is no border."""
    white_level = float(np.percentile(brightness[::4, ::4], 90))
    corners = sorted(float(np.median(patch)) for patch in _get_corner_patches(brightness))
    # An aperture darkens all corners, though text may cover one. Lashes or a shadow darken one side.
    if corners[2] < _MAX_BORDER_LEVEL * white_level:
        exposed = _remove_small_components(brightness > corners[2] + _THRESHOLD_ABOVE_BORDER * white_level)
        # Corners that are only dark may be skin or lashes, unless they surround a circle.
        if corners[2] < _MAX_BLACK_LEVEL * white_level or _fit_aperture(exposed, _MIN_EXPOSED_COVERAGE) is not None:
            return np.asarray(exposed)
    # Padding is a band of whole black rows or columns.
    is_lit = brightness > _MAX_BLACK_LEVEL * white_level
    exposed = np.outer(is_lit.any(axis=1), is_lit.any(axis=0))
    return None if exposed[np.ix_([0, -1], [0, -1])].all() else exposed


def _compute_convex_hull(mask: np.ndarray) -> np.ndarray | None:
    """The (row, column) of its vertices in order, or None if the pixels enclose no area."""
    from scipy.spatial import ConvexHull, QhullError

    rows = np.flatnonzero(mask.any(axis=1))
    first, last = mask.argmax(axis=1)[rows], mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)[rows]
    points = np.stack([np.tile(rows, 2), np.append(first, last)], axis=1)
    try:
        return points[ConvexHull(points).vertices]
    except QhullError, ValueError:
        return None


def _draw_polygon(vertices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    image = Image.new("1", (shape[1], shape[0]))
    ImageDraw.Draw(image).polygon(vertices[:, ::-1].ravel().tolist(), fill=1)
    return np.array(image.convert("L")) != 0


def _fit_aperture(pixels: np.ndarray, min_coverage: float) -> np.ndarray | None:
    """The smallest circle around ``pixels``, if it is centred and their convex hull covers ``min_coverage`` of it."""
    from scipy.optimize import minimize

    if (vertices := _compute_convex_hull(pixels)) is None:
        return None
    height, width = pixels.shape
    centre = np.array([height - 1, width - 1]) / 2
    circle = minimize(lambda point: np.linalg.norm(vertices - point, axis=1).max(), centre, method="Nelder-Mead")
    squared_half_chords = (circle.fun + 0.5) ** 2 - (np.arange(height) - circle.x[0]) ** 2
    aperture = (np.arange(width) - circle.x[1]) ** 2 <= squared_half_chords[:, None]
    area = np.count_nonzero(aperture)
    is_aperture = (
        np.linalg.norm(circle.x - centre) <= _MAX_RELATIVE_OFFSET * max(height, width)
        and 2 * circle.fun >= _MIN_RELATIVE_DIAMETER * min(height, width)
        and area <= (1 - _MIN_BORDER_FRACTION) * pixels.size
        and np.count_nonzero(_draw_polygon(vertices, pixels.shape)) >= min_coverage * area
    )
    return aperture if is_aperture else None
