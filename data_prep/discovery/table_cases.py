"""The case candidates that a ``cases.csv`` lists."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePath

from data_prep.discovery import words
from data_prep.discovery.candidates import (
    PREDICTION_REASON,
    CaseCandidate,
    ClassifiedFiles,
    LabelSource,
    classify_files,
    filter_series,
)
from data_prep.discovery.choices import LabelCandidate, build_slice_label, has_suffix, select_structure_files
from data_prep.discovery.files import FileIndex
from data_prep.discovery.pairing import Pairing, split_suffixes
from data_prep.discovery.stacks import build_stack
from data_prep.discovery.table import Row, locate_path, read_table
from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.utils.filenames import format_list, get_stem, is_raster_image, is_segmentation, is_volume


def read_candidates(table: Path, index: FileIndex, options: Options, *, labelled: bool) -> list[CaseCandidate]:
    rows = read_table(table)
    if labelled:
        has_directories = any(row.label and (locate_path(row.label, table.parent) or table).is_dir() for row in rows)
        unused_options = ["labels"] if has_directories else ["labels", "label_suffix"]
        options.reject_options(unused_options, f"{index.format_path(table)} names its own label files")
    cases = []
    for row in rows:
        try:
            row_cases = _find_row_images(require_path(table, row, row.image), table, index, options)
            if labelled and row.label:
                row_cases = attach_label(row_cases, require_path(table, row, row.label), table, index, options)
        except InputError as error:
            path = PurePath(row.image.replace("\\", "/"))
            row_cases = [CaseCandidate("volume", [table.parent / path], PurePath(path.name), rejection=str(error))]
        for case in row_cases:
            case.patient = row.patient or case.patient
            case.split, case.modality = row.split, case.modality or row.modality
            if case.series and row.modality not in (None, case.series.modality):
                case.rejection = (
                    f"{table}, line {row.line} has {row.modality}, but its DICOM is {case.series.modality}."
                )
        cases += row_cases
    return cases


def require_path(table: Path, row: Row, text: str) -> Path:
    if path := locate_path(text, table.parent):
        return path
    raise InputError(f"{table}, line {row.line}: {text} does not exist. Paths are relative to the table's directory.")


def _classify_path(path: Path, table: Path, index: FileIndex) -> ClassifiedFiles:
    relative_path = PurePath(os.path.relpath(path, table.parent))
    zip_stem = path.stem if path.suffix.lower() == ".zip" else ""
    prefix = relative_path if path.is_dir() else relative_path.parent / zip_stem
    return classify_files(index.add_source(path, prefix), index)


def _find_row_images(path: Path, table: Path, index: FileIndex, options: Options) -> list[CaseCandidate]:
    contents = _classify_path(path, table, index)
    if contents.non_dicom_files == [path]:
        if is_segmentation(path):
            raise InputError(f"{path} is a segmentation, not an image. Check the image column.")
        is_channel = path.parent.name in ("imagesTr", "imagesTs") and get_stem(path).endswith("_0000")
        return [replace(CaseCandidate.from_file(path, index), is_known_image=True, has_channel_number=is_channel)]
    if contents.photos and not contents.series:
        return contents.photos
    if contents.series:
        cases = filter_series(contents.series, options, index)
        for annotation in contents.annotations:
            if annotation.is_prediction:
                index.skip_file(annotation.path, PREDICTION_REASON)
        annotations = [file for file in contents.annotations if not file.is_prediction]
        for case in cases:
            case.annotations = [file for file in annotations if case.series and file.references_series(case.series)]
        return cases
    image_files = [file for file in Pairing(index, contents.non_dicom_files).images if is_raster_image(file)]
    if len(image_files) < 2:
        raise InputError(f"{path} is not an image file, DICOM series or directory of slices. Check the image column.")
    return [build_stack(image_files, index.relative_paths[image_files[0]].parent)]


def attach_label(
    cases: list[CaseCandidate], path: Path, table: Path, index: FileIndex, options: Options
) -> list[CaseCandidate]:
    """Attach the label at ``path``. Of several series in one directory, return those that it belongs to."""
    if not cases or all(case.rejection for case in cases):
        return cases
    skipped_count = len(index.skipped_files)
    parsed = [file for case in cases for file in case.annotations if file.path == path]
    contents = ClassifiedFiles(annotations=parsed[:1]) if parsed else _classify_path(path, table, index)
    del index.skipped_files[skipped_count:]  # The label's directory may be the image's, which is already reported.
    files = [file for file in contents.annotations if not file.is_prediction] or contents.annotations
    for case in cases:
        case.label, case.annotations = (
            None,
            [file for file in files if case.series and file.references_series(case.series)],
        )
    if not any(case.annotations for case in cases):  # The row pairs it with a sibling of the series it was drawn on.
        for case in cases:
            case.annotations = [file for file in files if case.series and file.shares_frame_of_reference(case.series)]
    if annotated := [case for case in cases if case.annotations]:
        return annotated
    if contents.annotations:
        raise InputError(f"{path} was not drawn on the DICOM series in {cases[0].path}. Check the label column.")
    masks = [file for file in contents.non_dicom_files if file not in cases[0].files]
    candidates = [LabelCandidate(file, "", get_stem(file)) for file in masks]
    label = None if path.is_file() else select_structure_files(candidates, options)
    if label or (len(masks) == 1 and (path.is_file() or is_volume(masks[0]))):
        if len(cases) > 1:
            raise InputError(f"{cases[0].path} holds {len(cases)} series for the label {path}. Choose with --series.")
        cases[0].label = label or LabelSource.from_file(masks[0], options)
        return cases
    for case in cases:
        if not case.is_file and any(slice_masks := _match_slice_masks(case, masks, options)):
            case.label = build_slice_label(case, slice_masks, options)
    if labelled_cases := [case for case in cases if case.label]:
        return labelled_cases
    if len(volumes := [file.name for file in masks if is_volume(file)]) > 1:
        raise InputError(
            f"{path} holds several masks: {format_list(volumes, 12)}. Give --structure NAME for each label."
        )
    reason = f"{path} is not a mask, RTSTRUCT, SEG or directory of slice masks. Check the label column."
    raise InputError(next((case.rejection for case in contents.series if case.rejection), reason))


def _match_slice_masks(case: CaseCandidate, image_files: list[Path], options: Options) -> list[Path | None]:
    masks_by_stem = defaultdict(list)
    for path in set(filter(is_raster_image, image_files)).difference(case.files):
        for name, suffix in split_suffixes(get_stem(path)):
            if options.label_suffix is not None:
                is_match = has_suffix(path, suffix, options.label_suffix)
            else:
                is_match = not suffix or words.contains_word(suffix, words.LABEL)
            if is_match:
                masks_by_stem[name.casefold()].append(path)
    masks = [masks_by_stem[get_stem(path).casefold()] for path in case.files]
    if conflicts := next((paths for paths in masks if len(paths) > 1), None):
        raise InputError(f"Both {conflicts[0]} and {conflicts[1]} match one slice. Choose with --label-suffix.")
    return [paths[0] if paths else None for paths in masks]
