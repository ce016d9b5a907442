"""Measures a case and builds its view. Nothing here reads or writes a file."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from data_prep.scan import Scan
from data_prep.utils.sampling import find_values
from pipeline.measure.field_of_view import find_field_of_view
from pipeline.measure.lesions import measure_lesions
from pipeline.measure.pixel_size import select_pixel_size
from pipeline.measure.vessels import measure_vessels
from pipeline.outputs.records import Row
from pipeline.outputs.tables import build_lesion_rows, build_vessel_row, build_volume_row
from pipeline.reports.photo_view import build_photo_view
from pipeline.reports.views import View
from pipeline.reports.volume_view import build_volume_view

_MAX_AXIAL_TILT_DEGREES = 5


@dataclass(frozen=True)
class Measurement:
    """A case's ``row`` of results.csv, its rows of lesions.csv, its view in the report, and messages about them."""

    row: Row
    lesion_rows: list[Row]
    view: View
    notes: list[str]
    quality_warnings: list[str]


def measure_case(
    scan: Scan,
    mask: np.ndarray,
    label_names: Mapping[int, str],
    *,
    reference: np.ndarray | None = None,
    region: np.ndarray | None = None,
    pixel_size: float | None = None,
    wide: float | None = None,
) -> Measurement:
    """Measure the vessels of a photo or the lesions of a volume. Raises InputError if ``pixel_size`` is implausible."""
    notes = [] if region is None else ["Measured within the given region only."]
    if scan.spatial_dims == 2:
        pixel_size, pixel_size_note = select_pixel_size(scan, pixel_size)
        region, region_note = find_field_of_view(scan, mask) if region is None else (region, "")
        notes += filter(None, (pixel_size_note, region_note))
        vessels = measure_vessels(mask, region=region, pixel_size=pixel_size, wide=wide)
        warnings = ["The mask has patches far wider than a vessel. They count in the area alone."] * vessels.has_blobs
        names = dict(label_names) or {label: f"label {label}" for label in find_values(mask)}
        view = build_photo_view(scan, mask, vessels, names, reference, region)
        return Measurement(build_vessel_row(vessels), [], view, notes, warnings)

    lesions = measure_lesions(mask if region is None else mask * (region != 0), scan)
    names = dict(sorted(({label: f"label {label}" for label in lesions.volumes} | dict(label_names)).items()))
    if lesions.count > len(lesions.largest):
        notes.append(f"The {len(lesions.largest)} largest of {lesions.count} lesions are listed.")
    if lesions.largest and (tilt := lesions.axes.tilt_degrees) > _MAX_AXIAL_TILT_DEGREES:
        notes.append(f"Lengths are taken in and across the slices, which lie {tilt:.0f}° from axial.")
    view = build_volume_view(scan, mask, lesions, names, reference, region)
    return Measurement(build_volume_row(lesions, names), build_lesion_rows(lesions, names), view, notes, [])
