"""Finding the cases of an evaluation that a model was trained or validated on."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from data_prep.case import Case, RejectedCase
from data_prep.dataset import load_dataset
from data_prep.dataset.pseudonyms import get_key_path
from data_prep.discovery import words
from data_prep.errors import InputError
from data_prep.scan import Scan
from data_prep.utils.filenames import format_count, format_list
from data_prep.utils.storage import read_json
from pipeline.metrics.image_hash import compute_similarities, select_matches
from pipeline.metrics.training_record import TrainingCase, TrainingRecord, compute_legacy_checksum

_GENERIC_WORDS = {"case", "patient", "pat", "pt", "subject", "subj", "sub", "sample", "id", "no", "file", "frame"}
_GENERIC_WORDS |= {"pic", "dsc", "eye", "fundus", "retina", "left", "right", "od", "os", "tumor", "tumour", "lesion"}
_MAX_COUNTER_DIGITS = 5
_SOURCE_SAMPLE_COUNT = 3
_CAUSES = {
    "patient": "same patient as a training or validation case",
    "image": "copy of a training or validation image",
    "checksum": "same shape and voxel sum as a training or validation image",
}


class OverlapDetector:
    """Compares the ``cases`` of one source, from all its splits, with a model's ``record``.

    Pseudonyms are resolved through the keys beside ``source``, a training data set or the run directory that holds it.
    """

    def __init__(self, record: TrainingRecord, cases: Sequence[Case], source: Path | None = None) -> None:
        self.record, self._cases, self._source = record, cases, source

    @cached_property
    def _real_ids(self) -> dict[str, str]:
        real_ids: dict[str, str] = {}
        datasets = {Path(case.dataset) for case in self.record.cases}
        run_directories = [parent for path in datasets for parent in path.parents[1:3]]
        for directory in filter(None, (self._source, *datasets, *run_directories)):
            with suppress(OSError, ValueError, KeyError):
                key = read_json(get_key_path(directory))
                real_ids |= key["patients"] | {name: entry["name"] for name, entry in key["cases"].items()}
        return real_ids

    def find_overlap(self, case: Case | RejectedCase, scan: Scan | None = None) -> str | None:
        """``patient``, ``image`` or ``checksum``, whichever links ``case`` to training. The last two need ``scan``."""
        patient = self._normalise_patient(case.patient)
        same_id_entries = {entry for entry in self.record.cases if self._normalise_patient(entry.patient) == patient}
        if same_id_entries and not _has_generic_patient(case):
            return "patient"
        if scan is not None and self._find_originals(scan):
            return "image"
        if scan is not None and self.record.checksums and compute_legacy_checksum(scan) in self.record.checksums:
            return "checksum"
        # A generic ID counts only if another image with that ID in this source is a copy of that training patient's.
        patient_cases = [other for other in self._cases if other.patient == case.patient and other.name != case.name]
        if same_id_entries and any(same_id_entries & self._read_originals(other) for other in patient_cases):
            return "patient"
        return None

    def infer_splits(self) -> dict[str, str]:
        """The split that each case had in training, by name, if the model was trained on this source."""
        cases = {case.name: case for case in self._cases}
        for dataset in dict.fromkeys(entry.dataset for entry in self.record.cases):
            entries = {self._resolve_id(entry.name): entry for entry in self.record.cases if entry.dataset == dataset}
            common_names = [name for name in entries if name in cases]
            if 2 * len(common_names) < len(entries):
                continue
            sample = common_names[:: math.ceil(len(common_names) / _SOURCE_SAMPLE_COUNT)]
            if all(entries[name] in self._read_originals(cases[name]) for name in sample):
                splits = dict.fromkeys(entries, "train")
                with suppress(InputError):
                    prepared = load_dataset(Path(dataset))
                    splits |= {self._resolve_id(case.name): case.split for case in prepared.cases}
                    splits |= {
                        self._resolve_id(case.name): case.split for case in prepared.rejected_cases if case.split
                    }
                return splits
        return {}

    def _resolve_id(self, identifier: str) -> str:
        return self._real_ids.get(identifier, identifier)

    def _normalise_patient(self, patient: str) -> str:
        return self._resolve_id(patient).strip().casefold()

    def _find_originals(self, scan: Scan) -> set[TrainingCase]:
        if not self.record.cases:
            return set()
        matches = select_matches(compute_similarities(scan, [entry.image_hash for entry in self.record.cases]))
        return {entry for entry, is_match in zip(self.record.cases, matches, strict=True) if is_match}

    def _read_originals(self, case: Case) -> set[TrainingCase]:
        try:
            return self._find_originals(case.read())
        except InputError:
            return set()


def summarise_overlap(record: TrainingRecord, overlaps: Mapping[str, str], *, excluded: bool) -> dict[str, Any]:
    """The keys ``training_overlap`` and ``notices`` of ``summary.json``, given each overlapping case's cause."""
    check = "complete" if record.is_complete else "partial" if record.cases else "unavailable"
    notices = []
    if not record.is_complete:
        notices.append(
            f"Overlap with training could not be checked{' for all training cases' * bool(record.cases)}: the run "
            "directory (MODEL.run) of this model or of an ancestor is missing, or the data set that it names is."
            + " Only unmodified copies of those images are detected."
            * bool(record.checksums)
        )
    for cause, description in _CAUSES.items():
        if names := [name for name in overlaps if overlaps[name] == cause]:
            action = "excluded from the scores" if excluded else "included in the scores"
            notices.append(
                f"Overlap with training, {action}: {format_count(len(names), 'case')} ({description}): "
                f"{format_list(names)}."
            )
    return {
        "training_overlap": {"check": check, "cases": dict(overlaps), "excluded": excluded},
        "notices": notices or ["No overlap with training was found, by patient ID or by image hash."],
    }


def _has_generic_patient(case: Case | RejectedCase) -> bool:
    """Whether unrelated data sets could share the ID: a counter such as ``7``, or ``img_07`` from a file's name."""
    if re.fullmatch(r"\d{0,3}", case.patient):
        return True
    is_from_path = getattr(case, "series", None) is None and (case.patient in case.source or case.patient in case.name)
    specific_words = [
        word
        for word in set(words.split_words(case.patient)) - _GENERIC_WORDS
        if (len(word) > _MAX_COUNTER_DIGITS if word.isdigit() else len(word) > 1 and not words.is_generic(word))
    ]
    return is_from_path and not specific_words
