"""Existing masks as cases, each paired with its scan."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data_prep.annotations.classes import LabelClass
from data_prep.annotations.mask import Mask, Structures
from data_prep.annotations.mask_files import read_mask_file, read_mask_with_grid
from data_prep.case import Case, DiscoveryResult, RejectedCase
from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.scan import Scan
from data_prep.utils.filenames import format_list, is_raster_image, is_volume
from pipeline.outputs.regions import has_name_suffix

if TYPE_CHECKING:
    from data_prep.dicom.labels import LabelObject


def is_dicom_mask(path: Path) -> bool:
    return not (is_volume(path) or is_raster_image(path))


def find_annotated_series(source: Path, files: Mapping[str, Path], options: Options) -> DiscoveryResult | None:
    """The cases that ``convert`` finds, if ``source`` holds DICOM series and its mask ``files`` are SEG or RTSTRUCT."""
    if source.is_dir() and all(map(is_dicom_mask, files.values())):
        scans = None
        with nullcontext() if options.series else suppress(InputError):  # SEG files need no series.
            scans = find_cases(source, replace(options, structures=()), labelled=False)
        if scans:
            return find_cases(source, options, labelled=True)
    return None


def pair_masks(
    files: Mapping[str, Path], scans: DiscoveryResult | None, structures: Structures | None
) -> tuple[DiscoveryResult, list[tuple[LabelClass, ...]]]:
    """A case for each of ``files``, whose label is the mask; and the classes of each mask that can be read.

    Without ``scans``, a case's scan is black.
    """
    result, mask_classes = DiscoveryResult(), []
    for name, path in files.items():
        try:
            scan_case = _find_scan(name, path, scans, is_only_mask=len(files) == 1) if scans else None
        except InputError as error:
            result.refused.append(RejectedCase(name, str(path), str(error)))
            continue
        grid = None
        with suppress(Exception):  # Reading the case reports the error, and refuses only that case.
            if is_dicom_mask(path):
                names = structures or _open_annotation(path).names
                mask_classes.append(tuple(LabelClass(*entry) for entry in enumerate(names, 1)))
            else:
                mask, grid = read_mask_with_grid(path, structures=structures)
                grid = _create_black_scan(grid)
                mask_classes.append(mask.classes)
        case = Case(
            name=name,
            source=str(path),
            patient=scan_case.patient if scan_case else name,
            fingerprinter=str,  # Every mask is remeasured, so nothing is cached.
            reader=scan_case.read if scan_case else partial(_read_black_scan, path, grid, structures),
            label_reader=partial(_read_mask, path, scan_case, structures),
        )
        result.cases.append(case)
    return result, mask_classes


def _find_scan(name: str, path: Path, scans: DiscoveryResult, *, is_only_mask: bool) -> Case:
    candidates = scans.cases
    if is_dicom_mask(path) and any(case.series for case in candidates):
        candidates = _find_referenced_series(path, candidates)
        if len(candidates) == 1:
            return candidates[0]
        candidates = candidates or [case for case in scans.cases if case.series is None]
    matches = [case for case in candidates if case.name == name]
    if not matches and (reasons := [refusal.reason for refusal in scans.refused if refusal.name == name]):
        raise InputError(reasons[0])
    matches = matches or [case for case in candidates if has_name_suffix(name, case.name)]
    matches = matches or (candidates if is_only_mask else [])
    if len(matches) == 1:
        return matches[0]
    if is_dicom_mask(path) and (names := [case.name for case in candidates if case.series]):
        raise InputError(f"{path} was drawn on several series: {format_list(names)}. Choose one with --series.")
    remedy = "Give --scans the series that it was drawn on" if is_dicom_mask(path) else "Name the mask after its case"
    raise InputError(f"No single scan belongs to {path}. {remedy}.")


def _open_annotation(path: Path) -> LabelObject:
    from data_prep.dicom.headers import read_header
    from data_prep.dicom.labels import LabelObject

    header = read_header(path)
    assert header is not None  # find_masks has read it.
    return LabelObject(header)


def _find_referenced_series(path: Path, cases: list[Case]) -> list[Case]:
    annotation = _open_annotation(path)
    related = [case for case in cases if case.series and annotation.shares_frame_of_reference(case.series)]
    return [case for case in related if case.series and annotation.references_series(case.series)] or related


def _read_black_scan(path: Path, grid: Scan | None, structures: Structures | None) -> Scan:
    """A black scan on the mask's grid. Passing ``grid`` avoids decoding the file again."""
    if is_dicom_mask(path):
        from data_prep.annotations.dicom_files import read_annotation_grid

        grid = read_annotation_grid(path)
    return _create_black_scan(grid or read_mask_with_grid(path, structures=structures)[1])


def _create_black_scan(grid: Scan) -> Scan:
    zeros = np.broadcast_to(np.uint8(0), (*grid.shape, 3) if grid.spatial_dims == 2 else grid.shape)
    # As MR, a volume keeps its millimetres, and its zeros are not interpreted as Hounsfield units.
    return replace(grid, array=zeros, modality="mr" if grid.modality == "ct" else grid.modality)


def _read_mask(path: Path, scan_case: Case | None, structures: Structures | None, scan: Scan) -> Mask:
    if not is_dicom_mask(path):
        return read_mask_file(path, scan, structures=structures)
    from data_prep.annotations.dicom_files import read_annotation

    return read_annotation(path, (scan_case and scan_case.series) or scan, structures=structures)
