"""The scale of a photo, in millimetres per pixel."""

from data_prep.errors import InputError
from data_prep.scan import Scan

# From capillary microscopy to a photo of the whole face.
MIN_PIXEL_SIZE, MAX_PIXEL_SIZE, MAX_IMAGE_SIZE = 0.0005, 0.3, 300


def check_pixel_size(pixel_size: float, shape: tuple[int, ...] = (1, 1)) -> None:
    """Raise InputError if ``pixel_size`` is implausible for a photo of an eye with this ``shape``."""
    maximum = min(MAX_PIXEL_SIZE, MAX_IMAGE_SIZE / max(shape))
    if MIN_PIXEL_SIZE <= pixel_size <= maximum:
        return
    message = f"The pixel size is {pixel_size:g} mm, but {MIN_PIXEL_SIZE:g} to {maximum:.3g} mm is expected"
    if maximum < MAX_PIXEL_SIZE:
        message += f" for an image of {shape[1]}x{shape[0]} pixels"
    for unit, millimetres in (("micrometres", pixel_size / 1000), ("metres", pixel_size * 1000)):
        if MIN_PIXEL_SIZE <= millimetres <= maximum:
            raise InputError(f"{message}. If the value is in {unit}, give --pixel-size {millimetres:g}.")
    raise InputError(f"{message}. Give --pixel-size in millimetres per pixel, not in pixels per millimetre or inch.")


def select_pixel_size(scan: Scan, override: float | None) -> tuple[float | None, str]:
    """The user's ``override``, else the size that the photo's source records; and a note, or "".

    Raises:
        InputError: If ``override`` is implausible. An implausible recorded size, often a placeholder, is ignored.
    """
    if (pixel_size := override or scan.pixel_size) is None:
        return None, ""
    try:
        check_pixel_size(pixel_size, scan.shape)
    except InputError as error:
        if override:
            raise
        return None, f"Lengths are in pixels, because the file's own pixel size is implausible. {error}"
    return pixel_size, "" if override else f"The pixel size of {pixel_size:.4g} mm was taken from the source."
