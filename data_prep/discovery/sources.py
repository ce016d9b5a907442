"""The entry point of discovery: find the cases in any supported source.

Example:
    >>> result = find_cases(Path("exports"), Options(structures=("GTV",)), labelled=True)
    >>> scan = result.cases[0].read()
    >>> mask = result.cases[0].read_label(scan)
"""

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path, PurePath
from typing import Literal

from data_prep.annotations.orientation import read_with_orientation
from data_prep.case import Case, DiscoveryResult, RejectedCase, SkippedFile, group_messages
from data_prep.dataset import is_dataset, load_dataset
from data_prep.discovery.archives import remove_stale_extractions
from data_prep.discovery.candidates import CONTOUR_REASON, PREDICTION_REASON, CaseCandidate, LabelSource
from data_prep.discovery.decathlon import find_channel_numbers, read_description
from data_prep.discovery.directories import find_candidates
from data_prep.discovery.directory_table import find_table
from data_prep.discovery.files import FileIndex
from data_prep.discovery.fingerprints import compute_fingerprint, find_data_files, hash_value
from data_prep.discovery.mask_detection import read_unless_mask
from data_prep.discovery.naming import assign_names
from data_prep.discovery.structures import choose_structures
from data_prep.discovery.table_cases import read_candidates
from data_prep.errors import InputError
from data_prep.io.modality import ModalityResolver
from data_prep.options import Options
from data_prep.readers import read_file, read_slices
from data_prep.utils.filenames import get_stem, is_volume
from data_prep.utils.storage import OUTPUT_MARKER


def find_cases(
    source: Path,
    options: Options = Options(),  # noqa: B008 (it is frozen)
    *,
    labelled: bool,
    headers_only: bool = False,
) -> DiscoveryResult:
    """Discover the cases in a file, a directory tree, a zip, a ``cases.csv`` or a prepared data set.

    Args:
        source: The path to search.
        options: The selection of series and labels.
        labelled: Whether to find labels too. If some scans have one, those without are rejected.
        headers_only: Extract from zips only what discovery needs. The cases must then not be read.

    Raises:
        InputError: If ``source`` does not exist or contains no scan.
    """
    source = Path(source)
    remove_stale_extractions()
    uses_splits, labelled = labelled, labelled and options.labels != "none"
    if not source.exists():
        raise InputError(f"{source} does not exist. Check the path.")
    if source.name == "dataset.json":
        source = source.parent
    if is_dataset(source):
        unused_options = [name for name in Options.SELECTION if (name, options.labels) != ("labels", "none")]
        options.reject_options([*unused_options, "test_share"], f"{source} is a prepared data set")
        result = _find_prepared_cases(source, labelled)
        if any(case.modality != options.modality for case in result.cases):
            options.reject_options(["modality"], f"{source} is a prepared data set of another modality")
        return result
    if source.is_dir() and (source / OUTPUT_MARKER).exists():
        raise InputError(f"{source} holds dualclaw's results, not scans. Give the directory of the scans.")
    if source.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f'{source} is a workbook. Save its sheet as "CSV UTF-8" and give that file.')
    index, result = FileIndex(headers_only=headers_only), DiscoveryResult()
    root = source.resolve() if source.is_dir() else source.resolve().parent
    if source.is_file() and source.suffix.lower() in (".csv", ".tsv", ".txt"):
        cases = read_candidates(source, index, options, labelled=labelled)
    else:
        index.add_source(source, PurePath())
        cases = _search_tree(source, index, result, options, labelled=labelled, uses_splits=uses_splits)
        if not source.is_dir() and not any(case.is_file for case in cases):
            root /= get_stem(source)
    if labelled:
        result.errors = _report_unused_annotations(cases, index)
        names = choose_structures(cases, options, result.notes) or dict(enumerate(options.parse_aliases(), start=1))
        result.label_names = names or result.label_names
        cases = _require_labels(cases, index, options)
    for path, reason in index.corrupt_archives:
        cases.append(CaseCandidate("volume", [path], PurePath(path.name), rejection=reason))
    skipped = dict.fromkeys(index.skipped_files)
    result.skipped_files = [SkippedFile(index.format_path(path), reason) for path, reason in skipped]
    if not cases:
        skipped_summary = "; ".join(group_messages(result.skipped_files)[:8])
        raise InputError(
            f"{source} holds no CT or MR series in DICOM, no NIfTI, NRRD or MHA file and no photo to use."
            + (f" Skipped: {skipped_summary}." if skipped_summary else " Check the path.")
        )
    _reject_unused_options(cases, options)
    case_names, notes = assign_names(cases, root)
    result.notes += notes
    resolver = ModalityResolver([case.path for case in cases if case.kind == "volume"], options.expect)
    for case, name in zip(cases, case_names, strict=True):
        if case.rejection:
            reason = index.format_path(case.rejection)
            result.refused.append(RejectedCase(name, index.format_path(case.path), reason, case.patient, case.split))
        else:
            result.cases.append(_build_case(case, name, index, options, resolver, labelled))
    return result


def _search_tree(
    source: Path, index: FileIndex, result: DiscoveryResult, options: Options, *, labelled: bool, uses_splits: bool
) -> list[CaseCandidate]:
    description = read_description(index, labelled=labelled)
    result.label_names, index.channels = description.label_names, find_channel_numbers(index, description)
    table = None
    with nullcontext() if uses_splits else suppress(InputError):  # Otherwise it only identifies masks.
        table = find_table(index)
    with_labels = labelled and not options.labels and options.label_suffix is None
    if table and uses_splits:
        table.require_images()
    images = table.find_files(table.images.values()) if table else set()
    labels = table.find_files(table.labels.values()) if table else set()
    cases = find_candidates(source, index, options, labelled=labelled, listed_images=images, listed_labels=labels)
    for case in cases:
        case.is_known_image |= case.path in images
        if case.kind == "volume" and not options.modality:
            case.modality = case.modality or description.modality
    # A "train" directory defines no split, unless a "test" or "val" directory has labels too.
    if all(case.split in (None, "train") for case in cases if case.has_label):
        for case in cases:
            case.split = None if case.split == "train" else case.split
    if not table or not uses_splits:
        return cases
    if with_labels and table.labels and not any(case.has_label or case.rejection for case in cases):
        result.notes.append(f"The cases were taken from {index.format_path(table.path)}.")
        index.skipped_files.clear()
        index.unused_annotations.clear()
        return read_candidates(table.path, index, options, labelled=True)
    table.apply_rows(cases, options, with_labels=with_labels)
    result.notes.append(
        f"The images that {index.format_path(table.path)} lists got their patient and split from it. "
        "To use its rows and nothing else, give that file as the source."
    )
    return cases


def _report_unused_annotations(cases: list[CaseCandidate], index: FileIndex) -> list[str]:
    """One error per cause. Raise if no label was found, since the result would look like an unlabelled data set."""
    used_files = [path for case in cases if case.label for path in case.label.files]
    used_files += [annotation.path for case in cases for annotation in case.annotations]
    used_paths = {path.resolve() for path in used_files} if index.unused_annotations else set()
    causes = index.unused_annotations.items()
    unused_files = [SkippedFile(str(path), cause) for path, cause in causes if path.resolve() not in used_paths]
    if not used_files:
        unused_files += [entry for entry in index.skipped_files if entry.reason in (PREDICTION_REASON, CONTOUR_REASON)]
    sources = {*map(str, used_files), *(entry.source for entry in unused_files)}
    index.skipped_files = [entry for entry in index.skipped_files if entry.source not in sources]
    index.skipped_files += [SkippedFile(entry.source, "an annotation that labels nothing") for entry in unused_files]
    errors = [index.format_path(line) for line in group_messages(unused_files)]
    if errors and not used_files and not any(case.rejection for case in cases):
        raise InputError("\n".join(["No image has a label. Give --labels none to convert only the images.", *errors]))
    return errors


def _reject_unused_options(cases: list[CaseCandidate], options: Options) -> None:
    if all(case.is_file and not case.rejection for case in cases):
        options.reject_options(["series"], "no DICOM series or directory of slices matches it")
    if all(case.kind == "photo" for case in cases):
        unused_options = ["window", "png"] if options.modality == "photo" else ["modality", "window", "png"]
        options.reject_options(unused_options, "the images are photos, not volumes")
    if not any(case.kind == "photo" and (case.label or case.rejection) for case in cases):
        options.reject_options(["mask_orientation"], "no photo has a mask")
    if any(case.split for case in cases):
        options.reject_options(["test_share"], "the source gives its own splits")


def _require_labels(cases: list[CaseCandidate], index: FileIndex, options: Options) -> list[CaseCandidate]:
    """Reject images without a label where labels are expected. Skip those that clearly need none."""
    labelled_cases = [case for case in cases if case.has_label]
    has_options = options.labels or options.structures or options.label_suffix is not None
    if not labelled_cases and not has_options:
        return cases
    annotated_patients = {case.patient or case.relative_path.parent for case in labelled_cases if case.annotations}
    only_volumes = bool(labelled_cases) and all(case.kind != "photo" for case in labelled_cases)
    test_has_labels = any(case.split == "test" for case in labelled_cases)
    hint = "Check --labels, --label-suffix and --structure" if has_options else "Add its label, or remove the image"
    retained = []
    for case in cases:
        if case.label or case.rejection:
            retained.append(case)
        elif case.kind == "photo" and only_volumes:
            index.skip_file(case.path, "a 2D image among labelled volumes")
        elif case.split == "test" and labelled_cases and not test_has_labels:
            index.skip_file(case.path, "a test image without a label")
        elif case.series and (case.patient or case.relative_path.parent) in annotated_patients:
            index.skip_file(case.path, "the patient's structures were drawn on another series")
        else:
            case.rejection = f"No label was found for {case.path}. {hint}."
            retained.append(case)
    return retained


def _build_case(
    case: CaseCandidate, name: str, index: FileIndex, options: Options, resolver: ModalityResolver, labelled: bool
) -> Case:
    modality: str | None
    if case.series:
        reader, modality = case.series.read, case.series.modality
    elif case.kind == "slices":
        reader, modality = partial(read_slices, case.files), "slices"
    else:
        modality = "photo" if case.kind == "photo" else case.modality or options.modality
        reader = partial(read_file, case.path, modality, resolver)
        if not case.is_known_image:
            reader = partial(read_unless_mask, reader, case.path)
    label = case.label if labelled else None
    if label and case.kind == "photo" and (orientation := options.mask_orientation):
        reader_with_orientation = partial(read_with_orientation, label.read, orientation)
        label = LabelSource(label.files, reader_with_orientation, (label.settings, orientation))
    label_files = list(label.files if label else ())
    files = [*case.files, *label_files]
    stamps = [index.get_stamp(path) for path in (*files, *(data for path in files for data in find_data_files(path)))]
    settings = case.series and case.series.part, label and label.settings, modality
    hashed_files, sampled_files = (label_files, case.files) if case.series else (files, [])
    return Case(
        name=name,
        source=index.format_path(case.path),
        patient=case.patient,
        split=case.split,
        series=case.series,
        modality=modality,
        fingerprinter=cache(partial(compute_fingerprint, index, hashed_files, sampled_files, settings, label_files)),
        legacy_fingerprint=hash_value((stamps, *settings)),
        reader=reader,
        label_source=index.format_path(label.files[0]) + (", ..." if label.files[1:] else "") if label else "",
        label_reader=label.read if label else None,
        archive_names=index.archive_names,
    )


def _find_prepared_cases(directory: Path, labelled: bool) -> DiscoveryResult:
    dataset, index = load_dataset(directory), FileIndex()
    result = DiscoveryResult(label_names=dataset.label_names, refused=list(dataset.rejected_cases) if labelled else [])
    for entry in dataset.cases:
        kind: Literal["volume", "photo"] = "volume" if is_volume(entry.image) else "photo"
        candidate = CaseCandidate(kind, [entry.image], PurePath(), patient=entry.patient)
        candidate.split, candidate.modality, candidate.is_known_image = entry.split, dataset.modality, True
        candidate.label = LabelSource.from_file(entry.label) if entry.labelled else None
        case = _build_case(candidate, entry.name, index, Options(), ModalityResolver(), labelled)
        result.cases.append(replace(case, reader=partial(entry.read_scan, dataset.modality)))
    return result
