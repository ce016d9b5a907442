"""Grouping of files into CT and MR series. Reads each header once, and no pixels until a series is read.

Example:
    >>> grouping = group(path for path in Path("export").rglob("*") if path.is_file())
    >>> scans = [series.read() for series in grouping.series]
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from pydicom.uid import UID

from data_prep.dicom import corruption, pixels, stacks
from data_prep.dicom.content_type import SCREEN_CAPTURE, is_secondary_capture
from data_prep.dicom.grid import plan_grid
from data_prep.dicom.headers import EXPORT_AGAIN, CorruptFileError, Header, Slice, read_header
from data_prep.dicom.labels import LabelObject
from data_prep.errors import InputError
from data_prep.scan import Scan


class Series:
    """One volume: a series, or one phase of it.

    Attributes:
        slices: In order along the slice normal.
        files: The file of each slice, in that order. A multi-frame file appears once per slice.
        part: 1, 2, ... where several volumes share the series UID, else 0.
        shape: Of the scan that ``read`` returns.
        source_shape: ``(columns, rows, slices)`` as stored; differs from ``shape`` if the series is resampled.
        skip_reason: Why it is skipped unless the user selects it: a MIP, or CT that is not in HU. Otherwise empty.
    """

    def __init__(self, slices: Sequence[Slice], *, part: int = 0) -> None:
        first = slices[0].header
        self.slices = tuple(slices)
        self.files = [image.path for image in slices]
        self.part = part
        self.uid = first.series_uid
        self.instance_uids = frozenset(image.header.instance_uid for image in slices) - {""}
        self.study_uid = first.study_uid
        self.frame_of_reference = first.frame_of_reference
        self.number = first.number
        self.description = first.description
        self.patient_id = first.patient_id
        self.modality: Literal["ct", "mr"] = "ct" if first.modality == "CT" else "mr"
        self.synthetic = first.synthetic
        self.skip_reason = slices[0].skip_reason
        self.grid = plan_grid(slices)
        self.shape = self.grid.shape
        self.spacing = self.grid.spacing
        self.source_shape = (*self.grid.plane, len(slices))
        self.notes = (*self.grid.notes, *self._check_values())

    def __repr__(self) -> str:
        return f"Series({self.modality}, {self.shape}, {self.files[0]})"

    def read(self) -> Scan:
        """Decode the slices. Raises InputError, naming the file, if one of them is corrupt."""
        is_ct = self.modality == "ct"
        planes = pixels.read_volume(self.slices, is_ct=is_ct)
        return Scan(
            array=self.grid.resample_volume(planes, fill=pixels.AIR if is_ct else 0).T,
            affine=self.grid.affine,
            modality=self.modality,
            notes=self.notes,
            synthetic=self.synthetic,
            quality_warnings=(f"The series is {self.skip_reason}.",) if self.skip_reason else (),
            burned_in_annotation=any(image.header.burned_in_annotation for image in self.slices),
        )

    def to_grid(self, mask: np.ndarray) -> np.ndarray:
        """Resample a mask from the source slices, ``[column, row, slice]``, onto the scan's grid."""
        return self.grid.to_grid(self._validate_shape(mask, self.source_shape).T).T

    def to_slices(self, mask: np.ndarray) -> np.ndarray:
        """Resample a mask from the scan's grid back onto the source slices."""
        return self.grid.to_slices(self._validate_shape(mask, self.shape).T).T

    def _validate_shape(self, mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if mask.shape != shape:
            raise InputError(f"The series of {self.files[0]} needs a mask of shape {shape}, not {mask.shape}.")
        return mask

    def _check_values(self) -> list[str]:
        for image in self.slices:
            if not pixels.can_decode(image.pixels):
                raise InputError(
                    f"{image.path} is compressed as {UID(image.pixels.syntax).name or 'an undeclared syntax'}, which "
                    "cannot be decoded. Export the series uncompressed."
                )
        unscaled = [image for image in self.slices if image.rescale is None and self.modality == "ct"]
        if len(unscaled) == len(self.slices):
            return ["No rescale slope or intercept: the stored values are taken as HU."]
        if unscaled:
            raise InputError(f"{unscaled[0].path} has no rescale, unlike the rest of its series. {EXPORT_AGAIN}.")
        return []


@dataclass
class Grouping:
    """The result of ``group``: the classification of each file.

    Attributes:
        skipped_series: Series with a ``skip_reason``.
        photos: Photographs, which ``photos.read_dicom_photo`` decodes.
        left_out: Valid files that belong to no volume, each with the reason for skipping it.
        refused: One entry for each series or label object that cannot be used: the invalid file, and the error message.
        refused_headers: For the path of a refused series, the headers of its readable files.
        other: Files that are not DICOM.
    """

    series: list[Series] = field(default_factory=list)
    skipped_series: list[Series] = field(default_factory=list)
    photos: list[Header] = field(default_factory=list)
    label_objects: list[LabelObject] = field(default_factory=list)
    left_out: list[tuple[Path, str]] = field(default_factory=list)
    refused: list[tuple[Path, str]] = field(default_factory=list)
    refused_headers: dict[Path, list[Header]] = field(default_factory=dict)
    other: list[Path] = field(default_factory=list)

    def add_rejection(self, path: Path, reason: str, headers: Iterable[Header] = ()) -> None:
        self.refused.append((path, reason))
        self.refused_headers.setdefault(path, []).extend(headers)


def group(paths: Iterable[Path]) -> Grouping:
    """Group files into series and label objects. Never raises for a bad file: its series is refused instead."""
    grouping = Grouping()
    images: list[Header] = []
    annotations: list[Header] = []
    corrupt_files: dict[Path, CorruptFileError] = {}
    for path in sorted(set(paths), key=str):
        try:
            header = read_header(path)
        except CorruptFileError as error:
            corrupt_files[path] = error
            continue
        if header is None:
            grouping.other.append(path)
        elif header.kind == "image":
            images.append(header)
        elif header.kind == "other":
            grouping.left_out.append((path, header.reason))
        else:
            (grouping.photos if header.kind == "photo" else annotations).append(header)
    _add_label_objects(annotations, grouping)
    corrupt_files |= corruption.find_incomplete_concatenations(images)

    single_slices: list[Series] = []
    for headers in _reject_corrupt_series(_partition_by_series(images), corrupt_files, grouping):
        for series in _build_series(headers, grouping):
            if len(series.slices) == 1 and is_secondary_capture(series.slices[0].header.sop_class):
                grouping.left_out.append((series.files[0], SCREEN_CAPTURE))
            elif series.skip_reason:
                grouping.skipped_series.append(series)
            else:
                (grouping.series if len(series.slices) > 1 else single_slices).append(series)
    # A single slice is a volume only if no other series shares its directory or UID.
    key_counts = Counter(key for series in (*grouping.series, *single_slices) for key in _get_grouping_keys(series))
    for series in single_slices:
        if all(key_counts[key] == 1 for key in _get_grouping_keys(series)):
            grouping.series.append(series)
        else:
            grouping.left_out.append((series.files[0], "a single slice that fits no series"))
    grouping.left_out = list(dict.fromkeys(grouping.left_out))
    return grouping


def _add_label_objects(headers: list[Header], grouping: Grouping) -> None:
    incomplete = corruption.find_incomplete_concatenations(headers)
    for path, error in incomplete.items():
        grouping.add_rejection(path, str(error))
    incomplete_series = {error.series_uid for error in incomplete.values()}
    for header in headers:
        try:
            if not (header.concatenation and header.series_uid in incomplete_series):
                grouping.label_objects.append(LabelObject(header))
        except InputError as error:
            grouping.add_rejection(header.path, str(error))


def _get_grouping_keys(series: Series) -> set[Path | str]:
    return {series.files[0].parent, series.uid or series.files[0].parent}


def _partition_by_series(images: list[Header]) -> list[list[Header]]:
    file_counts = Counter(header.series_uid for header in images)

    def get_series_key(header: Header) -> Hashable:
        # Anonymisers empty the UID, or give each slice its own.
        if header.series_uid and (file_counts[header.series_uid] > 1 or len(header.slices) > 1):
            return header.patient_id, header.modality, header.series_uid
        return header.patient_id, header.modality, header.path.parent, header.number, header.description

    return stacks.partition_by(images, get_series_key)


def _reject_corrupt_series(
    candidates: list[list[Header]], corrupt_files: dict[Path, CorruptFileError], grouping: Grouping
) -> list[list[Header]]:
    """Reject each series that a corrupt or empty file may belong to, and return the others."""
    slices = [header.path for headers in candidates for header in headers]
    for path in corruption.find_unreadable_slices(grouping.other, slices):
        corrupt_files[path] = CorruptFileError(f"{path} is empty or is not DICOM. {EXPORT_AGAIN}, or remove it.")
    grouping.other = [path for path in grouping.other if path not in corrupt_files]
    intact_series, corrupt_series = corruption.assign_corrupt_files(
        {path: error.series_uid for path, error in corrupt_files.items()}, candidates
    )
    for paths, headers in corrupt_series:
        suffix = f" {len(paths) - 1} more of the series' files cannot be used either." if len(paths) > 1 else ""
        grouping.add_rejection(paths[0], f"{corrupt_files[paths[0]]}{suffix}", headers)
    return intact_series


def _build_series(headers: list[Header], grouping: Grouping) -> list[Series]:
    def reject_stack(stack: stacks.Stack, error: InputError, files: list[Header]) -> None:
        # Radial MIPs and key images need not form a volume, and are no error of the export.
        is_capture = is_secondary_capture(stack[0].header.sop_class)
        if reason := stack[0].skip_reason or (
            f"a secondary capture that forms no volume: {error}" if is_capture else ""
        ):
            grouping.left_out += [(image.path, reason) for image in stack]
        else:
            grouping.add_rejection(stack[0].path, str(error), files)

    parts: list[stacks.Stack] = []
    by_content = stacks.partition_by(
        (image for header in headers for image in header.slices),
        lambda image: (image.skip_reason, is_secondary_capture(image.header.sop_class)),
    )
    for parallel_slices in (stack for slices in by_content for stack in stacks.split_by_geometry(slices)):
        try:
            parts += stacks.split_by_phase(parallel_slices, grouping.left_out)
        except InputError as error:
            reject_stack(parallel_slices, error, headers)
    # Number the phases in acquisition order, not in file name order.
    parts.sort(
        key=lambda part: (len(part) == 1, min(image.time for image in part), min(image.order or 0 for image in part))
    )
    has_phases = sum(len(part) > 1 for part in parts) > 1
    volumes = []
    for number, part in enumerate(parts, start=1):
        try:
            volumes.append(Series(part, part=number if has_phases else 0))
        except InputError as error:
            reject_stack(part, error, [image.header for image in part])
    return volumes
