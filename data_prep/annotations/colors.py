"""Colour quantization that separates class colours from the blends introduced by anti-aliasing and JPEG."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.annotations.classes import Color
from data_prep.errors import InputError

# An image with more colours than this is blended, unless they all fill areas.
MAX_DISTINCT_COLORS = 16
_BLEND_TOLERANCE = 16
_JPEG_TOLERANCE = 80
_MIN_JPEG_COSINE = 0.85
_MAX_BLENDED_CLASSES = 24
# Resampling filters with negative lobes overshoot.
_MAX_COVERAGE = 1.25
_NEIGHBOR_SLICES = (
    (np.s_[1:], np.s_[:-1]),
    (np.s_[:-1], np.s_[1:]),
    (np.s_[:, 1:], np.s_[:, :-1]),
    (np.s_[:, :-1], np.s_[:, 1:]),
)


class Quantization(NamedTuple):
    """``indices`` is 0 for black, and otherwise 1 plus the index into ``colors``. ``tolerance`` is 0 if exact."""

    indices: np.ndarray
    colors: list[Color]
    tolerance: int


def build_photo_error(path: Path) -> InputError:
    return InputError(f"{path} looks like a photo, not a mask. Check which files are specified as masks.")


def quantize_colors(pixels: np.ndarray, path: Path, *, is_lossy: bool) -> Quantization:
    """Assign to each pixel of ``[row, column, rgb]`` the main colour that contributes most to it."""
    codes = pixels[..., 0].astype(np.int32) << 16 | pixels[..., 1].astype(np.int32) << 8 | pixels[..., 2]
    distinct_codes, counts = np.unique(codes, return_counts=True)
    colors = (distinct_codes[:, None] >> [16, 8, 0] & 255).astype(np.float32)
    indices = np.searchsorted(distinct_codes, codes).astype(np.int32)
    if is_lossy:
        main_colors = _find_jpeg_colors(colors, counts, indices)
    elif np.sort(counts)[-256:].sum() < 0.7 * codes.size:
        raise build_photo_error(path)
    else:
        main_colors = _find_main_colors(colors, counts, indices)
    is_exact = not is_lossy and len(main_colors) == np.count_nonzero(distinct_codes)
    if len(main_colors) > (255 if is_exact else _MAX_BLENDED_CLASSES):
        raise build_photo_error(path)
    if is_exact:
        lookup, main_colors = np.arange(len(colors)) + bool(distinct_codes[0]), colors[distinct_codes != 0]
    else:
        lookup = _fit_blends(colors, main_colors)[0]
        is_ambiguous = any(_is_blend(main_colors, index) for index in range(len(main_colors)))
        labels = lookup.astype(np.uint8)[indices]
        if is_ambiguous or (not is_lossy and _has_isolated_blends(indices, labels, colors, main_colors)):
            raise InputError(
                f"{path} has blended edges, and a class whose colour is a blend of two others, so its edges are "
                "ambiguous. Export it without anti-aliasing, as PNG."
            )
    tolerance = 0 if is_exact else _JPEG_TOLERANCE if is_lossy else 2 * _BLEND_TOLERANCE
    return Quantization(lookup.astype(np.uint8)[indices], [tuple(map(int, rgb)) for rgb in main_colors], tolerance)


def _fit_blends(colors: np.ndarray, main_colors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit each colour as a blend of ``main_colors``. Return its dominant component (0 is black) and residual."""
    endpoints = np.concatenate([np.zeros((1, 3), np.float32), main_colors])
    nearest, residuals = np.zeros(len(colors), int), np.linalg.norm(colors, axis=1)
    for first, second in itertools.combinations(range(len(endpoints)), 2):
        step = endpoints[second] - endpoints[first]
        weights = np.clip((colors - endpoints[first]) @ step / max(step @ step, 1), 0, 1)
        distances = np.linalg.norm(colors - endpoints[first] - weights[:, None] * step, axis=1)
        is_better = distances < residuals
        nearest[is_better] = np.where(weights > 0.5, second, first)[is_better]
        residuals[is_better] = distances[is_better]
    # At a junction of two classes and the background, a pixel is a blend of all three.
    is_unexplained = residuals > _BLEND_TOLERANCE
    for first, second in itertools.combinations(range(1, len(endpoints)), 2) if is_unexplained.any() else ():
        pair = endpoints[[first, second]]
        weights = np.maximum(colors @ np.linalg.pinv(pair), 0)
        coverage = weights.sum(axis=1)
        distances = np.linalg.norm(colors - weights / np.maximum(coverage / _MAX_COVERAGE, 1)[:, None] @ pair, axis=1)
        is_better = is_unexplained & (distances < residuals)
        nearest[is_better] = (np.where(weights[:, 0] > weights[:, 1], first, second) * (coverage > 0.5))[is_better]
        residuals[is_better] = distances[is_better]
    return nearest, residuals


def _has_isolated_blends(indices: np.ndarray, labels: np.ndarray, colors: np.ndarray, main_colors: np.ndarray) -> bool:
    """Whether colours that only a blend of two classes explains occur far from any boundary between classes."""
    from scipy import ndimage

    if len(main_colors) < 2:
        return False
    residuals = np.array([_fit_blends(colors, main_color[None])[1] for main_color in main_colors])
    is_mixed = (residuals.min(axis=0) > 2 * _BLEND_TOLERANCE)[indices] & (labels != 0)
    pure_labels = np.where(is_mixed, 0, labels)
    highest = ndimage.maximum_filter(pure_labels, 15)
    lowest = ndimage.minimum_filter(np.where(pure_labels, pure_labels, 255), 15)
    return bool(np.count_nonzero(is_mixed & (highest <= lowest)) > max(8, 0.2 * np.count_nonzero(is_mixed)))


def has_soft_edges(grey: np.ndarray) -> bool:
    """Whether few of a uint8 image's levels fill an area, which indicates a blurred mask, not a label map."""
    counts = np.bincount(grey.ravel(), minlength=256)
    interior_counts = np.bincount(grey[_find_interior(grey)], minlength=256)
    return bool(np.mean((interior_counts >= 0.05 * counts)[counts > 0]) < 0.2)


def _is_blend(colors: np.ndarray, index: int) -> bool:
    return bool(_fit_blends(colors[[index]], np.delete(colors, index, axis=0))[1][0] <= _BLEND_TOLERANCE)


def _find_interior(values: np.ndarray) -> np.ndarray:
    """Mark the pixels that equal their four neighbours."""
    is_interior = np.ones(values.shape, bool)
    for center, neighbor in _NEIGHBOR_SLICES:
        is_interior[center] &= values[center] == values[neighbor]
    return is_interior


def _find_main_colors(colors: np.ndarray, counts: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the colours that fill an area, and those that are not a blend of the others."""
    norms = np.linalg.norm(colors, axis=1)
    is_solid = np.bincount(indices[_find_interior(indices)], minlength=len(colors)) >= 0.25 * counts
    if len(colors) <= MAX_DISTINCT_COLORS + 1:
        # A thin line is a class too, unless it runs along a brighter colour.
        brightness, is_edge = norms[indices], np.zeros(indices.shape, bool)
        for center, neighbor in _NEIGHBOR_SLICES:
            is_edge[center] |= brightness[center] < brightness[neighbor]
        is_solid |= np.bincount(indices[is_edge], minlength=len(colors)) < 0.6 * counts
        is_solid[norms.argmax()] = True
        non_black = np.flatnonzero(norms).tolist()
        selected = [index for index in non_black if is_solid[index] or not _is_blend(colors, index)]
        # Anti-aliasing produces more than one level.
        return colors[selected if len(selected) < len(non_black) - 1 else norms > 0]
    if is_solid.mean() > 0.8:
        return colors[norms > 0]
    selected = []
    solid_indices = np.flatnonzero(is_solid & (norms > _BLEND_TOLERANCE)).tolist()
    for index in sorted(solid_indices, key=lambda index: -counts[index]):
        if (np.linalg.norm(colors[selected] - colors[index], axis=1) > _BLEND_TOLERANCE).all():
            selected.append(index)
    solid_count = len(selected)
    while len(selected) <= _MAX_BLENDED_CLASSES:
        is_unexplained = _fit_blends(colors, colors[selected])[1] > _BLEND_TOLERANCE
        is_candidate = is_unexplained & (counts >= 3)
        if not is_candidate.any() and not selected:
            is_candidate = is_unexplained
        if not is_candidate.any():
            break
        selected.append(int(np.where(is_candidate, norms, 0).argmax()))
    for index in selected[solid_count:]:
        if _is_blend(colors[selected], selected.index(index)):
            selected.remove(index)
    # The most extreme colour of a class may be an overshoot, so take the most frequent one near it.
    distances = np.linalg.norm(colors[selected][:, None] - colors, axis=2)
    return colors[np.where(distances <= _BLEND_TOLERANCE, counts, 0).argmax(axis=1)]


def _find_jpeg_colors(colors: np.ndarray, counts: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """JPEG does not preserve exact colours, so classes are clusters of directions in RGB space."""
    norms = np.linalg.norm(colors, axis=1)
    directions = colors / np.maximum(norms, 1)[:, None]
    is_remaining = colors.max(axis=1) > 0.4 * colors.max()
    foreground_count, main_colors = counts[is_remaining].sum(), []
    while is_remaining.any():
        seed = np.where(is_remaining, counts * norms, 0).argmax()
        is_member = is_remaining & (directions @ directions[seed] > _MIN_JPEG_COSINE)
        is_remaining &= ~is_member
        region = is_member[indices]
        if region.sum() >= 0.15 * foreground_count or (region & _find_interior(region)).sum() >= max(
            9, 0.3 * region.sum()
        ):
            is_core = is_member & (norms >= np.median(np.repeat(norms[is_member], counts[is_member])))
            main_colors.append(np.average(colors[is_core], axis=0, weights=counts[is_core]))
    return np.rint(main_colors).astype(np.float32).reshape(-1, 3)
