"""A prepared data set: ``images/``, ``labels/`` and a Decathlon list, ``dataset.json``."""

import hashlib
import os
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from data_prep.annotations.classes import LabelClass, build_classes
from data_prep.case import RejectedCase
from data_prep.errors import InputError
from data_prep.readers import read_file
from data_prep.scan import Scan
from data_prep.utils.storage import DATASET_MARKER, read_json, write_json

FORMAT = "dualclaw-dataset"
FORMAT_VERSION = 1
LIST_NAME = "dataset.json"
_ENTRY_FIELDS = (
    *("name", "patient", "split", "source", "notes", "fingerprint"),
    *("pixel_size", "quality_warnings", "burned_in_annotation", "checks"),
)
# For the fields that earlier releases did not write.
_ENTRY_DEFAULTS = {"pixel_size": None, "quality_warnings": (), "burned_in_annotation": False}
_SECTIONS = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class PreparedCase:
    """One image with its label.

    Attributes:
        label: The path of the label file, which does not exist unless ``labelled``.
        fingerprint: Changes with the image or the label, including when the label file is edited in place.
        pixel_size: Copied from the source's `Scan`, as are ``quality_warnings`` and ``burned_in_annotation``.
        checks: The values that `check_dataset` compares: voxel digest, file size, label checksum and label values.
    """

    name: str
    image: Path
    label: Path
    patient: str
    split: str
    fingerprint: str
    labelled: bool = True
    source: str = ""
    notes: tuple[str, ...] = ()
    checks: dict[str, Any] = field(default_factory=dict, compare=False)
    pixel_size: float | None = None
    quality_warnings: tuple[str, ...] = ()
    burned_in_annotation: bool = False

    def read_scan(self, modality: str) -> Scan:
        """Read the image, and restore the properties of its source that the file format cannot store."""
        scan = read_file(self.image, modality)
        return replace(
            scan,
            pixel_size=self.pixel_size,
            quality_warnings=tuple(dict.fromkeys((*scan.quality_warnings, *self.quality_warnings))),
            burned_in_annotation=self.burned_in_annotation,
        )


@dataclass(frozen=True)
class PreparedDataset:
    """The output of ``convert``.

    Attributes:
        label_names: The name of each stored label, 1 to K.
        label_values: The value that each stored label has in the user's own masks.
        synthetic: Whether all of its cases are built-in samples.
        statistics: Spacing, size and intensities of the cases outside the test split.
        rejected_cases: The cases that could not be converted. Earlier releases recorded neither patient nor split.
        classes: The identity of the class of each stored label in the user's masks, for `match_classes`.
    """

    directory: Path
    modality: str
    cases: list[PreparedCase]
    label_names: dict[int, str]
    label_values: dict[int, int]
    synthetic: bool = False
    statistics: dict[str, Any] = field(default_factory=dict)
    rejected_cases: list[RejectedCase] = field(default_factory=list)
    classes: dict[int, LabelClass] = field(default_factory=dict)

    @property
    def refused(self) -> dict[str, str]:
        """The reason for each rejected case, by name."""
        return {case.name: case.reason for case in self.rejected_cases}

    def save(self, path: Path | None = None) -> None:
        """Write the Decathlon list to ``path``, by default the data set's ``dataset.json``."""
        sections: dict[str, list[dict[str, Any]]] = {section: [] for section in _SECTIONS.values()}
        for case in self.cases:
            paths = {"image": case.image} | ({"label": case.label} if case.labelled else {})
            entry = {key: file.relative_to(self.directory).as_posix() for key, file in paths.items()}
            sections[_SECTIONS[case.split]].append(entry | {key: getattr(case, key) for key in _ENTRY_FIELDS})
        content = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "modality": {"0": self.modality},
            "tensorImageSize": "2D" if self.modality == "photo" else "3D",
            "labels": {0: "background"} | self.label_names,
            "label_values": self.label_values,
            "synthetic": self.synthetic,
            "statistics": self.statistics,
            "numTraining": len(sections["training"]),
            "numTest": len(sections["test"]),
            "refused": self.refused,
            "rejected_cases": list(map(asdict, self.rejected_cases)),
            "classes": {label: asdict(label_class) for label, label_class in self.classes.items()},
        }
        write_json(path or self.directory / LIST_NAME, content | sections)


def compute_checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def is_dataset(path: Path) -> bool:
    """Whether ``convert`` wrote the directory ``path``, even if it did not finish."""
    if os.path.isdir(Path(path) / DATASET_MARKER):  # noqa: PTH112 (Path.is_dir may raise)
        return True
    try:
        return read_json(Path(path) / LIST_NAME).get("format") == FORMAT
    except OSError, ValueError, AttributeError:
        return False


def load_dataset(path: Path) -> PreparedDataset:
    directory = Path(path)
    if not directory.exists():
        raise InputError(f"{directory} does not exist. Check the path.")
    if not is_dataset(directory):
        raise InputError(f"{directory} is not a prepared data set. Run `data_prep convert SOURCE --out DATASET`.")
    if not (directory / LIST_NAME).exists():
        raise InputError(f"The conversion into {directory} did not finish. Run `data_prep convert` again to resume.")
    try:
        content = read_json(directory / LIST_NAME)
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"{directory} was written by a newer dualclaw. Upgrade, or convert to a new directory.")
        cases = [_parse_entry(directory, entry, split) for split, key in _SECTIONS.items() for entry in content[key]]
        names = {int(label): name for label, name in content["labels"].items() if int(label)}
        values = {int(label): value for label, value in content["label_values"].items()}
        classes = {int(label): LabelClass.from_json(fields) for label, fields in content.get("classes", {}).items()}
        rejected_cases = [RejectedCase(**fields) for fields in content.get("rejected_cases", ())]
        return PreparedDataset(
            directory=directory,
            modality=content["modality"]["0"],
            cases=sorted(cases, key=lambda case: case.name),
            label_names=names,
            label_values=values,
            synthetic=content["synthetic"],
            statistics=content["statistics"],
            rejected_cases=rejected_cases
            or [RejectedCase(name, name, reason) for name, reason in content["refused"].items()],
            classes=classes or build_classes(names, values),
        )
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{directory / LIST_NAME} is corrupt ({error!r}). Run `data_prep convert` again.") from error


def _parse_entry(directory: Path, entry: dict[str, Any], split: str) -> PreparedCase:
    image = directory / entry["image"]
    label, fingerprint = directory / entry.get("label", f"labels/{image.name}"), entry["fingerprint"]
    with suppress(OSError):  # `check_dataset` reports a missing file.
        if "label" in entry and (checksum := compute_checksum(label)) != entry["checks"]["label_checksum"]:
            fingerprint = hashlib.sha256(f"{fingerprint} {checksum}".encode()).hexdigest()[:32]
    values: dict[str, Any] = {key: (_ENTRY_DEFAULTS | entry)[key] for key in _ENTRY_FIELDS if key != "split"}
    values |= {key: tuple(values[key]) for key in ("notes", "quality_warnings")} | {"fingerprint": fingerprint}
    return PreparedCase(image=image, label=label, split=split, labelled="label" in entry, **values)
