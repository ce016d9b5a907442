"""Builds and writes results.csv and lesions.csv. A column's name ends in its unit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from data_prep.utils.storage import write_csv
from pipeline.geometry.axes import Axes
from pipeline.measure.lesions import Lesion, Lesions
from pipeline.measure.vessels import Vessels
from pipeline.outputs.records import Record, Row


def write_tables(directory: Path, records: Sequence[Record], *, trial: bool) -> None:
    trial_column = {"trial": "yes"} if trial else {}
    results = [
        {"case": record.name, "source": record.source, "status": record.status, **trial_column}
        | {"reason": record.refusal or " ".join(record.quality_warnings), "notes": " ".join(record.notes)}
        | record.measurements
        for record in records
    ]
    _write_table(directory / "results.csv", results, ["case", "source", "status"])
    if any("lesions" in record.measurements for record in records):
        lesions = [{"case": record.name} | trial_column | row for record in records for row in record.lesions]
        _write_table(directory / "lesions.csv", lesions, ["case", "lesion", "label"])


def _write_table(path: Path, rows: list[Row], first_columns: list[str]) -> None:
    write_csv(path, rows, list(dict.fromkeys([*first_columns, *(column for row in rows for column in row)])))


def build_volume_row(lesions: Lesions, label_names: Mapping[int, str]) -> Row:
    row: Row = {"lesions": lesions.count} | _build_volume_column(sum(lesions.volumes.values()), lesions.axes)
    if len(label_names) > 1:
        for label, name in label_names.items():
            row |= _build_volume_column(lesions.volumes.get(label, 0.0), lesions.axes, f":{name}")
    if lesions.largest:
        largest = _build_size_columns(lesions.largest[0], lesions.axes)
        row |= {f"largest_{column}": value for column, value in largest.items()}
    return _round_floats(row)


def build_lesion_rows(lesions: Lesions, label_names: Mapping[int, str]) -> list[Row]:
    rows = []
    for number, lesion in enumerate(lesions.largest, 1):
        row: Row = {"lesion": number, "label": label_names[lesion.label]} | _build_size_columns(lesion, lesions.axes)
        row |= {"first_slice": lesion.first_slice + 1, "last_slice": lesion.last_slice + 1}
        row["widest_slice"] = lesion.interior_voxel[0] + 1
        if lesions.axes.has_patient_space:
            row |= zip(("centre_r_mm", "centre_a_mm", "centre_s_mm"), lesion.centre_ras.tolist(), strict=True)
        else:
            row |= zip(("centre_slice", "centre_row", "centre_column"), (lesion.centre + 1).tolist(), strict=True)
        rows.append(_round_floats(row | {f"{name}_hu": value for name, value in lesion.hu.items()}))
    return rows


def build_vessel_row(vessels: Vessels) -> Row:
    unit = vessels.unit
    # Counts per pixel would be all leading zeros.
    area_unit, area = ("mm2", vessels.area) if unit == "mm" else ("mpx", vessels.area / 1e6)
    return _round_floats(
        {
            f"measured_area_{unit}2": vessels.area,
            "area_density": vessels.area_density,
            f"length_{unit}": vessels.length,
            f"length_density_per_{unit}": vessels.length / vessels.area,
            **{f"width_{name}_{unit}": width for name, width in vessels.widths.items()},
            f"wide_from_{unit}": vessels.wide_threshold,
            "wide_share": vessels.wide_fraction,
            "branch_points": vessels.branch_points,
            f"branch_points_per_{area_unit}": vessels.branch_points / area,
            "tortuosity": vessels.tortuosity,
            "loops": vessels.loops,
            f"loops_per_{area_unit}": vessels.loops / area,
            f"loop_wall_width_{unit}": vessels.loop_wall_width,
        }
    )


def _build_volume_column(volume: float, axes: Axes, suffix: str = "") -> Row:
    unit, value = ("ml", volume / 1000) if axes.has_patient_space else ("voxels", round(volume))
    return {f"volume_{unit}{suffix}": value}


def _build_size_columns(lesion: Lesion, axes: Axes) -> Row:
    in_plane_unit, slice_unit = ("mm", "mm") if axes.has_patient_space else ("px", "slices")
    return _build_volume_column(lesion.volume, axes) | {
        f"longest_diameter_{in_plane_unit}": lesion.longest.length,
        f"perpendicular_{in_plane_unit}": lesion.perpendicular.length,
        f"craniocaudal_{slice_unit}": lesion.craniocaudal,
    }


def _round_floats(row: Row) -> Row:
    return {column: float(f"{value:.6g}") if isinstance(value, float) else value for column, value in row.items()}
