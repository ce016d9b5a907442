"""Images with mask overlays, as JSON data that a page embeds (the `render_figure` macro in parts.html)."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

import numpy as np
from PIL import Image, ImageColor

Legend = list[tuple[str, str]]

# These differ in lightness as well as hue, so they are distinguishable with any kind of colour blindness.
TRUE_POSITIVE_COLOR, FALSE_NEGATIVE_COLOR, FALSE_POSITIVE_COLOR = "#ffffff", "#2f6bff", "#ffb000"
_ERROR_COLORS = (TRUE_POSITIVE_COLOR, FALSE_NEGATIVE_COLOR, FALSE_POSITIVE_COLOR)
ERROR_LEGEND = list(zip(_ERROR_COLORS, ("True positive", "False negative", "False positive"), strict=True))
SLICE_ERROR_LEGEND = [(TRUE_POSITIVE_COLOR, "Outline of the prediction"), *ERROR_LEGEND[1:]]
_REGION_COLOR = "#b6ff00"
_LABEL_COLORS = ("#19e3ff", "#ffe14a", "#ff6ec7", "#3ddc84", "#b39dff", "#ff8a3d")
_MAX_SIDE = 1200
# More strokes indicate many small components, for which a filled overlay is smaller and more legible.
_MAX_STROKES = 1500
_MAX_REGION_STROKES = 20_000


class Figure(TypedDict):
    """An image with its overlays. The keys are stored in an output directory's records.

    Attributes:
        columns, rows: The grid on which ``paths`` are drawn.
        aspect: Width over height in the patient.
        image, overlay: Data URIs, or empty.
        paths: SVG paths, each after its colour, or after "diameter" for a dashed line.
        letters: The anatomical directions of the top, right, bottom and left edges, or empty.
        grey: Whether the image is shown in greyscale while the overlay is visible.
        position: The slice index.
    """

    columns: int
    rows: int
    aspect: float
    image: str
    overlay: str
    paths: list[tuple[str, str]]
    caption: str
    letters: NotRequired[str]
    grey: NotRequired[bool]
    position: NotRequired[int]


def get_label_color(label: int) -> str:
    return _LABEL_COLORS[(label - 1) % len(_LABEL_COLORS)]


def build_legend(label_names: Mapping[int, str], error_legend: Legend | None, *, has_region: bool) -> Legend:
    """The ``error_legend`` if there is one, else the labels; followed by the measured region."""
    legend = error_legend or [(get_label_color(label), name) for label, name in label_names.items()]
    return legend + [(_REGION_COLOR, "Measured region")] * has_region


def draw_photo(photo: np.ndarray, mask: np.ndarray, reference: np.ndarray | None = None, caption: str = "") -> Figure:
    """Draw ``photo`` with ``mask`` filled or, with a ``reference``, with their error map."""
    if photo.dtype != np.uint8:
        photo = np.right_shift(photo, 8, out=np.empty(photo.shape, np.uint8), casting="unsafe")
    factor = _get_downsampling_factor(mask.shape)
    mask = _downsample_nearest(mask, factor)
    if reference is None:
        overlay = _encode_mask(mask)
    else:
        overlay = _encode_png(compute_error_map(mask, _downsample_nearest(reference, factor)), _ERROR_COLORS)
    figure = _create_figure(mask.shape, _encode_jpeg(Image.fromarray(photo).reduce(factor)), overlay, caption)
    figure["grey"] = reference is not None
    return figure


def draw_map(levels: np.ndarray, colors: Sequence[str], caption: str = "") -> Figure:
    """Draw level n in ``colors[n - 1]``, and level 0 in black."""
    levels = _downsample_nearest(levels, _get_downsampling_factor(levels.shape))
    return _create_figure(levels.shape, _encode_png(levels, colors), "", caption)


def draw_slice(
    image: np.ndarray,
    mask: np.ndarray,
    reference: np.ndarray | None = None,
    *,
    window: tuple[float, float],
    spacing: Sequence[float] = (1.0, 1.0),
    caption: str = "",
) -> Figure:
    """Draw a slice in the intensity ``window`` and outline ``mask``. With ``reference``, fill the errors."""
    grey = np.array(image, np.float32, order="C")
    grey -= window[0]
    grey *= 255 / (window[1] - window[0])
    jpeg = _encode_jpeg(Image.fromarray(grey.clip(0, 255, out=grey).astype(np.uint8)))
    figure = _create_figure(mask.shape, jpeg, "", caption)
    figure["aspect"] *= float(spacing[1] / spacing[0])
    mask = np.ascontiguousarray(mask)
    labels = np.flatnonzero(np.bincount(mask[mask != 0])).tolist()
    outlines = [
        (get_label_color(label) if reference is None else TRUE_POSITIVE_COLOR, _trace_outline(mask == label))
        for label in labels
    ]
    figure["paths"] = [(color, path) for color, path in outlines if path]
    is_fragmented = len(figure["paths"]) < len(outlines)
    if reference is not None:
        errors = compute_error_map(mask, reference)
        figure["overlay"] = _encode_png(errors if is_fragmented else errors * (errors > 1), _ERROR_COLORS)
    elif is_fragmented:
        figure["overlay"] = _encode_mask(mask)
    return figure


def draw_region(figure: Figure, region: np.ndarray) -> None:
    """Outline ``region``, which has the shape of the image that ``figure`` was made from."""
    if region.shape != (figure["rows"], figure["columns"]):
        region = _downsample_nearest(region, _get_downsampling_factor(region.shape))
    if region.any():
        figure["paths"].append((_REGION_COLOR, _trace_outline(region != 0, _MAX_REGION_STROKES)))


def estimate_size(figure: Figure) -> int:
    """The approximate number of bytes that ``figure`` adds to a page."""
    return len(figure["image"]) + len(figure["overlay"]) + sum(len(path) for _, path in figure["paths"]) + 500


def halve_resolution(figure: Figure) -> Figure:
    def halve_image(uri: str) -> str:
        if not uri:
            return uri
        image = Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))
        if image.format == "JPEG":
            return _encode_jpeg(image.reduce(2))
        size = (math.ceil(image.width / 2), math.ceil(image.height / 2))
        return _encode_image(image.resize(size, Image.Resampling.NEAREST), "png", transparency=0)

    return {**figure, "image": halve_image(figure["image"]), "overlay": halve_image(figure["overlay"])}


def _create_figure(shape: tuple[int, ...], image: str, overlay: str, caption: str) -> Figure:
    rows, columns = shape
    return Figure(
        columns=columns, rows=rows, aspect=columns / rows, image=image, overlay=overlay, paths=[], caption=caption
    )


def _get_downsampling_factor(shape: tuple[int, ...]) -> int:
    return math.ceil(max(shape) / _MAX_SIDE)


def _downsample_nearest(array: np.ndarray, factor: int) -> np.ndarray:
    """The middle pixel of each block that `Image.reduce` averages."""
    if factor == 1:
        return array
    return array[np.ix_(*(np.minimum(np.arange(0, size, factor) + factor // 2, size - 1) for size in array.shape))]


def compute_error_map(mask: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """1 for true positives, 2 for false negatives, and 3 for false positives, which include wrong labels."""
    return (mask != 0) + 2 * (mask != reference).view(np.uint8)


def _trace_outline(foreground: np.ndarray, max_strokes: int = _MAX_STROKES) -> str:
    """The boundary of ``foreground`` as an SVG path, or "" if that needs more than ``max_strokes`` strokes."""
    (top, bottom), (left, right) = (np.flatnonzero(foreground.any(axis=axis))[[0, -1]] for axis in (1, 0))
    box = np.zeros((bottom - top + 3, right - left + 3), bool)
    box[1:-1, 1:-1] = foreground[top : bottom + 1, left : right + 1]
    strokes: list[str] = []
    for grid, template, origin in ((box, "M{1} {0}h{2}", (top, left)), (box.T, "M{0} {1}v{2}", (left, top))):
        edge = grid[1:] != grid[:-1]
        ends = np.flatnonzero(edge[:, 1:] != edge[:, :-1])
        if len(ends) > max_strokes:
            return ""
        line, start = np.divmod(ends[::2], edge.shape[1] - 1)
        lengths = ends[1::2] - ends[::2]
        runs = (line + origin[0]).tolist(), (start + origin[1]).tolist(), lengths.tolist()
        strokes += map(template.format, *runs, strict=True)
    return "".join(strokes)


def _encode_mask(mask: np.ndarray) -> str:
    return _encode_png(mask, [get_label_color(label) for label in range(1, int(mask.max()) + 1)])


def _encode_png(levels: np.ndarray, colors: Sequence[str]) -> str:
    image = Image.fromarray(np.ascontiguousarray(levels, np.uint8))
    image.putpalette([value for color in ("#000000", *colors) for value in ImageColor.getrgb(color)])
    return _encode_image(image, "png", transparency=0, compress_level=2)


def _encode_jpeg(image: Image.Image) -> str:
    return _encode_image(image, "jpeg", quality=80)


def _encode_image(image: Image.Image, image_format: str, **options: int) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return to_data_uri(buffer.getvalue(), image_format)


def to_data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
