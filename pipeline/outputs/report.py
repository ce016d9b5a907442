"""report.html: a table of the cases, and the figures and measurements of each."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from data_prep.utils.redaction import Redactor
from pipeline.outputs.records import Record, Row
from pipeline.reports.pages import write_page
from pipeline.reports.views import View, fit_to_size

# Divided among the cases. A browser decodes only the images of the open case, but it has to parse them all.
MAX_FIGURE_BYTES = 40_000_000
_STATUSES = ("refused", "doubtful", "ok")
# Prefixes of the measurements in the table of cases. The others are shown in the case's details.
_SUMMARY_PREFIXES = (
    "lesions",
    "volume",
    "largest_longest",
    "area_density",
    "width_median",
    "wide_share",
    "tortuosity",
    "branch_points_per",
    "loops_per",
)
_SCORE_COLUMNS = (
    "label",
    "dice",
    "precision",
    "recall",
    "surface_dice",
    "hausdorff95",
    "cl_dice",
    "component_error",
    "loop_error",
    "lesions_found",
    "lesions_missed",
    "lesions_false",
)


def write_report(
    path: Path,
    records: Sequence[Record],
    load_view: Callable[[str], View],
    *,
    notices: Sequence[str] = (),
    trial: bool = False,
    summary: Mapping[str, Any] | None = None,
    sources: Sequence[Path | str] = (),
) -> None:
    """Write the report. ``load_view`` is called for one case at a time, so memory does not grow with the case count.

    Paths are redacted from all messages. ``sources`` lists the paths to redact in addition to the records' sources.
    """
    redactor = Redactor()
    for record in records:
        redactor.add_identifier(record.name, record.name)
    for record in records:
        redactor.add_source(record.source, record.name)
    for source in sources:
        redactor.add_source(source)
    records = [_redact_record(record, redactor) for record in records]
    records.sort(key=lambda record: _STATUSES.index(record.status))
    counts = Counter(record.status for record in records)
    max_case_bytes = MAX_FIGURE_BYTES // max(1, len(records) - counts["refused"])
    rows = [_build_summary_row(record) for record in records]
    write_page(
        path,
        "report.html",
        title="Segmentation report" if summary is None else "Evaluation report",
        notices=list(map(redactor.redact_text, [*notices, *(summary or {}).get("notices", ())])),
        trial=trial,
        synthetic=sum(record.synthetic for record in records),
        counts=counts,
        summary=summary,
        score_rows=_build_score_rows(summary or {}),
        score_columns=_SCORE_COLUMNS,
        columns=list(dict.fromkeys(column for row in rows for column in row)),
        cases=list(zip(records, rows, strict=True)),
        load_view=lambda name: fit_to_size(load_view(name), max_case_bytes),
    )


def _redact_record(record: Record, redactor: Redactor) -> Record:
    warnings, notes = (list(map(redactor.redact_text, texts)) for texts in (record.quality_warnings, record.notes))
    return replace(
        record, source="", refusal=redactor.redact_text(record.refusal), quality_warnings=warnings, notes=notes
    )


def _build_score_rows(summary: Mapping[str, Any]) -> list[Row]:
    labels = summary.get("labels", {})
    groups = labels if len(labels) == 1 else {**labels, "all labels": summary}
    rows = [{"label": label, **group.get("mean_per_case", {}), **group} for label, group in groups.items()]
    return [{column: row[column] for column in _SCORE_COLUMNS if column in row} for row in rows]


def _build_summary_row(record: Record) -> Row:
    dice = [row["dice"] for row in record.scores if row.get("dice") is not None]
    row = {column: value for column, value in record.measurements.items() if column.startswith(_SUMMARY_PREFIXES)}
    return ({"dice": fmean(dice)} if dice else {}) | row
