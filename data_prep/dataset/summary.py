"""The report of a conversion."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from data_prep.annotations.classes import Numbering
from data_prep.case import RejectedCase, SkippedFile, group_messages
from data_prep.dataset.records import Record
from data_prep.utils.filenames import format_count, format_list


@dataclass
class ConversionSummary:
    """The outcome of one conversion.

    Attributes:
        done: The names of the converted cases.
        skipped: The names of the cases that were already up to date.
        removed: The names of the cases that were removed from the data set.
        errors: Errors in the source that are not specific to a case.
    """

    done: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    refused: list[RejectedCase] = field(default_factory=list)
    skipped_files: list[SkippedFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def describe_failures(self) -> list[str]:
        lines = [f"Refused {line}" for line in group_messages([(case.name, case.reason) for case in self.refused])]
        return lines + [f"Error: {error}" for error in self.errors]

    def __str__(self) -> str:
        lines = [f"Skipped {line}" for line in group_messages(self.skipped_files)]
        lines += [f"Note: {note}" for note in self.notes] + self.describe_failures()
        counts = f"{len(self.done)} converted, {len(self.skipped)} skipped as unchanged, {len(self.refused)} refused"
        if self.removed:
            lines.append(f"Removed from the data set: {', '.join(self.removed)}.")
            counts += f", {len(self.removed)} removed"
        return "\n".join([*lines, f"{counts}."])


def describe_labels(records: Mapping[str, Record], numbering: Numbering) -> list[str]:
    """Return notes on merged or renumbered values, and on masks that are mostly foreground."""
    notes = []
    values = sorted({entry.value for entry in numbering.labels if not entry.name and not entry.color})
    if len(values) > 1 and len(numbering.classes) == 1:
        notes.append(f"The mask values {format_list(list(map(str, values)))} were merged into one label.")
    if any(label != value for label, value in numbering.values.items()):
        pairs = format_list([f"{value} as {label}" for label, value in numbering.values.items()], 12)
        notes.append(f"Label values are stored without gaps: {pairs}.")
    if names := [name for name, record in records.items() if record.about.get("label_share", 0) > 0.6]:
        notes.append(
            f"The label covers most of {format_count(len(names), 'image')} ({format_list(names, 3)}). "
            "Check that these masks are not inverted, and not the field of view."
        )
    return notes
