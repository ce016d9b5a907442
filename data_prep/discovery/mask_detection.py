"""Distinguishing masks and overlays from images by pixel values, where file names are inconclusive."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from data_prep.discovery.words import is_in_image_directory
from data_prep.errors import InputError
from data_prep.scan import Scan
from data_prep.utils.sampling import sample_values

_MAX_SAMPLE_SIZE = 400  # Pixels along each axis of a 2D image.
_MAX_MAIN_VALUE_COUNT = 8
_MAX_UNTEXTURED_VALUE_COUNT = 5
_OVERLAY_MARGIN_PIXELS = 3  # JPEG compression spreads a painted colour.


def is_mask(array: np.ndarray, *, is_volume: bool, has_hint: bool = False, has_image_hint: bool = False) -> bool | None:
    """Whether ``array`` is a background with regions of constant value. None if it is constant throughout.

    Args:
        array: A volume, or a 2D image as ``[row, column]`` or ``[row, column, rgb]``.
        is_volume: Whether ``array`` is a volume.
        has_hint: Whether the file's name suggests a mask, so that weaker evidence is enough.
        has_image_hint: Whether its directory is named for images, so that a 2D mask must have few values.
    """
    values = sample_values(array) if is_volume else _pack_colours(_sample_image(array))
    if values.min() == values.max():  # The sample may have missed a small structure.
        values = array if is_volume else _pack_colours(array)
        background = values.flat[0]
        if not (foreground := values[values != background]).size:
            return None
        values = np.append(foreground, np.full(foreground.size, background))
    distinct, counts = np.unique(values, return_counts=True)
    if is_volume:
        if distinct[0] != 0 or counts[0] < 0.3 * values.size or len(distinct) > 256 or (distinct % 1).any():
            return False
        if len(distinct) <= _MAX_MAIN_VALUE_COUNT or (has_hint and len(distinct) <= 128 and distinct[-1] <= 255):
            return True
        foreground = sample_values(array[:-1])
        return bool(np.mean((foreground == sample_values(array[1:]))[foreground != 0]) > 0.7)
    if has_image_hint and not has_hint and len(distinct) > _MAX_UNTEXTURED_VALUE_COUNT:
        return False
    background_count, *main_counts = np.sort(counts)[::-1][:_MAX_MAIN_VALUE_COUNT]
    # Antialiasing blends the edge pixels only.
    has_few_values = background_count > 0.3 * values.size and sum(main_counts) > 0.6 * (values.size - background_count)
    if has_few_values and (len(distinct) <= _MAX_UNTEXTURED_VALUE_COUNT or not _has_texture(_sample_image(array))):
        return True
    # JPEG compression leaves few pixels at exactly black or white, but nearly all close to one of them.
    levels = _sample_image(array) / max(1, array.max())
    dark, bright = np.mean(levels <= 0.15), np.mean(levels >= 0.85)
    return bool(
        levels.min() == 0 and dark + bright > 0.97 and (has_hint or min(dark, bright) > 3 * (1 - dark - bright))
    )


def _has_texture(image: np.ndarray) -> bool:
    """Whether the foreground varies in small steps along both axes, as a dark photo does. A mask has large steps."""
    channels = np.atleast_3d(image).astype(int)
    colours = _pack_colours(image).reshape(image.shape[:2])
    distinct, counts = np.unique(colours, return_counts=True)
    foreground, value_range = colours != distinct[counts.argmax()], np.ptp(channels)
    for pixels, is_foreground in ((channels, foreground), (channels.swapaxes(0, 1), foreground.T)):
        steps = np.abs(np.diff(pixels, axis=0)).max(axis=2)
        interior_steps = steps[is_foreground[1:] & is_foreground[:-1]]
        small_count = np.count_nonzero((interior_steps > 0) & (interior_steps <= max(1, value_range / 10)))
        # Antialiasing and JPEG ringing add up to about 7 small steps for each large one.
        if small_count <= max(0.1 * interior_steps.size, 10 * np.count_nonzero(steps > value_range / 3)):
            return False
    return True


def is_overlay(overlay: np.ndarray, image: np.ndarray) -> bool | None:
    """Whether ``overlay`` is ``image`` with colour painted or blended on it. None if the two are near-identical."""
    from scipy import ndimage

    if overlay.shape[:2] != image.shape[:2] or overlay.ndim == 2:
        return False
    overlay = _sample_image(overlay).astype(int)
    image = np.broadcast_to(np.atleast_3d(_sample_image(image)), overlay.shape)
    difference = overlay - image
    chroma_difference, is_lit = np.ptp(difference, axis=2), image.max(axis=2) > 16
    is_outside = is_lit & ~ndimage.binary_dilation(chroma_difference > 25, iterations=_OVERLAY_MARGIN_PIXELS)
    if is_outside.sum() <= 0.1 * is_lit.sum():
        return False if is_lit.any() else None
    if np.median(np.abs(difference[is_outside]).mean(axis=1)) > 4:
        return False
    if (is_painted := chroma_difference > 40).mean() <= 0.001:
        return None
    # The difference is symmetric. In the overlay, the painted pixels are further from the surrounding colour.
    surrounding = np.median(image[is_outside], axis=0)
    painted, original = (np.ptp(pixels[is_painted] - surrounding, axis=1).mean() for pixels in (overlay, image))
    return bool(painted > original)


def describe_mask(path: Path) -> str:
    """The reason for rejecting a mask that was passed as an image."""
    return (
        f"{path} is a mask, not an image: it holds a background and regions of constant value. "
        "Pair it with its image in a cases.csv, or, if it is an image, list it in the image column."
    )


def read_unless_mask(read_scan: Callable[[], Scan], path: Path) -> Scan:
    """Discovery decodes few files, so a mask that it classified as an image is rejected here."""
    scan = read_scan()
    if is_mask(scan.array, is_volume=scan.spatial_dims == 3, has_image_hint=is_in_image_directory(path)):
        raise InputError(describe_mask(path))
    return scan


def _sample_image(array: np.ndarray) -> np.ndarray:
    step = 1 + max(array.shape[:2]) // _MAX_SAMPLE_SIZE
    return array[::step, ::step]


def _pack_colours(pixels: np.ndarray) -> np.ndarray:
    """Pack each pixel's channels into one integer."""
    channels = np.atleast_3d(pixels)
    return (channels @ (1 << 16 * np.arange(channels.shape[2]))).ravel()
