"""File type detection by suffix, file name sanitization, and formatting of lists and counts."""

import re
from pathlib import PurePath

VOLUME_SUFFIXES = (".nii.gz", ".nii", ".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
RASTER_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
KNOWN_SUFFIXES = (*VOLUME_SUFFIXES, *RASTER_SUFFIXES, *DICOM_SUFFIXES, ".zip")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_MAX_NAME_BYTES = 120


def is_volume(path: PurePath) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def is_segmentation(path: PurePath) -> bool:
    """Whether it is a 3D Slicer segmentation, which is never an image."""
    return path.name.lower().endswith((".seg.nrrd", ".seg.nhdr"))


def is_raster_image(path: PurePath) -> bool:
    return path.name.lower().endswith(RASTER_SUFFIXES)


def get_stem(path: PurePath) -> str:
    """Return the name without its format's suffix. Other dots stay: DICOM files are often named by their UID."""
    name = path.name.lower()
    return next((path.name[: -len(suffix)] for suffix in KNOWN_SUFFIXES if name.endswith(suffix)), path.name)


def get_natural_sort_key(text: object) -> list[str | int]:
    """Return a sort key under which ``2`` comes before ``10``."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+)", str(text)))]


def sanitize_name(text: str) -> str:
    """Return a portable file name that is no path traversal, hidden file or command-line option."""
    name = re.sub(r"\.{2,}", "_", re.sub(r"[^\w.-]+", "_", text))
    name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip("._-") or "case"
    return f"case_{name}" if _WINDOWS_DEVICE.fullmatch(name) else name


def format_list(items: list[str], limit: int = 6) -> str:
    """Join the first ``limit`` items, and count the remainder."""
    remainder = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + remainder


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
