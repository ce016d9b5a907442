"""Checks for problems that would invalidate training on a data set, or its scores."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from data_prep.annotations.label_checks import (
    check_stripes,
    find_inverted_masks,
    find_outlier_classes,
    measure_border_fraction,
)
from data_prep.annotations.mask import Mask
from data_prep.annotations.mask_files import read_mask_file, read_mask_scan
from data_prep.dataset import PreparedCase, PreparedDataset, compute_checksum, load_dataset
from data_prep.dataset.statistics import compute_digest
from data_prep.errors import InputError
from data_prep.readers import read_file
from data_prep.utils.filenames import format_count, format_list


class _CaseContents(NamedTuple):
    digest: str
    labels: list[int]
    border_fraction: float
    has_spacing: bool


def check_dataset(path: Path, *, thorough: bool = False) -> list[str]:
    """Return the problems of the prepared data set in ``path``, or an empty list.

    Only cases whose files have changed since ``convert`` are decoded, or all of them if ``thorough``.
    """
    dataset = load_dataset(path)
    problems = []
    if unlabelled_names := [case.name for case in dataset.cases if not case.labelled]:
        problems.append(
            f"No label for {format_count(len(unlabelled_names), 'image')}: {format_list(unlabelled_names)}. "
            "Add the labels to the source, or list them in a cases.csv, and convert again."
        )
    cases_by_digest, cases_by_patient = defaultdict(list), defaultdict(list)
    training_labels, contents = set(), {}
    for case in dataset.cases:
        cases_by_patient[case.patient].append(case)
        try:
            contents[case.name] = _read_contents(case, dataset, thorough)
        except InputError as error:
            problems.append(str(error))
            continue
        cases_by_digest[contents[case.name].digest].append(case)
        if case.split != "test":
            training_labels.update(contents[case.name].labels)
    for patient, cases in cases_by_patient.items():
        if len({case.split for case in cases}) > 1:
            problems.append(f"Patient {patient} is in more than one split: {_format_cases(cases)}. Use only one.")
    problems += [
        f"The same image appears {len(cases)} times: {_format_cases(cases)}. Remove the duplicates from the source."
        for cases in cases_by_digest.values()
        if len(cases) > 1
    ]
    non_empty = {name: content for name, content in contents.items() if content.labels}
    problems += find_outlier_classes({name: content.labels for name, content in non_empty.items()}, dataset.classes)
    problems += find_inverted_masks({name: content.border_fraction for name, content in non_empty.items()})
    if 0 < len(unscaled := [name for name, content in contents.items() if not content.has_spacing]) < len(contents):
        problems.append(
            f"No voxel spacing is recorded for {format_list(unscaled)}, so they cannot be resampled like the others. "
            "Export them with their spacing."
        )
    if not problems and not training_labels and any(case.split != "test" for case in dataset.cases):
        problems.append("Every mask outside the test split is empty, so there is nothing to learn. Check the labels.")
    return problems


def _format_cases(cases: list[PreparedCase]) -> str:
    return format_list([f"{case.name} ({case.split})" for case in cases])


def describe_empty_masks(dataset: PreparedDataset) -> list[str]:
    """Return one note that lists the cases with an empty mask, or an empty list."""
    names = []
    for case in dataset.cases:
        with suppress(InputError, OSError):  # `check_dataset` reports a file that is missing or corrupt.
            if case.labelled and not (
                read_mask_scan(case.label).array.any() if _is_edited(case) else case.checks["labels"]
            ):
                names.append(case.name)
    return [f"{format_count(len(names), 'empty mask')}, used as negative: {', '.join(names)}."] if names else []


def _is_edited(case: PreparedCase) -> bool:
    return case.labelled and compute_checksum(case.label) != case.checks["label_checksum"]


def _read_contents(case: PreparedCase, dataset: PreparedDataset, thorough: bool) -> _CaseContents:
    for path in (case.image, case.label) if case.labelled else (case.image,):
        if not path.is_file():
            raise InputError(f"{path} is missing. Convert again to restore it.")
    is_unchanged = case.image.stat().st_size == case.checks["image_bytes"] and not _is_edited(case)
    if is_unchanged and not thorough and "border_fraction" in case.checks:  # Earlier releases did not record it.
        return _CaseContents(*(case.checks[key] for key in _CaseContents._fields))
    scan = read_file(case.image, dataset.modality)
    if not case.labelled:
        return _CaseContents(compute_digest(scan), [], 0.0, scan.spacing is not None)
    mask = read_mask_file(case.label, scan)
    if len(dataset.label_names) == 1:
        mask = Mask(mask.to_labels())
    if invalid_classes := [
        str(label_class)
        for label_class in mask.classes
        if label_class.value not in dataset.label_names or label_class.is_identified_by_color
    ]:
        raise InputError(
            f"{case.label} contains values that are not labels of the data set: {format_list(invalid_classes)}. "
            "Correct it, or delete it and convert again to restore the source's label."
        )
    check_stripes(mask.array, mask.classes, scan, case.label)
    return _CaseContents(
        compute_digest(scan), mask.values, measure_border_fraction(mask.array), scan.spacing is not None
    )
