"""Aggregating per-case scores over a set."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pipeline.metrics.case import Row
from pipeline.metrics.overlap import COUNTS, OVERLAPS, compute_overlap_scores
from pipeline.metrics.surface import DISTANCES
from pipeline.metrics.tumours import LESION_COUNTS, SLICE_COUNTS, SLICE_MEANS, add_slice_f1
from pipeline.metrics.vessels import TOPOLOGY_ERRORS

AGREEMENTS = (*OVERLAPS, "surface_dice", "cl_dice")


def summarise_scores(rows: Sequence[Row]) -> dict[str, Any]:
    """Means per case, pooled scores, and for volumes the lesion and slice metrics. ``rows`` may span labels."""
    counted_rows = [row for row in rows if COUNTS[0] in row]
    # A row without counts has an unreadable reference, which is assumed to contain the label.
    present_dice = [row["dice"] for row in rows if row.get("true_positives", 1) + row.get("false_negatives", 0)]
    units = {row["distance_unit"] for row in rows if "distance_unit" in row}
    unit = units.pop() if len(units) == 1 else None
    # Omit a mean that would exclude a case or mix millimetres with pixels.
    metric_names = [
        name
        for name in (*AGREEMENTS, *DISTANCES, *TOPOLOGY_ERRORS)
        if all(name in row for row in rows) and (unit is not None or name not in DISTANCES)
    ]
    pooled_counts = [sum(row[name] for row in counted_rows) for name in COUNTS]
    summary: dict[str, Any] = {
        "mean_per_case": {name: fmean(row[name] for row in rows) for name in metric_names},
        "distance_unit": unit,
        "dice_where_present": fmean(present_dice) if present_dice else None,
        "pooled": compute_overlap_scores(*pooled_counts) if counted_rows else None,
    }
    if volume_rows := [row for row in counted_rows if LESION_COUNTS[0] in row]:
        totals = {name: sum(row[name] for row in volume_rows) for name in (*LESION_COUNTS, *SLICE_COUNTS)}
        slice_rows = [row for row in volume_rows if row["tumour_slices"]]
        weights = [row["tumour_slices"] for row in slice_rows]
        means = {name: fmean([row[name] for row in slice_rows], weights) for name in SLICE_MEANS if weights}
        summary |= totals | add_slice_f1(means)
        summary["false_lesions_per_scan"] = totals["lesions_false"] / len({row["case"] for row in volume_rows})
    return summary
