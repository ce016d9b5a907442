"""Collecting the scores of many cases into ``metrics.csv`` and ``summary.json``."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.errors import InputError
from data_prep.scan import Scan
from data_prep.utils.sampling import find_values
from data_prep.utils.storage import write_csv, write_json
from pipeline.metrics.case import Row, compute_diagonal, score_case
from pipeline.metrics.summary import AGREEMENTS, summarise_scores
from pipeline.metrics.surface import DISTANCES, TOLERANCE
from pipeline.metrics.vessels import TOPOLOGY_ERRORS

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _CaseScores:
    rows: dict[int, Row]
    absent_row: Row  # For any label that is in neither mask.
    diagonal: float | None


class Scoreboard:
    """The scores of a set of cases, in which a case without a prediction gets the worst scores.

    Args:
        label_names: The values to score and their names, or None for every value that occurs in any mask.
        split: The split of the cases, such as ``"test"`` or ``"val"``.
        tolerance: For the surface Dice, in millimetres, or in pixels where there is no spacing.
    """

    def __init__(
        self, label_names: Mapping[int, str] | None, *, split: str | None = None, tolerance: float = TOLERANCE
    ) -> None:
        if not 0 <= tolerance < np.inf:
            raise InputError(f"tolerance must be a finite distance of 0 or more, but got {tolerance}.")
        self.label_names, self.split, self.tolerance = label_names, split, tolerance
        self._cases: dict[str, _CaseScores] = {}

    @property
    def case_count(self) -> int:
        return len(self._cases)

    def add(self, name: str, patient: str, predicted: np.ndarray, truth: np.ndarray, scan: Scan) -> list[Row]:
        """Score a case whose masks both lie on ``scan``'s grid, and return its row for each label."""
        return self._score_masks({"case": name, "patient": patient, "status": "scored"}, predicted, truth, scan, {})

    def add_missed(
        self, name: str, patient: str, reason: str, truth: np.ndarray | None = None, scan: Scan | None = None
    ) -> None:
        """Count a case that has no usable prediction. With ``truth`` and ``scan``, the pooled scores include it."""
        identity = {"case": name, "patient": patient, "status": "missed"}
        if truth is None or scan is None:
            self._cases[name] = _CaseScores({}, identity | {"label": "", "dice": 0.0, "reason": reason}, None)
            return
        # Unlike an empty mask, a missing prediction must not score 1 on a scan that has no tumour.
        diagonal = compute_diagonal(truth.shape, scan.spacing)
        worst_scores: Row = dict.fromkeys(AGREEMENTS, 0.0) | dict.fromkeys(DISTANCES, diagonal)
        rows = self._score_masks(identity, np.zeros_like(truth), truth, scan, worst_scores)
        for row in (*rows, self._cases[name].absent_row):
            row["reason"] = reason

    def rows(self) -> list[Row]:
        """A row for each case and label."""
        values = sorted({value for case in self._cases.values() for value in case.rows}) or [1]
        rows = [
            dict(case.rows.get(value) or case.absent_row | {"label": label})
            for case in self._cases.values()
            for value, label in (self.label_names or _build_label_names(values)).items()
        ]
        worst_scores = self._build_worst_scores(rows)
        return [row if "distance_unit" in row else row | worst_scores for row in rows]

    def summary(self) -> dict[str, Any]:
        """The metrics over all labels, and under ``labels`` those of each. ``dice`` is the mean over all rows."""
        if not self._cases:
            raise InputError("There are no cases to score.")
        rows = self.rows()
        overall = summarise_scores(rows)
        return {
            "format_version": FORMAT_VERSION,
            "split": self.split,
            "cases": len(self._cases),
            "patients": len({row["patient"] or row["case"] for row in rows}),
            "missed": {row["case"]: row["reason"] for row in rows if row["status"] == "missed"},
            "dice": overall["mean_per_case"]["dice"],
            **overall,
            "surface_tolerance": self.tolerance,
            "labels": {
                label: summarise_scores([row for row in rows if row["label"] == label])
                for label in dict.fromkeys(row["label"] for row in rows)
            },
        }

    def write(self, out: Path, **extra_keys: Any) -> dict[str, Any]:
        """Write ``metrics.csv`` and ``summary.json`` into the directory ``out``, and return the summary."""
        summary, rows = self.summary() | extra_keys, self.rows()
        write_rows(out / "metrics.csv", rows)
        write_json(out / "summary.json", summary)
        return summary

    def _score_masks(
        self, identity: Row, prediction: np.ndarray, reference: np.ndarray, scan: Scan, overrides: Row
    ) -> list[Row]:
        axial_axis = int(np.argmax(np.abs(scan.affine[2, :3]) / scan.spacing)) if scan.spacing else 2
        options: dict[str, Any] = {"spacing": scan.spacing, "slice_axis": axial_axis, "tolerance": self.tolerance}

        def score_labels(labels: Mapping[int, str], *masks: np.ndarray) -> list[Row]:
            rows = score_case(*masks, label_names=labels, **options)
            return [identity | {name: overrides.get(name, value) for name, value in row.items()} for row in rows]

        labels = self.label_names or _build_label_names(sorted({*find_values(prediction), *find_values(reference)}))
        rows, empty_mask = score_labels(labels, prediction, reference), np.zeros((1,) * reference.ndim, np.uint8)
        (absent_row,) = score_labels({1: ""}, empty_mask, empty_mask)
        diagonal = compute_diagonal(scan.shape, scan.spacing)
        self._cases[identity["case"]] = _CaseScores(dict(zip(labels, rows, strict=True)), absent_row, diagonal)
        return rows

    def _build_worst_scores(self, rows: list[Row]) -> Row:
        """The scores of a case whose reference is unreadable: zero agreement, and the largest errors in the set."""
        scored_rows = [row for row in rows if "distance_unit" in row]
        has_cl_dice = any("cl_dice" in row for row in scored_rows)
        worst_scores: Row = {name: 0.0 for name in AGREEMENTS if name != "cl_dice" or has_cl_dice}
        if scored_rows:
            worst_scores |= dict.fromkeys(DISTANCES, max(case.diagonal or 0 for case in self._cases.values()))
            topology_names = [name for name in TOPOLOGY_ERRORS if name in scored_rows[0]]
            worst_scores |= {name: max(row.get(name, 0) for row in scored_rows) for name in topology_names}
        return worst_scores


def write_rows(path: Path, rows: list[Row]) -> None:
    """Write a CSV file with every column that any row has, in the order of the longest row."""
    columns = dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row)
    write_csv(path, rows, list(columns))


def _build_label_names(values: list[int]) -> dict[int, str]:
    return {value: f"label_{value}" for value in values}
