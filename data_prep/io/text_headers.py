"""The fields of NRRD and MetaImage headers that ITK ignores, or replaces with a default when they are absent."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from data_prep.errors import InputError

_MILLIMETRES_PER_UNIT = {
    "": 1.0,
    "mm|millimet(er|re)s?": 1.0,
    "cm|centimet(er|re)s?": 10.0,
    "m|met(er|re)s?": 1000.0,
    "[uµμ]m|microns?|micromet(er|re)s?": 1e-3,
    "nm|nanomet(er|re)s?": 1e-6,
}
_UNITS_WITHOUT_LENGTH = r"(pixel|voxel)s?|px|unknown|\?+"


class DeclaredGeometry(NamedTuple):
    """The geometry that a header declares. ``unit_scales`` holds the millimetres per unit along each world axis."""

    has_spacing: bool
    has_orientation: bool
    unit_scales: list[float]


def read_nrrd_geometry(path: Path) -> DeclaredGeometry:
    with path.open(encoding="utf-8", errors="replace") as file:
        fields = _parse_fields(itertools.takewhile(str.strip, file), ": ")
    directions = fields.get("spacedirections", "")
    spacings = [value for value in fields.get("spacings", "").split() if value != "nan"]
    units = re.findall(r'"([^"]*)"', fields.get("spaceunits" if directions else "units", ""))
    if not directions and len(units) > 3:  # One entry for each axis, including those that are not spatial.
        units = [unit for unit in units if unit]
    return _build_geometry(
        path,
        units[:3],
        has_spacing=directions.count("(") >= 3 or len(spacings) >= 3,
        # The other spaces, such as scanner-xyz and 3D-right-handed, have no anatomical axes.
        has_orientation=bool(directions) and fields.get("space", "").startswith(("left", "right", "ras", "las", "lps")),
    )


def read_metaimage_geometry(path: Path) -> DeclaredGeometry:
    with path.open(encoding="utf-8", errors="replace") as file:
        fields = _parse_fields(itertools.takewhile(lambda line: "ElementDataFile" not in line, file), "=")
    return _build_geometry(
        path,
        [fields.get("distanceunits", "").strip("?")] * 3,
        has_spacing=len(fields.get("elementspacing", fields.get("elementsize", "")).split()) >= 3,
        has_orientation=not fields.keys().isdisjoint(("transformmatrix", "rotation", "orientation")),
    )


def _parse_fields(lines: Iterable[str], separator: str) -> dict[str, str]:
    """Return lower-case values by lower-case field name without spaces."""
    pairs = (line.lower().partition(separator) for line in lines)
    return {name.replace(" ", ""): value.strip() for name, _, value in pairs}


def _build_geometry(path: Path, units: list[str], *, has_spacing: bool, has_orientation: bool) -> DeclaredGeometry:
    if any(re.fullmatch(_UNITS_WITHOUT_LENGTH, unit) for unit in units):
        return DeclaredGeometry(False, has_orientation, [1.0] * 3)
    scales = [1.0] * 3
    for axis, unit in enumerate(units):
        matches = [scale for pattern, scale in _MILLIMETRES_PER_UNIT.items() if re.fullmatch(pattern, unit)]
        if not matches:
            raise InputError(f"{path} has the length unit {unit!r}, not m, cm, mm, um or nm. Export it in millimetres.")
        scales[axis] = matches[0]
    return DeclaredGeometry(has_spacing, has_orientation, scales)
