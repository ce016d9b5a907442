"""The per-case metadata with which a conversion detects changes."""

import ast
import hashlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from data_prep.annotations.classes import LabelClass
from data_prep.utils.storage import read_json, write_json


@dataclass(kw_only=True)
class Record:
    """A converted case. The field names are the keys of a stored format.

    Attributes:
        source_fingerprint: `Case.fingerprint`, or `Case.legacy_fingerprint` if ``is_legacy``.
        settings: The reader version and the options that affect the case's files.
        fingerprint: `PreparedCase.fingerprint` while the label file is unedited.
        about: The statistics from `describe_scan` and `describe_label`.
        classes: The classes in the source mask, or None if the case has no label.
        stored: The label of each of ``classes`` in the label file.
        dataset_classes: The class of each label of the data set when the label file was last numbered.
        source_label_checksum: The checksum of the source mask's voxels.
        label_checksum: The checksum of the label file as converted. A mismatch means that the user has edited it.
        slice_masks: The label checksum and binary flag that the PNG slice masks were written with, if any.
        is_legacy: Whether an earlier release wrote the record.
    """

    source_fingerprint: str
    settings: str = ""
    fingerprint: str = ""
    modality: str
    synthetic: bool
    notes: list[str]
    about: dict[str, Any]
    digest: str
    image_bytes: int
    classes: list[LabelClass] | None = None
    stored: list[int] = field(default_factory=list)
    dataset_classes: dict[int, LabelClass] = field(default_factory=dict)
    source_label_checksum: int | None = None
    label_checksum: int | None = None
    slice_masks: str = ""
    pixel_size: float | None = None
    quality_warnings: list[str] = field(default_factory=list)
    burned_in_annotation: bool = False
    is_legacy: bool = False

    @property
    def checks(self) -> dict[str, Any]:
        return {"digest": self.digest, "image_bytes": self.image_bytes, "label_checksum": self.label_checksum}

    def compute_fingerprint(self) -> str:
        return hashlib.sha256(f"{self.source_fingerprint} {self.checks}".encode()).hexdigest()[:32]

    def has_same_source(self, previous: Record, legacy_fingerprint: str) -> bool:
        """Whether the source's image and mask are those that ``previous`` was converted from, at any path."""
        if previous.source_fingerprint in (self.source_fingerprint, legacy_fingerprint):
            return True
        if previous.digest != self.digest:
            return False
        if previous.is_legacy:  # It has no checksum, but the exact voxel count and the intensities under the mask.
            has_same_classes = len(previous.stored) == len(self.stored)
            keys = ("label_share", "foreground")
            return has_same_classes and all(previous.about.get(key) == self.about.get(key) for key in keys)
        return previous.source_label_checksum == self.source_label_checksum

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))


def read_record(path: Path) -> Record | None:
    """Return None if the file is missing, incomplete or corrupt."""
    try:
        content = read_json(path)
        if "made_from" in content:
            return _convert_legacy_record(content)
        record = Record(**content)
        record.classes = content["classes"] and list(map(LabelClass.from_json, content["classes"]))
        record.dataset_classes = {
            int(label): LabelClass.from_json(entry) for label, entry in content["dataset_classes"].items()
        }
    except OSError, ValueError, TypeError, KeyError, SyntaxError:
        return None
    return record


def _convert_legacy_record(content: dict[str, Any]) -> Record:
    record = Record(
        **{
            record_field.name: content[record_field.name]
            for record_field in fields(Record)
            if record_field.name in content
        },
        source_fingerprint=ast.literal_eval(content["made_from"])[1],
        classes=content["values"] and list(map(LabelClass, content["values"])),
        is_legacy=True,
    )
    record.fingerprint = record.compute_fingerprint()
    return record
