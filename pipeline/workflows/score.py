"""Scoring masks on disk, from any tool."""

import logging
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data_prep.annotations.classes import LabelClass
from data_prep.dataset import is_dataset, load_dataset
from data_prep.dataset.pseudonyms import Pseudonyms, redact_errors
from data_prep.errors import InputError
from data_prep.masks import find_masks
from data_prep.options import Options
from data_prep.utils.filenames import format_count, format_list, get_stem
from data_prep.utils.storage import OUTPUT_MARKER
from pipeline.inference.class_matching import assign_labels, format_class_name, select_classes
from pipeline.metrics.pairing import pair_predictions, select_by_suffix
from pipeline.metrics.scoreboard import Scoreboard
from pipeline.metrics.surface import TOLERANCE
from pipeline.outputs.records import acquire_output_directory
from pipeline.workflows.mask_pairs import MaskPair, PairReader, Reference

logger = logging.getLogger(__name__)


def score_masks(
    prediction_source: Path,
    reference_source: Path,
    output_directory: Path,
    *,
    split: str | None = None,
    predicted_suffix: str | None = None,
    true_suffix: str | None = None,
    tolerance: float = TOLERANCE,
    structures: tuple[str, ...] = (),
    pseudonymise: bool = False,
) -> dict[str, Any]:
    """Run ``dualclaw score``, and return the summary."""
    score_files = {"metrics.csv", "summary.json"} if (output_directory / OUTPUT_MARKER).exists() else set()
    if output_directory.is_file() or {path.name for path in output_directory.glob("[!.]*")} - score_files:
        raise InputError(f"{output_directory} already holds other data. Name a new or empty directory for the scores.")
    pseudonyms = Pseudonyms(output_directory) if pseudonymise else None
    redact = pseudonyms.redact_text if pseudonyms else str
    options = Options(label_suffix=true_suffix, structures=structures)
    if pseudonyms:
        pseudonyms.add_source(prediction_source)
        pseudonyms.add_source(reference_source)
    with redact_errors(pseudonyms):
        masks = find_masks(prediction_source)
        reader = PairReader.from_sources(prediction_source, reference_source, options)
        all_references = reader.references
        identifiers = {entry.name: (entry.name, entry.patient) for entry in all_references}
        if pseudonyms:
            identifiers = _pseudonymise_references(all_references, masks, pseudonyms)
        split = split or ("test" if any(entry.split == "test" for entry in all_references) else "all")
        if not (references := [entry for entry in all_references if split in ("all", entry.split)]):
            remedy = "Use --split all, or a cases.csv with splits."
            raise InputError(f"{reference_source} has no labelled {split} cases. {remedy}")
        if prediction_source.is_file() and len(references) == 1:
            predictions = {references[0].name: prediction_source}
        else:
            predictions = _find_predictions(all_references, masks, predicted_suffix)
        if not (example_case := next((entry for entry in references if entry.name in predictions), None)):
            raise InputError(
                f"No mask in {prediction_source} ({format_list(list(masks), 3)}) is named after a case to score "
                f"({format_list([entry.name for entry in references], 3)}). Check the names and --split, "
                "or give --predicted-suffix and --true-suffix."
            )
        total_count = len(all_references)
        scope = "" if len(references) == total_count else f" (the {split} split; --split all takes all {total_count})"
        example = "" if pseudonyms else f", such as {predictions[example_case.name]} against {example_case.file}"
        logger.info(f"Scoring {format_count(len(references), 'case')}{scope}{example}.")

        with acquire_output_directory(output_directory, pseudonyms):
            progress = tqdm(references, "Reading", unit="case", delay=2)
            pairs = {entry.name: reader.read_pair(entry, predictions.get(entry.name)) for entry in progress}
            names, reference_labels, predicted_labels = _match_classes(reader, list(pairs.values()))
            if is_dataset(reference_source) and len(names) == 1 and not structures:
                names = load_dataset(reference_source).label_names
            if extras := [names[label] for label in names.keys() - reference_labels.values()]:
                logger.info(f"Predicted classes that no reference has count as false positives: {format_list(extras)}.")
            scoreboard = Scoreboard(names, split=None if split == "all" else split, tolerance=tolerance)
            for name, pair in tqdm(pairs.items(), "Scoring", unit="case", delay=2):
                reference = pair.reference.decompress_labels(reference_labels) if pair.reference else None
                if pair.prediction and pair.grid and reference is not None:
                    prediction = pair.prediction.decompress_labels(predicted_labels)
                    scoreboard.add(*identifiers[name], prediction, reference, pair.grid)
                else:
                    scoreboard.add_missed(*identifiers[name], redact(str(pair.error)), reference, pair.grid)
            summary = scoreboard.write(output_directory)
        if reader.errors:
            heading = f"The scores are in {output_directory}, but {reference_source} has errors:"
            raise InputError("\n  ".join([heading, *reader.errors]))
    return summary


def _match_classes(
    reader: PairReader, pairs: list[MaskPair]
) -> tuple[dict[int, str], dict[LabelClass, int], dict[LabelClass, int]]:
    """The name of each label, the label of each reference class, and the label of each predicted class."""
    declared_classes = select_classes(reader.reference_classes, reader.structures)
    classes, reference_labels, predicted_labels = assign_labels(
        [declared_classes, *(pair.reference.classes for pair in pairs if pair.reference)],
        [pair.prediction.classes for pair in pairs if pair.prediction],
    )
    if reader.structures and not any(label_class.name for label_class in (*reference_labels, *predicted_labels)):
        errors = (pair.error for pair in pairs if pair.error)
        raise InputError(next(errors, "No mask contains a --structure. Check its names."))
    return {label: format_class_name(item) for label, item in classes.items()}, reference_labels, predicted_labels


def _pseudonymise_references(
    references: list[Reference], masks: dict[str, Path], pseudonyms: Pseudonyms
) -> dict[str, tuple[str, str]]:
    """Each case's pseudonym and its patient's. All names and paths are registered for redaction."""
    identifiers = {
        entry.name: (pseudonyms.register_case(entry.name), pseudonyms.register_patient(entry.patient))
        for entry in references
    }
    for entry in references:
        pseudonyms.register_case(entry.name, source=str(entry.image or entry.file))
    for path in (*masks.values(), *(entry.file for entry in references)):
        pseudonyms.add_source(path)
    return identifiers


def _find_predictions(references: list[Reference], masks: dict[str, Path], suffix: str | None) -> dict[str, Path]:
    """Each case's prediction. Input images are never candidates, and reference masks only if nothing else matches."""
    images = {entry.image.resolve() for entry in references if entry.image}
    names = {entry.name: entry.name for entry in references}
    stems = {entry.name: get_stem(entry.file) for entry in references}
    name_maps = [names, stems] if len(set(stems.values())) == len(references) else [names]
    if suffix is not None:
        masks = select_by_suffix(masks, suffix, "--predicted-suffix")
    for excluded in (images | {entry.file.resolve() for entry in references}, images):
        candidates = {name: path for name, path in masks.items() if path.resolve() not in excluded}
        for name_map in name_maps:
            if predictions := pair_predictions(name_map, candidates, exact=suffix is not None):
                return predictions
    return {}
