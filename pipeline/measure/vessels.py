"""Density, width, branching, tortuosity and loops of the vessels in a photo."""

from dataclasses import dataclass

import numpy as np

from pipeline.geometry.runs import label_pixels
from pipeline.measure.skeleton import Skeleton
from pipeline.measure.widths import measure_cross_sections, measure_tip_lengths

# Conventions that make cases comparable. Neither is a validated clinical threshold.
WIDE_PIXELS = 10.0
WIDE_MM = 0.1
# A smaller hole is an artefact of the mask, not a loop of vessels.
MIN_LOOP_PIXELS = 4
# On a shorter branch, discretisation dominates the tortuosity.
MIN_BRANCH_PIXELS = 10
# No vessel is this wide, or a sixteenth of the image if that is more. Thinning such a blob would take minutes.
MIN_BLOB_PIXELS = 100
_BORDER = 2
_PERCENTILES = {"p10": 10, "p25": 25, "median": 50, "p75": 75, "p90": 90}


@dataclass(frozen=True, kw_only=True)
class Vessels:
    """The vessels within the measured area. Lengths are in ``unit``, "mm" or "px". Undefined values are None.

    Attributes:
        has_blobs: Whether the mask has areas too wide for a vessel. They count in ``area_density`` alone.
        widths: The mean and percentiles of width along the centre lines.
        wide_fraction: The fraction of the length that is at least ``wide_threshold`` wide.
        tortuosity: The summed length of branches over the summed distance between their ends.
        pixels: The (row, column) of each point of the centre lines.
        point_width: The width at each point.
        point_length: The arc length assigned to each point.
    """

    unit: str
    area: float
    area_density: float
    has_blobs: bool
    length: float
    widths: dict[str, float | None]
    wide_threshold: float
    wide_fraction: float | None
    branch_points: int
    tortuosity: float | None
    loops: int
    loop_wall_width: float | None
    pixels: np.ndarray
    point_width: np.ndarray
    point_length: np.ndarray


def measure_vessels(
    mask: np.ndarray, *, region: np.ndarray | None = None, pixel_size: float | None = None, wide: float | None = None
) -> Vessels:
    """Measure the vessels of a 2D mask.

    Args:
        mask: Non-zero on vessels.
        region: Measure only where this is non-zero. Vessels are traced before cropping, so its edge narrows none.
        pixel_size: Millimetres per pixel. Without it, lengths are in pixels.
        wide: The width from which a vessel counts as wide, in the unit of the results.
    """
    scale = pixel_size or 1.0
    wide = wide or (WIDE_MM if pixel_size else WIDE_PIXELS)
    vessels = np.ascontiguousarray(np.pad(mask != 0, _BORDER))
    region_mask = np.pad(np.ones(mask.shape, bool) if region is None else region != 0, _BORDER)
    area = int(np.count_nonzero(region_mask))
    foreground_count = int(np.count_nonzero(vessels & region_mask))
    background, is_loop = _fill_pinholes_and_find_loops(vessels, region_mask)
    has_blobs = _remove_blobs(vessels)

    skeleton = Skeleton.from_mask(vessels)
    in_region = region_mask[tuple(skeleton.pixels.T)]
    width, hit_pixels = measure_cross_sections(vessels, skeleton)
    width, length = width * scale, (skeleton.point_length + measure_tip_lengths(vessels, skeleton)) * in_region * scale
    side_components = background.ravel()[hit_pixels]
    # A terminal branch inside a loop has the same background component on both sides, and is not part of the wall.
    is_wall = (hit_pixels >= 0).all(axis=0) & is_loop[side_components].any(axis=0) & np.not_equal(*side_components)

    widths = {"mean": _compute_weighted_mean(width, length)} | dict.fromkeys(_PERCENTILES)
    if length.any():
        percentiles = np.percentile(width, list(_PERCENTILES.values()), weights=length, method="inverted_cdf")
        widths |= dict(zip(_PERCENTILES, percentiles.tolist(), strict=True))
    return Vessels(
        unit="mm" if pixel_size else "px",
        area=area * scale**2,
        area_density=foreground_count / area,
        has_blobs=has_blobs,
        length=float(length.sum()),
        widths=widths,
        wide_threshold=wide,
        # A vessel of exactly that width counts as wide despite rounding errors.
        wide_fraction=_compute_weighted_mean(width >= wide - 0.01 * scale, length),
        branch_points=int(in_region[skeleton.junctions].sum()),
        tortuosity=_compute_tortuosity(skeleton, in_region),
        loops=int(is_loop.sum()),
        loop_wall_width=_compute_weighted_mean(width, length * is_wall),
        pixels=skeleton.pixels[in_region] - _BORDER,
        point_width=width[in_region],
        point_length=length[in_region],
    )


def _fill_pinholes_and_find_loops(vessels: np.ndarray, region_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Label the background's components, and flag those that are loops within ``region_mask``. Modifies ``vessels``."""
    background = label_pixels(~vessels)
    enclosed = background > 1  # Component 1 is the border, with all background that touches the image's edge.
    components = background[enclosed]
    is_loop = np.bincount(components, minlength=background.max() + 1) >= MIN_LOOP_PIXELS
    vessels[enclosed] = ~is_loop[components]
    is_loop[components[~region_mask[enclosed]]] = False
    return background, is_loop


def _remove_blobs(vessels: np.ndarray) -> bool:
    from scipy import ndimage

    side = max(MIN_BLOB_PIXELS, max(vessels.shape) // 16) | 1
    coarse = vessels[:: side // 6, :: side // 6]
    if not ndimage.minimum_filter(coarse, 6, mode="constant").any():
        return False
    blobs = ndimage.maximum_filter(ndimage.minimum_filter(vessels, side, mode="constant"), side, mode="constant")
    vessels &= ~blobs
    return bool(blobs.any())


def _compute_tortuosity(skeleton: Skeleton, in_region: np.ndarray) -> float | None:
    ends, length = skeleton.branches.ends, skeleton.branches.length
    first, last = skeleton.points[ends]
    chord = abs(first - last)
    is_used = in_region[ends].all(axis=0) & (chord >= MIN_BRANCH_PIXELS)
    return float(length[is_used].sum() / chord[is_used].sum()) if is_used.any() else None


def _compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> float | None:
    return float(np.average(values, weights=weights)) if weights.any() else None
