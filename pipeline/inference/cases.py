"""Which cases a run takes."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from data_prep.annotations.classes import build_classes
from data_prep.case import Case, DiscoveryResult, RejectedCase, group_messages
from data_prep.dataset import is_dataset, load_dataset
from data_prep.dataset.pseudonyms import Pseudonyms, redact_errors
from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.options import Options
from data_prep.scan import Scan
from data_prep.utils.filenames import format_list
from data_prep.utils.storage import read_json
from pipeline.inference.class_matching import ModelClassMatcher
from pipeline.metrics.pairing import complete_splits
from pipeline.metrics.training_overlap import OverlapDetector
from pipeline.metrics.training_record import TrainingRecord, load_training_record
from pipeline.model import Model
from pipeline.model.paths import find_run_directory
from pipeline.runtime.options import parse_convert_options, parse_option

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Selection(DiscoveryResult):
    """The cases of one evaluation, rejected ones included.

    Attributes:
        split: ``test``, ``val``, ``all``, or ``unmarked`` for the cases to which the source assigns no split.
        find_overlap: ``OverlapDetector.find_overlap`` for the case of this name, which may be a pseudonym.
    """

    split: str
    record: TrainingRecord
    find_overlap: Callable[[str, Scan | None], str | None]
    overlaps: dict[str, str] = field(default_factory=dict)

    @property
    def excludes_overlap(self) -> bool:
        return self.split in ("test", "unmarked")

    def is_scored(self, name: str, scan: Scan | None = None) -> bool:
        """Record any overlap of the case with training in ``overlaps``, and return whether it is to be scored."""
        if name not in self.overlaps and (cause := self.find_overlap(name, scan)):
            self.overlaps[name] = cause
        return not (self.excludes_overlap and name in self.overlaps)


def find_cases_to_segment(
    model: Model, source: Path | str | None, options: Any, modality: str | None, pseudonyms: Pseudonyms | None = None
) -> DiscoveryResult:
    if source is None:
        return DiscoveryResult()
    options = replace(parse_convert_options(options), modality=modality, expect=model.plan.modality)
    with _redact_source(Path(source), pseudonyms):
        return _log_discovery(find_cases(Path(source), options, labelled=False), pseudonyms)


def find_cases_to_evaluate(
    model: Model,
    source: Path | str | None,
    model_dir: Path | str,
    options: Any,
    split: str | None,
    pseudonyms: Pseudonyms | None = None,
) -> Selection:
    """The labelled cases of ``split``, with their labels numbered as the model's are.

    Without a split, they are the test cases; else those that have no split; else the validation cases. The source
    that the model was trained from keeps the splits that training drew. ``source`` defaults to the training data.
    """
    options = parse_convert_options(options)
    if options.png or options.test_share != Options().test_share:
        raise InputError("--png and --test-share need `data_prep convert`. Evaluate its result.")
    split = parse_option("split", split)
    source = _find_training_dataset(model, model_dir) if source is None else Path(source)
    with _redact_source(source, pseudonyms):
        discovery = find_cases(source, replace(options, expect=model.plan.modality), labelled=True)
        record = load_training_record(model)
        detector = OverlapDetector(record, discovery.cases, source)
        entries: list[Case | RejectedCase] = [*discovery.cases, *discovery.refused]
        inferred = detector.infer_splits() if any(entry.split is None for entry in entries) else {}
        splits = complete_splits(entries, inferred)
        if split is None or (split == "test" and "test" not in splits.values()):
            split = next((name for name in ("test", "unmarked") if name in splits.values()), split or "val")
        selected = {entry.name: entry for entry in entries if split in ("all", splits[entry.name])}
        declared = load_dataset(source).classes if is_dataset(source) else build_classes(discovery.label_names, {})
        plan = model.plan
        matcher = ModelClassMatcher(build_classes(plan.label_names, dict(enumerate(plan.label_values, 1))), declared)
        discovery.cases = [
            replace(case, label_reader=partial(matcher.read_label, case)) if case.label_reader else case
            for case in discovery.cases
        ]

        def find_overlap(name: str, scan: Scan | None) -> str | None:
            return detector.find_overlap(selected[get_real_name(name)], scan)

        get_real_name = pseudonyms.get_real_name if pseudonyms else str
        discovery = _log_discovery(discovery, pseudonyms)
        cases = [case for case in discovery.cases if get_real_name(case.name) in selected]
        refused = [entry for entry in discovery.refused if get_real_name(entry.name) in selected]
        if not any(case.label_reader for case in cases):
            causes = "".join(
                f"\n  {line}" for line in group_messages([(entry.name, entry.reason) for entry in discovery.refused])
            )
            raise InputError(f"{source} has no labelled {split} cases to score.{causes}")
    ignored = [entry.name for entry in discovery.refused if entry not in refused]
    return Selection(
        cases=cases,
        refused=refused,
        notes=[f"Rejected, but outside the {split} split and so not counted: {format_list(ignored)}."]
        if ignored
        else [],
        errors=list(map(pseudonyms.redact_text, discovery.errors)) if pseudonyms else discovery.errors,
        split=split,
        record=record,
        find_overlap=find_overlap,
    )


def _redact_source(source: Path, pseudonyms: Pseudonyms | None) -> AbstractContextManager[None]:
    if pseudonyms:
        pseudonyms.add_source(source)
    return redact_errors(pseudonyms)


def _log_discovery(discovery: DiscoveryResult, pseudonyms: Pseudonyms | None) -> DiscoveryResult:
    discovery = pseudonyms.pseudonymise_discovery(discovery) if pseudonyms else discovery
    for line in (*(f"Skipped {line}" for line in group_messages(discovery.skipped_files)), *discovery.notes):
        logger.info(line)
    return discovery


def _find_training_dataset(model: Model, model_dir: Path | str) -> Path:
    if (path := find_run_directory(model.members[0]) / "run.json").exists():
        return Path(read_json(path)["dataset"])
    raise InputError(f"Name the annotated cases with --dataset_dir: {model_dir} has no run directory beside it.")
