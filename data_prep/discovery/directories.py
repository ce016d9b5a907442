"""Discovery of case candidates in a file, a directory tree or a zip."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from data_prep.case import SkippedFile
from data_prep.discovery import words
from data_prep.discovery.candidates import PREDICTION_REASON, CaseCandidate, classify_files, filter_series
from data_prep.discovery.choices import assign_labels
from data_prep.discovery.decathlon import reject_multichannel_cases
from data_prep.discovery.files import FileIndex
from data_prep.discovery.mask_detection import describe_mask
from data_prep.discovery.pairing import Pairing
from data_prep.discovery.stacks import group_images
from data_prep.discovery.unsupported import detect_unsupported_format
from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.utils.filenames import get_natural_sort_key, get_stem, is_volume
from data_prep.utils.storage import OUTPUT_MARKER

if TYPE_CHECKING:
    from data_prep.dicom.labels import LabelObject


def find_candidates(
    source: Path,
    index: FileIndex,
    options: Options,
    *,
    labelled: bool,
    listed_images: Collection[Path] = (),
    listed_labels: Collection[Path] = (),
) -> list[CaseCandidate]:
    """Find the images, and their labels if ``labelled``. The listed files are those that a table names."""
    selected_labels = _find_selected_labels(source, index, options) if labelled else set()
    contents = classify_files(list(index.relative_paths), index)
    series = filter_series(contents.series, options, index)
    photos = {case.path: case for case in contents.photos}
    known_labels = {*listed_labels, *(selected_labels if len(selected_labels) < len(index.relative_paths) else ())}
    # The masks of series that were not selected must still be recognised as masks.
    files = [*contents.non_dicom_files, *photos]
    pairing = Pairing(index, files, contents.series, known_labels, {*listed_images, *photos})
    images = _filter_viewer_images([path for path in pairing.images if path not in photos], contents.series, index)
    cases = [*series, *contents.photos, *filter_series(group_images(images, index, options), options, index)]
    # Dropping such a file would lose a case silently. Where labels are used, an unpaired one is an error below.
    for path in () if labelled else _filter_viewer_images(sorted(pairing.unconfirmed), contents.series, index):
        cases.append(case := CaseCandidate.from_file(path, index))
        case.rejection = describe_mask(path) if pairing.has_mask_content(path) else ""
    cases = reject_multichannel_cases(sorted(cases, key=lambda case: get_natural_sort_key(case.relative_path)), index)
    for case in cases:
        case.split = words.infer_split(case.relative_path.parent if case.is_file else case.relative_path)
    if not labelled:
        masks = [candidate.path for group in pairing.candidates.values() for candidate in group]
        labels = [*masks, *pairing.orphans, *(annotation.path for annotation in contents.annotations)]
        reported_paths = {*map(str, pairing.unconfirmed), *(entry.source for entry in index.skipped_files)}
        index.skipped_files += [SkippedFile(str(path), "a label") for path in labels if str(path) not in reported_paths]
        return cases

    def is_selected(path: Path) -> bool:
        suffix = str(options.label_suffix or "").casefold()
        has_suffix = get_stem(path).casefold().endswith(suffix) or path.name.casefold().endswith(suffix)
        return has_suffix and (path in selected_labels or not options.labels)

    _attach_annotations(cases, [file for file in contents.annotations if is_selected(file.path)], index, options)
    candidates = pairing.filter_candidates(selected_labels, options)
    assign_labels([case for case in cases if not case.annotations], candidates, options, set(listed_labels))
    annotation_directories = {annotation.path.parent for case in cases for annotation in case.annotations}
    for path in filter(is_selected, pairing.orphans):
        if path.parent in annotation_directories and not options.labels:  # The same annotation, exported twice.
            index.skip_file(path, "a mask beside the RTSTRUCT or SEG that is used")
        else:
            index.unused_annotations[path] = (
                "a label that matches no image, or more than one. "
                "Add its image, name its directory with --labels, pair them in a cases.csv, or remove it."
            )
    has_labels = any(case.has_label for case in cases)
    # With --structure or a table of labels, the user has selected other labels over these.
    if options.labels or not ((options.structures or listed_labels) and has_labels):
        image_stems = {case.stem.casefold() for case in cases}
        for path in filter(is_selected, index.relative_paths):
            if name := detect_unsupported_format(path, index.relative_paths[path], image_stems):
                index.unused_annotations[path] = (
                    f"an annotation in {name} format, which cannot be read. Export it as PNG, NIfTI or NRRD masks, "
                    "choose other labels with --labels or --label-suffix, or give --labels none."
                )
    return cases


def _find_selected_labels(source: Path, index: FileIndex, options: Options) -> set[Path]:
    """The files that ``--labels`` selects: by a path in ``source``, by directory names at any depth, or by any path."""
    if not options.labels:
        return set()
    label_path = Path(options.labels)
    # A directory for each case may lie between the names, as in labels/CASE/reader1.
    for separator in ("/", "/(.+/)?") if not label_path.exists() else ("/",):
        pattern = re.compile(f"(^|/){separator.join(map(re.escape, label_path.parts))}(/|$)", re.IGNORECASE)
        paths = index.relative_paths.items()
        if matches := {file for file, path in paths if not label_path.parts or pattern.search(path.as_posix())}:
            return matches
    if not label_path.exists():
        raise InputError(f"--labels {label_path} is neither in {source} nor a path that exists. Check its spelling.")
    resolved = label_path.resolve()
    if any((directory / OUTPUT_MARKER).exists() for directory in (resolved, resolved.parent)):
        raise InputError(f"--labels {label_path} holds a model's predictions. Copy the reviewed masks elsewhere.")
    if resolved.is_relative_to(source.resolve()):
        label_directory = source / resolved.relative_to(source.resolve())
        return {path for path in index.relative_paths if path.is_relative_to(label_directory)}
    return set(index.add_source(label_path, PurePath("labels")))


def _filter_viewer_images(images: list[Path], series: Sequence[CaseCandidate], index: FileIndex) -> list[Path]:
    """Skip 2D images among DICOM files: they are screenshots, thumbnails or a viewer's logos."""
    directories = {case.relative_path for case in series}
    dicomdir_roots = {path.parent for path in index.relative_paths.values() if path.name.upper() == "DICOMDIR"}
    retained = []
    for file in images:
        path = index.relative_paths[file]
        if not is_volume(file) and (path.parent in directories or dicomdir_roots.intersection(path.parents)):
            index.skip_file(file, "a 2D image among DICOM files")
        else:
            retained.append(file)
    return retained


def _attach_annotations(
    cases: Sequence[CaseCandidate], annotations: Sequence[LabelObject], index: FileIndex, options: Options
) -> None:
    is_explicit = bool(options.labels) or options.label_suffix is not None
    excluded = [case.series for case in index.excluded if case.series]
    for annotation in annotations:
        if annotation.is_prediction and not is_explicit:
            index.skip_file(annotation.path, PREDICTION_REASON)
            continue
        referenced_cases = [case for case in cases if case.series and annotation.references_series(case.series)]
        for case in referenced_cases:
            case.annotations.append(annotation)
        if referenced_cases:
            continue
        if options.series or any(map(annotation.references_series, excluded)):
            index.skip_file(annotation.path, f"{annotation.kind.upper()} of a series that the options exclude")
        else:
            index.unused_annotations[annotation.path] = (
                f"{annotation.kind.upper()} that was drawn on no usable series here. "
                "Add its series, pair the two in a cases.csv, or remove it."
            )
