"""A discovery result as text: what ``convert`` would do."""

from data_prep.case import Case, DiscoveryResult, group_messages
from data_prep.dataset.pseudonyms import Pseudonyms
from data_prep.dataset.splits import split_cases
from data_prep.utils.filenames import format_count


def format_overview(result: DiscoveryResult, test_share: float, pseudonyms: Pseudonyms | None = None) -> str:
    entries = [(case.patient, case.split) for case in result.cases]
    entries += [(rejected.patient, rejected.split) for rejected in result.refused if rejected.patient]
    splits = split_cases(entries, test_share)[: len(result.cases)]
    result = pseudonyms.pseudonymise_discovery(result) if pseudonyms else result
    rows = [("patient", "case", "split", "image", "source", "label")]
    for case, split in zip(result.cases, splits, strict=True):
        image = _describe_image(case, with_description=not pseudonyms)
        rows.append((case.patient, case.name, split, image, case.source, case.label_source or "none"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows] if result.cases else []
    if result.label_names:
        lines.append("Labels: " + ", ".join(f"{value} = {name}" for value, name in result.label_names.items()))
    lines += [f"Skipped {line}" for line in group_messages(result.skipped_files)]
    series_notes = [(case.name, note) for case in result.cases if case.series for note in case.series.notes]
    notes = [*result.notes, *map(pseudonyms.redact_text if pseudonyms else str, group_messages(series_notes))]
    lines += [f"Note: {note}" for note in notes]
    lines += [f"Error: {error}" for error in result.errors]
    lines += [f"Refused {line}" for line in group_messages([(case.name, case.reason) for case in result.refused])]
    patients = format_count(len({case.patient for case in result.cases}), "patient")
    labelled_count = sum(bool(case.label_source) for case in result.cases)
    lines.append(
        f"{format_count(len(result.cases), 'case')} of {patients}, {labelled_count} with a label; "
        f"{len(result.refused)} refused, {len(result.skipped_files)} skipped."
    )
    return "\n".join(lines)


def _describe_image(case: Case, *, with_description: bool) -> str:
    if not (series := case.series):
        return case.modality or "volume"
    size, spacing = "x".join(map(str, series.shape)), "x".join(f"{step:.3g}" for step in series.spacing)
    series_name = " ".join(str(part) for part in (series.number, with_description and series.description) if part)
    return f"{series.modality} {size} at {spacing} mm" + (f", series {series_name}" if series_name else "")
