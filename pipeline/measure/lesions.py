"""The position, size and density of each lesion in a volume."""

from dataclasses import dataclass

import numpy as np

from data_prep.scan import Scan
from pipeline.geometry.axes import Axes
from pipeline.geometry.runs import Runs, find_runs, label_runs
from pipeline.measure.diameters import Diameter, measure_axial_diameters, measure_length_in_slices

# A mask with more connected components than this is noise. The smaller components still count in the totals.
MAX_MEASURED_LESIONS = 100
_RUNS_PER_CHUNK = 4096


@dataclass(frozen=True, kw_only=True)
class Lesion:
    """One connected component of one label.

    Lengths are in millimetres, or in pixels and slices where the scan has none. Indices count from 0, and are those
    of `Axes.transpose`.

    Attributes:
        centre: The centre of mass, as (slice, row, column).
        centre_ras: The centre of mass in RAS+ coordinates.
        interior_voxel: A voxel of the lesion at the middle of its widest slice, as (slice, row, column).
        hu: Mean, sd, median, min and max. Empty unless the scan is a CT.
    """

    label: int
    volume: float
    longest: Diameter
    perpendicular: Diameter
    craniocaudal: float
    centre: np.ndarray
    centre_ras: np.ndarray
    interior_voxel: tuple[int, int, int]
    first_slice: int
    last_slice: int
    hu: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Lesions:
    """The lesions of one mask.

    Attributes:
        largest: Up to `MAX_MEASURED_LESIONS` lesions, largest first.
        count: The total number of lesions.
        volumes: The total volume of each label.
        slices: The indices of the slices with foreground.
    """

    axes: Axes
    largest: list[Lesion]
    count: int
    volumes: dict[int, float]
    slices: np.ndarray


def measure_lesions(mask: np.ndarray, scan: Scan) -> Lesions:
    """Measure the lesions of a mask on the grid of ``scan``, whatever its axis order."""
    axes = Axes.from_scan(scan)
    runs = find_runs(axes.transpose(mask))
    components = label_runs(runs)
    sizes = np.bincount(components, runs.length)
    order = np.argsort(components, kind="stable")
    bounds = np.append(0, np.cumsum(np.bincount(components)))
    hu = axes.transpose(scan.array) if scan.modality == "ct" else None
    voxel_counts = np.bincount(runs.label, runs.length)
    return Lesions(
        axes=axes,
        largest=[
            _measure_lesion(runs[order[bounds[index] : bounds[index + 1]]], axes, hu)
            for index in np.argsort(-sizes, kind="stable")[:MAX_MEASURED_LESIONS]
        ],
        count=len(sizes),
        volumes={int(label): float(voxel_counts[label]) * axes.voxel_volume for label in np.flatnonzero(voxel_counts)},
        slices=np.flatnonzero(np.bincount(runs.plane)),
    )


def _measure_lesion(runs: Runs, axes: Axes, hu: np.ndarray | None) -> Lesion:
    length = runs.length
    voxel_count = int(length.sum())
    centre = np.stack([runs.plane, runs.row, (runs.start + runs.stop - 1) / 2]) @ length / voxel_count
    widest, longest, perpendicular = measure_axial_diameters(runs, axes.in_plane)
    # The centre of a ring or a crescent lies outside it.
    columns = np.clip(round(centre[2]), widest.start, widest.stop - 1)
    nearest = np.hypot(widest.row - centre[1], columns - centre[2]).argmin()
    return Lesion(
        label=int(runs.label[0]),
        volume=voxel_count * axes.voxel_volume,
        longest=longest,
        perpendicular=perpendicular,
        craniocaudal=measure_length_in_slices(np.bincount(runs.plane - runs.plane[0], length)) * axes.slice_spacing,
        centre=centre,
        centre_ras=axes.steps @ centre + axes.origin,
        interior_voxel=(int(widest.plane[0]), int(widest.row[nearest]), int(columns[nearest])),
        first_slice=int(runs.plane[0]),
        last_slice=int(runs.plane[-1]),
        hu={} if hu is None else _compute_intensity_statistics(hu, runs, voxel_count),
    )


def _compute_intensity_statistics(image: np.ndarray, runs: Runs, voxel_count: int) -> dict[str, float]:
    # Chunking bounds the memory for a mask of half the scan to one copy of its voxel values.
    values = np.empty(voxel_count, image.dtype)
    offset, sum_of_squares = 0, 0.0
    for first in range(0, len(runs.row), _RUNS_PER_CHUNK):
        chunk = image[runs[first : first + _RUNS_PER_CHUNK].get_voxel_indices()]
        values[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
        sum_of_squares += float(np.square(chunk, dtype=np.float64).sum())
    mean = float(values.mean(dtype=np.float64))
    middle = [(voxel_count - 1) // 2, voxel_count // 2]
    values.sort()
    return {
        "mean": mean,
        "sd": max(sum_of_squares / voxel_count - mean**2, 0.0) ** 0.5,
        "median": float(values[middle].mean(dtype=np.float64)),
        "min": float(values[0]),
        "max": float(values[-1]),
    }
