"""Selecting the labels among the structures of RTSTRUCT and SEG files."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from data_prep.annotations.mask import Mask
from data_prep.discovery.candidates import CaseCandidate, LabelSource
from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.utils.filenames import format_list

if TYPE_CHECKING:
    from data_prep.dicom.contents import Structure
    from data_prep.dicom.series import Series

_BODY = re.compile(r"(body|external|skin|patient|outline|outer)([\W_]*(contour|outline|surface|\d+))?", re.IGNORECASE)


def choose_structures(cases: Sequence[CaseCandidate], options: Options, notes: list[str]) -> dict[int, str]:
    """Assign a label to each annotated case, or reject it. Return the names of the label values.

    A case whose annotations have the selected structures only for other series loses those annotations. Aliases that
    match no structure are reported in ``notes``.

    Raises:
        InputError: If none of the names of an entry of ``options.structures`` matches a structure.
    """
    annotated = [case for case in cases if case.annotations and not case.rejection]
    if not annotated:
        return {}
    from data_prep.dicom.labels import filter_by_name  # Sources without DICOM never import pydicom.

    # A mask file or a rejected series may contain the name.
    if not any(case.rejection or (case.label and not case.annotations) for case in cases):
        notes += _check_aliases(annotated, options.parse_aliases())
    aliases = options.parse_aliases() or _infer_default_aliases(annotated)
    if not aliases:
        reason = _list_structures(annotated)
        for case in annotated:
            case.rejection = reason
        return {}
    names = [name for spellings in aliases.values() for name in spellings]
    owners = _assign_series(annotated)
    for case in annotated:
        structures = [structure for annotation in case.annotations for structure in annotation.structures]
        assigned = [structure for structure in structures if case in owners[structure]]
        selected = filter_by_name(assigned, names)
        is_elsewhere = any(owners[structure] for structure in filter_by_name(structures, names))
        if not assigned or (not selected and is_elsewhere):
            case.annotations = []
        elif ambiguous := next((structure for structure in selected if len(owners[structure]) > 1), None):
            case.rejection = _describe_ambiguity(ambiguous, owners[ambiguous])
        elif case.series:
            try:
                case.label = _build_label(case.series, assigned, aliases, is_requested=bool(options.structures))
            except InputError as error:
                case.rejection = str(error)
    return dict(enumerate(aliases, start=1))


def _check_aliases(cases: Sequence[CaseCandidate], aliases: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a note for each label that has unused aliases."""
    names = {structure.name.casefold() for case in cases for file in case.annotations for structure in file.structures}
    notes = []
    for label, spellings in aliases.items():
        # In NAME=ALIAS, NAME may be only the name of the label.
        unmatched = [name for name in spellings[1:] or [label] if name.casefold() not in names]
        if names.isdisjoint(map(str.casefold, spellings)):
            reason = _list_structures(cases)
            raise InputError(f"--structure {format_list(unmatched)} matches no structure in any file. {reason}")
        if unmatched:
            notes.append(f"Of the aliases of --structure {label}, no file has {format_list(unmatched)}.")
    return notes


def _assign_series(cases: Sequence[CaseCandidate]) -> dict[Structure, list[CaseCandidate]]:
    """The cases that match each structure best: by UIDs, then by patient ID, then by the nearest directory."""
    ranks: dict[Structure, dict[CaseCandidate, tuple[int, bool, int]]] = defaultdict(dict)
    for case in cases:
        for annotation in case.annotations:
            if case.series:
                is_same_patient = annotation.patient_id == case.series.patient_id
                shared_depth = len({*annotation.path.parents} & {*case.files[0].parents})
                for structure, match in annotation.match_structures(case.series).items():
                    ranks[structure][case] = (match, is_same_patient, shared_depth)
    owners = defaultdict(list)
    for structure, candidates in ranks.items():
        best_rank = max(candidates.values())
        owners[structure] = [case for case, rank in candidates.items() if rank == best_rank]
    return owners


def _describe_ambiguity(structure: Structure, cases: Sequence[CaseCandidate]) -> str:
    choices = format_list([f"series {case.series.number} in {case.path}" for case in cases if case.series])
    return (
        f"{structure} does not record which series it was drawn on: it fits {choices}. "
        "Choose with --series, or pair the two in a cases.csv."
    )


def _infer_default_aliases(cases: Sequence[CaseCandidate]) -> dict[str, list[str]]:
    """The default labels: all segments of SEG files, which are deliberate; of RTSTRUCT, only a single structure."""
    annotations = [file for case in cases for file in case.annotations]
    names = {name.casefold(): name for file in reversed(annotations) for name in file.names}
    ordered = list(dict.fromkeys(names[name.casefold()] for file in annotations for name in file.names))
    name_sets = {frozenset(name.casefold() for file in case.annotations for name in file.names) for case in cases}
    if all(file.kind == "seg" for file in annotations):
        # Different names in different patients may be two spellings of one structure.
        is_usable = frozenset(names) in name_sets
    else:
        is_single = len(names) == 1 and not _BODY.fullmatch(ordered[0])
        is_usable = is_single and not any(file.outlines for file in annotations)
    return {name: [name] for name in ordered} if is_usable else {}


def _list_structures(cases: Sequence[CaseCandidate]) -> str:
    counts = Counter(
        name for case in cases for name in dict.fromkeys(name for file in case.annotations for name in file.names)
    )
    summary = format_list([f"{name} (in {count} of {len(cases)})" for name, count in counts.most_common()], 40)
    return f"The structures are: {summary or 'none'}. Choose with --structure NAME, or --structure NAME=ALIAS,ALIAS."


def _build_label(
    series: Series, structures: Sequence[Structure], aliases: Mapping[str, Sequence[str]], *, is_requested: bool
) -> LabelSource:
    from data_prep.annotations.rasterize import rasterize_on_series
    from data_prep.dicom.labels import select_structures

    # SEG writers omit empty segments, so one that is absent is a negative finding unless the user requested it.
    allow_missing = not is_requested and all(structure.header.kind == "seg" for structure in structures)
    selection = select_structures(structures, aliases, allow_missing=allow_missing)
    selected = [structure for members in selection.values() for structure in members]

    def read_mask(*_: object) -> Mask:
        mask = rasterize_on_series(selection, series, allow_overlap=is_requested)
        for value, members in enumerate(selection.values(), start=1):
            if is_requested and value not in mask.values:
                _check_negative(members[0], [structure for structure in structures if structure not in selected])
        return mask

    if any(len({structure.header for structure in members}) > 1 for members in selection.values()):
        read_mask()  # Only their voxels distinguish conflicting versions from the parts of one annotation.
    return LabelSource(list(dict.fromkeys(structure.header.path for structure in selected)), read_mask, aliases)


def _check_negative(empty: Structure, unselected: Sequence[Structure]) -> None:
    """An empty segment is a negative finding, unless it is an unused template, such as GTV beside GTVp."""
    if similar := [other.name for other in unselected if other.name.casefold().startswith(empty.name.casefold())]:
        raise InputError(
            f"{empty} is empty, but there is also {format_list(similar)}. "
            f"Add its spelling with --structure {empty.name}={similar[0]}, or delete it if the case is negative."
        )
