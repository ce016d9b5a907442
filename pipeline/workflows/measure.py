"""Measures existing masks, such as another tool's or manually corrected ones, into an output directory."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data_prep.annotations.classes import LabelClass, Numbering, number_classes, renumber_labels
from data_prep.annotations.mask import Mask
from data_prep.case import DiscoveryResult, RejectedCase
from data_prep.dataset import is_dataset, load_dataset
from data_prep.dataset.pseudonyms import Pseudonyms, redact_errors
from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.masks import find_masks
from data_prep.options import Options
from data_prep.utils.redaction import PATH_PLACEHOLDER
from pipeline.outputs.directory import OutputDirectory
from pipeline.outputs.mask_cases import find_annotated_series, pair_masks
from pipeline.outputs.records import read_settings


def measure_masks(
    masks: Path,
    out: Path,
    *,
    scans: Path | None = None,
    modality: str | None = None,
    series: str | None = None,
    structures: tuple[str, ...] = (),
    pseudonymise: bool = False,
    **options: Any,
) -> OutputDirectory:
    """Write the tables and the report of the masks in a file or directory.

    Without ``scans`` there are no HU statistics, and the figures show the masks on black. No result is
    reused, because a rerun usually follows an edit to a mask.

    Args:
        masks: A mask, a directory of masks, an output directory or a prepared data set.
        out: The output directory.
        scans: The masks' scans or photos.
        modality, series, structures, pseudonymise: As in `Options`.
        options: Further arguments of `OutputDirectory`.
    """
    pseudonyms = Pseudonyms(out) if pseudonymise else None
    sources = [masks, scans or masks]
    if pseudonyms:
        for source in sources:
            pseudonyms.add_source(source)
    with redact_errors(pseudonyms):
        source_options = Options(modality=modality, series=series, structures=structures)
        discovery, mask_classes = _find_mask_cases(masks, scans, source_options, pseudonyms)
        source_names, trial = _read_provenance(masks)
        numbering = number_classes(mask_classes, dict(enumerate(source_options.parse_aliases(), 1)) or source_names)
    label_names = {label: _get_label_name(numbering, label, pseudonyms) for label in numbering.classes}
    with OutputDirectory(
        out, label_names=label_names, trial=trial, write_masks=False, sources=sources, pseudonyms=pseudonyms, **options
    ) as directory:
        for refusal in discovery.refused:
            directory.reject_case(refusal.name, refusal.source, refusal.reason)
        for case in tqdm(discovery.cases, desc="Measuring", unit="mask", delay=1):
            try:
                scan = case.read()
                mask = case.read_raw_label(scan)
                scan = replace(scan, notes=(*scan.notes, *mask.notes))
                undeclared_labels = _find_undeclared_labels(mask, numbering)
                directory.add_case(case, scan, _apply_numbering(mask, numbering), undeclared_labels=undeclared_labels)
            except InputError as error:
                directory.reject_case(case.name, case.source, str(error))
        directory.close()
    return directory


def _find_mask_cases(
    masks: Path, scans: Path | None, options: Options, pseudonyms: Pseudonyms | None
) -> tuple[DiscoveryResult, list[tuple[LabelClass, ...]]]:
    files, scan_discovery = find_masks(masks), None
    if scans in (None, masks) and (discovery := find_annotated_series(masks, files, options)):
        discovery.refused += [
            RejectedCase(f"unmatched_annotation_{number}", str(masks), error)
            for number, error in enumerate(discovery.errors, 1)
        ]
        classes = tuple(LabelClass(*entry) for entry in discovery.label_names.items())
        return pseudonyms.pseudonymise_discovery(discovery) if pseudonyms else discovery, [classes]
    if scans is not None or is_dataset(masks):
        scan_discovery = find_cases(scans or masks, replace(options, structures=()), labelled=False)
    if scan_discovery is None:
        options.reject_options(["series"], "there are no scans")
    elif pseudonyms:
        pseudonyms.pseudonymise_discovery(scan_discovery)  # Registers the IDs that the scans' messages may name.
    discovery, mask_classes = pair_masks(files, scan_discovery, options.parse_aliases() or None)
    return pseudonyms.pseudonymise_discovery(discovery) if pseudonyms else discovery, mask_classes


def _get_label_name(numbering: Numbering, label: int, pseudonyms: Pseudonyms | None) -> str:
    label_class, name = numbering.classes[label], numbering.names[label]
    if not label_class.name:
        return name if name.startswith("color_") else f"label {label_class.value}"
    # A segment may be named after its patient. A class that only shares a directory's name keeps it.
    redacted = pseudonyms.redact_text(name) if pseudonyms else name
    return name if redacted == PATH_PLACEHOLDER else redacted


def _apply_numbering(mask: Mask, numbering: Numbering) -> np.ndarray:
    if numbering.labels.keys() >= set(mask.classes):
        return renumber_labels(mask.array, numbering.get_table(mask.classes))
    return mask.map_classes(numbering.classes)  # A DICOM structure was numbered by its name alone.


def _find_undeclared_labels(mask: Mask, numbering: Numbering) -> list[int]:
    """The labels missing from a file that names its structures. They were not drawn, so their volume is not 0."""
    declared = {name.casefold() for name in mask.names.values()}
    if not declared or any(label_class.name is None for label_class in mask.classes):
        return []
    return [label for label, name in numbering.names.items() if name.casefold() not in declared]


def _read_provenance(masks: Path) -> tuple[dict[int, str], bool]:
    """The label names and the trial flag that the data set or output directory of ``masks`` records."""
    if is_dataset(masks):
        return dict(load_dataset(masks).label_names), False
    for directory in (masks, *masks.resolve().parents[:2]):
        if settings := read_settings(directory):
            return {value: name for name, value in settings["labels"]}, settings["trial"]
    return {}, False
