"""The case records of an output directory. They let a run resume, and keep outdated files apart from current ones."""

import itertools
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from data_prep.dataset.pseudonyms import Pseudonyms
from data_prep.errors import InputError
from data_prep.utils.storage import OUTPUT_MARKER, lock_directory, read_json, write_json, write_text
from pipeline.reports.views import View

Row = dict[str, Any]

FORMAT_VERSION = 1
# Increment when a case could get another status or other measurements, so that stored results are recomputed.
RESULTS_VERSION = 2
CASE_DIRECTORIES = ("masks", "dicom", "probabilities")
RUN_FILES = ("report.html", "results.csv", "lesions.csv", "metrics.csv", "summary.json")


@dataclass(kw_only=True)
class Record:
    """One case's results.

    Attributes:
        key: The cache key of the inputs. Empty if a later run must not reuse them.
        files: The checksum of each file written, by its path relative to the output directory.
    """

    name: str
    source: str
    refusal: str = ""
    quality_warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    synthetic: bool = False
    measurements: Row = field(default_factory=dict)
    lesions: list[Row] = field(default_factory=list)
    scores: list[Row] = field(default_factory=list)
    key: str = ""
    files: dict[str, int] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return "refused" if self.refusal else "doubtful" if self.quality_warnings else "ok"

    def to_json(self) -> Row:
        """Format version 1 stores ``quality_warnings`` under the key "doubts"."""
        return {"doubts" if key == "quality_warnings" else key: value for key, value in vars(self).items()}

    @classmethod
    def from_json(cls, fields: Row) -> Record:
        return cls(**{"quality_warnings" if key == "doubts" else key: value for key, value in fields.items()})


def compute_checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _read_marker(directory: Path) -> Row:
    marker = directory / OUTPUT_MARKER
    return read_json(marker) if marker.is_file() and marker.stat().st_size else {}


def read_settings(directory: Path) -> Row | None:
    """The settings of an output directory. None for any other directory, or for another format version."""
    state = _read_marker(directory)
    return state.get("settings") if state.get("format_version") == FORMAT_VERSION else None


def contains_result(directory: Path, path: Path) -> bool:
    directory, path = directory.resolve(), path.resolve()
    return path == directory or any(path.is_relative_to(directory / name) for name in CASE_DIRECTORIES)


@contextmanager
def acquire_output_directory(directory: Path, pseudonyms: Pseudonyms | None = None) -> Iterator[None]:
    """Lock and mark ``directory``, and save the key of ``pseudonyms``, before any result is moved or written.

    Raises:
        InputError: If ``directory`` holds other data or is locked, or if the run would mix real names and pseudonyms.
    """
    marker = directory / OUTPUT_MARKER
    if directory.is_file() or (any(directory.glob("[!.]*")) and not marker.exists()):
        raise InputError(f"{directory} already holds other data. Name a new or empty directory for the results.")
    with lock_directory(directory):
        state, pseudonymised = _read_marker(directory), pseudonyms is not None
        has_results = any(directory.glob("[!.]*")) or any(directory.glob(".records/*/*"))
        if has_results and state.get("pseudonymised", False) != pseudonymised:
            raise InputError(
                f"{directory} holds results with real names. Give --pseudonymise a new or empty --out."
                if pseudonymised
                else f"{directory} holds pseudonymised results. Give --pseudonymise again, or name another --out."
            )
        if pseudonyms:
            pseudonyms.save()
        write_json(marker, state | {"pseudonymised": pseudonymised})
        yield


class ResultCache:
    """The records of an output directory. Files that are not results of this run move to ``earlier/<number>/``.

    Nothing is deleted, because a mask may have been corrected manually.

    Args:
        directory: Must be locked with `acquire_output_directory` while any method runs.
        settings: Everything but the cases that determines the results, as JSON data.
    """

    def __init__(self, directory: Path, settings: Row) -> None:
        self.directory = directory
        self._records = directory / ".records"
        self._settings = settings | {"results_version": RESULTS_VERSION}

    def archive_outdated_results(self) -> None:
        """Archive the previous run's tables and report and, if its settings differ, the files of all its cases."""
        self._archive_paths(self.directory / name for name in RUN_FILES)
        if read_settings(self.directory) != self._settings:
            # Done now, so that even a run that is killed leaves no mixture of two models' masks.
            self._archive_paths(self.directory / name for name in CASE_DIRECTORIES)
            if self._records.exists():
                shutil.rmtree(self._records)
            state = _read_marker(self.directory) | {"format_version": FORMAT_VERSION, "settings": self._settings}
            write_json(self.directory / OUTPUT_MARKER, state)

    def find_reusable(self, name: str, key: str) -> Record | None:
        """The case's record, if it has this ``key`` and the checksums of its files still match."""
        record = self._load_record(name)
        if record is None or record.key != key or not self._get_path("views", name).exists():
            return None
        paths = {self.directory / file: value for file, value in record.files.items()}
        is_intact = all(path.exists() and compute_checksum(path) == value for path, value in paths.items())
        return record if is_intact else None

    def invalidate_case(self, name: str) -> None:
        if record := self._load_record(name):
            self._archive_paths(self.directory / file for file in record.files)
            self._get_path("cases", name).unlink()
        # A mask without a record is from a run that was killed, or the user's own.
        self._archive_paths(self.directory / "masks" / f"{name}{suffix}" for suffix in (".nii.gz", ".png"))

    def save(self, record: Record, view: View) -> None:
        # The record is written last, so it marks the case as complete. These files are internal, and indenting is slow.
        write_text(self._get_path("views", record.name), json.dumps(view))
        write_text(self._get_path("cases", record.name), json.dumps(record.to_json()))

    def load_view(self, name: str) -> View:
        return read_json(self._get_path("views", name))

    def prune_cases(self, records: Iterable[Record]) -> None:
        """Delete the records, and archive the files, of every case that is not in ``records``."""
        retained: set[Path] = set()
        for record in records:
            retained.update(self.directory / file for file in record.files)
            retained.update(self._get_path(kind, record.name) for kind in ("cases", "views") if not record.refusal)
        for path in set(self._records.glob("*/*")) - retained:
            path.unlink()
        for name in CASE_DIRECTORIES:
            for partial in self.directory.glob(f"{name}/.partial-*"):
                partial.unlink()
            self._archive_paths(set(self.directory.glob(f"{name}/[!.]*")) - retained)

    def remove_redundant_archive(self) -> None:
        """Delete this run's archive if the run has rewritten all of its files identically."""
        pairs = [(old, self.directory / old.relative_to(self._archive)) for old in self._archive.rglob("*")]
        if pairs and all(
            old.is_dir() or (new.is_file() and old.read_bytes() == new.read_bytes()) for old, new in pairs
        ):
            shutil.rmtree(self._archive)
            if not any(self._archive.parent.iterdir()):
                self._archive.parent.rmdir()

    @cached_property
    def _archive(self) -> Path:
        candidates = (self.directory / "earlier" / str(number) for number in itertools.count(1))
        return next(path for path in candidates if not path.exists())

    def _archive_paths(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.exists():
                target = self._archive / path.relative_to(self.directory)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)

    def _get_path(self, kind: str, name: str) -> Path:
        return self._records / kind / f"{name}.json"

    def _load_record(self, name: str) -> Record | None:
        path = self._get_path("cases", name)
        return Record.from_json(read_json(path)) if path.exists() else None
