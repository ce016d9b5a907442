"""Selecting an image's label among its candidate mask files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath

from data_prep.annotations.mask_files import read_slice_masks, read_structure_files
from data_prep.discovery import words
from data_prep.discovery.candidates import CaseCandidate, LabelSource
from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.utils.filenames import format_list, get_stem, is_segmentation

_SEPARATORS = "_-. "
# More masks than this, all named differently, are named after their cases and not after structures.
_MAX_UNIQUE_NAME_COUNT = 3


@dataclass(frozen=True)
class LabelCandidate:
    """A file that may be an image's label.

    Attributes:
        directory: The directories of its path that the image's path lacks. ``--labels`` selects by them.
        suffix: The part of its name that the image's name lacks. ``--label-suffix`` selects by it.
    """

    path: Path
    directory: str
    suffix: str

    @property
    def convention(self) -> tuple[str, str]:
        return self.directory, self.suffix.casefold()


def assign_labels(
    cases: Sequence[CaseCandidate],
    candidates: Mapping[Path | CaseCandidate, list[LabelCandidate]],
    options: Options,
    listed_labels: set[Path],
) -> None:
    """Assign each case its label, or reject it if that is ambiguous. ``listed_labels`` are a table's label files."""
    masks = {case: candidates.get(case.files[0] if case.is_file else case, []) for case in cases if not case.rejection}
    slice_masks = {
        case: [_filter_named_masks(candidates.get(path, [])) for path in case.files]
        for case in masks
        if not case.is_file
    }
    for case in list(masks):
        try:
            case.label = select_structure_files(masks[case], options)
        except InputError as error:
            case.rejection = str(error)
        if case.label or case.rejection:
            del masks[case]
    groups = [*masks.values(), *(group for groups in slice_masks.values() for group in groups)]
    conflicts = [candidate for group in groups if len(group) > 1 for candidate in group]
    if not conflicts and options.label_suffix is None:
        conflicts = _find_mixed_structures({case: group[0] for case, group in masks.items() if group}, listed_labels)
    conventions = {candidate.convention: candidate for candidate in conflicts}
    for case, group in masks.items():
        matches = [*group, *(candidate for group in slice_masks.get(case, ()) for candidate in group)]
        # An image with only one of two conflicting conventions is rejected too, so that no data set mixes them.
        if any(candidate.convention in conventions for candidate in matches):
            case.rejection = _describe_choices(list(conventions.values()), matches)
        if group:
            case.label = LabelSource.from_file(group[0].path, options)
        elif matches:
            paths = [group[0].path if group else None for group in slice_masks[case]]
            case.label = build_slice_label(case, paths, options)


def _filter_named_masks(candidates: list[LabelCandidate]) -> list[LabelCandidate]:
    """For a slice, ``_mask`` is the label and anything else is derived from it."""
    return [candidate for candidate in candidates if words.contains_word(candidate.suffix, words.LABEL)] or candidates


def select_structure_files(candidates: Sequence[LabelCandidate], options: Options) -> LabelSource | None:
    """Merge the files that are named after the ``--structure`` options. None if no file is."""
    if len(candidates) == 1 and is_segmentation(candidates[0].path):  # Its segments have names of their own.
        return None
    files: dict[str, list[Path]] = {}
    for label, aliases in options.parse_aliases().items():
        files[label] = []
        for key in dict.fromkeys(filter(None, map(_normalise_name, aliases))):
            matches = [
                candidate
                for candidate in candidates
                if key in map(_normalise_name, (candidate.suffix, *PurePath(candidate.directory).parts))
            ]
            if len(matches) > 1:
                raise InputError(_describe_choices(matches, matches))
            files[label] += [candidate.path for candidate in matches]
    if not (paths := [path for paths in files.values() for path in paths]):
        return None
    if missing := [label for label, paths in files.items() if not paths]:
        raise InputError(
            f"There is {paths[0]}, but no mask file for --structure {', '.join(missing)}. The case has: "
            f"{format_list([candidate.path.name for candidate in candidates], 12)}. "
            "Add the file, even an empty mask, or its spelling with --structure NAME=ALIAS."
        )
    return LabelSource(paths, partial(read_structure_files, files), options.parse_aliases())


def _normalise_name(name: str) -> str:
    return "".join(words.extract_identity(name))


def _find_mixed_structures(
    candidates: Mapping[CaseCandidate, LabelCandidate], listed_labels: set[Path]
) -> list[LabelCandidate]:
    """Return the candidates if their names are different structures: liver in one case, spleen in another."""
    names = {}
    for case, candidate in candidates.items():
        image_words = words.extract_identity(*case.relative_path.parts, case.patient)
        name = [
            word for word in words.extract_identity(candidate.suffix) if word not in image_words and not word.isdigit()
        ]
        if name and not is_segmentation(candidate.path) and candidate.path not in listed_labels:
            names[candidate] = "".join(name)
    name_count = len(set(names.values()))
    return [] if name_count < 2 or name_count == len(names) > _MAX_UNIQUE_NAME_COUNT else list(names)


def has_suffix(path: Path, suffix: str, expected: str) -> bool:
    """Whether ``expected`` matches ``suffix``, spelled as ``_mask``, ``mask`` or ``_mask.png``."""
    spellings = (suffix, suffix + path.name[len(get_stem(path)) :])
    return str(expected).strip(_SEPARATORS).casefold() in (text.strip(_SEPARATORS).casefold() for text in spellings)


def build_slice_label(case: CaseCandidate, masks: Sequence[Path | None], options: Options) -> LabelSource:
    structures = options.parse_aliases() or None
    read_mask = partial(read_slice_masks, case.files, masks, case.series, structures=structures)
    return LabelSource([path for path in masks if path], read_mask, structures)


def _describe_choices(conflicts: list[LabelCandidate], matches: list[LabelCandidate]) -> str:
    directories = sorted({candidate.directory or "." for candidate in conflicts})
    suffixes = sorted({candidate.suffix or '""' for candidate in conflicts})
    if len(directories) > 1:
        choices = format_list(directories, 12)
        return f"More than one directory could hold the labels: {choices}. Choose one with --labels FOLDER."
    if len(suffixes) > 1:
        return (
            f"Several masks match, with the suffixes {format_list(suffixes, 12)}. Choose one with --label-suffix, "
            "or, if each file is a structure, give --structure NAME for each label."
        )
    endings = sorted({candidate.suffix + candidate.path.name[len(get_stem(candidate.path)) :] for candidate in matches})
    remedy = "Remove one, or write a cases.csv"
    if len(endings) > 1:
        remedy = f"Choose with --label-suffix: {format_list(endings)}"
    return f"More than one mask matches: {format_list([str(candidate.path) for candidate in matches])}. {remedy}."
