"""The width of vessels, measured across their centre lines."""

import numpy as np

from pipeline.measure.skeleton import Skeleton

_STEP_PIXELS = 0.5


def measure_cross_sections(vessels: np.ndarray, skeleton: Skeleton) -> tuple[np.ndarray, np.ndarray]:
    """Cast a ray from each point to both walls, along the normal of the centre line.

    Twice the distance to the background, the common estimate, is a whole pixel off for every other width.

    Args:
        vessels: A boolean mask with a border of two background pixels.
        skeleton: Its centre lines.

    Returns:
        The width at each point, and the flat index of the background pixel reached on either side, as (2, points).
        That is -1 where the ray followed another vessel.
    """
    before, after = skeleton.points[skeleton.neighbours]
    normal = 1j * np.exp(1j * np.angle(after - before))
    points, directions = np.tile(np.arange(len(normal)), 2), np.concatenate([normal, -normal])
    # The line lies within a pixel of the middle, so a longer ray has entered a side branch.
    wall_distance, hit_pixels = _cast_rays(vessels, skeleton, points, directions, skeleton.radius + 2)
    width = wall_distance.reshape(2, -1).sum(axis=0)
    has_both_walls = ~np.isnan(width)
    # At a junction a ray hits no wall. The width there is that of the nearest valid cross-section.
    is_known = has_both_walls & (skeleton.degree == 2)
    unknown = np.flatnonzero(~is_known)
    while len(unknown):
        neighbours = skeleton.neighbours[:, unknown]
        source = np.where(is_known[neighbours[0]], neighbours[0], neighbours[1])
        has_source = is_known[source]
        if not has_source.any():
            break
        width[unknown[has_source]], is_known[unknown[has_source]] = width[source[has_source]], True
        unknown = unknown[~has_source]
    width = np.where(is_known | has_both_walls, width, 2 * skeleton.radius - 1)
    return skeleton.smooth_values(width), hit_pixels.reshape(2, -1)


def measure_tip_lengths(vessels: np.ndarray, skeleton: Skeleton) -> np.ndarray:
    """The vessel's length beyond each point. It is 0 except at end points, which thinning erodes."""
    ends = np.flatnonzero(skeleton.degree == 1)
    tips, before = skeleton.points[ends], skeleton.points[skeleton.neighbours[0, ends]]
    outwards = np.exp(1j * np.angle(tips - before))
    lengths = np.zeros(len(skeleton.pixels))
    lengths[ends] = np.nan_to_num(_cast_rays(vessels, skeleton, ends, outwards, 2 * skeleton.radius + 4)[0])
    return lengths


def _cast_rays(
    vessels: np.ndarray, skeleton: Skeleton, points: np.ndarray, direction: np.ndarray, limit: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distance from each of ``points`` to a wall, and the flat index of the hit; NaN and -1 past ``limit``."""
    start, limit = skeleton.pixels[points] @ np.array([1, 1j]), limit[points]
    wall_distance, hit_pixels = np.full(len(start), np.nan), np.full(len(start), -1)
    active = np.arange(len(start))
    # No wall is nearer than the radius, less the diagonal of a pixel.
    distance, previous_value = np.maximum(skeleton.radius[points] - 1.5, 0), np.ones(len(start))
    while len(active):
        distance = distance + _STEP_PIXELS
        value, background = _interpolate_mask(vessels, start[active] + distance * direction[active])
        is_outside = value < 0.5
        inner, outer = previous_value[is_outside], value[is_outside]
        wall_distance[active[is_outside]] = distance[is_outside] - _STEP_PIXELS * (0.5 - outer) / (inner - outer)
        hit_pixels[active[is_outside]] = background[is_outside]
        is_active = ~is_outside & (distance < limit[active])
        active, distance, previous_value = active[is_active], distance[is_active], value[is_active]
    return wall_distance, hit_pixels


def _interpolate_mask(vessels: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mask's value at ``positions``, and the flat index of a background pixel among the four neighbours of each."""
    columns = vessels.shape[1]
    row, column = positions.real.astype(np.intp), positions.imag.astype(np.intp)
    dy, dx = positions.real - row, positions.imag - column
    first = row * columns + column
    offsets = np.array([0, 1, columns, columns + 1])
    corners = vessels.ravel()[first + offsets[:, None]]
    a, b, c, d = corners.view(np.int8)
    # Two triangles, split along the wall, straighten a diagonal staircase. Bilinear interpolation leaves a ripple.
    splits_at_a = (a == d) & ((b != c) | (a == 1))
    cross_term = np.where(splits_at_a, np.minimum(dy, dx), np.maximum(dy + dx - 1, 0))
    value = a + (b - a) * dx + (c - a) * dy + (a - b - c + d) * cross_term
    return value, first + offsets[a + (a & b) + (a & b & c)]
