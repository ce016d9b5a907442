"""Migrations of ``model.json`` from each released format to the next. Files on disk are never rewritten."""

from typing import Any

FORMAT_VERSION = 3

_STATISTIC_KEYS = {
    "slice gap in mm": "slice_spacing_mm",
    "pixel size in mm": "pixel_spacing_mm",
    "picture size in pixels": "image_size_px",
    "median HU of the body": "body_median_hu",
    "brightness in %": "brightness_percent",
    "share of red in %": "red_percent",
    "contrast in %": "contrast_percent",
}


def migrate_description(description: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Convert the content of a ``model.json`` of ``format_version`` to ``FORMAT_VERSION``, in place."""
    if format_version < 2:
        description["plan"] |= {"flatten_shading": False, "all_planes": False}
    if format_version < 3:
        trained_on = description["trained_on"]
        trained_on["ranges"] = {_STATISTIC_KEYS[name]: limits for name, limits in trained_on["ranges"].items()}
        trained_on["features"] = None
        description["training"]["label_dice"] = None
    return description
