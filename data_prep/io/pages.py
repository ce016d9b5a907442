"""Selection of the main image in a file that may have several pages or frames."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from data_prep.errors import InputError
from data_prep.io.limits import check_pixels

# Bits of TIFF's NewSubfileType.
_REDUCED_RESOLUTION, _TRANSPARENCY_MASK = 1, 4
_MAX_THUMBNAIL_SIZE, _MIN_THUMBNAIL_REDUCTION = 256, 4
_COMPARISON_SIZE, _MAX_RELATIVE_DIFFERENCE = 32, 0.05


class _Page(NamedTuple):
    size: tuple[int, int]
    number: int
    is_auxiliary: bool


def seek_main_page(image: Image.Image, path: Path) -> None:
    """Seek past thumbnails and pyramid levels, and reject a stack or an animation."""
    # The further images of an MPO are previews, depth maps or gain maps of the first.
    page_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if page_count > 1:
        pages = [_read_page(image, number) for number in range(page_count)] if image.format == "TIFF" else []
        main_page = max(pages, key=lambda page: (page.size[0] * page.size[1], not page.is_auxiliary), default=None)
        if main_page is None or not all(page is main_page or _is_reduced_copy(page, main_page, path) for page in pages):
            raise InputError(
                f"{path} holds several images ({page_count} pages or frames). "
                "Save each as a separate file, or a stack as NIfTI."
            )
        image.seek(main_page.number)
    if (
        image.format == "TIFF"
        and ExifTags.Base.SubIFDs in image.getexif()
        and _read_page(image, image.tell()).is_auxiliary
    ):
        raise InputError(
            f"{path} has only a thumbnail as its page, and the photo in a SubIFD, as raw camera files do. "
            "Export it as an ordinary TIFF or PNG."
        )


def _read_page(image: Image.Image, number: int) -> _Page:
    image.seek(number)
    flags = image.getexif().get(ExifTags.Base.NewSubfileType, 0)
    return _Page(image.size, number, bool(flags & (_REDUCED_RESOLUTION | _TRANSPARENCY_MASK)))


def _is_reduced_copy(page: _Page, main_page: _Page, path: Path) -> bool:
    """Whether ``page`` is marked as auxiliary, has a thumbnail's size, or shows ``main`` at a lower resolution."""
    if page.is_auxiliary or max(page.size) <= min(_MAX_THUMBNAIL_SIZE, max(main_page.size) / _MIN_THUMBNAIL_REDUCTION):
        return True
    if max(page.size) >= max(main_page.size):
        return False
    check_pixels(main_page.size, path)
    size = max(2, min(_COMPARISON_SIZE, min(page.size) // 8))
    previews = []
    for number in (page.number, main_page.number):
        with Image.open(path, formats=["TIFF"]) as image:
            image.seek(number)
            preview = np.array(image.convert("F").resize((size, size), Image.Resampling.BILINEAR))
        previews.append(preview / max(preview.mean(), 1e-6))  # A thumbnail may have fewer bits.
    return bool(previews[0].any() and np.abs(previews[0] - previews[1]).mean() <= _MAX_RELATIVE_DIFFERENCE)
