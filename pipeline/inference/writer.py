"""Writes each result to the output directory, while the network runs on the next case."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from tqdm import tqdm

from data_prep.case import Case, DiscoveryResult
from data_prep.dataset.pseudonyms import Pseudonyms
from data_prep.errors import InputError
from pipeline.inference.config_checks import validate_preprocessing
from pipeline.inference.quality_checks import QualityChecker
from pipeline.model import Model
from pipeline.outputs import OutputDirectory
from pipeline.runtime.options import parse_convert_options, parse_option
from pipeline.transforms.postprocessing import to_mask


def create_pseudonyms(output_dir: Path | str, pseudonymise: Any, options: Any) -> Pseudonyms | None:
    """The pseudonyms of a run with ``--pseudonymise``, given directly or in ``options``."""
    return (
        Pseudonyms(output_dir)
        if parse_option("pseudonymise", pseudonymise) or parse_convert_options(options).pseudonymise
        else None
    )


class ResultWriter:
    """A handler for the evaluator. Once all is written, it raises ``InputError`` if any case was rejected.

    Args:
        settings: Whatever beside the model changes the masks. Cases written with other settings are recomputed.
        outputs: Further arguments of ``OutputDirectory``.
    """

    def __init__(
        self,
        output_dir: Path | str,
        model: Model,
        discovery: DiscoveryResult,
        *,
        trial: Any,
        settings: Any,
        source: Path | str | None,
        **outputs: Any,
    ) -> None:
        self.model, self.discovery = model, discovery
        self._open_directory = partial(
            OutputDirectory,
            output_dir,
            label_names=model.plan.label_names,
            label_values=dict(enumerate(model.plan.label_values, 1)),
            notices=["The model has seen only the built-in synthetic samples."] * model.samples_only,
            trial=parse_option("trial", trial) and model.samples_only,
            model_id=f"{model.compute_digest()} {settings}",
            sources=[] if source is None else [Path(source)],
            **outputs,
        )
        self._resources = ExitStack()
        self._worker = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._open_output)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._submit_item)
        engine.add_event_handler(Events.COMPLETED, self._close_output)
        engine.add_event_handler(Events.EXCEPTION_RAISED, self._abort_run)

    def is_pending(self, case: Case) -> bool:
        """Whether the case still has to be read."""
        return not self.directory.is_done(case)

    def reject_case(self, case: Case, reason: str) -> None:
        self.directory.reject_case(case.name, case.source, reason)

    def write_result(self, item: dict[str, Any], **evaluation: Any) -> None:
        scan, grid, probabilities, mask = item["scan"], item["grid"], item["pred_probabilities"], to_mask(item["pred"])
        if count := item.get("removed_component_count"):
            note = f"Connected components far smaller than any in the training labels were removed: {count}."
            scan = replace(scan, notes=(*scan.notes, note))
        needs_probabilities = "probabilities" in self.directory.formats
        self.directory.add_case(
            item["case"],
            scan,
            mask,
            probabilities=grid.restore_probabilities(probabilities) if needs_probabilities else None,
            quality_warnings=self._checker.get_quality_warnings(scan, grid, item["image"], probabilities, mask),
            **evaluation,
        )

    def build_summary(self) -> dict[str, Any] | None:
        return None

    def _open_output(self, engine: Any) -> None:
        """Nothing is written before the run starts, so that tools can build the config just to look at it."""
        if not self.discovery.cases and not self.discovery.refused:
            raise InputError("Name the scans to segment with --dataset_dir.")
        dataset = engine.data_loader.dataset
        validate_preprocessing(self.model.plan, dataset.transform, engine.inferer)
        self._checker = QualityChecker(self.model)
        self.directory = self._resources.enter_context(self._open_directory())
        dataset.data = list(filter(self.is_pending, dataset.data))
        self.progress_bar = tqdm(total=len(dataset.data), desc="Segmenting", unit="case", delay=1)
        self._resources.callback(self.progress_bar.close)
        for entry in self.discovery.refused:
            self.directory.reject_case(entry.name, entry.source, entry.reason)

    def _abort_run(self, error: BaseException) -> None:
        """Release the directory's lock once the pending case is written. Ignite leaves re-raising to the handler."""
        self._worker.shutdown()
        self._resources.close()
        raise error

    def _submit_item(self, engine: Any) -> None:
        self._wait_for_pending()  # At most one case waits, so memory does not grow when writing is the slower side.
        self._pending = self._worker.submit(self._handle_item, engine.state.output)

    def _handle_item(self, item: dict[str, Any]) -> None:
        if "error" in item:
            self.reject_case(item["case"], item["error"])
        elif "pred" in item:
            self.write_result(item)
        self.progress_bar.update()

    def _wait_for_pending(self) -> None:
        if self._pending:
            self._pending.result()

    def _close_output(self) -> None:
        self._wait_for_pending()
        self._worker.shutdown()
        self.progress_bar.close()
        self.directory.close(self.build_summary())
        self.directory.log_summary("segmented")
