"""The patients and images that a model was trained or validated on. The record stays in ``MODEL.run``."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.dataset import load_dataset
from data_prep.errors import InputError
from data_prep.images import read_scan
from data_prep.scan import Scan
from data_prep.utils.storage import read_json, write_json
from pipeline.metrics.image_hash import compute_image_hash
from pipeline.model import Model
from pipeline.model.paths import find_run_directory

FORMAT_VERSION = 1
RECORD_NAME = "training_cases.json"


class TrainingCase(NamedTuple):
    """A training or validation case. ``dataset`` is the prepared data set that defines its name and patient."""

    name: str
    patient: str
    image_hash: str
    dataset: str


@dataclass(frozen=True)
class TrainingRecord:
    """The cases of all folds of a model, and of the models that it was initialised from.

    Attributes:
        checksums: From an older release's ``model.json``, for images that are missing from ``cases``.
        is_complete: False if ``cases`` lacks any training or validation case.
    """

    cases: Sequence[TrainingCase] = ()
    checksums: Sequence[str] = ()
    is_complete: bool = True


def write_training_record(
    run_directory: Path, dataset: Path, cases: Iterable[tuple[str, str, str]], parent: TrainingRecord | None = None
) -> None:
    """Store the name, patient and image hash of each of ``cases``, and the record of the ``--init-from`` model."""
    model_record = TrainingRecord([TrainingCase(*case, str(dataset.resolve())) for case in cases])
    record = _merge_records([model_record, parent or TrainingRecord()])
    write_json(run_directory / RECORD_NAME, {"format_version": FORMAT_VERSION, **asdict(record)})


def load_training_record(model: Model) -> TrainingRecord:
    """The record of ``model``. It is incomplete if a run directory is missing."""
    return _merge_records([_load_member_record(member) for member in model.members])


def compute_legacy_checksum(scan: Scan) -> str:
    """The checksum of shape and voxel sum that releases up to 814bbe4 stored in ``model.json``."""
    total = scan.array.sum(dtype=np.float64)
    return hashlib.sha256(f"{sorted(scan.shape)} {total:.12g}".encode()).hexdigest()[:16]


def _merge_records(records: Sequence[TrainingRecord]) -> TrainingRecord:
    return TrainingRecord(
        list(dict.fromkeys(case for record in records for case in record.cases)),
        sorted({checksum for record in records for checksum in record.checksums}),
        all(record.is_complete for record in records),
    )


def _load_member_record(member: Path) -> TrainingRecord:
    run_directory = find_run_directory(member)
    if not (path := run_directory / RECORD_NAME).exists():
        return _rebuild_record(run_directory, Model.load(member).trained_on.get("checksums", ()))
    try:
        stored = read_json(path)
        if stored["format_version"] <= FORMAT_VERSION:
            cases = [TrainingCase(*case) for case in stored["cases"]]
            return TrainingRecord(cases, stored["checksums"], stored["is_complete"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt ({error!r}). Restore it, or delete it.") from None
    raise InputError(f"{path} was written by a newer dualclaw. Upgrade to read it.")


def _rebuild_record(run_directory: Path, checksums: Sequence[str]) -> TrainingRecord:
    """The record of an older model, from the data set that its ``run.json`` names.

    That data set may have changed since, so only images whose checksum the model holds are accepted.
    """
    cases, unmatched = [], set(checksums)
    with suppress(OSError, ValueError, KeyError, InputError):
        run = read_json(run_directory / "run.json")
        dataset, names = load_dataset(Path(run["dataset"])), {*run["splits"]["train"], *run["splits"]["val"]}
        for case in (case for case in dataset.cases if case.name in names):
            with suppress(OSError, InputError):
                scan = read_scan(case.image, dataset.modality)
                if (checksum := compute_legacy_checksum(scan)) in checksums:
                    unmatched.discard(checksum)
                    image_hash = compute_image_hash(scan)
                    cases.append(TrainingCase(case.name, case.patient, image_hash, str(dataset.directory.resolve())))
    return TrainingRecord(cases, sorted(unmatched), is_complete=bool(cases) and not unmatched)
