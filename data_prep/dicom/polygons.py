"""Polygon rasterization and contour tracing. Points are ``(column, row)``, with pixel centres at integers."""

from collections.abc import Iterator, Sequence

import numpy as np


def fill_polygon(polygon: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the pixels, ``[row, column]``, whose centres lie inside a polygon by the even-odd rule.

    A scan line costs the polygon's edges once; scikit-image tests every pixel against every edge, which takes
    seconds for one body outline.
    """
    rows, columns = shape
    # Rounding keeps the two sides of a keyhole, or of a border through pixel centres, on the same side of them.
    start = np.round(polygon, 6)
    end = np.roll(start, -1, axis=0)
    downward = start[:, 1:] <= end[:, 1:]
    top, bottom = np.where(downward, start, end), np.where(downward, end, start)
    first, last = (np.clip(np.ceil(point[:, 1]), 0, rows).astype(int) for point in (top, bottom))
    counts = last - first
    edge = np.repeat(np.arange(len(top)), counts)
    row = first[edge] + np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    top, bottom = top[edge], bottom[edge]
    crossing = top[:, 0] + (row - top[:, 1]) * (bottom[:, 0] - top[:, 0]) / (bottom[:, 1] - top[:, 1])
    toggles = np.zeros((rows, columns + 1), np.uint8)
    np.bitwise_xor.at(toggles, (row, np.clip(np.ceil(crossing), 0, columns).astype(int)), 1)
    if row.size:
        band = toggles[row.min() : row.max() + 1]
        np.bitwise_xor.accumulate(band, axis=1, out=band)
    return toggles[:, :-1].view(bool)


def fill_nested(polygons: Sequence[np.ndarray], shape: tuple[int, int], *, xor: bool = False) -> np.ndarray:
    """Fill one structure's contours on one slice. A nested contour is a hole; partly overlapping ones are merged."""
    if len(polygons) == 1:
        return fill_polygon(polygons[0], shape)
    plane = np.zeros(shape, bool)
    smallest_area = np.zeros(shape, np.int32)  # The area of the smallest contour so far around each pixel.
    pixels = plane.ravel()
    for inside in sorted((np.flatnonzero(fill_polygon(polygon, shape)) for polygon in polygons), key=len, reverse=True):
        enclosing_area = smallest_area.ravel()[inside]
        if xor or (enclosing_area > len(inside)).all():
            pixels[inside] ^= True
        elif not (enclosing_area == len(inside)).all():  # Otherwise it is a duplicate contour.
            pixels[inside] = True
        smallest_area.ravel()[inside] = len(inside)
    return plane


def fill_with_boundary(polygons: Sequence[np.ndarray], shape: tuple[int, int], *, xor: bool = False) -> np.ndarray:
    """Fill polygons whose vertices are pixel centres, and add each pixel whose centre lies on one of their edges."""
    polygons = [np.rint(polygon).astype(int) for polygon in polygons]
    plane = fill_nested(polygons, shape, xor=xor)
    start = np.concatenate(polygons)
    delta = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons]) - start
    counts = np.maximum(np.gcd(*delta.T), 1)
    edge = np.repeat(np.arange(len(start)), counts)
    step_index = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    points = start[edge] + step_index[:, None] * (delta // counts[:, None])[edge]
    columns, rows = points[((points >= 0) & (points < shape[::-1])).all(axis=1)].T
    plane[rows, columns] = True
    return plane


def trace_contours(plane: np.ndarray) -> Iterator[np.ndarray]:
    """Yield one polygon along the pixel edges of each connected component, with exactly the component's area.

    Holes are joined to the outline by channels of no width (the keyhole technique of PS3.3, C.8.8.6.3), which means
    the same to programs that subtract inner contours and to those that add them.
    """
    from skimage.measure import find_contours, label, regionprops

    for region in regionprops(label(plane, connectivity=1)):
        rings = [_get_corners(line) for line in find_contours(np.pad(region.image, 1), 0.5, fully_connected="low")]
        rings.sort(key=min)
        outline = rings[0]
        outline_points = set(outline)
        for hole in rings[1:]:
            top = hole.index(min(hole))
            row, column = hole[top]
            while (row, column) not in outline_points:
                row -= 1
            index = outline.index((row, column))
            outline[index:index] = [outline[index], *hole[top:], *hole[: top + 1]]
            outline_points.update(hole)
        points = np.array(outline)
        directions = np.sign(points - np.roll(points, 1, axis=0))
        is_corner = (directions != np.roll(directions, -1, axis=0)).any(axis=1)
        yield (points[is_corner] + region.bbox[:2] - 0.5)[:, ::-1]


def _get_corners(line: np.ndarray) -> list[tuple[int, int]]:
    """Convert the midpoints of pixel edges, which marching squares returns, to the corners between them."""
    return list(map(tuple, np.floor((line[:-1] + line[1:]) / 2).astype(int).tolist()))
