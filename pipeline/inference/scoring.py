"""Scores beside the masks."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from data_prep.case import Case
from data_prep.errors import InputError
from data_prep.utils.filenames import format_count
from pipeline.inference.cases import Selection
from pipeline.inference.writer import ResultWriter
from pipeline.metrics import Scoreboard
from pipeline.metrics.training_overlap import summarise_overlap
from pipeline.model import Model
from pipeline.transforms.postprocessing import to_mask

logger = logging.getLogger(__name__)

_CASE_NOUNS = {"test": "test case", "val": "validation case", "held_out": "held-out case", "unmarked": "unmarked case"}


class ScoreWriter(ResultWriter):
    """Also writes ``metrics.csv`` and ``summary.json``. A rejected case counts as missed.

    Cases that overlap with training are listed. They are excluded unless the split is ``val`` or ``all``.
    """

    def __init__(self, output_dir: Path | str, model: Model, discovery: Selection, **settings: Any) -> None:
        self._selection = discovery
        is_held_out = discovery.split == "unmarked" and discovery.record.is_complete
        self.scoreboard = Scoreboard(model.plan.label_names, split="held_out" if is_held_out else discovery.split)
        refused = [entry for entry in discovery.refused if discovery.is_scored(entry.name)]
        super().__init__(output_dir, model, replace(discovery, refused=refused), **settings)
        for entry in refused:
            self.scoreboard.add_missed(entry.name, entry.patient or entry.name, entry.reason)

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        engine.add_event_handler(Events.COMPLETED, self._raise_source_errors)

    def is_pending(self, case: Case) -> bool:
        return self._selection.is_scored(case.name)

    def reject_case(self, case: Case, reason: str) -> None:
        super().reject_case(case, reason)
        self.scoreboard.add_missed(case.name, case.patient, reason)

    def write_result(self, item: dict[str, Any], **evaluation: Any) -> None:
        case, scan = item["case"], item["scan"]
        try:
            reference = case.read_raw_label(scan).array
        except InputError as error:
            self.reject_case(case, str(error))
        else:
            scores = self.scoreboard.add(case.name, case.patient, to_mask(item["pred"]), reference, scan)
            super().write_result(item, reference=reference, scores=scores)

    def build_summary(self) -> dict[str, Any]:
        selection = self._selection
        overlap = summarise_overlap(selection.record, selection.overlaps, excluded=selection.excludes_overlap)
        overlap["notices"] += self._selection.notes
        if not self.scoreboard.case_count:
            remedy = "No case is left to score. Name other cases, or give --split all."
            raise InputError("\n".join([*overlap["notices"], remedy]))
        summary = self.scoreboard.write(self.directory.path, **overlap)
        cases = format_count(summary["cases"], _CASE_NOUNS.get(summary["split"], "case"))
        logger.info("\n".join([*summary["notices"], f"Dice {summary['dice']:.3f}, the mean over {cases}."]))
        return summary

    def _raise_source_errors(self) -> None:
        if self._selection.errors:
            raise InputError("\n".join(self._selection.errors))
