"""The steps of one conversion: stage the cases, validate the changes, assign labels and splits, and commit."""

import re
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_prep.annotations.classes import LabelClass, Numbering, number_classes
from data_prep.case import Case, DiscoveryResult, RejectedCase, group_messages
from data_prep.dataset import LIST_NAME, PreparedCase, PreparedDataset, is_dataset, load_dataset
from data_prep.dataset.changes import ChangeSet, build_source_error, hash_source_paths
from data_prep.dataset.check import describe_empty_masks
from data_prep.dataset.pseudonyms import Pseudonyms
from data_prep.dataset.records import Record
from data_prep.dataset.splits import split_cases
from data_prep.dataset.statistics import aggregate_statistics
from data_prep.dataset.summary import ConversionSummary, describe_labels
from data_prep.dataset.writer import DatasetWriter, StoredCase
from data_prep.errors import InputError
from data_prep.utils.filenames import format_count

# Decoding and compression are multithreaded already. A second worker uses their idle time; more would only cost memory.
_WORKER_COUNT = 2
_PSEUDONYM_PATTERN = re.compile(r"case_[0-9a-f]{12}")


class Conversion:
    """One conversion. Dictionaries are keyed by public case name, which is a pseudonym if ``pseudonyms`` is set."""

    def __init__(
        self, source: Path, discovery: DiscoveryResult, writer: DatasetWriter, pseudonyms: Pseudonyms | None
    ) -> None:
        self.source, self.discovery, self.writer, self.pseudonyms = source, discovery, writer, pseudonyms
        public = pseudonyms.pseudonymise_discovery(discovery) if pseudonyms else discovery
        self.cases = dict(zip((case.name for case in public.cases), discovery.cases, strict=True))
        rejected_cases = dict(zip((case.name for case in public.refused), discovery.refused, strict=True))
        self.entries: dict[str, Case | RejectedCase] = {**self.cases, **rejected_cases}
        self.summary = ConversionSummary(
            refused=list(public.refused),
            skipped_files=public.skipped_files,
            notes=list(public.notes),
            errors=public.errors,
        )

    def run(self) -> ConversionSummary:
        if not self.cases:
            raise self._build_no_cases_error()
        with self.writer.lock_dataset():
            self._update_dataset()
        return self.summary

    def _build_no_cases_error(self) -> InputError:
        return InputError("\n".join([f"No case of {self.source} can be used.", *self.summary.describe_failures()]))

    def _update_dataset(self) -> None:
        writer, summary, pseudonyms = self.writer, self.summary, self.pseudonyms
        history, previous_cases, previous_dataset = writer.read_history(), writer.read_cases(), None
        with suppress(InputError):  # It is absent or incomplete.
            previous_dataset = load_dataset(writer.directory)
        previous_entries = {case.name: case for case in previous_dataset.cases} if previous_dataset else {}
        for name, stored in previous_cases.items():
            if stored.record.is_legacy and previous_dataset:
                stored.record.dataset_classes = previous_dataset.classes
            self._get_public_name(name)  # Registers it for redaction.
        is_protected = bool(previous_cases) and not writer.options.allow_removal
        must_verify_source = is_protected and history.get("source") not in hash_source_paths(self.source)
        if must_verify_source and not self._has_common_cases(previous_cases):
            raise build_source_error(writer.directory, self.source)
        if pseudonyms and not pseudonyms.path.exists():
            pseudonyms.save()  # The names of the staged cases depend on the key.
        current_cases = self._prepare_cases()
        modality = self._reject_other_modalities(current_cases)
        if not current_cases:
            raise self._build_no_cases_error()

        changes = ChangeSet.from_cases(previous_cases, current_cases, self.cases)
        if must_verify_source and not changes.has_recognised_majority:
            raise build_source_error(writer.directory, self.source)
        if is_protected:
            changes.check_removals(writer.directory, previous_entries, summary.describe_failures())
        numbering = self._assign_labels(current_cases, previous_dataset)
        records = self._apply_changes(current_cases, changes, numbering)

        previous_splits = {
            name: previous_entries[previous.files.name].split
            for name, previous in changes.predecessors.items()
            if previous.files.name in previous_entries
        }
        splits, history = self._assign_splits(history, previous_splits)
        summary.refused = [replace(case, split=splits.get(case.name)) for case in summary.refused]
        dataset = PreparedDataset(
            directory=writer.directory,
            modality=modality,
            cases=[self._build_entry(name, record, splits[name]) for name, record in records.items()],
            label_names=numbering.names,
            label_values=numbering.values,
            synthetic=all(record.synthetic for record in records.values()),
            statistics=aggregate_statistics([records[name].about for name in records if splits[name] != "test"]),
            rejected_cases=summary.refused,
            classes=numbering.classes,
        )
        if pseudonyms:
            pseudonyms.save(
                notes=self.discovery.notes, left_out=self.discovery.skipped_files, errors=self.discovery.errors
            )
            summary.notes.append(f"The key is {pseudonyms.path}. It contains the real IDs and paths: keep it private.")
        writer.save_dataset(dataset, history | {"source": hash_source_paths(self.source)[0]})
        summary.notes += describe_empty_masks(dataset)

    def _apply_changes(
        self, current_cases: Mapping[str, StoredCase], changes: ChangeSet, numbering: Numbering
    ) -> dict[str, Record]:
        """Add all updates and removals to the writer's transaction, and return the new record of each case."""
        writer, summary = self.writer, self.summary
        records, case_notes = {}, []
        for name, stored in current_cases.items():
            if name in summary.skipped and not stored.can_preserve_edit(numbering):
                stored = writer.write_staged_case(name, self.cases[name])
            records[name], edit_note = writer.update_case(
                stored, changes.predecessors.get(name), numbering, has_same_source=name in changes.same_source_names
            )
            notes = (*records[name].notes, *records[name].quality_warnings, edit_note)
            case_notes += [(name, note) for note in notes if note]
        summary.removed = list(map(self._get_public_name, changes.removed_names))
        for name, public_name in zip(changes.removed_names, summary.removed, strict=True):
            if note := writer.remove_case(changes.previous_cases[name], public_name):
                case_notes.append((public_name, note))
        writer.rename_backups(self._get_public_name)
        if names := list(map(self._get_public_name, changes.unlabelled_names)):
            label_count = format_count(len(names), "label")
            summary.notes.append(f"Deleted {label_count} that the source no longer has: {', '.join(names)}.")
        summary.notes += group_messages(case_notes) + describe_labels(records, numbering)
        return records

    def _get_public_name(self, name: str) -> str:
        return (
            self.pseudonyms.register_case(name) if self.pseudonyms and not _PSEUDONYM_PATTERN.fullmatch(name) else name
        )

    def _get_public_patient(self, patient: str) -> str:
        return self.pseudonyms.register_patient(patient) if self.pseudonyms else patient

    def _has_common_cases(self, previous_cases: Mapping[str, StoredCase]) -> bool:
        """Compare names and fingerprints only, so that an unrelated source is rejected before anything is decoded."""
        if not previous_cases.keys().isdisjoint([*self.entries, *(case.name for case in self.cases.values())]):
            return True
        fingerprints = {stored.record.source_fingerprint for stored in previous_cases.values()}
        return any(fingerprints & {case.legacy_fingerprint, case.fingerprint} for case in self.cases.values())

    def _reject_case(self, name: str, reason: str) -> None:
        case = self.cases[name].to_rejected_case(reason)
        if pseudonyms := self.pseudonyms:
            pseudonyms.register_case(case.name, refused=reason)
            case = RejectedCase(
                name, name, pseudonyms.redact_text(reason), pseudonyms.register_patient(case.patient), case.split
            )
        self.summary.refused.append(case)

    def _prepare_cases(self) -> dict[str, StoredCase]:
        """Reuse the cases that are up to date, and convert the others into the staging directory."""
        from tqdm import tqdm

        writer, cases = self.writer, self.cases
        results = {name: stored for name, case in cases.items() if (stored := writer.find_converted_case(name, case))}
        self.summary.skipped = sorted(results)
        reasons = {}
        pool = ThreadPoolExecutor(_WORKER_COUNT)
        try:
            jobs = {pool.submit(writer.write_staged_case, key, cases[key]): key for key in cases if key not in results}
            for job in tqdm(as_completed(jobs), "Converting", len(jobs), leave=False, unit="case", disable=not jobs):
                name = jobs.pop(job)  # The traceback of a failed job would keep its scan in memory.
                try:
                    results[name] = job.result()
                except InputError as error:
                    reasons[name] = str(error)
                except OSError:  # Readers raise only InputError, so the disk is full or unavailable for every case.
                    raise
                except Exception as error:
                    reasons[name] = f"{cases[name].source} cannot be converted ({error!r}). Export it again."
        finally:
            pool.shutdown(cancel_futures=True)
        for name in filter(reasons.__contains__, cases):
            self._reject_case(name, reasons[name])
        return dict(sorted(results.items()))

    def _reject_other_modalities(self, cases: dict[str, StoredCase]) -> str:
        """Return the most frequent modality and remove the other cases, since a model is trained on one modality."""
        counts = Counter(stored.record.modality for stored in cases.values())
        modality = min(counts, key=lambda candidate: (-counts[candidate], candidate), default="")
        for name in [name for name, stored in cases.items() if stored.record.modality != modality]:
            self._reject_case(
                name,
                f"{self.cases[name].source} is {cases.pop(name).record.modality.upper()}, but the data set is "
                f"{modality.upper()}. Convert each modality separately; --modality sets the modality of NIfTI files, "
                "and selects among DICOM series.",
            )
        self.summary.done = sorted(cases.keys() - self.summary.skipped)
        self.summary.skipped = [name for name in self.summary.skipped if name in cases]
        return modality

    def _assign_labels(self, cases: Mapping[str, StoredCase], previous: PreparedDataset | None) -> Numbering:
        masks = [stored.record.classes for stored in cases.values() if stored.record.classes is not None]
        source_directory = self.source.parent if self.source.name == LIST_NAME else self.source
        if masks and is_dataset(source_directory):  # A prepared source keeps its numbering.
            source_dataset = load_dataset(source_directory)
            labels = {LabelClass(label): label for label in source_dataset.classes}
            for label_class in {label_class for classes in masks for label_class in classes} - labels.keys():
                if len(source_dataset.classes) > 1 or not label_class.is_binary:
                    raise InputError(
                        f"A mask of {self.source} has {label_class}, which is not a label. Run `data_prep check`."
                    )
                labels[label_class] = 1
            return Numbering(source_dataset.classes, labels, source_dataset.label_names)
        numbering = number_classes(masks, self.discovery.label_names)
        if previous and previous.label_values == numbering.values:
            # Earlier releases named colours by number. An interrupted comparison resumes only with the same names.
            for label, label_class in numbering.classes.items():
                if previous.label_names[label] == f"label_{label_class.value}" and not label_class.name:
                    numbering.names[label] = previous.label_names[label]
        return numbering

    def _assign_splits(
        self, history: dict[str, Any], previous_splits: Mapping[str, str]
    ) -> tuple[dict[str, str], dict[str, Any]]:
        """Return each case's split and the new history. Rejected cases are included, so a rejection shifts no split."""
        test_fraction = self.writer.options.test_share
        entries = {name: entry for name, entry in self.entries.items() if entry.patient}
        public_patients = {entry.patient: self._get_public_patient(entry.patient) for entry in entries.values()}
        recorded_splits, patient_splits = {}, {}
        if history.get("test_share") == test_fraction:
            recorded_splits = history.get("splits", {})
            patient_splits = {entries[name].patient: split for name, split in previous_splits.items()}
            for patient, public_patient in public_patients.items():
                if split := recorded_splits.get(public_patient, recorded_splits.get(patient)):
                    patient_splits[patient] = split
        explicit_splits = [(entry.patient, entry.split) for entry in entries.values()]
        splits = dict(zip(entries, split_cases(explicit_splits, test_fraction, patient_splits), strict=True))
        # Absent patients stay in the history, unless pseudonymisation was toggled and their IDs must not appear.
        is_pseudonymised = bool(self.pseudonyms)
        new_splits = recorded_splits if history.get("pseudonymised") == is_pseudonymised else {}
        new_splits |= {public_patients[entries[name].patient]: split for name, split in splits.items()}
        return splits, history | {"test_share": test_fraction, "pseudonymised": is_pseudonymised, "splits": new_splits}

    def _build_entry(self, name: str, record: Record, split: str) -> PreparedCase:
        case, files = self.cases[name], self.writer.get_files(name, record.modality)
        checks = {
            "labels": record.stored,
            "border_fraction": record.about.get("border_fraction", 0.0),
            "has_spacing": record.about["spacing"] is not None,
        }
        return PreparedCase(
            name,
            files.image,
            files.label,
            patient=self._get_public_patient(case.patient),
            split=split,
            fingerprint=record.fingerprint,
            labelled=record.classes is not None,
            source=name if self.pseudonyms else case.source,
            notes=tuple(record.notes),
            checks=record.checks | checks,
            pixel_size=record.pixel_size,
            quality_warnings=tuple(record.quality_warnings),
            burned_in_annotation=record.burned_in_annotation,
        )
