"""Decoding of 2D mask images in the encodings that annotation tools produce."""

import colorsys
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from data_prep.annotations.class_tables import ClassTable
from data_prep.annotations.classes import Color, LabelClass, compute_luminance, find_free_value, find_label
from data_prep.annotations.colors import MAX_DISTINCT_COLORS, build_photo_error, has_soft_edges, quantize_colors
from data_prep.errors import InputError
from data_prep.io.photos import get_exif_orientation, open_image
from data_prep.utils.storage import DATASET_MARKER

# The PNG text chunk of a mask that was written in a photo's displayed orientation.
DISPLAYED_MARKER = ("dualclaw orientation", "displayed")
DATASET_PALETTE: list[Color] = [
    (0, 0, 0),
    *(tuple(map(round, colorsys.hsv_to_rgb(label * 0.618 % 1, 0.8, 255))) for label in range(255)),
]
VOC_PALETTE: list[Color] = [
    tuple(sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3)) for channel in range(3))
    for index in range(256)
]


@dataclass(frozen=True)
class MaskImage:
    """A decoded mask file.

    Attributes:
        array: The values as ``[row, column]``, with the file's own EXIF orientation applied.
        classes: The class of each value that represents a colour.
        is_oriented: Whether the file itself records how it is displayed.
    """

    array: np.ndarray
    classes: dict[int, LabelClass] = field(default_factory=dict)
    is_oriented: bool = False


def read_mask_image(path: Path, table: ClassTable) -> MaskImage:
    with open_image(path) as image:
        is_oriented = get_exif_orientation(image) != 1 or DISPLAYED_MARKER in image.info.items()
        return replace(_decode_mask(image, path, table), is_oriented=is_oriented)


def _decode_mask(image: Image.Image, path: Path, table: ClassTable) -> MaskImage:
    is_lossy, is_gif = image.format in ("JPEG", "MPO"), image.format == "GIF"
    tags = getattr(image, "tag_v2", {})
    is_imagej = str(tags.get(ExifTags.Base.ImageDescription)).startswith("ImageJ=")
    is_white_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")) or (is_imagej and image.mode == "P"):
        return MaskImage(np.array(image))
    if is_imagej and is_white_zero and image.mode in ("1", "L"):  # An inverting LUT, which Pillow has applied.
        return MaskImage(255 - np.array(image.convert("L")))
    if image.mode == "P" and (indexed := _read_indices(image, path, table, is_gif=is_gif)):
        return indexed
    if image.has_transparency_data:
        image = _remove_transparency(image.convert("RGBA"), path)
    if image.mode not in ("1", "L"):
        pixels = np.array(image.convert("RGB"))
        chroma = np.maximum(*(np.abs(pixels[..., index].astype(np.int16) - pixels[..., 1]) for index in (0, 2)))
        if chroma.max() > (40 if is_lossy else 0):
            return _read_colors(pixels, np.array(image.convert("L")), path, table, is_lossy=is_lossy)
    return MaskImage(_read_grey_levels(image.convert("L"), path, is_lossy=is_lossy))


def _read_indices(image: Image.Image, path: Path, table: ClassTable, *, is_gif: bool) -> MaskImage | None:
    """Return the palette indices, or None if only their colours are meaningful."""
    palette = [tuple(rgb) for rgb in np.reshape(image.getpalette() or [], (-1, 3)).tolist()]
    used_colors = {index: palette[index] for index, count in enumerate(image.histogram()[: len(palette)]) if count}
    if palette == [(255 - index,) * 3 for index in range(256)] and not is_gif:  # ImageJ's inverting LUT.
        return MaskImage(np.array(image))
    if all(len(set(color)) == 1 for color in used_colors.values()) and palette[:3] != VOC_PALETTE[:3]:
        return None
    if palette == DATASET_PALETTE:
        return MaskImage(np.array(image))
    if 255 in used_colors and palette[:3] == VOC_PALETTE[:3] and 255 not in table.names:
        raise InputError(
            f"{path} has VOC's value 255, which marks unannotated pixels. Partial annotation is not supported. "
            "Assign these pixels to a class or to the background."
        )
    is_voc = all(VOC_PALETTE[index] == color for index, color in used_colors.items())
    if not is_voc:
        has_black_first = [index for index, color in enumerate(palette[: max(used_colors) + 1]) if not any(color)] == [
            0
        ]
        if is_gif or not has_black_first or table.colors or _is_in_dataset(path):
            return None
        colors = quantize_colors(np.array(image.convert("RGB")), path, is_lossy=False)
        if colors.tolerance or len(colors.colors) != len(used_colors.keys() - {0}):
            return None
    classes = {
        index: LabelClass(index, table.names.get(index), color, is_voc) for index, color in used_colors.items() if index
    }
    if is_voc:  # A colour table overrides the order of the lines.
        classes = {index: _resolve_color_name(label_class, table) for index, label_class in classes.items()}
    return MaskImage(np.array(image), classes)


def _is_in_dataset(path: Path) -> bool:
    return (path.absolute().parent.parent / DATASET_MARKER).exists()


def _resolve_color_name(label_class: LabelClass, table: ClassTable) -> LabelClass:
    """Look up the colour of ``label_class`` in ``table``. A table without colours implies VOC's."""
    for colors in (table.colors, {value: VOC_PALETTE[value] for value in table.names if not table.colors}):
        targets = {value: LabelClass(0, color=color) for value, color in colors.items()}
        if (value := find_label(label_class, targets)) is not None:
            return LabelClass(label_class.value, table.names[value], colors[value], label_class.is_numbered)
    return replace(label_class, color=None) if label_class.name else label_class


def _read_colors(pixels: np.ndarray, grey: np.ndarray, path: Path, table: ClassTable, *, is_lossy: bool) -> MaskImage:
    if table.background_color and any(table.background_color):
        pixels[(pixels == table.background_color).all(axis=2)] = 0
    indices, colors, tolerance = quantize_colors(pixels, path, is_lossy=is_lossy)
    if tolerance:
        levels = np.array([max(map(compute_luminance, colors), default=1), *map(compute_luminance, colors)])
        _reject_photo(np.minimum(grey * (200 / levels)[indices], 255).astype(np.uint8), 200, path)
        if not indices.any():
            raise InputError(f"{path} has content, but no colour that marks a class. Save the original as PNG.")
    if indices.all() and len(colors) > 1:
        raise _build_background_error(path)
    if _is_in_dataset(path) and all(color in DATASET_PALETTE for color in colors):  # An editor has dropped the palette.
        return MaskImage(np.array([0, *map(DATASET_PALETTE.index, colors)], np.uint8)[indices])
    classes: dict[int, LabelClass] = {}
    values_by_name = {name: value for value, name in table.names.items()}
    for estimate in colors:
        color = (255, 255, 255) if min(estimate) >= 255 - tolerance // 2 else estimate
        label_class = _resolve_color_name(LabelClass(0, color=color, color_tolerance=tolerance), table)
        value = find_free_value(values_by_name.get(label_class.name or "", compute_luminance(color)), classes)
        is_grey = len(set(color)) == 1 and not label_class.name  # The same class as in a greyscale file.
        classes[value] = LabelClass(value) if is_grey else replace(label_class, value=value)
    return MaskImage(np.array([0, *classes], np.uint8)[indices], classes)


def _read_grey_levels(image: Image.Image, path: Path, *, is_lossy: bool) -> np.ndarray:
    grey, levels = np.array(image), np.flatnonzero(image.histogram())
    if is_lossy:
        return _apply_threshold(grey, path)
    has_many_levels = len(levels) > MAX_DISTINCT_COLORS
    if has_many_levels and 64 <= levels[-1] <= 200 and has_soft_edges(grey):
        return _apply_threshold(grey, path)
    if levels[-1] > 200 and (has_many_levels or (len(levels) > 3 and levels[1] > MAX_DISTINCT_COLORS)):
        if has_many_levels:
            _reject_photo(grey, int(levels[-1]), path)
        if quantize_colors(np.repeat(grey[..., None], 3, axis=2), path, is_lossy=False).tolerance:
            return _apply_threshold(grey, path)
    if len(levels) > 1 and levels[0] != 0:
        raise _build_background_error(path)
    return grey


def _build_background_error(path: Path) -> InputError:
    return InputError(f"{path} has no black background. Save it with 0, or black, wherever there is no label.")


def _remove_transparency(image: Image.Image, path: Path) -> Image.Image:
    from scipy import ndimage

    pixels = np.array(image)
    alpha, colors = pixels[..., 3], pixels[..., :3]
    # Relative to the nearby maximum, so that a class with a lower opacity than another is kept.
    is_opaque = (alpha > ndimage.maximum_filter(alpha, 7) // 2) & (alpha > alpha.max() // 16)
    if is_opaque.all() or (not is_opaque.any() and np.ptp(colors, axis=(0, 1)).any()):
        return image.convert("RGB")
    if not colors[is_opaque].any():  # Black strokes on a transparent layer.
        return Image.fromarray(is_opaque)
    if 0 < np.count_nonzero(is_opaque & ~colors.any(axis=2)) < np.count_nonzero(~is_opaque):
        raise InputError(f"{path} has both black and coloured strokes, but black is background. Recolour them.")
    return Image.fromarray(colors * is_opaque[..., None])


def _apply_threshold(grey: np.ndarray, path: Path) -> np.ndarray:
    """Threshold ringing or soft edges at half the foreground level, which preserves the area."""
    from scipy import ndimage

    if not grey.any():
        return grey
    if grey.max() < 20:
        raise InputError(f"{path} has small label values, which JPEG does not preserve. Save the original as PNG.")
    level = float(np.percentile(grey[grey > grey.max() // 2], 75))
    _reject_photo(grey, level, path)
    is_intermediate = (grey > 0.15 * level) & (grey < 0.75 * level)
    if ndimage.minimum_filter(is_intermediate, 7).any():
        is_flat = ndimage.maximum_filter(grey, 7) - ndimage.minimum_filter(grey, 7) < 0.08 * level
        if (is_intermediate & is_flat).any():
            raise InputError(f"{path} has several grey classes with blended edges. Save the original as PNG.")
    return (grey > level / 2) * np.uint8(255)


def _reject_photo(grey: np.ndarray, level: float, path: Path) -> None:
    """A mask has few pixels between black and the foreground's ``level``, and large regions are flat."""
    from scipy import ndimage

    intermediate_count = np.count_nonzero((grey > 0.3 * level) & (grey < 0.7 * level))
    if intermediate_count > 0.1 * grey.size or np.count_nonzero(grey < 0.1 * level) < 0.02 * grey.size:
        raise build_photo_error(path)
    interior = grey[ndimage.minimum_filter(grey > level / 2, 9)]
    if interior.size >= 0.1 * grey.size:
        low, high = np.percentile(interior, [15, 85])
        if low < 0.92 * high:
            raise build_photo_error(path)
