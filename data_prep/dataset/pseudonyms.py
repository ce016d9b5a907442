"""Pseudonymisation of IDs, case names and paths, with the key in a separate file.

Example:
    >>> pseudonyms = Pseudonyms(output_directory)
    >>> with pseudonyms.redact_errors():
    ...     discovery = pseudonyms.pseudonymise_discovery(find_cases(source, labelled=False))
    >>> with lock_directory(output_directory):
    ...     pseudonyms.save()  # Before the first result is written.
"""

import hmac
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from data_prep.annotations.mask import Mask
from data_prep.case import Case, DiscoveryResult, RejectedCase, SkippedFile
from data_prep.errors import InputError
from data_prep.scan import Scan
from data_prep.utils.redaction import PATH_PLACEHOLDER, Redactor
from data_prep.utils.storage import read_json, write_json


def get_key_path(directory: Path) -> Path:
    """The key is a sibling of ``directory``, so that distributing the directory does not disclose it."""
    directory = directory.resolve()
    return directory.with_name(f"{directory.name}.key.json")


def redact_errors(pseudonyms: Pseudonyms | None) -> AbstractContextManager[None]:
    """`Pseudonyms.redact_errors`, or a no-op if ``pseudonyms`` is None."""
    return pseudonyms.redact_errors() if pseudonyms else nullcontext()


def reject_burned_in_annotation(scan: Scan, source: str) -> None:
    if scan.burned_in_annotation:
        raise InputError(
            f"{source} declares identifying text in its pixels (BurnedInAnnotation is YES), which "
            "--pseudonymise cannot remove. Export it without the text."
        )


class Pseudonyms(Redactor):
    """Pseudonyms are keyed hashes: deterministic for one key, and irreversible without it.

    `redact` replaces every name that has a pseudonym. Nothing is written before `save`.

    Args:
        directory: The data set or output directory that is pseudonymised.
        path: The key file. Directories with the same key get the same pseudonyms. Default: ``DIRECTORY.key.json``.
    """

    def __init__(self, directory: Path | str, path: Path | str | None = None) -> None:
        super().__init__()
        self.path = get_key_path(Path(directory)) if path is None else Path(path)
        if self.path.resolve().is_relative_to(Path(directory).resolve()):
            raise InputError(f"The key {self.path} would be shared with {directory}. Use a path outside it.")
        stored = self._read_key()
        self._secret: str = stored["secret"] if stored else secrets.token_hex(32)
        self._patients: dict[str, str] = {}
        self._cases: dict[str, dict[str, Any]] = {}

    def register_patient(self, patient: str) -> str:
        pseudonym = self._compute_pseudonym("patient", patient)
        self._patients[pseudonym] = patient
        return pseudonym

    def register_case(self, name: str, **details: Any) -> str:
        """Register the case ``name`` and return its pseudonym. ``details``, such as ``source``, go into the key."""
        pseudonym = self._compute_pseudonym("case", name)
        self._cases.setdefault(pseudonym, {"name": name}).update(details)
        if source := details.get("source"):
            self.add_source(source, pseudonym)
        return pseudonym

    def get_real_name(self, pseudonym: str) -> str:
        """Return the name that ``pseudonym`` was registered for."""
        return self._cases[pseudonym]["name"]

    def pseudonymise_discovery[S: DiscoveryResult](self, discovery: S) -> S:
        """Copy ``discovery`` with every name, patient, source, reason and note pseudonymised or redacted."""
        # IDs come first: they take precedence over equal directory names, and one case's message may name another.
        entries: list[Case | RejectedCase] = [*discovery.cases, *discovery.refused]
        names = {entry.name: self.register_case(entry.name) for entry in entries}
        patients = {entry.patient: self.register_patient(entry.patient) for entry in entries if entry.patient}
        cases = [self.pseudonymise_case(case) for case in discovery.cases]
        for rejection in discovery.refused:
            self.register_case(rejection.name, source=rejection.source, refused=rejection.reason)
        for source, _ in discovery.skipped_files:
            self.add_source(source)
        rejected_cases = [
            replace(
                rejection,
                name=names[rejection.name],
                source=names[rejection.name],
                reason=self.redact_text(rejection.reason),
                patient=patients.get(rejection.patient, ""),
            )
            for rejection in discovery.refused
        ]
        return replace(
            discovery,
            cases=cases,
            refused=rejected_cases,
            skipped_files=[
                SkippedFile(PATH_PLACEHOLDER, self.redact_text(reason)) for _, reason in discovery.skipped_files
            ],
            notes=list(map(self.redact_text, discovery.notes)),
            errors=list(map(self.redact_text, discovery.errors)),
        )

    def pseudonymise_case(self, case: Case) -> Case:
        """Copy ``case`` with readers that redact errors, notes and warnings, and reject burned-in text."""
        name, patient = self.register_case(case.name, source=case.source), self.register_patient(case.patient)
        if case.label_source:
            self.add_source(case.label_source.removesuffix(", ..."), f"the label of {name}")
        return replace(
            case,
            name=name,
            source=name,
            patient=patient,
            label_source=case.label_source and f"the label of {name}",
            reader=partial(self._read_scan, case),
            label_reader=case.label_reader and partial(self._read_label, case),
        )

    @contextmanager
    def redact_errors(self) -> Iterator[None]:
        """Re-raise an ``InputError`` or ``OSError`` as an ``InputError`` with a redacted message and no cause."""
        try:
            yield
        except (InputError, OSError) as error:
            raise InputError(self.redact_text(str(error))) from None

    def save(self, **lists: Any) -> None:
        """Merge the pseudonyms into the key file, which only its owner can read. No stored entry is lost.

        Args:
            lists: Further entries, such as unredacted ``notes``, to append to the key's lists of these names.
        """
        from filelock import FileLock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            key = self._read_key() or {"format_version": 1, "secret": self._secret, "patients": {}, "cases": {}}
            if key["secret"] != self._secret:
                raise InputError(f"Another process has just created the key {self.path}. Run the command again.")
            key["patients"] |= self._patients
            for pseudonym, details in self._cases.items():
                stored = key["cases"].setdefault(pseudonym, {})
                if replaced_details := {
                    field: value for field, value in stored.items() if details.get(field, value) != value
                }:
                    stored.setdefault("earlier", []).append(replaced_details)
                stored |= details
            for field, entries in lists.items():
                stored = key.setdefault(field, [])
                entries = [list(entry) if isinstance(entry, tuple) else entry for entry in entries]
                stored += [entry for entry in entries if entry not in stored]
            write_json(self.path, key, mode=0o600)

    def _read_key(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            key = read_json(self.path)
            return key | {field: key[field] for field in ("secret", "patients", "cases")}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is not a pseudonym key. Restore or remove it.") from error

    def _compute_pseudonym(self, kind: str, identifier: str) -> str:
        digest = hmac.new(self._secret.encode(), ascii((kind, identifier)).encode(), "sha256").hexdigest()
        pseudonym = f"{kind}_{digest[:12]}"
        self.add_identifier(identifier, pseudonym)
        self.add_identifier(pseudonym, pseudonym)  # Makes redaction idempotent.
        return pseudonym

    def _read_scan(self, case: Case) -> Scan:
        with self.redact_errors():
            scan = case.read()
            reject_burned_in_annotation(scan, case.source)
        notes, warnings = (tuple(map(self.redact_text, messages)) for messages in (scan.notes, scan.quality_warnings))
        return replace(scan, notes=notes, quality_warnings=warnings)

    def _read_label(self, case: Case, scan: Scan) -> Mask:
        with self.redact_errors():
            mask = case.read_raw_label(scan)
        return replace(mask, notes=tuple(map(self.redact_text, mask.notes))) if mask.notes else mask
