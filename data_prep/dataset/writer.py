"""Incremental writing of a prepared data set.

New and modified cases are converted into a staging directory. A case's record is written last, and marks its files as
complete. The data set itself changes only in one transaction at the end.
"""

import filecmp
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from data_prep.annotations.classes import LabelClass, Numbering, find_label, renumber_labels
from data_prep.annotations.label_checks import check_stripes, measure_border_fraction
from data_prep.annotations.mask_files import get_suffix, read_mask_scan, write_mask
from data_prep.case import Case
from data_prep.dataset import LIST_NAME, PreparedDataset, compute_checksum, is_dataset, statistics
from data_prep.dataset.png_slices import write_slice_masks, write_slices
from data_prep.dataset.pseudonyms import reject_burned_in_annotation
from data_prep.dataset.records import Record, read_record
from data_prep.dataset.transaction import Transaction, delete_path
from data_prep.errors import InputError
from data_prep.io.photos import write_png
from data_prep.io.volumes import write_volume
from data_prep.options import Options
from data_prep.readers import read_file
from data_prep.scan import Scan
from data_prep.utils.sampling import find_values
from data_prep.utils.storage import DATASET_MARKER, lock_directory, read_json, write_json

# Increment when the same source would be converted differently.
_READER_VERSION = 2
# No file has this checksum, so a label file whose record has it always counts as edited.
_NO_CHECKSUM = -1
EDITS_DIRECTORY = "edited_labels"


@dataclass(frozen=True)
class CaseFiles:
    """The paths of a case in the data set or in the staging directory."""

    name: str
    image: Path
    label: Path
    slices: Path
    record: Path


@dataclass(frozen=True)
class StoredCase:
    files: CaseFiles
    record: Record

    def has_edited_label(self) -> bool:
        return self.files.label.is_file() and compute_checksum(self.files.label) != self.record.label_checksum

    def can_preserve_edit(self, numbering: Numbering) -> bool:
        """Whether the label file can be converted to ``numbering`` without reading the source's label again."""
        if self.record.classes is None or not self.has_edited_label():
            return True
        labels = [numbering.labels[label_class] for label_class in self.record.classes]
        edit = _try_read_label(self.files.label)
        return edit is not None and _map_edit(edit, self.record, labels, numbering.classes) is not None


class DatasetWriter:
    """Writes the files of a data set. ``redact`` is applied to the notes of a case before they are stored."""

    def __init__(self, directory: Path, options: Options, redact: Callable[[str], str] = str) -> None:
        self.directory, self.options, self._redact = directory, options, redact
        self._state_directory = directory / DATASET_MARKER
        self._staging_directory = self._state_directory / "staging"
        self._transaction = Transaction(directory, self._state_directory / "transaction")
        self._settings = repr((_READER_VERSION, options.png and (options.parse_window(),)))

    def validate_directory(self) -> None:
        path = self.directory
        if path.exists() and not is_dataset(path) and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} exists and is not a prepared data set. Set --out to a new or empty directory.")

    @contextmanager
    def lock_dataset(self) -> Iterator[None]:
        """Lock the directory and recover from a killed run. An ``InputError`` discards the staged cases."""
        try:
            with lock_directory(self.directory, f"{DATASET_MARKER}/lock"):
                self._transaction.finish_changes()
                for partial_file in self.directory.rglob(".partial-*"):
                    partial_file.unlink()
                try:
                    yield
                except InputError:
                    delete_path(self._staging_directory)
                    raise
        except OSError as error:
            raise InputError(f"{self.directory} cannot be written ({error}). Fix that and retry.") from error

    def read_history(self) -> dict[str, Any]:
        path = self._state_directory / "history.json"
        return read_json(path) if path.exists() else {}

    def get_files(self, name: str, modality: str, *, staged: bool = False) -> CaseFiles:
        root, state = (
            (self._staging_directory, self._staging_directory) if staged else (self.directory, self._state_directory)
        )
        filename = name + get_suffix(modality)
        images, labels, slices = root / "images", root / "labels", root / "png"
        return CaseFiles(name, images / filename, labels / filename, slices / name, state / "cases" / f"{name}.json")

    def read_cases(self) -> dict[str, StoredCase]:
        """Read the cases that are currently in the data set."""
        paths = sorted((self._state_directory / "cases").glob("*.json"))
        records = {path.stem: record for path in paths if (record := read_record(path))}
        return {name: StoredCase(self.get_files(name, record.modality), record) for name, record in records.items()}

    def find_converted_case(self, name: str, case: Case) -> StoredCase | None:
        """Return the result of an earlier run, if its source is unmodified and its files are intact."""
        for staged in (True, False):
            record = read_record(self.get_files(name, "", staged=staged).record)
            if not record or (record.settings, record.source_fingerprint) != (self._settings, case.fingerprint):
                continue
            stored = StoredCase(self.get_files(name, record.modality, staged=staged), record)
            with suppress(OSError):
                if (
                    record.image_bytes == stored.files.image.stat().st_size
                    and (record.classes is None or stored.files.label.is_file())
                    and (not self._has_slices(record.modality) or stored.files.slices.is_dir())
                    and (not stored.has_edited_label() or _try_read_label(stored.files.label))
                ):
                    return stored
        return None

    def _has_slices(self, modality: str) -> bool:
        return self.options.png and modality != "photo"

    def write_staged_case(self, name: str, case: Case) -> StoredCase:
        scan = case.read()
        if self.options.pseudonymise:
            reject_burned_in_annotation(scan, case.source)
        files = self.get_files(name, scan.modality, staged=True)
        for path in (files.record, files.slices):
            delete_path(path)
        if scan.spatial_dims == 2:
            write_png(files.image, scan.array, synthetic=scan.synthetic)
        else:
            write_volume(files.image, scan.array, scan)
        if self._has_slices(scan.modality):
            write_slices(files.slices, scan, self.options.parse_window())
        scan_statistics, intensities = statistics.describe_scan(scan)
        record = Record(
            source_fingerprint=case.fingerprint,
            settings=self._settings,
            modality=scan.modality,
            synthetic=scan.synthetic,
            notes=list(map(self._redact, scan.notes)),
            about=scan_statistics,
            digest=statistics.compute_digest(scan),
            image_bytes=files.image.stat().st_size,
            pixel_size=scan.pixel_size,
            quality_warnings=list(map(self._redact, scan.quality_warnings)),
            burned_in_annotation=scan.burned_in_annotation,
        )
        if case.label_reader:
            if scan.exif_orientation == 1:  # The label needs only the grid, so free the voxels before reading it.
                scan = replace(scan, array=np.broadcast_to(np.uint8(0), scan.array.shape))
            mask = case.read_raw_label(scan)
            check_stripes(mask.array, mask.classes, scan, case.label_source)
            # The data set's numbering is known only once all cases are read. These labels are usually final.
            record.classes = list(mask.classes)
            record.stored = [1] * len(mask.values) if mask.is_binary else mask.values
            write_mask(files.label.with_name(name), mask.to_labels(), replace(scan, exif_orientation=1), numbered=True)
            record.label_checksum = compute_checksum(files.label)
            record.source_label_checksum = isal_zlib.crc32(np.ascontiguousarray(mask.array.T).data)
            record.about |= statistics.describe_label(mask.array, intensities)
            record.about["border_fraction"] = measure_border_fraction(mask.array)
            record.notes += map(self._redact, mask.notes)
        record.save(files.record)
        return StoredCase(files, record)

    def update_case(
        self, current: StoredCase, previous: StoredCase | None, numbering: Numbering, *, has_same_source: bool
    ) -> tuple[Record, str | None]:
        """Add ``current`` to the transaction, with its labels converted to ``numbering``.

        Args:
            current: From `write_staged_case`, or from `find_converted_case` if `StoredCase.can_preserve_edit`.
            previous: The case that it replaces, possibly under another name.
            numbering: The numbering of the new data set.
            has_same_source: Whether both were converted from the same image and mask.

        Returns:
            The new record, and a note if the case has an edited label.
        """
        record = replace(current.record, dataset_classes=numbering.classes)
        files = self.get_files(current.files.name, record.modality)
        is_staged = current.files != files
        if is_staged:
            if previous:
                self._delete_files(previous.files)
            self._transaction.schedule_deletion(files.slices)
            self._transaction.schedule_move(current.files.image, files.image)
            if record.classes is not None:
                self._transaction.schedule_move(current.files.label, files.label)
            if self._has_slices(record.modality):
                self._transaction.schedule_move(current.files.slices, files.slices)
        is_edited = previous is not None and previous.has_edited_label()
        label_path, note = current.files.label, None
        if record.classes is not None:
            record.stored = [numbering.labels[label_class] for label_class in record.classes]
            if record.stored != current.record.stored and is_edited and not is_staged:
                record.label_checksum = _NO_CHECKSUM
            elif record.stored != current.record.stored:
                table = dict(zip(current.record.stored, record.stored, strict=True))
                label_path = self._write_label(read_mask_scan(label_path), table, files)
                record.label_checksum = compute_checksum(label_path)
        if previous and is_edited and (is_staged or record.classes is not None):
            edit_path = self._restore_edit(previous, record, files, is_staged=is_staged) if has_same_source else None
            if edit_path:
                label_path, note = edit_path, "The label was edited in the data set, and the edit is used."
            else:
                cause = "it is unreadable or has a removed class" if has_same_source else "its source has changed too"
                backup_path = self._create_backup(previous.files, files.name)
                is_edited, note = False, f"The edited label is not used, because {cause}. Its backup is {backup_path}."
        elif not previous and record.classes is not None and files.label.is_file():
            backup_path = self._create_backup(files, files.name)
            note = f"A label that convert had not written was replaced. Its backup is {backup_path}."
        is_label_reused = is_edited or record.classes is None
        is_unchanged = (
            previous is not None
            and _has_same_content(previous.files.image, current.files.image, read_file)
            and (record.classes is None) == (previous.record.classes is None)
            and (is_label_reused or _has_same_content(previous.files.label, label_path, read_mask_scan))
            and (is_edited or not previous.has_edited_label())
        )
        record.fingerprint = previous.record.fingerprint if previous and is_unchanged else record.compute_fingerprint()
        if record.classes is not None and self._has_slices(record.modality):
            self._update_slice_masks(record, label_path, files, is_binary=len(numbering.classes) == 1)
        if is_staged or record != current.record:
            record.save(self._transaction.add_file(files.record))
        return record, note

    def _restore_edit(self, previous: StoredCase, record: Record, files: CaseFiles, *, is_staged: bool) -> Path | None:
        """Return the path of the edited label in the new numbering, or None if it is unusable."""
        edit = _try_read_label(previous.files.label)
        table = None if edit is None else _map_edit(edit, previous.record, record.stored, record.dataset_classes)
        if edit is None or table is None or record.classes is None:
            return None
        if any(old != new for old, new in table.items()):
            return self._write_label(edit, table, files)
        if not is_staged:
            return files.label
        return Path(shutil.copy2(previous.files.label, self._transaction.add_file(files.label)))

    def _write_label(self, label: Scan, table: Mapping[int, int], files: CaseFiles) -> Path:
        stem = self._transaction.add_file(files.label).with_name(files.name)
        return write_mask(stem, renumber_labels(label.array, table), label, numbered=True)

    def _update_slice_masks(self, record: Record, label_path: Path, files: CaseFiles, *, is_binary: bool) -> None:
        if record.slice_masks != (state := repr((compute_checksum(label_path), is_binary))):
            label, directory = read_mask_scan(label_path), self._staging_directory / "slice_masks" / files.name
            delete_path(directory)
            write_slice_masks(directory, label.array, label, binary=is_binary)
            for path in directory.iterdir():
                self._transaction.schedule_move(path, files.slices / path.name)
            record.slice_masks = state

    def _create_backup(self, files: CaseFiles, name: str) -> str:
        """Copy a label file into ``EDITS_DIRECTORY``, which no run deletes. Return its path within the data set."""
        suffix = files.label.name.removeprefix(files.name)
        relative_path = f"{EDITS_DIRECTORY}/{name}/{compute_checksum(files.label):08x}{suffix}"
        shutil.copy2(files.label, self._transaction.add_file(self.directory / relative_path))
        return relative_path

    def rename_backups(self, get_name: Callable[[str], str]) -> None:
        for directory in sorted((self.directory / EDITS_DIRECTORY).glob("*/")):
            if (name := get_name(directory.name)) != directory.name:
                for path in directory.iterdir():
                    shutil.copy2(path, self._transaction.add_file(directory.with_name(name) / path.name))
                self._transaction.schedule_deletion(directory)

    def remove_case(self, stored: StoredCase, name: str) -> str | None:
        """Add the removal to the transaction. Return a note if an edited label is backed up, under ``name``."""
        self._delete_files(stored.files)
        if not stored.has_edited_label():
            return None
        return f"The case was removed. The backup of its edited label is {self._create_backup(stored.files, name)}."

    def _delete_files(self, files: CaseFiles) -> None:
        for path in (files.image, files.label, files.slices, files.record):
            self._transaction.schedule_deletion(path)

    def save_dataset(self, dataset: PreparedDataset, history: Mapping[str, Any]) -> None:
        names = {case.name for case in dataset.cases}
        for path in (self._state_directory / "cases").glob("*.json"):
            if path.stem not in names and not read_record(path):  # An earlier release was killed while writing it.
                for modality in ("photo", "ct"):
                    self._delete_files(self.get_files(path.stem, modality))
        write_json(self._transaction.add_file(self._state_directory / "history.json"), history)
        dataset.save(self._transaction.add_file(self.directory / LIST_NAME))
        self._transaction.apply_changes(self.directory / LIST_NAME)
        delete_path(self._staging_directory)


def _try_read_label(path: Path) -> Scan | None:
    try:
        return read_mask_scan(path)
    except InputError:
        return None


def _map_edit(
    edit: Scan, previous: Record, labels: list[int], classes: Mapping[int, LabelClass]
) -> dict[int, int] | None:
    """Map the labels of ``edit`` to those of ``classes``. Return None if a label has no counterpart.

    Args:
        edit: A label file in the numbering of ``previous``.
        previous: The record of the edited case.
        labels: The new label of each class in the case's source mask.
        classes: The classes of the new data set.
    """
    # The case's own classes are known even if an earlier release numbered the classes of each case differently.
    source_labels = dict(zip(previous.stored, labels, strict=True)) if len(previous.stored) == len(labels) else {}
    previous_classes = previous.dataset_classes
    table: dict[int, int] = {}
    for value in find_values(edit.array):
        if value in source_labels:
            label: int | None = source_labels[value]
        elif value in previous_classes:
            label = find_label(previous_classes[value], classes, is_only_class=len(previous_classes) == 1)
        else:  # An invalid value is kept for `check_dataset` to report, unless it collides with a new label.
            label = None if value in classes else value
        if label is None or label in table.values():
            return None
        table[value] = label
    return table


def _has_same_content(first: Path, second: Path, read_scan: Callable[[Path], Scan]) -> bool:
    try:
        if first == second or filecmp.cmp(first, second, shallow=False):
            return True
        first_scan, second_scan = read_scan(first), read_scan(second)
    except InputError, OSError:
        return False
    has_same_grid = np.allclose(first_scan.affine, second_scan.affine, atol=1e-3)
    return has_same_grid and np.array_equal(first_scan.array, second_scan.array)
