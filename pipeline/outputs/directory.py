"""The output directory of a run."""

import difflib
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from data_prep.case import Case
from data_prep.dataset.pseudonyms import Pseudonyms
from data_prep.errors import InputError
from data_prep.scan import Scan
from data_prep.utils.filenames import get_natural_sort_key
from pipeline.measure.pixel_size import check_pixel_size
from pipeline.outputs import files
from pipeline.outputs.measurement import measure_case
from pipeline.outputs.records import Record, ResultCache, acquire_output_directory, compute_checksum, contains_result
from pipeline.outputs.regions import Regions
from pipeline.outputs.report import write_report
from pipeline.outputs.tables import write_tables
from pipeline.outputs.terminal import log_summary

FORMATS = ("nifti", "seg", "rtstruct", "probabilities")
_DICOM_NAMES = {"seg": "DICOM SEG", "rtstruct": "RTSTRUCT"}


class Counts(NamedTuple):
    done: int
    skipped: int
    refused: int


class OutputDirectory:
    """Writes each case's files when it is added, and the tables and the report in `close`.

    The constructor only validates its arguments. Entering the context locks the directory and archives outdated
    results. Leaving it without `close` writes no tables, and a later run resumes from the cases that were added.

    Args:
        out: A new or empty directory, or the output directory of an earlier run.
        label_names: The name of each value in the masks passed to `add`.
        formats: A subset of `FORMATS`, as a sequence or a comma-separated string. The mask is always written.
        region: A mask, or a directory of masks named after the cases, outside which nothing is measured.
        pixel_size: Millimetres per pixel of photos.
        wide: The width from which a vessel counts as wide: in millimetres with ``pixel_size``, else in pixels.
        notices: Lines for the top of the report.
        trial: Mark the tables, the report and DICOM objects as trial output.
        model_id: Must change whenever the same scan could get another mask.
        label_values: The value to write to mask files for each label, where that is not the label itself.
        write_masks: False if the masks are the user's own files.
        sources: The run's input paths. ``out`` is rejected if one of them is among its results.
        pseudonyms: The mapping that pseudonymised the cases. Its key is saved, and every message is redacted.

    Example:
        >>> with OutputDirectory("out", label_names={1: "tumour"}) as directory:
        ...     for case in cases:
        ...         if not directory.is_done(case):
        ...             scan = case.read()
        ...             directory.add_case(case, scan, segment(scan))
        ...     directory.close()
    """

    def __init__(
        self,
        out: Path | str,
        *,
        label_names: Mapping[int, str],
        formats: Sequence[str] | str = ("nifti",),
        region: Path | str | None = None,
        pixel_size: float | None = None,
        wide: float | None = None,
        notices: Sequence[str] = (),
        trial: bool = False,
        model_id: str = "",
        label_values: Mapping[int, int] | None = None,
        write_masks: bool = True,
        sources: Sequence[Path] = (),
        pseudonyms: Pseudonyms | None = None,
    ) -> None:
        self.path = Path(out)
        self.formats = parse_formats(formats, pseudonymise=pseudonyms is not None)
        self._pseudonyms = pseudonyms
        self._sources = [*sources, *([region] if region else [])]
        for name, value in (("pixel size", pixel_size), ("width of a wide vessel", wide)):
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"The {name} must be a number above 0, not {value!r}.")
        if pixel_size is not None:
            check_pixel_size(pixel_size)
        self._region = region
        self._label_names = dict(sorted(label_names.items()))
        self._label_values = {label: int((label_values or {}).get(label, label)) for label in self._label_names}
        self._pixel_size, self._wide, self._write_masks = pixel_size, wide, write_masks
        self._notices, self._trial = list(notices), trial
        self._records: dict[str, Record] = {}
        self.refused: list[Record] = []
        self._skipped: set[str] = set()
        settings = {
            "model": model_id,
            "trial": trial,
            "labels": [[name, self._label_values[label]] for label, name in self._label_names.items()],
            "formats": list(self.formats),
            "masks": write_masks,
            "pixel_size": pixel_size,
            "wide": wide,
        }
        self._cache = ResultCache(self.path, settings)

    def __enter__(self) -> Self:
        for source in self._sources:
            if self._pseudonyms:
                self._pseudonyms.add_source(source)
            if contains_result(self.path, Path(source)):
                message = f"Writing results to {self.path} could replace the input {source}. Name another --out."
                raise InputError(self._redact_message(message))
        self._regions = None if self._region is None else Regions.from_path(Path(self._region), self._pseudonyms)
        with ExitStack() as stack:
            stack.enter_context(acquire_output_directory(self.path, self._pseudonyms))
            self._cache.archive_outdated_results()
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    @property
    def counts(self) -> Counts:
        return Counts(len(self._records) - len(self._skipped), len(self._skipped), len(self.refused))

    def is_done(self, case: Case) -> bool:
        """Whether an earlier run wrote this case completely, from the same source. If so, its record is reused."""
        record = self._cache.find_reusable(case.name, self._compute_cache_key(case))
        if record is not None:
            self._sources.append(record.source)  # Its messages contain the earlier path, which must be redacted.
            record.source = case.source
            self._records[case.name] = record
            self._skipped.add(case.name)
        return record is not None

    def add_case(
        self,
        case: Case,
        scan: Scan,
        mask: np.ndarray,
        *,
        probabilities: np.ndarray | None = None,
        quality_warnings: Sequence[str] = (),
        reference: np.ndarray | None = None,
        scores: list[dict[str, Any]] | None = None,
        undeclared_labels: Sequence[int] = (),
    ) -> None:
        """Measure a case and write its files. A case that cannot be measured, or whose region is unusable, is refused.

        Args:
            case: Its name is the stem of the files.
            scan: The image.
            mask: The labels, on the grid of ``scan``.
            probabilities: From 0 to 255, as (labels, *scan.shape), without the background.
            quality_warnings: Reasons to mark the case as doubtful, in addition to ``scan.quality_warnings``.
            reference: The reference mask, for figures of false negatives and false positives.
            scores: A row of scores for each label.
            undeclared_labels: Labels that the mask's file does not have. Their volumes are left empty.
        """
        mask = mask.astype(np.uint8, copy=False)
        if mask.shape != scan.shape:
            raise ValueError(f"{case.name}: expected a mask of shape {scan.shape}, got {mask.shape}")
        self._records.pop(case.name, None)
        self._skipped.discard(case.name)
        self._cache.invalidate_case(case.name)
        try:
            measurement = measure_case(
                scan,
                mask,
                self._label_names,
                reference=reference,
                region=self._regions.read(case.name, scan) if self._regions else None,
                pixel_size=self._pixel_size,
                wide=self._wide,
            )
        except InputError as error:
            self.reject_case(case.name, case.source, str(error))
            return
        suffixes = tuple(f":{self._label_names[label]}" for label in undeclared_labels)
        warnings = [*dict.fromkeys([*scan.quality_warnings, *quality_warnings]), *measurement.quality_warnings]
        record = Record(
            name=case.name,
            source=case.source,
            quality_warnings=list(map(self._redact_message, warnings)),
            notes=list(map(self._redact_message, [*scan.notes, *measurement.notes])),
            synthetic=scan.synthetic,
            measurements={column: value for column, value in measurement.row.items() if not column.endswith(suffixes)},
            lesions=measurement.lesion_rows,
            scores=scores or [],
            # A later run without the reference must not reuse an evaluation's figures and scores.
            key=self._compute_cache_key(case) if reference is None and not scores else "",
        )
        paths = self._write_files(record, case, scan, mask, probabilities)
        record.files = {path.relative_to(self.path).as_posix(): compute_checksum(path) for path in paths}
        self._cache.save(record, measurement.view)
        self._records[case.name] = record

    def reject_case(self, name: str, source: str, reason: str) -> None:
        self.refused.append(Record(name=name, source=str(source), refusal=self._redact_message(str(reason))))

    def close(self, summary: Mapping[str, Any] | None = None) -> Path:
        """Write the tables and the report (with an evaluation's ``summary``), unlock, and return the report's path."""
        records, path = self._list_records(), self.path / "report.html"
        with self._lock:
            self._cache.prune_cases(records)
            write_tables(self.path, records, trial=self._trial)
            write_report(
                path,
                records,
                self._cache.load_view,
                notices=list(map(self._redact_message, self._notices)),
                trial=self._trial,
                summary=summary,
                sources=self._sources,
            )
            self._cache.remove_redundant_archive()
        return path

    def log_summary(self, participle: str) -> None:
        """Print the counts, as in "3 ``participle``", and the doubtful cases. Raises InputError if any was refused."""
        log_summary(self._list_records(), participle, len(self._skipped), self.path / "report.html")

    def _list_records(self) -> list[Record]:
        return sorted([*self._records.values(), *self.refused], key=lambda record: get_natural_sort_key(record.name))

    def _redact_message(self, message: str) -> str:
        return self._pseudonyms.redact_text(message) if self._pseudonyms else message

    def _compute_cache_key(self, case: Case) -> str:
        if self._regions is None:
            return f"source {case.fingerprint}"
        file = self._regions.find_file(case.name)
        return f"source {case.fingerprint}, region {file and compute_checksum(file)}"

    def _write_files(
        self, record: Record, case: Case, scan: Scan, mask: np.ndarray, probabilities: np.ndarray | None
    ) -> list[Path]:
        paths = []
        if self._write_masks:
            paths.append(files.write_mask(self.path / "masks" / case.name, mask, scan, self._label_values))
        if "probabilities" in self.formats and probabilities is not None:
            stem = self.path / "probabilities" / case.name
            paths += files.write_probabilities(stem, probabilities, scan, list(self._label_values.values()))
        for kind in (kind for kind in self.formats if kind in _DICOM_NAMES):
            if case.series is None:
                record.notes.append(f"No {_DICOM_NAMES[kind]} was written: the source is not a DICOM series.")
                continue
            from data_prep.dicom import rtstruct, seg

            write = seg.write_seg if kind == "seg" else rtstruct.write_rtstruct
            path, warnings = self.path / "dicom" / f"{case.name}.{kind}.dcm", record.quality_warnings
            try:
                write(path, case.series, mask, self._label_names, trial=self._trial, quality_warnings=warnings)
                paths.append(path)
            except InputError as error:
                warnings.append(f"No {_DICOM_NAMES[kind]} was written: {error}")
                record.key = ""
        return paths


def parse_formats(formats: Sequence[str] | str, *, pseudonymise: bool = False) -> tuple[str, ...]:
    """Validate ``formats``, add "nifti" and sort as in `FORMATS`. With ``pseudonymise``, DICOM formats are rejected."""
    parts = formats if isinstance(formats, list | tuple) else [formats]
    names = {name.strip().lower() for part in parts for name in str(part).split(",")} - {""}
    for name in sorted(names - set(FORMATS)):
        hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, FORMATS, 1))
        raise InputError(f"Unknown format {name!r}.{hint} Choose from {', '.join(FORMATS)}. Photos get PNG masks.")
    if pseudonymise and (dicom_formats := sorted(names & _DICOM_NAMES.keys())):
        raise InputError(
            f"--formats {','.join(dicom_formats)} cannot be combined with --pseudonymise: DICOM objects carry the "
            "patient's identity and the UIDs of their series. Omit one of the two options."
        )
    return tuple(name for name in FORMATS if name in names or name == "nifti")
