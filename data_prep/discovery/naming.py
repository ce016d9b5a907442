"""Inferring each candidate's name and patient."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from data_prep.discovery import words
from data_prep.discovery.candidates import CaseCandidate
from data_prep.utils.filenames import format_list, is_raster_image, is_volume, sanitize_name

_PLACEHOLDER_ID = re.compile(r"anon(ym(ous|i[sz]ed))?|unknown|none|null|n/?a|removed|0*", re.IGNORECASE)
_LATERALITY = r"left|right|l|r|od|os"
_PHASE = "|".join(sorted(words.PHASE))
# Group 1 is the patient: a BIDS subject, the text before a laterality or phase, or the text after a laterality.
_PATIENT_PATTERNS = (
    re.compile(r"(sub-[a-z0-9]+)_.*", re.IGNORECASE),
    re.compile(rf"(.*?\d.*?)[_\-. ]+(?:{_LATERALITY}|{_PHASE})\d*(?:[_\-. ].*)?", re.IGNORECASE),
    re.compile(rf"(.*?\d)(?:{_LATERALITY})\d?(?:[_\-. ].*)?", re.IGNORECASE),
    re.compile(r"(.+?)[_\-. ]+(?:left|right|od|os)(?:[_\-. ]eye)?", re.IGNORECASE),
    re.compile(rf"(?:{_LATERALITY})[_\-. ]+(.*\d.*)", re.IGNORECASE),
)
# A directory with more files than this is a collection of patients.
_MAX_FILES_PER_PATIENT = 12


def make_unique_names(proposals: Sequence[tuple[str, PurePath]]) -> list[str]:
    """Safe, case-insensitively unique names. Duplicates are disambiguated by directory, then format, then number."""
    names = [sanitize_name(name) for name, _ in proposals]
    for indices in _find_collisions(names):
        directories = [proposals[index][1].parent.parts for index in indices]
        common = set.intersection(*map(set, directories))
        for index, parts in zip(indices, directories, strict=True):
            names[index] = sanitize_name("_".join([*(part for part in parts if part not in common), names[index]]))
    for indices in _find_collisions(names):
        formats = [proposals[index][1].suffix for index in indices]
        if len(set(formats)) > 1:
            for index, suffix in zip(indices, formats, strict=True):
                names[index] = sanitize_name(f"{names[index]}_{suffix[1:]}")
    used_names = {name.casefold() for name in names}
    for indices in _find_collisions(names):
        number = 1
        for index in indices[1:]:
            while f"{names[index]}_{(number := number + 1)}".casefold() in used_names:
                pass
            names[index] += f"_{number}"
            used_names.add(names[index].casefold())
    return names


def _find_collisions(names: Sequence[str]) -> list[list[int]]:
    indices = defaultdict(list)
    for index, name in enumerate(names):
        indices[name.casefold()].append(index)
    return [group for group in indices.values() if len(group) > 1]


def assign_names(cases: Sequence[CaseCandidate], root: PurePath) -> tuple[list[str], list[str]]:
    """Fill in missing patients. Return the cases' names, and notes on the assumptions made.

    ``root`` is the absolute path that each ``relative_path`` is relative to.
    """
    for case in cases:
        if case.is_file and not (is_raster_image(case.path) or is_volume(case.path)):  # A photo in DICOM.
            case.patient = "" if _PLACEHOLDER_ID.fullmatch(case.patient.strip()) else case.patient
    notes = _infer_patients_from_directories([case for case in cases if not case.is_file], root)
    scan_counts = Counter(case.patient for case in cases if not case.is_file)
    directories = Counter((case.patient, case.relative_path.name) for case in cases if not case.is_file)
    proposals = []
    for case in cases:
        if case.is_file:
            specific_parts = _get_specific_parts(case.relative_path.parent) or _get_specific_parts(root)
            is_unnamed = words.is_generic(case.stem) and specific_parts and words.split_words(case.stem)
            proposals.append((specific_parts[-1] if is_unnamed else case.stem, case.relative_path))
        elif scan_counts[case.patient] == 1 and not words.contains_word(case.relative_path.name, words.PHASE):
            proposals.append((case.patient, case.relative_path / "_"))
        else:
            suffix = _get_series_suffix(case, directories[case.patient, case.relative_path.name])
            proposals.append((f"{case.patient}_{suffix}", case.relative_path / "_"))
    names = make_unique_names(proposals)
    files = [(case, name) for case, name in zip(cases, names, strict=True) if case.is_file and not case.patient]
    return names, notes + _infer_patients_from_names(files)


def _get_series_suffix(case: CaseCandidate, series_count: int) -> str:
    """Distinguish one of a patient's series from the others. Never by description, which may contain a name."""
    series = case.series
    name = case.relative_path.name
    if not series or (series_count == 1 and name not in ("", case.patient) and len(name) < 30):
        return name
    return "_".join(str(part) for part in (series.number or "series", series.part) if part)


def _get_specific_parts(directory: PurePath) -> list[str]:
    return [part for part in directory.parts if not words.is_generic(part)]


def _infer_patients_from_directories(cases: Sequence[CaseCandidate], root: PurePath) -> list[str]:
    """Use the outermost directory that differs between scans: too broad a group never splits a patient."""
    directories = [_get_specific_parts(case.relative_path) for case in cases]
    prefix = os.path.commonprefix(directories)  # noqa: RUF071 (these are lists of names, not strings)
    inferred_patients = []
    for case, parts in zip(cases, directories, strict=True):
        if _PLACEHOLDER_ID.fullmatch(case.patient.strip()):
            case.patient = [*parts[len(prefix) :], *reversed([*_get_specific_parts(root), *prefix]), "patient"][0]
            inferred_patients.append(case.patient)
    examples = format_list(list(dict.fromkeys(inferred_patients)), 3)
    return [f"Scans without a PatientID were assigned a patient by directory: {examples}."] if inferred_patients else []


def _infer_patients_from_names(files: Sequence[tuple[CaseCandidate, str]]) -> list[str]:
    if not files:
        return []
    directories = [_get_specific_parts(case.relative_path.parent) for case, _ in files]
    depth = len(os.path.commonprefix(directories))  # noqa: RUF071
    top_directories = [parts[depth] if len(parts) > depth else "" for parts in directories]
    file_counts = Counter(filter(None, top_directories))
    by_directory = (
        len(file_counts) > 1
        and max(file_counts.values()) <= _MAX_FILES_PER_PATIENT
        and (len(file_counts) > 4 or all(re.search(r"\d", directory) for directory in file_counts))
    )
    for (case, name), directory in zip(files, top_directories, strict=True):
        match = next(filter(None, (pattern.fullmatch(name) for pattern in _PATIENT_PATTERNS)), None)
        case.patient = directory if by_directory and directory else match[1] if match else name
    names_by_patient = defaultdict(list)
    for case, name in files:
        names_by_patient[case.patient].append(name)
    groups = (f"{format_list(names, 3)} are {patient}" for patient, names in names_by_patient.items() if len(names) > 1)
    example = next(groups, "")
    if not example:
        assumption = "Each file was taken as a patient of its own"
    elif by_directory:
        assumption = f"Each directory was taken as one patient ({example})"
    else:
        assumption = f"Files that differ only in side, phase or session were taken as one patient ({example})"
    return [f"{assumption}. If that is wrong, name the patients in a cases.csv."]
