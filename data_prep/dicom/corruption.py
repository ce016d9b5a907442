"""Assignment of corrupt files to their series, so that no series is read with a slice missing."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import groupby
from pathlib import Path

from data_prep.dicom import stacks
from data_prep.dicom.headers import EXPORT_AGAIN, CorruptFileError, Header
from data_prep.utils.filenames import DICOM_SUFFIXES

_NUMBER = re.compile(r"[a-f]*\d[\da-f]*(\.[a-f]*\d[\da-f]*)*")


def find_unreadable_slices(other_paths: list[Path], slices: list[Path]) -> Iterator[Path]:
    """Yield the non-DICOM files that are corrupt slices: named like a sibling slice, or blank with a DICOM suffix."""
    directories = {path.parent for path in other_paths}
    patterns = {(path.parent, _get_name_pattern(path)) for path in slices if path.parent in directories}
    for path in other_paths:
        is_hidden = path.name.startswith(".")
        if not is_hidden and ((path.parent, _get_name_pattern(path)) in patterns or _is_blank_dicom(path)):
            yield path


def find_incomplete_concatenations(headers: list[Header]) -> dict[Path, CorruptFileError]:
    """Return an error for the first file of each concatenation that lacks a part."""
    errors = {}
    parts = [(header, header.concatenation) for header in headers if header.concatenation]
    for members in stacks.partition_by(parts, lambda pair: (pair[0].series_uid, pair[1].uid)):
        header, numbers = members[0][0], {part.number for _, part in members}
        # InConcatenationTotalNumber is optional, but a concatenation has at least two parts.
        total = max(part.total for _, part in members) or max(2, *numbers)
        if missing := sorted(set(range(1, total + 1)) - numbers):
            errors[header.path] = CorruptFileError(
                f"{header.path} belongs to a concatenation of at least {total} files, of which part {missing[0]} is "
                f"missing. {EXPORT_AGAIN}, with all its parts.",
                header.series_uid,
            )
    return errors


def assign_corrupt_files(
    corrupt_files: Mapping[Path, str], candidates: list[list[Header]]
) -> tuple[list[list[Header]], list[tuple[list[Path], list[Header]]]]:
    """Return the intact series, and the corrupt paths and readable headers of every other series.

    Args:
        corrupt_files: The series UID of each corrupt file, or "" if that is unreadable.
        candidates: The readable headers of each series.
    """
    if not corrupt_files:
        return candidates, []
    affected_directories = {path.parent for path in corrupt_files}
    candidates = [part for headers in candidates for part in _split_affected_series(headers, affected_directories)]
    directories: dict[Path, dict[Path, int]] = defaultdict(dict)
    by_uid: dict[str, set[int]] = defaultdict(set)
    for index, headers in enumerate(candidates):
        for header in headers:
            directories[header.path.parent][header.path] = index
            by_uid[header.series_uid].add(index)
    uid_per_slice = {index for index, files in enumerate(candidates) if files[0].series_uid != files[-1].series_uid}

    corrupt_paths: dict[Hashable, list[Path]] = defaultdict(list)
    for path, series_uid in corrupt_files.items():
        sibling_series = set(directories[path.parent].values())
        if series_uid:
            owners = by_uid[series_uid] & sibling_series or by_uid[series_uid] or uid_per_slice & sibling_series
        else:
            owners = _match_series_by_name(path, directories[path.parent])
        for owner in sorted(owners):
            corrupt_paths[owner].append(path)
        if not owners:
            corrupt_paths[path.parent, series_uid].append(path)
    intact = [headers for index, headers in enumerate(candidates) if index not in corrupt_paths]
    return intact, [(paths, candidates[key] if isinstance(key, int) else []) for key, paths in corrupt_paths.items()]


def _split_affected_series(headers: list[Header], affected_directories: set[Path]) -> list[list[Header]]:
    """Split a series by directory if each is a separate case, so that intact directories are not rejected."""
    if affected_directories.isdisjoint(header.path.parent for header in headers):
        return [headers]
    parts = stacks.split_by_directory([image for header in headers for image in header.slices])
    return [list(dict.fromkeys(image.header for image in part)) for part in parts]


def _get_name_pattern(path: Path) -> str:
    """Return the file name without its decimal or hexadecimal numbers, which the files of one export share."""
    return _NUMBER.sub("#", path.name.lower())


def _is_blank_dicom(path: Path) -> bool:
    if path.suffix.lower() not in DICOM_SUFFIXES:
        return False
    with path.open("rb") as file:
        return not file.read(128).strip(b"\0")


def _match_series_by_name(path: Path, siblings: Mapping[Path, int]) -> set[int]:
    """Return the indices of the series, among those of ``siblings``, that the unreadable ``path`` may belong to."""
    pattern = _get_name_pattern(path)
    similar_paths = [sibling for sibling in siblings if _get_name_pattern(sibling) == pattern] or list(siblings)
    ordered = sorted([*similar_paths, path], key=lambda sibling: (len(sibling.name), sibling.name))
    index = ordered.index(path)
    del ordered[index]
    runs = [owner for owner, _ in groupby(siblings[sibling] for sibling in ordered)]
    # The neighbours identify the series only if each series has one contiguous run of names.
    neighbours = ordered[max(index - 1, 0) : index + 1] if len(runs) == len(set(runs)) else ordered
    return {siblings[sibling] for sibling in neighbours}
